"""Pooling and resampling of images by powers of two, which keeps every grid aligned."""

import math

import numpy as np
from PIL import Image

from macs_deploy.core.box import round_up
from macs_deploy.core.types import Array


def pad_to(image: Array, step: int) -> Array:
    """Mirror the bottom and right edges outwards until both sides divide by `step`."""
    extra = [(0, round_up(n, step) - n) for n in image.shape[-2:]]
    extra = [(0, 0)] * (image.ndim - 2) + extra
    return np.pad(image, extra, mode="symmetric") if any(after for _, after in extra) else image


def pool_sum(array: Array, step: int) -> Array:
    """Sums over squares of `step` in the last two axes, whose lengths divide by it."""
    *lead, height, width = array.shape
    rows = array.reshape(*lead, height // step, step, width).sum(-2)
    total: Array = rows.reshape(*lead, height // step, width // step, step).sum(-1)
    return total


def repeat(array: Array, times: int) -> Array:
    return array.repeat(times, -1).repeat(times, -2)


def neighbourhood_sum(image: Array) -> Array:
    """Sums over each 3 × 3 neighbourhood; for booleans, a dilation."""
    padded = np.zeros((image.shape[0] + 2, image.shape[1] + 2), image.dtype)
    padded[1:-1, 1:-1] = image
    rows = padded[:-2] + padded[1:-1] + padded[2:]
    total: Array = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
    return total


def shrink(image: Array, factor: float) -> Array:
    """Average `factor` × `factor` pixels into one; below 1, interpolate. uint8 or float32."""
    if factor == 1:
        return image
    picture = Image.fromarray(image)
    if factor > 1:
        return np.asarray(picture.reduce(int(factor)))
    size = (int(picture.width / factor), int(picture.height / factor))
    return np.asarray(picture.resize(size, Image.Resampling.BILINEAR))


def nearest_power_of_two(ratio: float) -> float:
    return float(2.0 ** round(math.log2(ratio)))
