"""Makes up for how people paint, before a label is learnt."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from macs_core.labels.lines import THIN_PX, label_around, line_width
from macs_core.types import Bytes
from macs_training.data.crops import Example


def widened(example: Example, predict: Callable[[Bytes], Bytes]) -> Example:
    """A thin tracing, taken at its word, teaches lines so thin that they break. So it is widened,
    and beyond that the width is left to the model, whose map `predict` gives."""
    judged = example.judged > 0
    line = (example.target > 127) & judged
    if not 0 < (width := line_width(line, judged)) < THIN_PX:
        return example
    distance = ndimage.distance_transform_edt(~line) + (width - 1) / 2
    wide = Example.labelled(example.grey, label_around(distance, predict(example.grey)))
    return Example(wide.grey, wide.target & wide.judged, np.minimum(wide.judged, example.judged))
