"""Cuts a membrane map into fragments, each of which should lie within one cell."""

from typing import Literal

import bioimage_cpp as bic
import numpy as np

from macs_core.box import Slices
from macs_core.types import Array, Bytes, Mask

Method = Literal["2d", "thick", "cubic"]
"""Separate images; sections that are much thicker than a pixel is wide; or near-cubic voxels."""

SEEDING = {2: (0.4, 0.75), 3: (0.25, 0.4)}
"""Seeds are the peaks of the distance from any membrane, at half the model's resolution. In 2D and
in 3D: the probability that counts as membrane, and the smoothing's sigma. Chosen on `val`."""
MAX_GAP = 3
"""Neurons are followed across up to this many lost sections in a row."""


def watershed(membranes: Bytes, void: Mask | None, scale: int) -> Array:
    """Fragment numbers from 1, in 2D or 3D. `scale` is the map's pixels along one of a model's.

    They are 0 in `void`, and everywhere if the map is all membrane.
    """
    height = bic.filters.gaussian_smoothing(membranes.astype(np.float32), 0.8 * scale)
    step, (level, sigma) = 2 * scale, SEEDING[height.ndim]
    coarse = tuple(slice(min(step // 2, n - 1), None, step) for n in height.shape)
    inside = height[coarse] < 255 * level
    if void is not None:
        inside &= ~void[coarse]
    # Without any membrane the distance is infinite, and the clip makes that one wide peak.
    distance = bic.distance.distance_transform(inside).clip(max=1e4)
    distance = bic.filters.gaussian_smoothing(distance, sigma)
    seeds = np.zeros(height.shape, np.uint32)
    seeds[coarse] = bic.segmentation.label(inside & (distance >= _nearby_maximum(distance)))
    fragments: Array = bic.segmentation.watershed(
        height, seeds, mask=None if void is None else ~void
    )
    return fragments


def _nearby_maximum(values: Array) -> Array:
    """`ndimage.maximum_filter(values, 3)`, in a tenth of its time."""
    for axis in range(values.ndim):
        source, values = np.moveaxis(values, axis, 0), values.copy()
        largest = np.moveaxis(values, axis, 0)
        np.maximum(largest[1:], source[:-1], out=largest[1:])
        np.maximum(largest[:-1], source[1:], out=largest[:-1])
    return values


def bridged(values: Array, void: Mask) -> tuple[Array, Mask]:
    """Fills the void from the sections just before or after it. Also returns what stays void."""
    values, void = values.copy(), void.copy()
    for direction in 1, -1:
        filled, empty, gap = values[::direction], void[::direction], np.zeros(void.shape[1:], int)
        for z in range(1, len(filled)):
            gap = (gap + 1) * empty[z]
            takes = empty[z] & ~empty[z - 1] & (gap <= MAX_GAP)
            filled[z][takes], empty[z][takes] = filled[z - 1][takes], False
    return values, void


def cut(
    membranes: Bytes, void: Mask | None, method: Method, scale: int, own: Slices
) -> tuple[Array, Bytes]:
    """The fragments of the part `own` of a stack, and its map. Both run on through lost sections.

    Some numbers may be unused.
    """
    if method == "cubic":
        if void is not None:
            membranes, void = bridged(membranes, void)
        return watershed(membranes, void, scale)[own], membranes[own]
    fragments, count = np.empty(membranes[own].shape, np.uint32), 0
    for z, section in enumerate(membranes):
        numbers = watershed(section, None if void is None else void[z], scale)[own[1:]]
        np.add(numbers, np.uint32(count), out=fragments[z])
        if not numbers.all():
            fragments[z][numbers == 0] = 0
        count += int(numbers.max())
    if method == "thick" and void is not None:
        return bridged(fragments, void[own])[0], bridged(membranes[own], void[own])[0]
    return fragments, membranes[own]
