"""Grey levels: their statistics, and the mapping onto the networks' scale."""

import math
from typing import NamedTuple

import numpy as np

from macs_core.types import GREY_MEAN, GREY_STD, Array, Bytes, Mask

MAX_SAMPLES = 16384
"""Enough to know a mean and a standard deviation to about 1% of the latter."""
STRIP_PX = 1 << 17
"""Working on this much at a time keeps the temporary copies in the processor's cache."""


class Levels(NamedTuple):
    mean: float
    std: float
    """Negative where membranes are bright, so that normalising also inverts."""


def measure_levels(samples: Array) -> Levels:
    """Mean and standard deviation, with the outer half percents clipped against hot pixels."""
    some = samples[:: 1 + len(samples) // MAX_SAMPLES]
    values = np.sort(some.astype(np.result_type(some, np.float32))).astype(np.float64)
    tail = len(values) // 200
    values[:tail], values[len(values) - tail :] = values[tail], values[-1 - tail]
    mean, variance = moments(values)
    return Levels(mean, math.sqrt(variance) or 1.0)


def moments(values: Array) -> tuple[float, float]:
    """The mean and the variance. On a short array, NumPy's own take several times as long."""
    mean = float(values.sum()) / len(values)
    return mean, float(np.square(values - mean).sum()) / len(values)


def normalise(image: Array, levels: Levels) -> Bytes:
    grey = np.empty(image.shape, np.uint8)
    rows = 1 + STRIP_PX // image.shape[1]
    strips = [slice(top, top + rows) for top in range(0, len(image), rows)]
    if image.dtype == np.uint8 and image.shape[1] % 2 == 0 and image.strides[1] == 1:
        single = to_grey(np.arange(256), *levels).astype(np.uint16)
        # A table of all pairs of bytes maps two pixels in one look-up, which measures twice as
        # quick. `test_normalising_bytes_by_table_equals_the_formula` has the plain version.
        pairs = (single[:, None] << 8 | single).ravel()
        for strip in strips:
            pairs.take(image[strip].view(np.uint16), out=grey[strip].view(np.uint16), mode="wrap")
    else:
        for strip in strips:
            grey[strip] = to_grey(image[strip], *levels)
    return grey


def standardise(image: Array) -> Bytes:
    """Normalised by its own grey levels."""
    return normalise(image, measure_levels(image[::2, ::2].ravel()))


def to_grey(values: Array, mean: float | Array, std: float | Array) -> Bytes:
    scaled: Array = np.subtract(values, mean, dtype=np.float64)
    scaled *= GREY_STD / std
    scaled += GREY_MEAN + 0.5
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)


def byte_scaling(mean: Array, std: Array) -> tuple[Array, Array, Mask]:
    """For each pair of levels: the gain and offset with which a graph normalises bytes, and whether
    it is sure to give the very result of `to_grey`. In float32 a near tie could fall either way."""
    gain = GREY_STD / std
    offset = GREY_MEAN + 0.5 - mean * gain
    greys = (np.arange(256)[:, None] * gain + offset).clip(0.5, 255.5)
    rounding = 2 * np.finfo(np.float32).eps * (255 * np.abs(gain) + np.abs(offset))
    return gain, offset, (np.abs(greys - greys.round()) > rounding).all(0)
