"""Fine-tuning on a few corrected patches, without forgetting the rest of the volume."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from macs_core.types import Bytes
from macs_training.adaptation.distillation import STUDENT_AUGMENTATION
from macs_training.data.crops import Example, Pool
from macs_training.data.windows import window_dice
from macs_training.fit import fit
from macs_training.networks import Network
from macs_training.networks.members import Member
from macs_training.recipe import Recipe

LEARNING_RATE = 2e-3
ZOOM = (1 / 1.15, 1.15)
REPLAY_WEIGHT = 0.8
"""How much a replayed pixel counts beside a labelled one. These three were chosen on `val`."""
REPLAY_BELOW_PX = 64 * 128**2
"""With more labelled pixels than this, the labels alone cover the volume well enough."""
CHECK_SHARE = 0.4
"""Of the steps, those taken before the held-out labels are scored and then join the rest."""


def tuning_recipe(steps: int, seed: int, gamma: float) -> Recipe:
    return Recipe(
        steps,
        seed,
        learning_rate=LEARNING_RATE,
        augmentation=STUDENT_AUGMENTATION,
        gamma=gamma,
        fixed_statistics=True,
    )


def hold_out(
    older: Sequence[Example], newest: Sequence[Example]
) -> tuple[list[Example], list[Example]]:
    """A quarter of the newest labels, which the starting model has not learnt from either."""
    if len(newest) > 1:
        held = range(min(2, len(newest) - 1), len(newest), 4)
        return [*older, *(e for i, e in enumerate(newest) if i not in held)], [
            newest[i] for i in held
        ]
    (only,) = newest
    rows = np.flatnonzero(only.judged.any(1))
    below = (np.arange(len(only.judged)) >= rows[len(rows) * 3 // 4])[:, None]
    kept, checked = (replace(only, judged=only.judged * side) for side in (~below, below))
    return [*older, kept if kept.judged.any() else only], [checked]


def tune(
    network: Network,
    older: Sequence[Example],
    newest: Sequence[Example],
    unlabelled: Sequence[Bytes],
    settings: Recipe,
    device: torch.device,
) -> tuple[float, float]:
    """Train in place. Return Dice on held-out labels before, and after training on the others.

    A third of each batch replays the network's own predictions on `unlabelled` tissue. They are
    made again after the first part, so that they stop repeating what the labels have corrected.
    """
    everything = [*older, *newest]
    few = sum(np.count_nonzero(example.judged) for example in everything) < REPLAY_BELOW_PX
    anchor = [parameter.detach().clone() for parameter in network.parameters()]

    def train(labels: Sequence[Example], steps: int, seed: int) -> None:
        pools = [Pool(labels, ZOOM)] * 2 + ([_replay(network, unlabelled)] if few else [])
        fit(
            network, pools, replace(settings, steps=max(steps, 1), seed=seed), device, anchor=anchor
        )

    kept, held = hold_out(older, newest)
    before, first = window_dice(network, held), round(CHECK_SHARE * settings.steps)
    train(kept, first, settings.seed)
    after = window_dice(network, held)
    train(everything, settings.steps - first, (settings.seed + 2**31) % 2**32)
    return before, after


def _replay(network: Network, images: Sequence[Bytes]) -> Pool:
    weight = np.uint8(255 * REPLAY_WEIGHT)
    targets = ((255 * Member(network).predict(grey)).round().astype(np.uint8) for grey in images)
    return Pool(
        [Example(g, t, np.full_like(g, weight)) for g, t in zip(images, targets, strict=True)], ZOOM
    )
