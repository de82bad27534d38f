"""Pseudo-labels, and how a student sees them."""

from collections.abc import Callable, Sequence

import numpy as np

from macs_core.models.graph import in_each_view
from macs_core.progress import progress
from macs_core.threads import ordered_map
from macs_core.types import Bytes
from macs_training.data.augment import Augmentation
from macs_training.data.crops import Example
from macs_training.networks import Network
from macs_training.networks.members import Member

PSEUDO_LABEL_PX = 384
STUDENT_ZOOM = 1.25
STUDENT_VARIETY = 0.3
GENTLE_RATE = 1.5e-3
"""The learning rate of a student that starts from trained weights, so that it keeps their skill."""
ASTRAY = 1.5
"""Training has failed if it leaves a student this many times as far from its teacher as it began.
A little further is no harm: generated structures teach it what the teacher does not know."""
STUDENT_AUGMENTATION = Augmentation(blur_px=1.0, sharpen=0.7, noise=0.5, stain=0.25)
"""Milder than a source's: a student has one volume to serve."""


def window_count(steps: int) -> int:
    """The sample grows with the training budget, never with the volume."""
    return int(np.clip(steps // 24, 8, 1024))


def pseudo_label(
    teacher: Callable[[Bytes], Bytes], windows: Sequence[Bytes], threads: int
) -> list[Example]:
    """The teacher's probability, averaged over turned and mirrored views. Computed once."""

    def label(grey: Bytes) -> Example:
        mean = np.mean(list(in_each_view(teacher, grey)), axis=0)
        return Example.soft(grey, mean.round().astype(np.uint8))

    examples = []
    with progress("Pseudo-labelling", len(windows), "windows") as advance:
        for example in ordered_map(label, windows, threads):
            examples.append(example)
            advance(1)
    return examples


def distance_to_teacher(network: Network, windows: Sequence[Example]) -> float:
    """The mean absolute difference in probability."""
    member = Member(network)
    return float(np.mean([np.abs(member.predict(w.grey) - w.target / 255).mean() for w in windows]))
