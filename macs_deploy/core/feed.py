"""A volume as a network sees it: resampled, normalised, and with its tissue marked."""

import threading
from dataclasses import dataclass

from cachetools import LRUCache, cached

from macs_deploy.core.box import Box
from macs_deploy.core.intensity import Levels, normalise
from macs_deploy.core.model import Manifest
from macs_deploy.core.survey import (
    Survey,
    is_sampled_whole,
    resampled,
    section_levels,
    survey,
    tissue_samples,
)
from macs_deploy.core.tissue import measure_squares
from macs_deploy.core.types import Array, Bytes, Mask
from macs_deploy.core.volumes import Volume, VolumeLike, open_volume, pixel_size_nm

REMEMBERED_SECTIONS = 1 << 16


@dataclass(frozen=True)
class Tile:
    """Part of a section at the model's pixel size. The masks have one entry per square."""

    grey: Bytes
    tissue: Mask
    padded: Mask
    live: Mask


class Feed:
    """`factor` is the number of volume pixels along one model pixel."""

    def __init__(self, volume: Volume, survey: Survey, factor: float = 1.0) -> None:
        self.volume, self.survey, self.factor = volume, survey, factor
        self._sampled_whole = is_sampled_whole(volume, factor)
        self._depth = depth = min(volume.chunks[0], 256)

        @cached(LRUCache(REMEMBERED_SECTIONS // depth), condition=threading.Condition())
        def group(index: int) -> list[Levels]:
            sections = volume.box.z[index * depth : (index + 1) * depth]
            return section_levels(volume, sections, factor, survey)

        self._group = group

    def levels(self, z: int) -> Levels:
        return self._group(z // self._depth)[z % self._depth]

    def prepare(self, raw: Array, z: int) -> Tile:
        """`raw` is part of section `z`, with its corner on the grid of squares."""
        image = resampled(raw, self.factor)
        squares, floor = measure_squares(image), self.survey.floor
        tissue = squares.tissue(floor)
        if self._sampled_whole and raw.shape == self.volume.shape[1:]:  # Saves measuring it twice.
            levels = self.survey.section_levels(tissue_samples(image, tissue))
        else:
            levels = self.levels(z)
        return Tile(normalise(image, levels), tissue, squares.padded, squares.live(floor))

    def tile(self, box: Box) -> Tile:
        return self.prepare(self.volume.read(box)[0], box.z.start)


def open_feed(
    source: VolumeLike, manifest: Manifest, pixel_size: float | None, membranes: str
) -> Feed:
    volume = open_volume(source)
    factor = manifest.resampling(pixel_size_nm(volume, pixel_size))
    return Feed(volume, survey([volume], factor, membranes), factor)
