"""The one training loop."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from macs_core.errors import explained
from macs_core.progress import progress
from macs_core.staging import whole_file
from macs_training.data.crops import Pool
from macs_training.losses import segmentation_loss
from macs_training.networks import Network
from macs_training.recipe import Recipe
from macs_training.steps import Learner, Loss

CHECKPOINT_SECONDS = 20.0
VALIDATIONS = 10


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    with explained(f"PyTorch cannot train on --device {name}"):
        return torch.zeros(1, device=name).device


def fit(
    network: Network,
    pools: Sequence[Pool],
    recipe: Recipe,
    device: torch.device,
    *,
    loss: Loss = segmentation_loss,
    validate: Callable[[Network], float] | None = None,
    checkpoint: Path | None = None,
    anchor: Sequence[Tensor] = (),
    advance: Callable[[float], None] | None = None,
) -> float | None:
    """Train in place. With `validate`, keep the weights that it rates highest; return the rating.

    If `checkpoint` exists, training continues from it and ends as an unbroken run would have.
    A caller that shows the progress of several fits as one gives its own `advance`.
    """
    learner = Learner(network, recipe, device, loss, anchor)
    state: dict[str, Any] = {"step": 0, "best": None, "rating": None}
    if checkpoint and checkpoint.exists():
        with explained(f"Cannot continue from {checkpoint}; delete it to start again"):
            state = torch.load(checkpoint, map_location=device, weights_only=True)
            learner.restore(state)

    steps, saved = range(state["step"], recipe.steps), time.monotonic()
    network.train(not recipe.fixed_statistics)
    own = progress("Training", recipe.steps, "steps", done=steps.start)
    with nullcontext(advance) if advance else own as count:
        for step in learner.take_steps(pools, steps):
            state["step"] = done = step + 1
            if validate and (recipe.steps - done) % math.ceil(recipe.steps / VALIDATIONS) == 0:
                rating = validate(network.eval())
                if state["rating"] is None or rating >= state["rating"]:
                    state.update(rating=rating, best=copy.deepcopy(network.state_dict()))
                network.train(not recipe.fixed_statistics)
            due = time.monotonic() - saved > CHECKPOINT_SECONDS or done == recipe.steps
            if checkpoint and due:
                with whole_file(checkpoint) as draft, draft.open("wb") as file:
                    torch.save(state | learner.state(), file)
                saved = time.monotonic()
            count(1)

    if state["best"]:
        network.load_state_dict(state["best"])
    network.cpu().eval()
    best: float | None = state["rating"]
    return best
