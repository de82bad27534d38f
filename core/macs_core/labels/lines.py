"""Labels from lines that say where membranes run, and not how wide they are."""

import numpy as np
from scipy import ndimage

from macs_core.labels.encoding import as_label
from macs_core.types import Array, Bytes, Mask

THIN_PX = 3.5
"""A label with narrower lines is a tracing. Published masks measure 3.8–7.7 px,
and a 3 px brush 2.8 px."""
LINE_PX = 5
DOUBT_PX = 7
DOUBTFUL = 0.3
"""Within `DOUBT_PX` of a line, what the model gives more than this probability is not judged."""


def label_around(distance_px: Array, membranes: Bytes) -> Bytes:
    """From each pixel's distance to the middle of a line, in model pixels, and the model's map."""
    line = distance_px <= LINE_PX / 2
    # A ragged line can leave a lone pixel open, which would count as a cell.
    line |= ndimage.minimum_filter(line, footprint=[[0, 1, 0], [1, 0, 1], [0, 1, 0]])
    return as_label(line, ~line & ~((distance_px <= DOUBT_PX) & (membranes > 255 * DOUBTFUL)))


def line_width(membrane: Mask, judged: Mask) -> float:
    """Twice the area over the outline's length; 0 if there is no outline."""
    steps = sum(
        np.count_nonzero((m[1:] != m[:-1]) & j[1:] & j[:-1])
        for m, j in ((membrane, judged), (membrane.T, judged.T))
    )
    # A line at a random angle crosses 4/π pixel edges for each pixel of its length.
    return float(2 * np.count_nonzero(membrane & judged) / (steps * np.pi / 4)) if steps else 0.0
