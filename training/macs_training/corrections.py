"""What an annotator painted, as 255 for membrane, 0 for none and 128 for not judged."""

import numpy as np
from scipy import ndimage

from macs_deploy.core.errors import MacsError, require
from macs_deploy.core.grid import pad_to, pool_sum
from macs_deploy.core.types import MEMBRANE, NOT_JUDGED, Array, Bytes, Mask
from macs_training.labels import (
    MAX_MEMBRANE_SHARE,
    MEMBRANE_PX,
    is_blurred_mask,
    membranes_from_ids,
)

PAINT_MEMBRANE, PAINT_OTHER = 1, 2
"""The segments to paint in a tool where 0 is the empty canvas."""
SQUARE_PX = 32
NEAR_PX = 5


def decode_correction(values: Array, proposal: Mask, name: str, *, on_canvas: bool) -> Bytes:
    """`on_canvas` says that the patch is part of a label volume, which began as all zeros."""
    require(
        values.shape == proposal.shape,
        f"{name} has the shape {values.shape}, but its patch has {proposal.shape}.",
    )
    present = set(np.unique(values).tolist())
    if NOT_JUDGED in present and present <= {0, NOT_JUDGED, MEMBRANE}:
        return values.astype(np.uint8)
    if PAINT_OTHER in present and present <= {0, PAINT_MEMBRANE, PAINT_OTHER}:
        return np.select([values == 0, values == PAINT_MEMBRANE], [NOT_JUDGED, MEMBRANE]).astype(
            np.uint8
        )
    if present == {0}:  # Untouched, unless the model also saw next to nothing.
        empty = not on_canvas and proposal.mean() < 0.02
        return np.full(values.shape, 0 if empty else NOT_JUDGED, np.uint8)

    top = max(present)
    if len(present) > 2 and not is_blurred_mask([values], np.array(sorted(present))):
        require(
            values.dtype.kind in "ui" and (values[:, 1:] == values[:, :-1]).mean() > 0.7,
            f"{name} holds {len(present)} grey levels, so it is an image and not a mask.",
        )
        # Between painted neurons, 0 is membrane; further from them, it is unpainted.
        gaps = ~ndimage.binary_closing(np.pad(values != 0, NEAR_PX, "edge"), iterations=NEAR_PX)
        label = membranes_from_ids(values, MEMBRANE_PX) * np.uint8(MEMBRANE)
        label[gaps[NEAR_PX:-NEAR_PX, NEAR_PX:-NEAR_PX]] = NOT_JUDGED
        return label

    mask = values > (min(present) + top) / 2 if len(present) > 1 else values > 0
    if mask.mean() > MAX_MEMBRANE_SHARE and (mask == proposal).mean() < 0.5:
        if mask.all() and proposal.mean() >= 0.02:
            raise MacsError(f"{name} is {top} everywhere, which marks no membranes at all.")
        mask = ~mask
    label = mask * np.uint8(MEMBRANE)
    # A file of 0 and 255 is a corrected proposal, so all of it counts.
    if on_canvas or top != MEMBRANE:
        label[_unpainted(mask, proposal)] = NOT_JUDGED
    return label


def _unpainted(painted: Mask, proposal: Mask) -> Mask:
    """Where only membranes were painted, 0 is "none" in a finished patch or in a closed cell."""
    expected, got = (pool_sum(pad_to(m, SQUARE_PX), SQUARE_PX) for m in (proposal, painted))
    busy = expected > 0.1 * SQUARE_PX**2
    if not busy.any() or (got[busy] == 0).mean() < 0.1:
        return np.zeros_like(painted)
    regions, count = ndimage.label(~painted)
    missed = proposal & ~ndimage.binary_dilation(painted, iterations=NEAR_PX)
    share = ndimage.mean(missed, regions, np.arange(1, count + 1))
    open_regions: Mask = np.concatenate([[False], share > 0.02])[regions]
    return open_regions
