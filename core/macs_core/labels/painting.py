"""What a simulated annotator is given, and what it gives back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from macs_core.types import Bytes


class Painted(NamedTuple):
    label: Bytes
    traced_px: int = 0
    """The length of the membranes that were drawn."""
    clicks: int = 0


Paint = Callable[[Bytes, Bytes, int, np.random.Generator], Painted]
"""From the true mask, the model's map and the patch's number in its run, counted from 0."""
