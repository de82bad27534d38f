"""How well predicted membranes match labelled ones. Pixels that were not judged never count."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage
from skimage.metrics import variation_of_information

from macs_deploy.core.box import Box
from macs_deploy.core.types import MEMBRANE, NOT_JUDGED, Array, Bytes, Mask

PATCH_PX = 256


def confusion(predicted: Mask, label: Bytes) -> Array:
    """Pixel counts, indexed by [truth, prediction]."""
    codes = (2 * (label == MEMBRANE) + predicted)[label != NOT_JUDGED]
    return np.bincount(codes, minlength=4).reshape(2, 2)


def overlap(counts: Array) -> dict[str, float]:
    (_, false_alarms), (misses, hits) = counts.tolist()
    ratios = {
        "dice": (2 * hits, 2 * hits + false_alarms + misses),
        "iou": (hits, hits + false_alarms + misses),
        "precision": (hits, hits + false_alarms),
        "recall": (hits, hits + misses),
    }
    perfect = float(false_alarms + misses == 0)
    return {name: part / whole if whole else perfect for name, (part, whole) in ratios.items()}


def cell_vi(predicted: Mask, label: Bytes) -> float:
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
        cells.append(cell_vi(predicted, label))
        for box in Box.of_image(label).split((1, PATCH_PX, PATCH_PX)):
            patches.append(confusion(predicted[box.slices[1:]], label[box.slices[1:]]))
    masks = [mask_vi(counts) for counts in patches if counts.any()]
    return overlap(np.sum(patches, axis=0)) | {
        "vi": float(np.mean(cells)),
        "vi_mask": float(np.mean(masks)),
    }


def leep(probability: Array, is_membrane: Mask) -> float:
    """The mean of log Σ_c P(y|c) θ_c(x), with θ = (1 − p, p) and P(y|c) from the same pixels."""
    theta = np.stack([1 - probability, probability], axis=-1).astype(np.float64)
    joint = np.stack([theta[~is_membrane].sum(0), theta[is_membrane].sum(0)])
    conditional = joint / joint.sum(0).clip(1e-12)
    return float(np.log((conditional[is_membrane.astype(int)] * theta).sum(-1).clip(1e-12)).mean())
