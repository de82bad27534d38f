"""Array aliases, and the grey scale and label values that all stages agree on."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]
Triple = tuple[int, int, int]
Tensors = dict[str, Array]
"""A graph's inputs or outputs, by name."""
PathLike = str | os.PathLike[str]

# Networks see tissue at this mean and standard deviation, with dark membranes.
GREY_MEAN = 128.0
GREY_STD = 40.0

# In proposals and labels; 0 is "not membrane".
MEMBRANE = 255
NOT_JUDGED = 128
