"""Streams a volume's stored quadrants into candidate patches, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import floordiv
from pathlib import Path

import numpy as np
import tensorstore as ts

from macs_core.box import Box
from macs_core.errors import explained
from macs_core.runs.record import VolumeRecord
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import Array, Mask
from macs_serving.scoring.quadrants import CHANNELS, RANKING, covered
from macs_serving.scoring.store import file_shape, open_scores

MIN_TISSUE = 0.85
"""A patch of 4 × 4 squares may have two that are in doubt, as empty cytoplasm often is."""
MIN_TISSUE_IF_ALONE = 0.5
"""Empty cytoplasm looks like resin, and a section of one patch offers no other to take."""
MINIMA = [CHANNELS.index(name) for name in ("darkest", "smoothest")]
MAXIMA = [CHANNELS.index(name) for name in ("brightest", "roughest")]
GRAIN = [CHANNELS.index(name) for name in ("smoothest", "roughest")]
TISSUE = CHANNELS.index("tissue")
SURROUNDINGS_PX = 192
"""How far they reach beyond a patch, in model pixels."""
CANDIDATE = np.dtype(
    [
        ("key", "f8"),
        ("serial", "i8"),
        ("volume", "i4"),
        ("z", "i4"),
        ("row", "i4"),
        ("column", "i4"),
    ]
)

Key = Callable[[Array, Array], Array]
"""From patches' scores and their serial numbers to their priority."""


@dataclass(frozen=True)
class ScoreGrid:
    """One volume's quadrants. A patch is 2 × 2 of them, cut off at the edge of the job's region."""

    record: VolumeRecord
    path: Path
    quadrant_px: int

    @cached_property
    def store(self) -> ts.TensorStore:
        return open_scores(self.path)

    @cached_property
    def extent(self) -> Box:
        return self.record.extent

    @cached_property
    def quadrants(self) -> Box:
        return self.extent.coarsen(self.quadrant_px)

    @property
    def min_tissue(self) -> float:
        return MIN_TISSUE_IF_ALONE if max(self.quadrants.shape[1:]) <= 2 else MIN_TISSUE

    def patch(self, z: int, row: int, column: int) -> Box:
        return Box.at((z, row, column), (1, 2, 2)).refine(self.quadrant_px) & self.extent

    def read(self, quadrants: Box, channels: int = len(RANKING)) -> Array:
        with explained(f"Cannot read {self.path}"):
            return self.store[:channels, *quadrants.slices].read().result()

    def areas(self, quadrants: Box) -> Array:
        rows = covered(self.extent.y, quadrants.y, self.quadrant_px)
        return np.outer(rows, covered(self.extent.x, quadrants.x, self.quadrant_px))

    def describe(self, boxes: Sequence[Box]) -> Array:
        """(box, channel): means over each box, except for the extremes."""
        rows = np.empty((len(boxes), len(CHANNELS)))
        for members, window, weights in self._windows(boxes, 0):
            means = (window * weights).sum(-1) / weights.sum(-1)
            means[MINIMA], means[MAXIMA] = window[MINIMA].min(-1), window[MAXIMA].max(-1)
            rows[members] = means.T
        return rows

    def surroundings(self, boxes: Sequence[Box]) -> Array:
        """(median or spread about it, box, channel), over the tissue in and around each box."""
        found = np.empty((2, len(boxes), len(CHANNELS)))
        reach = round(SURROUNDINGS_PX * self.record.resampling / self.quadrant_px)
        for members, window, weights in self._windows(boxes, min(max(reach, 1), 3)):
            counts = (weights > 0) & (window[TISSUE] > 0)
            window[GRAIN] = np.log(window[GRAIN] + 0.5)
            ordered = np.sort(np.where(counts, window, np.inf))
            size = counts.sum(-1).clip(1)
            median = ordered[:, np.arange(len(size)), size // 2]
            squares = np.where(counts, window - median[..., None], 0) ** 2
            found[:, members] = median.T, np.sqrt(squares.sum(-1) / size).T
        return found

    def _windows(
        self, boxes: Sequence[Box], reach: int
    ) -> Iterator[tuple[list[int], Array, Array]]:
        """For some boxes at a time: their numbers; the (channel, box, quadrant) values of their
        quadrants and of `reach` more all round; and those quadrants' areas."""
        places = [box.coarsen(self.quadrant_px).grow(reach) & self.quadrants for box in boxes]
        file = file_shape(self.store)
        groups: dict[tuple[int, ...], list[int]] = {}
        for i, quadrants in enumerate(places):
            groups.setdefault(tuple(map(floordiv, quadrants.start, file)), []).append(i)
        for members in groups.values():  # One read serves all the boxes of a file.
            around = Box.around([places[i] for i in members])
            values, areas = self.read(around, len(CHANNELS)), self.areas(around)
            # All boxes at once, each as a window of one size; repeated quadrants get no area.
            start = np.array([places[i].start for i in members]) - around.start
            size = np.array([places[i].shape for i in members])
            dy, dx = np.indices(size.max(0)[1:]).reshape(2, 1, -1)
            real = (dy < size[:, 1:2]) & (dx < size[:, 2:])
            y, x = start[:, 1:2] + dy * real, start[:, 2:] + dx * real
            yield members, values[:, start[:, :1], y, x], areas[y, x] * real

    def patches(self, corners: Box) -> tuple[Array, Mask]:
        """The scores of the patches with these top-left quadrants, and which may be queued."""
        quadrants = Box.at(corners.start, (len(corners.z), len(corners.y) + 1, len(corners.x) + 1))
        quadrants &= self.quadrants
        score, _, _, tissue = self.read(quadrants)
        area = self.areas(quadrants)
        total = _two_by_two(area)
        # NaN, for a quadrant that is unscored or barred, spreads to each patch that holds it.
        share = _two_by_two(np.where(tissue < 0, np.nan, tissue) * area) / total
        return _two_by_two(score * area) / total, share >= self.min_tissue

    def corner_blocks(self) -> Iterator[Box]:
        y, x = (axis[:-1] or axis for axis in (self.quadrants.y, self.quadrants.x))
        corners, file = Box(self.quadrants.z, y, x), file_shape(self.store)
        for part in self.record.scored:
            if (some := part.coarsen(self.quadrant_px) & corners).size:
                yield from some.split(file)


def _two_by_two(values: Array) -> Array:
    if values.shape[-2] > 1:
        values = values[..., :-1, :] + values[..., 1:, :]
    return values[..., :-1] + values[..., 1:] if values.shape[-1] > 1 else values


def best_candidates(
    grids: Sequence[ScoreGrid], key: Key, count: int, barred: Sequence[Sequence[Box]]
) -> Array:
    """The `count` patches of highest key, best first, that touch no `barred` box."""
    pool, threshold = np.empty(0, CANDIDATE), -np.inf

    def gather(item: tuple[int, Box]) -> Array:
        index, corners = item
        grid = grids[index]
        scores, allowed = grid.patches(corners)
        for box in barred[index]:
            quadrants = box.coarsen(grid.quadrant_px)
            touching = Box(
                quadrants.z, *(range(a.start - 1, a.stop) for a in (quadrants.y, quadrants.x))
            )
            if (touching := touching & corners).size:
                allowed[touching.within(corners)] = False
        z, row, column = np.ogrid[corners.slices]
        serial = ((z + index * (1 << 21)) * (1 << 17) + row) * (1 << 17) + column
        keys = key(scores, serial)
        where = np.nonzero(allowed & (keys >= threshold))
        found = np.empty(len(where[0]), CANDIDATE)
        found["key"], found["serial"], found["volume"] = keys[where], serial[where], index
        for name, position, origin in zip(
            ("z", "row", "column"), where, corners.start, strict=True
        ):
            found[name] = position + origin
        return found

    blocks = ((i, corners) for i, grid in enumerate(grids) for corners in grid.corner_blocks())
    for found in ordered_map(gather, blocks, min(usable_cores(), 8)):
        if len(found):
            pool = np.concatenate([pool, found])
            # Ties go by position, so the order of the blocks does not matter.
            pool = pool[np.lexsort([pool["serial"], -pool["key"]])[:count]]
            threshold = pool["key"][-1] if len(pool) == count else -np.inf
    return pool


def uniform(serial: Array, seed: int) -> Array:
    """A number in (0, 1) for each serial number, the same in whatever order they come."""
    x = serial.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15 * (seed + 1) % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return ((x >> np.uint64(12)) + 0.5) / 2.0**52
