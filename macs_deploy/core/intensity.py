"""Grey levels: their statistics, their polarity, and the mapping onto the networks' scale."""

from typing import NamedTuple

import numpy as np

from macs_deploy.core.types import GREY_MEAN, GREY_STD, Array, Bytes

MAX_SAMPLES = 16384
STRIP_PX = 1 << 17
"""Working on this much at a time keeps the temporary copies in the processor's cache."""


class Levels(NamedTuple):
    mean: float
    std: float
    """Negative where membranes are bright, so that normalising also inverts."""


def measure_levels(samples: Array) -> Levels:
    """Mean and standard deviation, with the outer half percents clipped against hot pixels."""
    values = np.sort(samples[:: 1 + len(samples) // MAX_SAMPLES].astype(np.float64))
    tail = len(values) // 200
    values = values.clip(values[tail], values[-1 - tail])
    return Levels(float(values.mean()), float(values.std()) or 1.0)


def normalise(image: Array, levels: Levels) -> Bytes:
    grey = np.empty(image.shape, np.uint8)
    rows = 1 + STRIP_PX // image.shape[1]
    strips = [slice(top, top + rows) for top in range(0, len(image), rows)]
    if image.dtype == np.uint8 and image.shape[1] % 2 == 0 and image.strides[1] == 1:
        single = _scale(np.arange(256), levels).astype(np.uint16)
        pairs = (single[:, None] << 8 | single).ravel()  # One look-up serves two pixels.
        for strip in strips:
            pairs.take(image[strip].view(np.uint16), out=grey[strip].view(np.uint16), mode="wrap")
    else:
        for strip in strips:
            grey[strip] = _scale(image[strip], levels)
    return grey


def _scale(values: Array, levels: Levels) -> Bytes:
    scaled: Array = np.subtract(values, levels.mean, dtype=np.float64)
    scaled *= GREY_STD / levels.std
    scaled += GREY_MEAN + 0.5
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)


def ridge_sign(image: Array) -> float:
    """From +1, when all thin lines are dark, to −1, when all are bright.

    The Hessian's trace gives a line's sign, and its anisotropy counts lines but not blobs:
    vesicles and mitochondria would mislead a plain skewness.
    """
    x = image.astype(np.float64)
    for _ in range(10):  # A binomial blur with a sigma of 1.6 px.
        x = x[1:] + x[:-1]
        x = x[:, 1:] + x[:, :-1]
    centre = 2 * x[2:-2, 2:-2]
    yy, xx = x[4:, 2:-2] + x[:-4, 2:-2] - centre, x[2:-2, 4:] + x[2:-2, :-4] - centre
    xy = x[3:-1, 3:-1] + x[1:-3, 1:-3] - x[3:-1, 1:-3] - x[1:-3, 3:-1]
    lines = ((xx - yy) ** 2 + 4 * xy**2) * (xx + yy)
    return float(lines.sum() / (np.abs(lines).sum() or 1.0))
