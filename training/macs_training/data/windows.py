"""Bounded samples of labelled images, for validation, the Laplace fit and export."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from macs_core.box import Box
from macs_core.grid import pad_to
from macs_core.labels.overlap import confusion, overlap
from macs_core.preprocessing.sampling import GRID_PX
from macs_core.types import Bytes
from macs_training.data.crops import Example, Pool

WINDOW_PX = 256
FIT_WINDOWS = 96
PARITY_WINDOWS = 48
"""How many windows the Laplace head is fitted on, and how many a graph is checked on."""


def as_batch(grey: Bytes) -> Tensor:
    return torch.tensor(grey, dtype=torch.float32)[None, None]


def sample_windows(pools: Sequence[Pool], count: int) -> list[Example]:
    """Up to `count` evenly spread windows, shared equally by the pools, with sides of 64 n."""
    windows = []
    for pool in pools:
        places = [
            (example, box.slices[1:])
            for example in pool.examples
            for box in Box.of_image(example.grey).split((1, WINDOW_PX, WINDOW_PX))
            if example.judged[box.slices[1:]].any()
        ]
        largest = max(e.grey[where].size for e, where in places)
        places = [(e, where) for e, where in places if e.grey[where].size > largest / 2]
        picks = np.unique(np.linspace(0, len(places) - 1, max(1, count // len(pools))).astype(int))
        for e, where in (places[i] for i in picks):
            windows.append(
                Example(*(pad_to(a[where], GRID_PX) for a in (e.grey, e.target, e.judged)))
            )
    return windows


@torch.no_grad()
def window_dice(network: torch.nn.Module, windows: Sequence[Example]) -> float:
    device = next(network.parameters()).device
    logits = (network(as_batch(pad_to(window.grey, 16)).to(device)) for window in windows)
    return masks_dice([(values > 0)[0, 0].cpu().numpy() for values in logits], windows)


def masks_dice(masks: Sequence[np.ndarray], windows: Sequence[Example]) -> float:
    """Over all judged pixels. A soft target counts by its probability; masks may be padded."""
    counts = (
        confusion(mask[: len(w.target), : w.target.shape[1]], w.target, w.judged > 0)
        for mask, w in zip(masks, windows, strict=True)
    )
    return overlap(sum(counts, np.zeros((2, 2))))["dice"]
