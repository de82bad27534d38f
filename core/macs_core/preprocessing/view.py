"""A volume as a network sees it: resampled, normalised, and with its tissue marked."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from macs_core.box import Box, ceil_div
from macs_core.grid import pad_to, stacked
from macs_core.preprocessing import exposure
from macs_core.preprocessing.exposure import Exposure
from macs_core.preprocessing.intensity import Levels
from macs_core.preprocessing.prepared import Prepared
from macs_core.preprocessing.survey import (
    Section,
    Survey,
    survey_in_memory,
    survey_sections,
    to_model_scale,
)
from macs_core.preprocessing.tissue import REACH_PX, SQUARE_PX, Bar, Squares, measure_squares
from macs_core.types import Array, Mask
from macs_core.volumes import Volume

REMEMBERED_SECTIONS = 1 << 16


class View:
    """Each section is surveyed when it is first read, together with those in the same chunks."""

    def __init__(self, volume: Volume, survey: Survey, scattered: bool = False) -> None:
        """A job whose reads are `scattered` has no use for a section's fellows."""
        self.volume, self.survey, self.resampling = volume, survey, survey.resampling
        self._depth = depth = 1 if scattered else min(volume.chunks[0], 256)

        @cached(LRUCache(REMEMBERED_SECTIONS // depth), condition=threading.Condition())
        def group(index: int) -> list[Section]:
            sections = volume.box.z[index * depth : (index + 1) * depth]
            return survey_sections(volume, sections, survey)

        self._group = group

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.volume, self.survey, self._depth == 1)

    def section(self, z: int) -> Section:
        return self._group(z // self._depth)[z % self._depth]

    def levels(self, z: int) -> Levels:
        return self.section(z).levels

    def prepare(self, raw: Array, box: Box) -> Prepared:
        """`raw` holds the pixels of `box`. Its sections are measured together, since on a small
        one a NumPy call costs more than the pixels do."""
        if self.resampling == 1 and raw.dtype.kind != "f":
            images = pad_to(raw, SQUARE_PX)
        else:
            images = stacked([to_model_scale(section, self.resampling) for section in raw])
        squares = measure_squares(images)
        # An enlarged window differs at its edges from the same part of an enlarged section.
        if box.shape[1:] == self.volume.shape[1:] and self.resampling >= 1:
            sections = survey_in_memory(self.volume, images, squares, self.survey)
        else:
            sections = [self.section(z) for z in box.z]

        def by_section(rows: Sequence[Sequence[float]]) -> Any:
            return np.transpose(rows)[..., None, None]

        ones = np.ones(squares.cut.shape)
        mean, std = by_section([section.levels for section in sections]) * ones
        tissue = squares.tissue(Bar(*by_section([section.bar for section in sections])))
        live = squares.live(*by_section([[section.resin_below] for section in sections]))
        usual = Exposure(*by_section([section.exposure or [np.nan] * 3 for section in sections]))
        odd = exposure.odd_squares(squares, usual)
        prepared = Prepared(images, squares, tissue, live, mean, std, odd, np.zeros_like(odd))
        for n in np.flatnonzero(odd.any((1, 2))).tolist():
            if self._touches_another_tile(odd[n], own := box.section(box.z[n]), sections[n]):
                self._level_other_tiles(prepared[n], own, sections[n])
        return prepared

    def read(self, box: Box) -> Prepared:
        """Of a box in one section."""
        return self.prepare(self.volume.read(box), box)[0]

    def _touches_another_tile(self, odd: Mask, box: Box, section: Section) -> bool:
        assert section.exposure
        if exposure.other_tiles(odd).any():
            return True
        if box.shape[1:] == self.volume.shape[1:]:
            return False
        # An odd square near the edge may be the rim of a tile that lies beyond. Most are not.
        side = int(SQUARE_PX * self.resampling)
        for row, column in np.argwhere(exposure.other_tiles(odd, partial=True)).tolist():
            square = Box.at(
                (box.z.start, box.y.start + row * side, box.x.start + column * side),
                (1, side, side),
            )
            _, around, own = self._surroundings(square, 2 * exposure.TILE_RADIUS * SQUARE_PX)
            if exposure.other_tiles(exposure.odd_squares(around, section.exposure))[own].any():
                return True
        return False

    def _surroundings(self, box: Box, margin_px: int) -> tuple[Array, Squares, tuple[slice, slice]]:
        """The image for that many model pixels around `box`, its squares, and which are `box`'s."""
        side, margin = int(SQUARE_PX * self.resampling), int(margin_px * self.resampling)
        # The surroundings begin a whole number of squares before the box, so both share a grid.
        top, left = (min(margin, start) // side for start in box.start[1:])
        y = range(box.y.start - top * side, box.y.stop + margin)
        x = range(box.x.start - left * side, box.x.stop + margin)
        image = to_model_scale(
            self.volume.read(Box(box.z, y, x) & self.volume.box)[0], self.resampling
        )
        rows, columns = (ceil_div(n, side) for n in box.shape[1:])
        return image, measure_squares(image), np.s_[top : top + rows, left : left + columns]

    def _level_other_tiles(self, prepared: Prepared, box: Box, section: Section) -> None:
        """Gives levels of their own to the parts of `box` that were imaged with another gain.

        This looks further than a block's halo, so it reads the surroundings itself.
        """
        assert section.exposure
        wide, squares, inside = self._surroundings(box, exposure.SURROUNDINGS_PX + REACH_PX)
        tiles = exposure.other_tiles(exposure.odd_squares(squares, section.exposure)) & ~squares.cut
        found = exposure.tile_levels(wide, squares.grain, tiles, squares.tissue(section.bar))
        own, mean, std = (values[inside] for values in found)
        prepared.mean[own], prepared.std[own] = mean[own], np.copysign(std[own], section.levels.std)
        prepared.in_odd_tile[own] = True
        prepared.tissue[own] = prepared.live[own]
