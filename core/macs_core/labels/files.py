"""The values of a saved label."""

from pathlib import Path

import numpy as np

from macs_core.errors import require
from macs_core.types import Array
from macs_core.volumes import open_volume
from macs_core.volumes.volume import colour_channels


def read_label_image(path: Path) -> Array:
    """(y, x) or (y, x, channel), as stored and not as a palette or look-up table shows them."""
    stored, shown = (open_volume(path, stored=mode) for mode in (True, False))
    require(
        stored.shape[0] == 1, f"{path} holds {stored.shape[0]} images. Save one, as a flat image."
    )
    values: Array = stored.read_channels(stored.box)[0]
    if values.ndim == 3:
        return values
    # An editor that saves a mask as "indexed colour" numbers its greys in any order, so there the
    # palette is the only record of the values. Classes 0, 1 and 2 are told by their black 0.
    seen: Array = shown.read_channels(shown.box)[0]
    colours, count = colour_channels(np.atleast_3d(seen)), len(np.unique(values))
    grey = colours[..., 0]
    if (colours == colours[..., :1]).all() and np.ptp(grey.astype(float)) > 127:
        numbered = values.max() < 2 * count and (count > 3 or grey[values == 0].any())
        if numbered or (count > 3 and not _same_order(values, grey)):
            return seen
    return values


def _same_order(a: Array, b: Array) -> bool:
    """Does one rise, or fall, steadily with the other?"""
    steps = np.diff(b.ravel()[np.unique(a, return_index=True)[1]].astype(float))
    return bool(not (steps < 0).any() or not (steps > 0).any())
