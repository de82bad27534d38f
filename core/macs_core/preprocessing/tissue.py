"""Tells tissue from padding, lost sections and empty resin, in squares of 32 px.

Padding is constant. Resin is noise, so its pixels say nothing about those a little further on.
Each square is measured against its own brightness and contrast, so a dim square counts like a
bright one, and inverting the image changes nothing.

Two questions are kept apart. `Squares.tissue` says what is surely tissue, and so may be queued.
`Squares.live` says what might be, and so is predicted. Whatever is in doubt lies between the two.

The figures below were measured on the five sets of `benchmarks/robustness.py`.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from macs_core.grid import neighbourhood_sum
from macs_core.types import Array, Mask

SQUARE_PX = 32
REACH_PX = 2 * SQUARE_PX
"""A square's verdict depends on pixels this far from it."""
BAND_PX = 1 << 21
"""Measuring this much at a time keeps the temporary arrays in the processor's cache."""

RESIN_CORRELATION = 0.07
"""Over 5 × 5 squares, white noise gives −0.02 and finely grained noise 0.03. Clean tissue gives
0.3 or more. With noise of twice its own standard deviation, 99% of it still gives 0.1."""
LEAST_CORRELATION = 0.1
"""Below this, 3 × 3 squares are never sure to be tissue."""
STRAY_CORRELATION = 0.55
"""Above this, one square holds something, however empty the resin around it: in noise, a single
square's correlation has a standard deviation of 0.1."""
FALL_OFF = (0.12, 0.55)
"""In tissue, the correlation at 8 px is this share of that at 4 px. Coarse grain has less left by
then, and smooth shading more."""


class Bar(NamedTuple):
    """What the tissue of one volume or section reaches with ease."""

    correlation: float
    amplitude: float
    """In grey levels."""


@dataclass(frozen=True)
class Squares:
    """Each array has one entry per square. A spot is the mean of 3 × 3 px, taken every 4 px."""

    cut: Mask
    """One of the square's edges is constant, so its statistics mean nothing."""
    empty: Mask
    """The whole square is constant."""
    near: Array
    """The correlation between spots that are 4 px apart."""
    far: Array
    """The same at 8 px."""
    mean: Array
    amplitude: Array
    """The standard deviation of the spots."""
    grain: Array
    """How far the middle of a spot is from its mean. This is mostly the detector's noise."""
    darkest: Array
    brightest: Array
    """The least and the greatest mean of 2 × 2 spots."""

    def __getitem__(self, index: Any) -> "Squares":
        return Squares(*(getattr(self, field.name)[index] for field in fields(self)))

    @cached_property
    def padded(self) -> Mask:
        """Touches padding. Saturated myelin makes a constant edge too, but only here and there."""
        if not self.cut.any():
            return self.cut
        along_a_border = neighbourhood_sum(self.cut.view(np.uint8)) >= min(3, *self.cut.shape[-2:])
        padded: Mask = self.cut & (along_a_border | neighbourhood_sum(self.empty))
        return padded

    @cached_property
    def _sums(self) -> Array:
        """Over 3 × 3 squares that are not cut: their number, `near`, `far` and `amplitude`."""
        usable = (~self.cut).astype(self.near.dtype)
        return neighbourhood_sum(
            np.stack([np.ones_like(usable), self.near, self.far, self.amplitude]) * usable
        )

    def tissue(self, bar: Bar) -> Mask:
        """Reaches the bar or, however dim and noisy, has the texture of tissue."""
        near, far, amplitude = self._sums[1:] / np.maximum(self._sums[0], 1)
        strong = (near > bar.correlation) & (amplitude > bar.amplitude)
        textured = (
            (np.minimum(near, self.near) > LEAST_CORRELATION)
            & (far > np.maximum(FALL_OFF[0] * near, 0.02))
            & (far < FALL_OFF[1] * near)
        )
        # The majority of each neighbourhood decides, which evens out what chance did to either.
        votes = neighbourhood_sum(((strong | textured) & ~self.cut).view(np.uint8))
        # Resin at the tissue's edge gets two thirds of the votes, so that is not enough by itself.
        needed = np.where(self.near > bar.correlation, 0.5, 0.7)
        tissue: Mask = (votes > needed * self._sums[0]) & ~self.padded
        return tissue

    def live(self, resin_below: float) -> Mask:
        """Everything but constant squares, and resin that is plain for `REACH_PX` all around."""
        count, near = neighbourhood_sum(self._sums[:2])
        resin = (near < resin_below * count) & (count >= 8)
        if resin.any():
            resin &= ~neighbourhood_sum((self.near > STRAY_CORRELATION) & ~self.cut)
        live: Mask = ~(resin | self.empty)
        return live


def measure_squares(image: Array) -> Squares:
    """`image` is (..., H, W): parts of sections, with sides that divide by `SQUARE_PX`."""
    *lead, height, width = image.shape
    rows = image.reshape(-1, SQUARE_PX, width // SQUARE_PX, SQUARE_PX)
    bands = np.array_split(rows, min(len(rows), 1 + image.size // BAND_PX))
    measured = map(np.concatenate, zip(*map(_measure_band, bands), strict=True))
    values = *_constant_parts(rows.swapaxes(1, 2)), *measured
    return Squares(*(each.reshape(*lead, height // SQUARE_PX, -1) for each in values))


def _measure_band(rows: Array) -> tuple[Array, ...]:
    """The fields of `Squares` from `near` on, for pixels of the shape (row, 32, column, 32)."""
    real = np.result_type(rows.dtype, np.float32)
    exact = np.int16 if rows.dtype.itemsize == 1 else real
    columns = np.add(rows[:, 0::4], rows[:, 1::4], dtype=exact)
    columns += rows[:, 2::4]
    middles = columns[..., 1::4]
    sums = columns[..., 0::4] + middles + columns[..., 2::4]
    strays = np.abs(3 * middles - sums).sum(1, exact).astype(real)
    # With the squares last, all that follows runs along long, contiguous axes.
    spots = np.ascontiguousarray(sums.transpose(1, 3, 0, 2), real)
    pairs = spots[0::2] + spots[1::2]
    fours, mean = pairs[:, 0::2] + pairs[:, 1::2], pairs.mean((0, 1)) / 2
    spots -= mean
    variance = _mean_product(spots, spots)

    def correlation(lag: int) -> Array:
        down = _mean_product(spots[lag:], spots[:-lag])
        across = _mean_product(spots[:, lag:], spots[:, :-lag])
        values: Array = (down + across) / np.where(variance > 0, 2 * variance, 1)
        return values

    grain = np.einsum("...i->...", strays) / (9 * len(spots) ** 2)
    levels = mean / 9, np.sqrt(variance) / 9, grain, fours.min((0, 1)) / 36, fours.max((0, 1)) / 36
    return correlation(1), correlation(2), *levels


def _constant_parts(squares: Array) -> tuple[Mask, Mask]:
    """For squares (..., 32, 32): whether any edge is constant, and whether all pixels are."""
    constant = []
    for edge in squares[..., 0, :], squares[..., -1, :], squares[..., 0], squares[..., -1]:
        # Three pixels rule out nearly every edge in tissue, which saves looking at the others.
        same = (edge[..., 0] == edge[..., 15]) & (edge[..., 0] == edge[..., -1])
        suspects = edge[same]
        same[same] = (suspects == suspects[:, :1]).all(-1)
        constant.append(same)
    empty = np.all(constant, axis=0)
    suspects = squares[empty]
    empty[empty] = suspects.min((1, 2)) == suspects.max((1, 2))
    return np.any(constant, axis=0), empty


def _mean_product(a: Array, b: Array) -> Array:
    products: Array = np.einsum("ij...,ij...->...", a, b) / (a.shape[0] * a.shape[1])
    return products
