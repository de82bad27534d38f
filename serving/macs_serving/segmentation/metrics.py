"""How well predicted membranes match labelled ones. Pixels that were not judged never count."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage
from skimage.metrics import variation_of_information

from macs_core.box import Box
from macs_core.labels.overlap import confusion, overlap
from macs_core.types import NOT_JUDGED, Array, Bytes, Mask

PATCH_PX = 256


def threshold_vi(predicted: Mask, label: Bytes) -> float:
    """Variation of information, in bits, between the cells that the membranes enclose."""
    truth = ndimage.label(label == 0)[0]
    cells = ndimage.label(~predicted)[0]
    if cells.any():  # Predicted membrane goes to the nearest cell.
        nearest = ndimage.distance_transform_edt(
            predicted, return_distances=False, return_indices=True
        )
        cells = cells[tuple(nearest)]
    inside = truth > 0
    return (
        float(variation_of_information(truth[inside], cells[inside]).sum()) if inside.any() else 0.0
    )


def mask_vi(counts: Array) -> float:
    """The paper's VI, in nats, between two binary masks: 2 H(T, P) − H(T) − H(P)."""

    def entropy(values: Array) -> float:
        p = values[values > 0] / counts.sum()
        return float(-(p * np.log(p)).sum())

    return 2 * entropy(counts) - entropy(counts.sum(0)) - entropy(counts.sum(1))


def measure(pairs: Iterable[tuple[Mask, Bytes]]) -> dict[str, float]:
    """Overlaps over all pixels, `vi` as a mean over images, and `vi_mask` over patches."""
    patches, cells = [], []
    for predicted, label in pairs:
        cells.append(threshold_vi(predicted, label))
        for box in Box.of_image(label).split((1, PATCH_PX, PATCH_PX)):
            part = label[box.slices[1:]]
            patches.append(confusion(predicted[box.slices[1:]], part, part != NOT_JUDGED))
    masks = [mask_vi(counts) for counts in patches if counts.any()]
    return overlap(np.sum(patches, axis=0)) | {
        "vi": float(np.mean(cells)),
        "vi_mask": float(np.mean(masks)),
    }
