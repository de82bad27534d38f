"""Pooling and resampling of images by powers of two, which keeps every grid aligned."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from macs_core.types import Array


def pad_to(image: Array, step: int) -> Array:
    """Mirror the bottom and right edges outwards until both sides divide by `step`."""
    rows, columns = -image.shape[-2] % step, -image.shape[-1] % step
    if not (rows or columns):
        return image
    return np.pad(image, [*[(0, 0)] * (image.ndim - 2), (0, rows), (0, columns)], mode="symmetric")


def stacked(images: Sequence[Array]) -> Array:
    """Like `np.stack`, but a single image is not copied."""
    return images[0][None] if len(images) == 1 else np.stack(images)


def pool_sum(array: Array, step: int) -> Array:
    """Sums over squares of `step` in the last two axes, whose lengths divide by it."""
    *lead, height, width = array.shape
    rows = array.reshape(*lead, height // step, step, width).sum(-2)
    # NumPy reduces a short last axis slowly.
    total: Array = sum((rows[..., i::step] for i in range(1, step)), rows[..., ::step])
    return total


def repeat(array: Array, times: int) -> Array:
    return array.repeat(times, -1).repeat(times, -2)


def neighbourhood_sum(image: Array) -> Array:
    """Sums over each 3 × 3 neighbourhood in the last two axes; for booleans, a dilation."""
    *lead, height, width = image.shape
    padded = np.zeros((*lead, height + 2, width + 2), image.dtype)
    padded[..., 1:-1, 1:-1] = image
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    total: Array = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    return total


def window_sum(image: Array, radius: int) -> Array:
    """Sums over the pixels within `radius` along both axes of a 2D image, with zero beyond it."""
    side = 2 * radius + 1
    real = np.result_type(image.dtype, np.int32)
    totals = np.pad(image, (radius + 1, radius)).cumsum(0, real)
    totals = (totals[side:] - totals[:-side]).cumsum(1, real)
    sums: Array = totals[:, side:] - totals[:, :-side]
    return sums


def resample(image: Array, resampling: float) -> Array:
    """Average `factor` × `factor` pixels into one; below 1, interpolate. uint8 or float32."""
    if resampling == 1:
        return image
    picture = Image.fromarray(image)
    if resampling > 1:
        return np.asarray(picture.reduce(int(resampling)))
    size = (int(picture.width / resampling), int(picture.height / resampling))
    return np.asarray(picture.resize(size, Image.Resampling.BILINEAR))


def nearest_power_of_two(ratio: float) -> float:
    return float(2.0 ** round(math.log2(ratio)))
