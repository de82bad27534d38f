"""Reduces a graph's outputs to a few numbers for each quadrant. A patch is 2 × 2 quadrants."""

import math

import numpy as np

from macs_core.box import Box
from macs_core.grid import pool_sum, repeat
from macs_core.models.graph import DESCRIPTOR, DESCRIPTOR_SIZE, ENTROPY, POOL_PX, VARIANCE, score_of
from macs_core.preprocessing.intensity import to_grey
from macs_core.preprocessing.tissue import SQUARE_PX
from macs_core.types import Array
from macs_serving.inference.result import Inferred

RANKING = ("score", "entropy", "variance", "tissue")
"""`tissue` is a share of the quadrant, or −1 if the quadrant touches padding or leaves the mask."""
EXTREMES = ("darkest", "brightest", "smoothest", "roughest")
"""Minimum and maximum of the local grey level, and of the local grain."""
DESCRIPTORS = tuple(f"descriptor{i}" for i in range(DESCRIPTOR_SIZE))
CHANNELS = (*RANKING, *EXTREMES, *DESCRIPTORS)
GRAIN_SCALE = 200
"""Grain is stored as this many times its ratio to the section's standard deviation."""


def covered(axis: range, indices: range, step_px: int) -> Array:
    """How many pixels of each of the squares `indices` lie within `axis`."""
    edges = np.arange(indices.start, indices.stop + 1) * step_px
    return np.diff(edges.clip(axis.start, axis.stop)).astype(np.float32)


def reduce_to_quadrants(result: Inferred, quadrant_px: int) -> Array:
    """(channel, section, row, column) for the quadrants that the result's box touches."""
    prepared, squares = result.prepared, result.prepared.squares
    of_outputs, of_squares = (
        _Cells(result.box, result.read, int(px * result.resampling), quadrant_px)
        for px in (POOL_PX, SQUARE_PX)
    )
    barred = of_squares.largest(squares.padded)
    if not isinstance(result.inside, bool):
        barred |= _Cells(result.box, result.box, 1, quadrant_px).largest(~result.inside)

    def output(name: str, channels: int = 1) -> Array:
        if name not in result.outputs:
            return np.zeros((channels, *barred.shape), np.float32)
        return of_outputs.mean(result.outputs[name]).swapaxes(0, 1)

    (entropy,), (variance,) = output(ENTROPY), output(VARIANCE)
    tissue = np.where(barred, -1, of_squares.mean(prepared.tissue))
    # Normalising may invert, which swaps the darkest and the brightest.
    a, b = (to_grey(v, prepared.mean, prepared.std) for v in (squares.darkest, squares.brightest))
    grain = GRAIN_SCALE * squares.grain / np.abs(prepared.std)
    extremes = [
        255 - of_squares.largest(~np.minimum(a, b)),
        of_squares.largest(np.maximum(a, b)),
        -of_squares.largest(-grain),
        of_squares.largest(grain),
    ]
    ranking = [score_of(entropy, variance), entropy, variance, tissue]
    values = np.array([*ranking, *extremes, *output(DESCRIPTOR, DESCRIPTOR_SIZE)], np.float32)
    values[:, ~result.computed] = np.nan
    return values


class _Cells:
    """Reduces maps that cover `origin`, with a value every `size_px`, to a box's quadrants."""

    def __init__(self, box: Box, origin: Box, size_px: int, quadrant_px: int) -> None:
        # The cells are as large as fits into both a value's square and a quadrant.
        self._box, self._cell_px = box, math.gcd(size_px, quadrant_px)
        self._repeats, self._step = size_px // self._cell_px, quadrant_px // self._cell_px
        own, self._all = (b.coarsen(self._cell_px) for b in (box, box.snap(quadrant_px)))
        self._own = own.within(origin.coarsen(self._cell_px))[1:]
        pairs = zip(own.axes[1:], self._all.axes[1:], strict=True)
        self._margins = [(a.start - b.start, b.stop - a.stop) for a, b in pairs]

    def mean(self, values: Array) -> Array:
        box, cells, side = self._box, self._all, self._cell_px
        area = np.outer(covered(box.y, cells.y, side), covered(box.x, cells.x, side))
        means: Array = pool_sum(self._laid_out(values) * area, self._step) / pool_sum(
            area, self._step
        )
        return means

    def largest(self, values: Array) -> Array:
        return _pool_max(self._laid_out(values), self._step)

    def _laid_out(self, values: Array) -> Array:
        """On whole quadrants. Beyond the box, its edge is repeated, which changes no maximum."""
        values = (repeat(values, self._repeats) if self._repeats > 1 else values)[..., *self._own]
        if not np.any(self._margins):
            return values
        return np.pad(values, [(0, 0)] * (values.ndim - 2) + self._margins, "edge")


def _pool_max(array: Array, step: int) -> Array:
    *lead, height, width = array.shape
    rows = array.reshape(*lead, height // step, step, width).max(-2)
    largest: Array = np.maximum.reduce([rows[..., i::step] for i in range(step)])
    return largest
