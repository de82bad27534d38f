"""How well predicted membranes overlap labelled ones."""

import numpy as np

from macs_core.types import Array, Bytes, Mask


def confusion(predicted: Mask, target: Bytes, judged: Mask) -> Array:
    """Counts of judged pixels, indexed by [truth, prediction].

    `target` is 255 × the membrane probability, so a soft target counts in part for each side.
    """
    found, truth = predicted[judged], target[judged]
    hits, membrane, claimed = truth[found].sum() / 255, truth.sum() / 255, found.sum()
    return np.array(
        [[len(found) - membrane - claimed + hits, claimed - hits], [membrane - hits, hits]]
    )


def overlap(counts: Array) -> dict[str, float]:
    """Dice, IoU, precision and recall, from `confusion` or a sum of several."""
    (_, false_alarms), (misses, hits) = counts.tolist()
    ratios = {
        "dice": (2 * hits, 2 * hits + false_alarms + misses),
        "iou": (hits, hits + false_alarms + misses),
        "precision": (hits, hits + false_alarms),
        "recall": (hits, hits + misses),
    }
    perfect = float(false_alarms + misses == 0)
    return {name: part / whole if whole else perfect for name, (part, whole) in ratios.items()}
