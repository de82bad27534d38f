"""A model's segments on one stored patch, and colours that make two segmentations comparable."""

import numpy as np

from macs_core.box import Box
from macs_core.runs.folder import MARGIN_PX
from macs_core.types import Array, Bytes, Triple
from macs_serving.segmentation.agglomeration import segment_image


def segment_patch(
    membranes: Bytes, box: Box, volume_shape: Triple, resampling: float
) -> tuple[Bytes, Array]:
    """From the map of a patch with its margin, to the map and the segments of the patch alone.

    What lies beyond the volume is left out. It has no membranes, and would join the cells that
    reach it.
    """
    around = box.grow(MARGIN_PX)
    real = around & Box.of(volume_shape)
    known = np.ascontiguousarray(membranes[real.within(around)[1:]])
    segments = segment_image(known, scale=max(1, int(resampling)))
    return known[box.within(real)[1:]], segments[box.within(real)[1:]]


def matched(segments: Array, reference: Array) -> Array:
    """Numbered anew. A segment and the `reference` one that overlap most share their number."""
    own = np.unique(segments, return_inverse=True)[1].reshape(segments.shape)
    pairs, sizes = np.unique(
        own * (step := int(reference.max()) + 1) + reference, return_counts=True
    )
    numbers, used = step + np.arange(own.max() + 1), {0}
    for pair in pairs[np.argsort(-sizes, kind="stable")].tolist():
        ours, theirs = divmod(pair, step)
        if theirs not in used and numbers[ours] >= step:
            numbers[ours] = theirs
            used.add(theirs)
    return np.asarray(numbers[own])
