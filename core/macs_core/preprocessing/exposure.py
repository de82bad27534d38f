"""Finds the tiles of a montage that were imaged much dimmer or brighter than their section.

With the section's grey levels such a tile would look blank to a network, so it gets its own.
What gives it away is its grain. The detector's noise changes with the gain, whereas empty cytoplasm
and dark organelles have about the same noise as the tissue around them.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from macs_core.grid import window_sum
from macs_core.preprocessing.intensity import moments
from macs_core.preprocessing.tissue import SQUARE_PX, Squares
from macs_core.types import Array, Mask

OTHER_GAIN = 3.5
"""A square with this many times more or less grain than usual has another gain. Within clean
sections, the grain of 3 × 3 squares stayed within 1.6 times of the usual."""
OTHER_BRIGHTNESS = (1.25, 1.0)
"""So has one whose grain differs by the first figure, if its mean also differs by the second,
in standard deviations."""
TILE_RADIUS = 2
"""A tile has at least 5 × 5 squares, which is wider than myelin and most dirt."""
STRAY_SQUARES = 2
"""So many of those may look ordinary by chance."""
LEVELS_RADIUS = 4
"""A square of a tile takes its grey levels from 9 × 9 squares."""
SURROUNDINGS_PX = (2 * TILE_RADIUS + LEVELS_RADIUS) * SQUARE_PX
"""Squares this far away have a say in those levels."""


class Exposure(NamedTuple):
    """What is usual in a section, in its own grey levels."""

    grain: float
    mean: float
    std: float

    def differs(self, grain: Array, mean: Array) -> Mask:
        def unlike(times: float) -> Mask:
            beyond: Mask = (grain > times * self.grain) | (times * grain < self.grain)
            return beyond

        gain, brightness = OTHER_BRIGHTNESS
        shifted: Mask = np.abs(mean - self.mean) > brightness * self.std
        return unlike(OTHER_GAIN) | (unlike(gain) & shifted)


def usual_exposure(grain: Array, mean: Array, amplitude: Array) -> Exposure:
    """Of the largest group of like grain among some squares of tissue."""
    ordered = np.sort(grain)
    ends = np.searchsorted(ordered, 1.5 * ordered, side="right")
    first = int(np.argmax(ends - np.arange(len(ends))))
    usual = (grain >= ordered[first]) & (grain <= ordered[ends[first] - 1])
    level, between = moments(mean[usual])
    within = np.square(amplitude[usual]).sum() / (ends[first] - first)
    middle = float(ordered[(first + ends[first] - 1) // 2])
    return Exposure(middle, level, math.sqrt(between + within) or 1.0)


def odd_squares(squares: Squares, usual: Exposure) -> Mask:
    return usual.differs(squares.grain, squares.mean) & ~squares.cut


def other_tiles(odd: Mask, *, partial: bool = False) -> Mask:
    """The wide areas among the `odd` squares.

    With `partial`, the section goes on beyond the squares, and this says which of them might be.
    """
    if not partial and np.count_nonzero(odd) < (TILE_RADIUS + 1) ** 2 - STRAY_SQUARES:
        return np.zeros_like(odd)  # Too few even for a tile in a corner.
    beyond = TILE_RADIUS * partial
    ordinary = np.pad(~odd, beyond)
    inner = window_sum(ordinary, TILE_RADIUS) <= STRAY_SQUARES
    reached = window_sum(inner, TILE_RADIUS) > 0
    tiles: Mask = (inner | (reached & ~ordinary))[beyond:, beyond:][: len(odd), : odd.shape[1]]
    return tiles


def tile_levels(image: Array, grain: Array, tiles: Mask, tissue: Mask) -> tuple[Mask, Array, Array]:
    """The squares of `tiles` that lie among tissue; and for each, a mean and standard deviation.

    Those come from the squares around it that have a like grain, and so belong to the same tile.
    """
    rows, columns = tiles.shape
    samples = image.reshape(rows, SQUARE_PX, columns, SQUARE_PX)[:, 2::4, :, 2::4].astype(float)
    mean = samples.mean((1, 3))
    padding = [(0, 0), *[(LEVELS_RADIUS, LEVELS_RADIUS)] * 2]
    around = np.pad(np.array([tiles, tissue, grain, mean, samples.var((1, 3))]), padding)
    sums = np.zeros((4, rows, columns))
    for y, x in product(range(2 * LEVELS_RADIUS + 1), repeat=2):
        in_tile, is_tissue, its_grain, its_mean, variance = around[:, y:, x:][:, :rows, :columns]
        alike = in_tile * (its_grain <= 1.5 * grain) * (grain <= 1.5 * its_grain)
        shift = its_mean - mean
        sums += alike * np.array([in_tile, is_tissue, shift, variance + shift**2])
    share, shift, square = sums[1:] / np.maximum(sums[0], 1)
    std = np.sqrt(np.maximum(square - shift**2, 0))
    return tiles & (share > 0.5) & (std > 0), mean + shift, std
