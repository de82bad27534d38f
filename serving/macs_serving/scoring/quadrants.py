"""Reduces a graph's outputs to a few numbers for each quadrant. A patch is 2 × 2 quadrants."""

import numpy as np

from macs_core.grid import pool_sum
from macs_core.models.graph import DESCRIPTOR, DESCRIPTOR_SIZE, ENTROPY, POOL_PX, VARIANCE, score_of
from macs_core.preprocessing.tissue import SQUARE_PX
from macs_core.types import Array, Bytes
from macs_serving.inference.result import Inferred

RANKING = ("score", "entropy", "variance", "tissue")
"""`tissue` is a share of the quadrant, or −1 if the quadrant touches padding or leaves the mask."""
EXTREMES = ("darkest", "brightest", "smoothest", "roughest")
"""Minimum and maximum of the local grey level, and of the local grain."""
DESCRIPTORS = tuple(f"descriptor{i}" for i in range(DESCRIPTOR_SIZE))
CHANNELS = (*RANKING, *EXTREMES, *DESCRIPTORS)


def covered(axis: range, indices: range, step_px: int) -> Array:
    """How many pixels of each of the squares `indices` lie within `axis`."""
    edges = np.arange(indices.start, indices.stop + 1) * step_px
    return np.diff(edges.clip(axis.start, axis.stop)).astype(np.float32)


def reduce_to_quadrants(result: Inferred, quadrant_px: int) -> Array:
    """(channel, row, column) for the quadrants that the result's box touches."""
    box, step = result.box, quadrant_px // POOL_PX
    fine, whole = box.coarsen(POOL_PX), box.snap(quadrant_px).coarsen(POOL_PX)
    area = np.outer(covered(box.y, fine.y, POOL_PX), covered(box.x, fine.x, POOL_PX))

    def on_quadrants(values: Array, fill: float) -> Array:
        if fine == whole:
            return values
        grid = np.full((*values.shape[:-2], *whole.shape[1:]), fill, np.float32)
        grid[..., *fine.within(whole)[1:]] = values
        return grid

    def output(name: str, *channels: int) -> Array:
        if name not in result.outputs:
            return np.zeros((*channels, *area.shape), np.float32)
        return result.pooled(result.outputs[name], POOL_PX)

    barred = result.pooled(result.prepared.padded, SQUARE_PX) > 0
    if not isinstance(result.inside, bool):
        outside = np.zeros(box.snap(POOL_PX).shape[1:], bool)
        outside[box.within(box.snap(POOL_PX))[1:]] = ~result.inside
        barred |= pool_sum(outside, POOL_PX) > 0
    maps = [area > 0, barred, result.pooled(result.prepared.tissue, SQUARE_PX), output(ENTROPY)]
    maps += [output(VARIANCE), *output(DESCRIPTOR, DESCRIPTOR_SIZE)]
    sums = pool_sum(on_quadrants(np.array(maps, np.float32) * area, 0), step)
    _, barred, tissue, entropy, variance, *descriptor = sums / sums[0]

    signed = np.array(
        [result.pooled(m, SQUARE_PX) for m in _extremes(result.prepared.grey)], np.float32
    )
    extremes = (
        _pool_max(on_quadrants(signed, -np.inf), step) * np.array([-1, 1, -1, 1])[:, None, None]
    )
    ranking = [score_of(entropy, variance), entropy, variance, np.where(barred > 0, -1, tissue)]
    return np.array([*ranking, *extremes, *descriptor], np.float32)


def _pool_max(array: Array, step: int) -> Array:
    *lead, height, width = array.shape
    rows = array.reshape(*lead, height // step, step, width).max(-2)
    largest: Array = np.maximum.reduce([rows[..., i::step] for i in range(step)])
    return largest


def _extremes(grey: Bytes) -> list[Array]:
    """Per square, with minima negated: the range of its 8 × 8 px means, and its grain twice."""
    rows = np.ascontiguousarray(grey[2::4])
    # NumPy is slow to sum along a short axis, so this reads four 16-bit sums as one word, whose
    # product adds them up in its top 16 bits: five times as quick. `test_extremes` is its twin.
    words = np.add(rows[0::2], rows[1::2], dtype=np.uint16).view(np.uint64)
    sums = (words[:, 0::2] + words[:, 1::2]) * 0x0001000100010001 >> 48
    means = sums.astype(np.int16) + 8 >> 4
    # Pixels two apart, which leaves some grain even in an image that was enlarged.
    quads = rows.view("<u4")
    a, b = quads.astype(np.uint8), (quads >> 16).astype(np.uint8)
    grain = pool_sum((np.maximum(a, b) - np.minimum(a, b)).astype(np.float32), SQUARE_PX // 4) / 64
    return [_pool_max(-means, SQUARE_PX // 8), _pool_max(means, SQUARE_PX // 8), -grain, grain]
