"""How well predicted membranes and segments match labelled ones. Unjudged pixels never count."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from macs_core.box import Box
from macs_core.labels.overlap import confusion, overlap
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import NOT_JUDGED, Array, Bytes, Mask
from macs_serving.segmentation.agglomeration import segment_image

PATCH_PX = 256
BOUNDARY_PX = 2
"""In 3D, voxels this near a true boundary in their section are left out: it is never exact."""


class Contingency(NamedTuple):
    """How many pixels each pair of a true and a found segment shares, and each side's totals."""

    shared: Array
    true: Array
    found: Array

    @classmethod
    def of(cls, truth: Array, found: Array) -> Self:
        """Pixels whose true id is 0 are left out."""
        a, b = (np.unique(ids[truth > 0], return_inverse=True)[1] for ids in (truth, found))
        shared = np.unique(a * (b.max(initial=0) + 1) + b, return_counts=True)[1]
        return cls(shared, np.bincount(a), np.bincount(b))

    def vi(self) -> tuple[float, float]:
        """The variation of information in bits: H(found | true) for splits, and the reverse."""
        both, true, found = (_entropy(counts) / math.log(2) for counts in self)
        return max(both - true, 0.0), max(both - found, 0.0)

    def rand_error(self) -> float:
        """The adapted Rand error: 1 − the F-score over pairs of pixels that share a segment."""
        both, true, found = (float(counts @ (counts - 1.0)) for counts in self)
        return 1 - 2 * both / (true + found) if true + found else 0.0


def _entropy(counts: Array) -> float:
    p = counts[counts > 0] / counts.sum()
    return float(-(p * np.log(p)).sum())


def threshold_vi(predicted: Mask, label: Bytes) -> float:
    """Variation of information between the cells that thresholded membranes enclose."""
    cells = ndimage.label(~predicted)[0]
    if cells.any():  # Predicted membrane goes to the nearest cell.
        nearest = ndimage.distance_transform_edt(
            predicted, return_distances=False, return_indices=True
        )
        cells = cells[tuple(nearest)]
    return sum(Contingency.of(ndimage.label(label == 0)[0], cells).vi())


def segment_errors(membranes: Bytes, label: Bytes, scale: int = 1) -> tuple[float, float]:
    """The splits and merges of `segment_image`, in bits."""
    return Contingency.of(ndimage.label(label == 0)[0], segment_image(membranes, scale=scale)).vi()


def mask_vi(counts: Array) -> float:
    """The paper's VI, in nats, between two binary masks: 2 H(T, P) − H(T) − H(P)."""
    return 2 * _entropy(counts) - _entropy(counts.sum(0)) - _entropy(counts.sum(1))


def measure(pairs: Iterable[tuple[Bytes, Bytes]], scale: int = 1) -> dict[str, float]:
    """From maps and labels: overlaps over all pixels, `vi_mask` over patches, and the other VIs as
    means over images."""

    def one(pair: tuple[Bytes, Bytes]) -> tuple[list[Array], list[float]]:
        membranes, label = pair
        predicted, judged = membranes > 127, label != NOT_JUDGED
        boxes = (box.slices[1:] for box in Box.of_image(label).split((1, PATCH_PX, PATCH_PX)))
        counts = [confusion(predicted[box], label[box], judged[box]) for box in boxes]
        return counts, [threshold_vi(predicted, label), *segment_errors(membranes, label, scale)]

    by_image, errors = zip(*ordered_map(one, pairs, usable_cores()), strict=True)
    patches, (vi, splits, merges) = list(chain(*by_image)), np.mean(errors, axis=0).tolist()
    return overlap(np.sum(patches, axis=0)) | {
        "vi": vi,
        "vi_mask": float(np.mean([mask_vi(counts) for counts in patches if counts.any()])),
        "vi_segments": splits + merges,
        "vi_splits": splits,
        "vi_merges": merges,
    }


def away_from_boundaries(ids: Array) -> Array:
    """3D ids, with 0 within `BOUNDARY_PX` of another id in the same section."""
    offsets = np.mgrid[-BOUNDARY_PX : BOUNDARY_PX + 1, -BOUNDARY_PX : BOUNDARY_PX + 1]
    disk, numbers = (
        (np.hypot(*offsets) <= BOUNDARY_PX)[None],
        np.unique(ids, return_inverse=True)[1],
    )
    largest, least = (
        f(numbers, footprint=disk) for f in (ndimage.maximum_filter, ndimage.minimum_filter)
    )
    return np.where(largest == least, ids, 0)


def measure_3d(segments: Array, ids: Array) -> dict[str, float]:
    table = Contingency.of(away_from_boundaries(ids), segments)
    splits, merges = table.vi()
    errors = {"vi_3d": splits + merges, "vi_3d_splits": splits, "vi_3d_merges": merges}
    return errors | {"rand_error_3d": table.rand_error()}
