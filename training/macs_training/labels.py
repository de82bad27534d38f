"""Labels as people have them (masks of any encoding and polarity, or neuron ids) to one form."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from macs_deploy.core.errors import require
from macs_deploy.core.types import MEMBRANE, NOT_JUDGED, Array, Bytes, Mask

MAX_MEMBRANE_SHARE = 0.6
MEMBRANE_NM = 24.0
MEMBRANE_PX = 4.0
"""The width drawn between neuron ids: in nm, or in pixels if their size is unknown."""


def decode_labels(
    labels: Sequence[Array], greys: Sequence[Bytes], width_px: float, name: str
) -> list[Bytes]:
    """255 for membrane, 0 for none and 128 for not judged.

    The encoding is settled over all images together, since one image may hold a single class.
    `greys` are normalised, so membranes are dark. `width_px` is drawn between neuron ids.
    """
    values = np.unique(np.concatenate([np.unique(label) for label in labels]))
    require(len(values) > 1, f"Every label in {name} is {values[0]}, so nothing is marked.")
    unjudged = len(values) == 3 and values.tolist() == [0, NOT_JUDGED, MEMBRANE]
    if len(values) > 2 and not unjudged and not is_blurred_mask(labels, values):
        return [membranes_from_ids(ids, width_px) * np.uint8(MEMBRANE) for ids in labels]

    middle = values[0] if len(values) == 2 else (float(values[0]) + float(values[-1])) / 2
    judged = [(a != NOT_JUDGED) if unjudged else np.ones(a.shape, bool) for a in labels]
    high = [label > middle for label in labels]
    (high_count, high_grey), (low_count, low_grey) = (
        _count_and_mean(greys, [(h == side) & j for h, j in zip(high, judged, strict=True)])
        for side in (True, False)
    )
    membrane_is_high = high_grey <= low_grey
    share = (high_count if membrane_is_high else low_count) / (high_count + low_count)
    require(
        share <= MAX_MEMBRANE_SHARE,
        f"In {name} it is unclear which value marks membrane: the darker class covers {share:.0%} "
        "of the pixels, but membrane should be both darker and rarer. Check that the masks match "
        "the images, and give --membranes dark or bright to say how the images show them.",
    )
    return [
        np.where(j, (h == membrane_is_high) * MEMBRANE, NOT_JUDGED).astype(np.uint8)
        for h, j in zip(high, judged, strict=True)
    ]


def membranes_from_ids(ids: Array, width_px: float) -> Mask:
    """Id 0, and a band of `width_px`, rounded to an even number, midway between neighbours."""
    nearest = ndimage.distance_transform_edt(ids == 0, return_distances=False, return_indices=True)
    filled, edge = ids[tuple(nearest)], np.zeros(ids.shape, bool)
    for values, marks in ((filled, edge), (filled.T, edge.T)):
        touch = values[1:] != values[:-1]
        marks[1:] |= touch
        marks[:-1] |= touch
    if edge.any():
        edge = ndimage.distance_transform_edt(~edge) <= max(round(width_px / 2) - 1, 0)
    membrane: Mask = edge | (ids == 0)
    return membrane


def is_blurred_mask(labels: Sequence[Array], values: Array) -> bool:
    """Resizing or JPEG leaves a mask with many values, nearly all of them close to its ends."""
    top = float(values[-1])
    if values[0] != 0 or top not in (1.0, 255.0):
        return False
    ends = sum(int((np.abs(label / top - 0.5) > 0.4).sum()) for label in labels)
    # Neuron ids form plateaus; a mask's in-between values differ from their neighbours'.
    between = [np.abs(label[:, 1:] / top - 0.5) <= 0.4 for label in labels]
    flat = sum(int((a[:, 1:] == a[:, :-1])[b].sum()) for a, b in zip(labels, between, strict=True))
    return ends > 0.5 * sum(a.size for a in labels) and flat < 0.7 * sum(b.sum() for b in between)


def _count_and_mean(greys: Sequence[Bytes], masks: Sequence[Mask]) -> tuple[int, float]:
    count = sum(int(mask.sum()) for mask in masks)
    total = sum(int(grey[mask].sum()) for grey, mask in zip(greys, masks, strict=True))
    return count, total / max(count, 1)
