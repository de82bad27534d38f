"""Tells tissue from padding, lost sections and empty resin, in squares of 32 px.

Padding is constant. Resin is noise, which is unrelated four pixels apart, or else faint.
Neither test changes when grey levels are scaled, shifted or inverted.
"""

from dataclasses import dataclass

import numpy as np

from macs_deploy.core.grid import neighbourhood_sum
from macs_deploy.core.types import Array, Mask

SQUARE_PX = 32
REACH_PX = 2 * SQUARE_PX
"""A square's verdict depends on pixels this far from it."""
MIN_CORRELATION = 0.2
SAMPLES = 32
BAND_PX = 1 << 23
"""Measuring this much at a time bounds the temporary arrays."""


@dataclass(frozen=True)
class Squares:
    padded: Mask
    """One of the square's edges is constant."""
    empty: Mask
    """All four are."""
    structure: Array
    """The amplitude, in grey levels, of what is not noise; 0 where that is too little to tell."""

    def __getitem__(self, index: int) -> "Squares":
        return Squares(self.padded[index], self.empty[index], self.structure[index])

    def tissue(self, floor: float) -> Mask:
        # `structure` is pooled over 3 × 3 squares and so spills into resin. This takes that back
        # wherever resin lies along a side, but not around the odd square of empty cytoplasm.
        plain = (self.structure <= floor) & ~self.padded
        tissue: Mask = ~(plain | self.padded) & (neighbourhood_sum(plain.view(np.uint8)) < 3)
        return tissue

    def live(self, floor: float) -> Mask:
        """Where predictions are kept: a square beyond the tissue, so that no membrane is cut."""
        return neighbourhood_sum(self.structure > floor) & ~self.empty


def measure_squares(image: Array) -> Squares:
    """`image` is (..., H, W): parts of sections, with sides that divide by `SQUARE_PX`."""
    *lead, height, width = image.shape
    rows = image.reshape(-1, SQUARE_PX, width // SQUARE_PX, SQUARE_PX)
    bands = np.array_split(rows, min(len(rows), 1 + image.size // BAND_PX))
    edges, covariance, variance = (
        np.concatenate(parts).reshape(*lead, height // SQUARE_PX, -1)
        for parts in zip(*map(_measure_band, bands), strict=True)
    )
    padded = edges > 0
    covariance, variance = (neighbourhood_sum(v * ~padded) for v in (covariance, variance))
    count = neighbourhood_sum((~padded).astype(variance.dtype)).clip(1) * SAMPLES
    related = covariance > MIN_CORRELATION * variance
    return Squares(padded, edges == 4, np.sqrt(covariance * related / count) / 3)


def _measure_band(rows: Array) -> tuple[Array, Array, Array]:
    """For each square of (row, 32, column, 32): constant edges, covariance and variance."""
    a, b = _centred(_runs(rows[:, 1::4]))
    edges = _constant_edges(rows.swapaxes(1, 2)).sum(0, np.uint8)
    return edges, _dot(a, b), (_dot(a, a) + _dot(b, b)) / 2


def _constant_edges(squares: Array) -> Mask:
    """(4, ...) from (..., 32, 32). Three pixels rule out nearly every edge in tissue."""
    constant = []
    for edge in squares[..., 0, :], squares[..., -1, :], squares[..., 0], squares[..., -1]:
        same = (edge[..., 0] == edge[..., 15]) & (edge[..., 0] == edge[..., -1])
        suspects = edge[same]
        same[same] = (suspects == suspects[:, :1]).all(-1)
        constant.append(same)
    return np.array(constant)


def _runs(rows: Array) -> Array:
    """Sums of two runs of three pixels, four apart, in every eight pixels.

    From (row of squares, 8, column of squares, 32) to (2, sample, row, column). With the squares
    last, everything that follows runs along long, contiguous axes.
    """
    if rows.dtype == np.uint8:  # Four pixels at once: the product sums three bytes without carries.
        words = np.ascontiguousarray(rows).view("<u4")
        sums = (words & 0x00FF00FF) * 0x00010001 >> 16
        sums += words >> 8 & 0xFF
        sums = sums.astype(np.int16)
    else:
        real = np.result_type(rows.dtype, np.float32)
        sums = np.add(rows[..., 0::4], rows[..., 1::4], dtype=real) + rows[..., 2::4]
    runs = np.moveaxis(sums.reshape(*sums.shape[:-1], 4, 2), (-1, -4, -2), (0, 1, 2))
    return np.reshape(runs, (2, SAMPLES, *runs.shape[3:]))


def _centred(values: Array) -> Array:
    """Along axis 1: less the mean, and with each end pulled in to the next value.

    That keeps a hot pixel from counting.
    """
    low, high = _second(values, np.minimum, np.maximum), _second(values, np.maximum, np.minimum)
    real = np.result_type(values.dtype, np.float32)
    centred: Array = np.minimum(np.maximum(values, low), high).astype(real, copy=False)
    centred -= centred.mean(1, keepdims=True)
    return centred


def _second(values: Array, better: np.ufunc, worse: np.ufunc) -> Array:
    """The runner-up along axis 1: the best of those that lose a match in a knock-out."""
    losers = []
    while half := values.shape[1] // 2:
        losers.append(better.reduce(worse(values[:, :half], values[:, half:]), 1, keepdims=True))
        values = better(values[:, :half], values[:, half:])
    best: Array = better.reduce(losers)
    return best


def _dot(a: Array, b: Array) -> Array:
    products: Array = np.einsum("i...,i...->...", a, b)
    return products
