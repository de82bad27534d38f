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


@dataclass(frozen=True)
class Squares:
    padded: Mask
    """One of the square's edges is constant."""
    empty: Mask
    """All four are."""
    structure: Array
    """The amplitude, in grey levels, of what is not noise; 0 where that is too little to tell."""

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
    """`image` is a section or part of one, with sides that divide by `SQUARE_PX`."""
    rows, columns = (n // SQUARE_PX for n in image.shape)
    squares = image.reshape(rows, SQUARE_PX, columns, SQUARE_PX).swapaxes(1, 2)
    edges = np.stack([squares[:, :, 0], squares[:, :, -1], squares[..., 0], squares[..., -1]])
    constant = (edges == edges[..., :1]).all(-1)
    padded = constant.any(0)

    # Two runs of three pixels, four apart, in every eight pixels of every fourth row.
    sample = squares[:, :, 1::4]
    real = np.result_type(image.dtype, np.float32)
    a, b = (
        np.add(sample[..., i::8], sample[..., i + 1 :: 8], dtype=real) + sample[..., i + 2 :: 8]
        for i in (0, 4)
    )
    a, b = (_centred(v.reshape(rows, columns, -1)) for v in (a, b))
    covariance = neighbourhood_sum(np.vecdot(a, b) * ~padded)
    variance = neighbourhood_sum((np.vecdot(a, a) + np.vecdot(b, b)) / 2 * ~padded)
    count = neighbourhood_sum((~padded).astype(real)).clip(1) * a.shape[-1]
    related = covariance > MIN_CORRELATION * variance
    return Squares(padded, constant.all(0), np.sqrt(covariance * related / count) / 3)


def _centred(values: Array) -> Array:
    """Less their mean, and with each end pulled in to the next value, against hot pixels."""
    ordered = np.sort(values)
    values = values.clip(ordered[..., 1:2], ordered[..., -2:-1])
    values -= values.mean(-1, keepdims=True)
    return values
