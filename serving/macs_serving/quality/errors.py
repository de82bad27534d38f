"""One model's errors on labelled patches."""

from collections.abc import Sequence
from dataclasses import dataclass

import bioimage_cpp as bic
import numpy as np
from scipy import ndimage

from macs_core.grid import resample
from macs_core.labels.evidence import Evidence
from macs_core.labels.overlap import confusion
from macs_core.models.graph import Contestant, in_each_view
from macs_core.runs.corrections import Correction, resampling_for
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import MEMBRANE, NOT_JUDGED, Array, Bytes, Mask
from macs_serving.segmentation.metrics import Contingency
from macs_serving.segmentation.patches import segment_patch

COLUMNS = ("cell_px", "splits", "merges", "hits", "marked")
"""Splits and merges are in bits × pixels. Dice is 2 hits / marked. So all add up over patches."""


@dataclass(frozen=True)
class Errors:
    """Each table has a row for each patch, with the `COLUMNS`."""

    against_labels: Array
    against_proposals: Array
    """With the proposal in place of each label that began as one; see `intervals`."""
    segments: Sequence[Array]
    """To show."""


def errors_of(contestant: Contestant, patches: Sequence[Correction]) -> Errors:
    """Whether a faint membrane parts two cells is partly luck, which a few patches cannot average
    out. So each is measured in several turned and mirrored views."""

    def measure(patch: Correction) -> tuple[Array, Array, Array]:
        resampling = resampling_for(contestant.manifest, patch.origin)
        box, shape, found = patch.box, patch.origin.volume_shape, []
        for coarse in in_each_view(contestant.predict, resample(patch.grey, resampling)):
            context = resample(np.ascontiguousarray(coarse), 1 / resampling)
            membranes, segments = segment_patch(context, box, shape, resampling)
            found.append((membranes > 127, segments))
        labels = [patch.label] if patch.began_as is None else [patch.label, _as_label(patch)]
        rows = [np.mean([_row(*view, label, patch) for view in found], axis=0) for label in labels]
        return rows[0], rows[-1], found[0][1]

    labels, proposals, segments = zip(*ordered_map(measure, patches, usable_cores()), strict=True)
    return Errors(np.array(labels), np.array(proposals), segments)


def _as_label(patch: Correction) -> Bytes:
    """The label that an annotator would have given by accepting the proposal unchanged."""
    assert patch.began_as is not None
    return np.where(patch.label == NOT_JUDGED, patch.label, patch.began_as * np.uint8(MEMBRANE))


def _row(predicted: Mask, segments: Array, label: Bytes, patch: Correction) -> Array:
    cells, judged = ndimage.label(label == 0)[0], label != NOT_JUDGED
    # What joins two pieces beyond the patch, or in an unpainted area, cannot be called a merge.
    unknown = Evidence(patch.image, resampling=patch.origin.resampling).wide(~judged)
    pieces = bic.segmentation.label(np.where(unknown, 0, segments), connectivity=1)
    count = np.count_nonzero(cells)
    splits, merges = Contingency.of(cells, pieces).vi() if count else (0, 0)
    (_, false_alarms), (misses, hits) = confusion(predicted, label, judged)
    return np.array([count, splits * count, merges * count, hits, 2 * hits + false_alarms + misses])
