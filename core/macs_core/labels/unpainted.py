"""Finds the parts of a label that were never painted, where its values cannot say so.

On a canvas, 0 is "not membrane" in a cell that the annotator has outlined, and nothing at all
further on. An unpainted area is wide, holds proposed membranes, and has painted ones ending in it.
"""

import numpy as np
from scipy import ndimage

from macs_core.labels.evidence import NEAR_PX, Evidence, grown
from macs_core.types import Array, Mask

STRAY_SHARE = 0.01
"""A cell in which less than this is proposed, and not painted, is taken to be finished."""
LOOSE_END_PX = 60
"""Of the regions of finished masks, 99% have fewer pixels of loose ends than this."""
BORDER_SHARE = 0.45
"""Of the regions of finished masks, 98% take up less of the patch's border."""


def outlined(canvas: Mask, membrane: Mask, evidence: Evidence) -> Mask:
    """The parts of an empty `canvas` that count as "not membrane", given the painted `membrane`."""
    regions, count = ndimage.label(canvas)
    missed = evidence.missed(membrane)
    doubtful = _unfinished(regions, count, membrane, evidence)
    if not _model_sees(membrane, evidence):
        # It would not see unpainted membranes either. So only cells closed on all sides count.
        doubtful[_border(regions)] = True
    unexplained = _share(missed, regions, count) > 2 * STRAY_SHARE
    doubtful |= unexplained & (_fractions(_border(regions), count) > BORDER_SHARE / 2)
    if doubtful[1:].any() or missed.sum() > membrane.sum() / 2:
        doubtful |= unexplained
    counted: Mask = canvas & ~doubtful[regions] & membrane.any()
    return counted


def abandoned(other: Mask, membrane: Mask, evidence: Evidence) -> Mask:
    """The parts of a mask's "not membrane" at which the annotator has evidently stopped."""
    if evidence.proposal is not None and is_edited_proposal(membrane, evidence.proposal):
        return np.zeros_like(other)
    regions, count = ndimage.label(other)
    unfinished: Mask = _unfinished(regions, count, membrane, evidence)[regions]
    return other & unfinished


def unlike_membrane(membrane: Mask, evidence: Evidence) -> Mask:
    """Where membranes are black, so is an unpainted area. It is wide, and no darker than usual."""
    wide = evidence.wide(membrane)
    if not wide.any():
        return wide
    regions, count = ndimage.label(wide)
    lines = evidence.grey[membrane & ~wide]
    limit = lines.mean() + 0.3 * lines.std() if len(lines) else 0
    bright = _share(evidence.grey, regions, count) > limit
    if evidence.proposal is not None:
        bright &= _share(evidence.proposal, regions, count) < 0.6
    unlike: Mask = grown(wide & bright[regions], evidence.px(2)) & membrane
    return unlike


def _unfinished(regions: Array, count: int, membrane: Mask, evidence: Evidence) -> Mask:
    """For each region: has it swallowed cells that were never outlined?"""
    proposed = _share(evidence.missed(membrane), regions, count) > STRAY_SHARE
    area, border = _fractions(regions, count), _fractions(_border(regions), count)
    unfinished: Mask = proposed & (border > BORDER_SHARE)
    for region in np.flatnonzero(~unfinished & (area > 0.1) & (border > 0.1)):
        # A finished membrane parts two cells. A loose end has the same region on both sides.
        radius = evidence.px(NEAR_PX - 1)
        around = grown(regions == region, radius)
        loose = membrane & ndimage.minimum_filter(around, 2 * radius + 3, mode="constant")
        unfinished[region] = loose.sum() > LOOSE_END_PX * evidence.resampling**2 * (
            2 - proposed[region]
        )
    unfinished[0] = False
    return unfinished


def _border(regions: Array) -> Array:
    return np.concatenate([regions[[0, -1]].ravel(), regions[:, [0, -1]].ravel()])


def _fractions(regions: Array, count: int) -> Array:
    """How much of these pixels each region takes up."""
    return np.bincount(regions.ravel(), minlength=count + 1) / regions.size


def is_edited_proposal(membrane: Mask, proposal: Mask) -> bool:
    """If a mask keeps the proposal's very edges, whatever it lacks was erased on purpose."""
    ours, theirs = (m[:, 1:] != m[:, :-1] for m in (membrane, proposal))
    return bool(ours.any() and theirs[ours].mean() > 0.75)


def _model_sees(membrane: Mask, evidence: Evidence) -> bool:
    if evidence.proposal is None or not membrane.any():
        return False
    return bool(grown(evidence.proposal, evidence.px(NEAR_PX))[membrane].mean() > 0.6)


def _share(values: Array, regions: Array, count: int) -> Array:
    """The mean of `values` in each region, with the rest of the image at position 0."""
    sums, sizes = (np.bincount(regions.ravel(), w, count + 1) for w in (values.ravel(), None))
    means: Array = sums / np.maximum(sizes, 1)
    return means
