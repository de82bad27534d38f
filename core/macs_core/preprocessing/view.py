"""A volume as a network sees it: resampled, normalised, and with its tissue marked."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from macs_core.box import Box, ceil_div
from macs_core.preprocessing import exposure
from macs_core.preprocessing.exposure import Exposure
from macs_core.preprocessing.intensity import Levels, normalise, to_grey
from macs_core.preprocessing.survey import (
    Section,
    Survey,
    TissueSample,
    is_sampled_whole,
    survey_sections,
    to_model_scale,
)
from macs_core.preprocessing.tissue import REACH_PX, SQUARE_PX, Squares, measure_squares
from macs_core.types import Array, Bytes, Mask
from macs_core.volumes import Volume

REMEMBERED_SECTIONS = 1 << 16


@dataclass(frozen=True)
class Prepared:
    """Part of a section at the model's pixel size. All but `grey` have one entry per square."""

    grey: Bytes
    tissue: Mask
    padded: Mask
    empty: Mask
    live: Mask
    levels: Array
    """(2, row, column): the mean and standard deviation that normalised each square."""


class View:
    """Each section is surveyed when it is first read, together with those in the same chunks."""

    def __init__(self, volume: Volume, survey: Survey, scattered: bool = False) -> None:
        """A job whose reads are `scattered` has no use for a section's fellows."""
        self.volume, self.survey, self.resampling = volume, survey, survey.resampling
        self._sampled_whole = is_sampled_whole(volume, self.resampling)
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
        """`raw` holds the pixels of `box`, which lies in one section."""
        image = to_model_scale(raw, self.resampling)
        squares = measure_squares(image)
        if self._sampled_whole and raw.shape == self.volume.shape[1:]:  # Saves measuring it twice.
            sample = TissueSample.of(image, squares, squares.tissue(self.survey.bar))
            section = self.survey.section([sample])
        else:
            section = self.section(box.z.start)
        prepared = Prepared(
            normalise(image, section.levels),
            squares.tissue(section.bar),
            squares.padded,
            squares.empty,
            squares.live(section.resin_below),
            np.multiply.outer(section.levels, np.ones(squares.cut.shape)),
        )
        if section.exposure and self._touches_another_tile(squares, box, section.exposure):
            self._level_other_tiles(prepared, image, box, section)
        return prepared

    def read(self, box: Box) -> Prepared:
        return self.prepare(self.volume.read(box)[0], box)

    def _touches_another_tile(self, squares: Squares, box: Box, usual: Exposure) -> bool:
        odd = exposure.odd_squares(squares, usual)
        if not odd.any() or exposure.other_tiles(odd).any():
            return bool(odd.any())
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
            if exposure.other_tiles(exposure.odd_squares(around, usual))[own].any():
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

    def _level_other_tiles(
        self, prepared: Prepared, image: Array, box: Box, section: Section
    ) -> None:
        """Normalise anew the parts of `tile` that were imaged with another gain.

        This looks further than a block's halo, so it reads the surroundings itself.
        """
        assert section.exposure
        wide, squares, inside = self._surroundings(box, exposure.SURROUNDINGS_PX + REACH_PX)
        tiles = exposure.other_tiles(exposure.odd_squares(squares, section.exposure)) & ~squares.cut
        found = exposure.tile_levels(wide, squares.grain, tiles, squares.tissue(section.bar))
        rows, columns = prepared.live.shape
        own, mean, std = (values[inside] for values in found)
        prepared.levels[:, own] = mean[own], np.copysign(std[own], section.levels.std)
        grey, pixels = (
            values.reshape(rows, SQUARE_PX, columns, SQUARE_PX).swapaxes(1, 2)
            for values in (prepared.grey, image)
        )
        grey[own] = to_grey(pixels[own], *prepared.levels[:, own, None, None])
        prepared.tissue[own] = prepared.live[own]
