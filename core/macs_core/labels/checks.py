"""Refuses a label that its own image contradicts, however it was encoded."""

import numpy as np
from scipy import fft

from macs_core.errors import require
from macs_core.labels.encoding import SAY_HOW
from macs_core.labels.evidence import Evidence
from macs_core.labels.lines import THIN_PX, line_width
from macs_core.types import MEMBRANE, NOT_JUDGED, Array, Bytes

LEAST_PX = 150
"""Less membrane than this cannot be checked, and cannot do much harm."""
DENSE_SHARE = 0.25
"""A label that judges less of its patch is a few strokes, which may all contradict the model."""
LEAST_CONTRAST = 0.35
"""In `Evidence.darkness`, between membrane and the rest. In patches of 128 px, published masks have
0.6–1.8, and the masks of other patches 0 ± 0.15."""
LEAST_AGREEMENT = 0.3
"""The same in the share that is proposed: 0.4–0.9, against 0 ± 0.08."""
TRACED_SHARE = 0.7
"""Of those two, what a thin tracing needs. A hand strays from the darkest line."""
SLIP_PX = 2
"""How far a mask may lie from where it fits best, in model pixels. A tracing may slip further."""
RIVAL_LEAD = 0.3
"""A turned or shifted label must fit this much better, in contrast, to be called the right one."""
CHECKED_PX = 768
"""A larger label cannot fit by chance when it is turned or shifted, so its contrast is enough."""


def check_label(label: Bytes, evidence: Evidence) -> None:
    """A `MacsError` from here goes on from the file's name."""
    membrane, other = label == MEMBRANE, label == 0
    if membrane.sum() < LEAST_PX * evidence.resampling**2:
        return
    proposal = np.zeros_like(membrane) if evidence.proposal is None else evidence.proposal
    require(
        membrane.mean() < 0.9 or proposal.mean() > 0.6,
        f"marks {membrane.mean():.0%} of its image as membrane, which marks no membranes at all.",
    )
    if (label != NOT_JUDGED).mean() > DENSE_SHARE and other.any():
        traced = line_width(membrane, membrane | other) < THIN_PX
        _require_in_register(label, evidence, evidence.px(SLIP_PX) + SLIP_PX * traced)
        contrast, agreement = (
            v[membrane].mean() - v[other].mean() for v in (evidence.darkness, proposal)
        )
        share = TRACED_SHARE if traced else 1
        fits = contrast > share * LEAST_CONTRAST or agreement > share * LEAST_AGREEMENT
    else:
        fits = evidence.darkness[membrane].mean() > 0.1 or proposal[membrane].mean() > 0.5
    require(
        fits,
        "does not match its image: what it marks as membrane is no darker than the rest. "
        f"Check that it belongs to this image.{SAY_HOW}",
    )


def _require_in_register(label: Bytes, evidence: Evidence, slip_px: int) -> None:
    """Editors and scripts turn and shift images more often than they mistake their values."""
    if max(label.shape) > evidence.px(CHECKED_PX):
        return
    membrane, other = label == MEMBRANE, label == 0
    if min(membrane.mean(), other.mean()) < 0.04:  # One line fits many a membrane.
        return
    # Summed over the darkness, these weights give the contrast.
    weights = (membrane / membrane.sum() - other / other.sum()).astype(np.float32)
    darkness = evidence.darkness

    def contrast(moved: Array) -> float:
        return float(np.vdot(moved, darkness)) if moved.shape == darkness.shape else -np.inf

    own = contrast(weights)
    if own > 2 * LEAST_CONTRAST + RIVAL_LEAD:
        return
    turned = [np.rot90(w, n) for w in (weights, weights.T) for n in range(4)]
    bar = max(own, LEAST_CONTRAST) + RIVAL_LEAD
    require(
        max(map(contrast, turned)) < bar,
        "fits its image only when it is turned or mirrored. Save it the same way up as the image.",
    )
    reach = evidence.px(48)
    shape = [fft.next_fast_len(n + reach) for n in label.shape]
    shifted = fft.irfft2(fft.rfft2(darkness, shape) * fft.rfft2(weights, shape).conj(), shape)
    near = np.roll(shifted, (reach, reach), (0, 1))[: 2 * reach + 1, : 2 * reach + 1]
    down, right = np.subtract(np.unravel_index(near.argmax(), near.shape), reach).tolist()
    require(
        near.max() < bar or max(abs(down), abs(right)) <= slip_px,
        f"fits its image only when it is moved by {down:+d} px in y and {right:+d} px in x. "
        "Check the offset with which it was saved.",
    )
