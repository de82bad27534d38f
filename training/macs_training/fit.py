"""The one training loop."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from macs_deploy.core.errors import explained, require
from macs_deploy.core.progress import progress
from macs_training.augment import Augmentation, augment
from macs_training.crops import Batches, Pool
from macs_training.losses import segmentation_loss
from macs_training.networks import Network

CHECKPOINT_SECONDS = 20.0
VALIDATIONS = 10


@dataclass(frozen=True)
class Recipe:
    steps: int
    seed: int = 0
    batch: int = 8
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


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    with explained(f"PyTorch cannot train on --device {name}"):
        return torch.zeros(1, device=name).device


def _mixed_precision(device: torch.device) -> bool:
    """bfloat16 needs no loss scaling, but is slower than float32 wherever it is emulated."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def fit(
    network: Network,
    pools: Sequence[Pool],
    recipe: Recipe,
    device: torch.device,
    *,
    loss: Callable[[Tensor, Tensor, Tensor], Tensor] = segmentation_loss,
    validate: Callable[[Network], float] | None = None,
    checkpoint: Path | None = None,
    anchor: Sequence[Tensor] = (),
) -> float | None:
    """Train in place. With `validate`, keep the weights that it rates highest; return the rating.

    If `checkpoint` exists, training continues from it and ends as an unbroken run would have.
    """
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(
        network.parameters(), weight_decay=0.0 if anchor else 0.02, fused=True
    )
    state: dict[str, Any] = {"step": 0, "best": None, "rating": None}
    if checkpoint and checkpoint.exists():
        with explained(f"Cannot continue from {checkpoint}; delete it to start again"):
            state = torch.load(checkpoint, map_location=device, weights_only=True)
            network.load_state_dict(state["network"])
            optimiser.load_state_dict(state["optimiser"])

    steps = range(state["step"], recipe.steps)
    batches = DataLoader(
        Batches(pools, recipe.batch, recipe.crop_px, recipe.seed),
        batch_size=None,
        sampler=steps,
        num_workers=0 if device.type == "cpu" else min(8, torch.get_num_threads()),
        pin_memory=device.type == "cuda",
    )
    generator, anchor = torch.Generator(device), [start.to(device) for start in anchor]
    mixed, saved = _mixed_precision(device), time.monotonic()
    network.train(not recipe.fixed_statistics)
    with progress("Training", recipe.steps, "steps", done=steps.start) as advance:
        for step, batch in zip(steps, batches, strict=True):
            grey, target, judged = batch.to(device, non_blocking=True).contiguous().split(1, dim=1)
            generator.manual_seed(hash((recipe.seed, step)))
            grey = augment(grey.float(), recipe.augmentation, generator)
            with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
                logits = network(grey)
            optimiser.zero_grad()
            loss(logits.float(), target / 255, judged / 255).backward()
            for parameter, start in zip(network.parameters(), anchor, strict=False):
                assert parameter.grad is not None  # The γ term's gradient, added directly.
                parameter.grad.add_(parameter.detach() - start, alpha=2 * recipe.gamma)
            optimiser.param_groups[0]["lr"] = recipe.rate(step)
            optimiser.step()

            state["step"] = done = step + 1
            if validate and (recipe.steps - done) % math.ceil(recipe.steps / VALIDATIONS) == 0:
                rating = validate(network.eval())
                if state["rating"] is None or rating >= state["rating"]:
                    state.update(rating=rating, best=copy.deepcopy(network.state_dict()))
                network.train(not recipe.fixed_statistics)
            due = time.monotonic() - saved > CHECKPOINT_SECONDS or done == recipe.steps
            if checkpoint and due:
                state.update(network=network.state_dict(), optimiser=optimiser.state_dict())
                _save(state, checkpoint)
                saved = time.monotonic()
            advance(1)

    if state["best"]:
        network.load_state_dict(state["best"])
    network.cpu().eval()
    best: float | None = state["rating"]
    return best


def _save(state: dict[str, Any], path: Path) -> None:
    draft = path.with_suffix(".draft")
    with explained(f"Cannot write {path}"), draft.open("wb") as file:
        torch.save(state, file)
    draft.replace(path)
