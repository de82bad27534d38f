"""Fine-tuning on a few corrected patches, without forgetting the rest of the volume."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from macs_core.progress import progress
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import Bytes
from macs_training.adaptation.distillation import STUDENT_AUGMENTATION
from macs_training.adaptation.strokes import widened
from macs_training.data.crops import Example, Pool
from macs_training.fit import fit
from macs_training.networks import Network
from macs_training.networks.members import Member
from macs_training.recipe import Recipe

LEARNING_RATE = 2e-3
CROP_PX = 96
ZOOM = (1 / 1.15, 1.15)
REPLAY_WEIGHT = 0.8
"""How much a replayed pixel counts beside a labelled one."""
REPLAY_VARIETY = 0.25
KEPT_SHARE = 0.85
"""The share of the way from the old weights to the trained ones that is kept. Stopping short
averages out some of the luck of a few patches. All these were chosen on `val`."""
REPLAY_BELOW_PX = 64 * 128**2
"""With more labelled pixels than this, the labels alone cover the volume well enough."""
CHECK_SHARE = 0.4
"""Of the steps, those that are taken before the held-out labels join the rest."""


def tuning_recipe(steps: int, seed: int, gamma: float) -> Recipe:
    return Recipe(
        steps,
        seed,
        crop_px=CROP_PX,
        learning_rate=LEARNING_RATE,
        augmentation=STUDENT_AUGMENTATION,
        gamma=gamma,
        fixed_statistics=True,
    )


def hold_out(new: Sequence[int]) -> list[int]:
    """A quarter of the `new` patches, if that is two or more. One alone could show nothing."""
    held = list(new[2::4])
    return held if len(held) > 1 else []


def tune(
    network: Network,
    examples: Sequence[Example],
    held: Sequence[int],
    unlabelled: Sequence[Bytes],
    recipe: Recipe,
    device: torch.device,
) -> Network:
    """Train in place. Return a copy from halfway, which has not seen the `held` examples.

    A third of each batch replays the network's own predictions on `unlabelled` tissue. They are
    made again halfway, so that they stop repeating what the labels have corrected.
    """
    examples = [widened(example, Member(network).predict_bytes) for example in examples]
    few = sum(np.count_nonzero(example.judged) for example in examples) < REPLAY_BELOW_PX
    anchor = [parameter.detach().clone() for parameter in network.parameters()]
    first = max(round(CHECK_SHARE * recipe.steps), 1)
    second = max(recipe.steps - first, 1)

    def train(labels: Sequence[Example], steps: int, seed: int) -> None:
        pools = [Pool(labels, ZOOM)] * 2 + ([_replay(network, unlabelled)] if few else [])
        part = replace(recipe, steps=steps, seed=seed)
        fit(network, pools, part, device, anchor=anchor, advance=advance)

    with progress("Training", first + second, "steps") as advance:
        train([e for i, e in enumerate(examples) if i not in held], first, recipe.seed)
        halfway = copy.deepcopy(network)
        train(examples, second, (recipe.seed + 2**31) % 2**32)
    for parameter, start in zip(network.parameters(), anchor, strict=True):
        parameter.data.lerp_(start, 1 - KEPT_SHARE)
    return halfway


def _replay(network: Network, images: Sequence[Bytes]) -> Pool:
    weight, member = np.uint8(255 * REPLAY_WEIGHT), Member(network)
    maps = ordered_map(member.predict_bytes, images, usable_cores())
    examples = [Example(g, p, np.full_like(g, weight)) for g, p in zip(images, maps, strict=True)]
    return Pool(examples, ZOOM, REPLAY_VARIETY)
