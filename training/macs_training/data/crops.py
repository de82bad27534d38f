"""Random training crops. A batch follows from the seed and the step, so training can resume."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from macs_core.types import GREY_MEAN, NOT_JUDGED, Array, Bytes
from macs_training.data.variety import vary

PADDING_CHANCE = 0.03
OUTSIDE = np.array([GREY_MEAN, 0, 0], np.float32)[:, None, None]
"""The grey, target and judged of what lies beyond an image."""


@dataclass(frozen=True)
class Example:
    grey: Bytes
    """A normalised image."""
    target: Bytes
    """Membrane probability, 0–255."""
    judged: Bytes
    """255 where `target` counts, else 0."""

    @classmethod
    def labelled(cls, grey: Bytes, label: Bytes) -> Self:
        return cls(grey, label, (label != NOT_JUDGED) * np.uint8(255))

    @classmethod
    def soft(cls, grey: Bytes, probability: Bytes) -> Self:
        return cls(grey, probability, np.full_like(grey, 255))


@dataclass(frozen=True)
class Pool:
    """One domain's examples. Each pool gets an equal share of the crops."""

    examples: Sequence[Example]
    zoom: tuple[float, float] = (1.0, 1.0)
    """The range of image pixels per crop pixel."""
    variety: float = 0.0
    """The share of the crops that get generated structures; see `variety`."""


class Batches(Dataset[Tensor]):
    """Batch `step` as uint8 (N, 3, side, side), with channels grey, target and judged."""

    def __init__(self, pools: Sequence[Pool], size: int, side_px: int, seed: int) -> None:
        self.pools, self.size, self.side_px, self.seed = pools, size, side_px, seed
        areas = [np.array([np.count_nonzero(e.judged) for e in pool.examples]) for pool in pools]
        self.chances = [area / area.sum() for area in areas]

    def __getitem__(self, step: int) -> Tensor:
        rng = np.random.default_rng([self.seed, step])
        first = step * self.size
        crops = [self._varied((first + i) % len(self.pools), rng) for i in range(self.size)]
        return torch.from_numpy(np.stack(crops))

    def _varied(self, index: int, rng: np.random.Generator) -> Bytes:
        crop = self._crop(index, rng)
        if rng.random() < self.pools[index].variety:
            vary(crop, lambda: self._crop(int(rng.integers(len(self.pools))), rng), rng)
        # This teaches that an aligned section's border is no membrane.
        if rng.random() < PADDING_CHANCE:
            border = np.rot90(crop.T, int(rng.integers(4)))[: rng.integers(self.side_px // 2)]
            border[:] = rng.choice([0, 255]), 0, 255
        return crop

    def _crop(self, index: int, rng: np.random.Generator) -> Bytes:
        pool, side = self.pools[index], self.side_px
        example = pool.examples[rng.choice(len(pool.examples), p=self.chances[index])]
        zoom = math.exp(rng.uniform(*np.log(pool.zoom)))
        # Half of the crops stay on the pixel grid: turning one by any other angle blurs it.
        angle = rng.uniform(0, 2 * math.pi) if rng.random() < 0.5 else rng.integers(4) * math.pi / 2
        cos, sin, mirror = zoom * math.cos(angle), zoom * math.sin(angle), rng.choice([-1, 1])
        matrix = np.array([[cos * mirror, -sin], [sin * mirror, cos]])

        reach = math.ceil((abs(cos) + abs(sin)) * side / 2)
        size = np.array(example.grey.shape[::-1])
        margin = np.minimum(int(zoom * side / 2), size // 2)
        centre = rng.integers(margin, size - margin + 1)
        left, top = corner = np.maximum(centre - reach, 0)
        window = np.s_[top : centre[1] + reach, left : centre[0] + reach]
        layers = np.stack([a[window] for a in (example.grey, example.target, example.judged)])
        return _resampled(layers, matrix, centre - corner, side)


def _resampled(layers: Bytes, matrix: Array, centre: Array, side: int) -> Bytes:
    """The square whose point (x, y), counted from its middle, lies at centre + matrix (x, y)."""
    scale = 2 / np.array(layers.shape[:0:-1])
    steps = (matrix * scale[:, None])[..., None] * (np.arange(side) - (side - 1) / 2)
    steps[:, 0] += (centre * scale - 1)[:, None]
    across, down = steps.astype(np.float32).swapaxes(0, 1)
    grid = np.stack([*(across[:, None, :] + down[:, :, None])], axis=-1)
    image = torch.from_numpy(layers - OUTSIDE)[None]
    values = F.grid_sample(image, torch.from_numpy(grid)[None], align_corners=False)[0].numpy()
    return np.asarray(values + (OUTSIDE + 0.5), np.uint8)
