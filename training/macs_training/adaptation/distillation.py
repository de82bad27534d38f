"""Pseudo-labels, and how a student sees them."""

from collections.abc import Callable, Sequence

import numpy as np

from macs_core.progress import progress
from macs_core.threads import ordered_map
from macs_core.types import Bytes
from macs_training.data.augment import Augmentation
from macs_training.data.crops import Example

PSEUDO_LABEL_PX = 384
STUDENT_ZOOM = 1.25
STUDENT_AUGMENTATION = Augmentation(blur_px=1.0, sharpen=0.7, noise=0.5, stain=0.25)
"""Milder than a source's: a student has one volume to serve."""
VIEWS = ((0, False), (1, True), (2, False), (3, True))
"""Quarter turns, and whether mirrored."""


def window_count(steps: int) -> int:
    """The sample grows with the training budget, never with the volume."""
    return int(np.clip(steps // 32, 8, 1024))


def pseudo_label(
    teacher: Callable[[Bytes], Bytes], windows: Sequence[Bytes], threads: int
) -> list[Example]:
    """The teacher's probability, averaged over turned and mirrored views. Computed once."""

    def label(grey: Bytes) -> Example:
        total = np.zeros(grey.shape)
        for turns, mirrored in VIEWS:
            flip = np.s_[:: -1 if mirrored else 1]
            total += np.rot90(teacher(np.rot90(grey[flip], turns)), -turns)[flip]
        return Example.soft(grey, (total / len(VIEWS)).round().astype(np.uint8))

    examples = []
    with progress("Pseudo-labelling", len(windows), "windows") as advance:
        for example in ordered_map(label, windows, threads):
            examples.append(example)
            advance(1)
    return examples
