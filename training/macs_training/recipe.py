"""The settings of one training run."""

import math
from dataclasses import dataclass, field

from macs_core.defaults import BATCH, SEED
from macs_core.errors import require
from macs_training.data.augment import Augmentation


@dataclass(frozen=True)
class Recipe:
    steps: int
    seed: int = SEED
    batch: int = BATCH
    crop_px: int = 128
    learning_rate: float = 4e-3
    augmentation: Augmentation = field(default_factory=Augmentation)
    gamma: float = 0.0
    """The weight of ‖θ − θ*‖², which holds the weights near an anchor θ*."""
    fixed_statistics: bool = False
    """Batch norm keeps its means and variances: a few patches would skew them."""

    def __post_init__(self) -> None:
        require(self.steps >= 1, f"--steps is {self.steps}, but must be at least 1.")
        require(self.batch >= 1, f"--batch is {self.batch}, but must be at least 1.")
        require(0 <= self.seed < 2**32, f"--seed is {self.seed}, but must be from 0 to 2³² − 1.")

    def rate(self, step: int) -> float:
        """A linear warm-up over the first twentieth, then a cosine to zero."""
        warm = min(1.0, 20 * (step + 1) / self.steps)
        return self.learning_rate * warm * (1 + math.cos(math.pi * step / self.steps)) / 2
