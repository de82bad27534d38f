"""Optimiser steps. On CUDA, one is recorded and then replayed.

A small network's step is hundreds of kernels, each shorter than Python takes to launch it.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from macs_core.threads import ordered_map, usable_cores
from macs_training.data.augment import augment
from macs_training.data.crops import Batches, Pool
from macs_training.networks import Network
from macs_training.optimiser import Optimiser
from macs_training.recipe import Recipe
from macs_training.threads import half_of_the_cores, team_of

MAX_LOADERS = 12
MAX_FEEDERS = 4
"""Threads that prepare batches take turns at the interpreter, so more would add nothing."""
WARM_UP_STEPS = 2
WEIGHT_DECAY = 0.02

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def mixed_precision(device: torch.device) -> bool:
    """bfloat16 needs no loss scaling, but is slower than float32 wherever it is emulated."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


class Learner:
    """A network on its device, with its optimiser."""

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        device: torch.device,
        loss: Loss,
        anchor: Sequence[Tensor],
    ) -> None:
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network, self._recipe, self._device = network, recipe, device
        self._loss, self._mixed = loss, mixed_precision(device)
        self._anchor = [start.to(device) for start in anchor]
        self._optimiser = Optimiser(network, 0.0 if anchor else WEIGHT_DECAY)

    def state(self) -> dict[str, Any]:
        return {"network": self._network.state_dict(), "optimiser": self._optimiser.state}

    def restore(self, state: dict[str, Any]) -> None:
        self._network.load_state_dict(state["network"])
        for own, saved in zip(self._optimiser.state, state["optimiser"], strict=True):
            own.copy_(saved)

    def take_steps(self, pools: Sequence[Pool], steps: range) -> Iterator[int]:
        """Yields each step's number once it is taken. Its crops and noise follow from that."""
        recipe = self._recipe
        batches = Batches(pools, recipe.batch, recipe.crop_px, recipe.seed)
        return (self._on_cpu if self._device.type == "cpu" else self._on_gpu)(batches, steps)

    def _on_cpu(self, batches: Batches, steps: range) -> Iterator[int]:
        """Other threads prepare the next batches while the network learns from this one."""

        def prepare(step: int) -> tuple[Tensor, Tensor]:
            crops, generator = batches[step], torch.Generator().manual_seed(self._seed_of(step))
            return self._augmented(crops, generator), crops

        def prepare_alone(step: int) -> tuple[Tensor, Tensor]:
            torch.set_num_threads(1)  # This counts for the calling thread only.
            return prepare(step)

        # A costlier network needs every core, and its long operations make waiting matter less.
        team = half_of_the_cores() if self._network.is_light else usable_cores()
        feeders = min(usable_cores() - team, MAX_FEEDERS)
        prepared = ordered_map(prepare_alone, steps, feeders) if feeders else map(prepare, steps)
        with team_of(team):
            for step, (grey, crops) in zip(steps, prepared, strict=True):
                self._optimiser.rate.fill_(self._recipe.rate(step))
                self._learn(grey, crops)
                yield step

    def _on_gpu(self, batches: Batches, steps: range) -> Iterator[int]:
        recipe, device = self._recipe, self._device
        # Only forked loaders: a process started afresh would run the user's script again.
        forks = device.type == "cuda" and sys.platform == "linux"
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=steps,
            num_workers=min(MAX_LOADERS, usable_cores()) if forks else 0,
            multiprocessing_context="fork" if forks else None,
            generator=torch.Generator(),  # Or it would draw on the caller's random numbers.
            pin_memory=device.type == "cuda",
        )
        shape = recipe.batch, 3, recipe.crop_px, recipe.crop_px
        crops = torch.empty(shape, dtype=torch.uint8, device=device)
        generator = torch.Generator(device)

        def learn() -> None:
            self._learn(self._augmented(crops, generator), crops)

        take_step = _Replayed(learn, generator) if device.type == "cuda" else learn
        for step, batch in zip(steps, loader, strict=True):
            crops.copy_(batch, non_blocking=True)
            generator.manual_seed(self._seed_of(step))
            self._optimiser.rate.fill_(recipe.rate(step))
            take_step()
            yield step

    def _seed_of(self, step: int) -> int:
        return hash((self._recipe.seed, step))

    def _augmented(self, crops: Tensor, generator: torch.Generator) -> Tensor:
        return augment(crops[:, :1].float(), self._recipe.augmentation, generator)

    def _learn(self, grey: Tensor, crops: Tensor) -> None:
        network = self._network
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._mixed):
            logits = network.activations(grey).logits
        # The labels take the logits' order and layout, so that the gradients stay channels-last.
        target, judged = (
            F.pixel_unshuffle(part, network.shuffle).contiguous(memory_format=torch.channels_last)
            for part in crops[:, 1:].split(1, dim=1)
        )
        network.zero_grad()
        self._loss(logits.float(), target / 255, judged / 255).backward()
        for parameter, start in zip(network.parameters(), self._anchor, strict=False):
            assert parameter.grad is not None  # The γ term's gradient, added directly.
            parameter.grad.add_(parameter.detach() - start, alpha=2 * self._recipe.gamma)
        self._optimiser.step()


class _Replayed:
    """Calls `work` until the libraries have set themselves up, and then a CUDA graph of it."""

    def __init__(self, work: Callable[[], None], generator: torch.Generator) -> None:
        self._work, self._generator, self._calls = work, generator, 0
        self._stream, self._graph = torch.cuda.Stream(generator.device), torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        with torch.cuda.device(self._stream.device):
            if self._calls < WARM_UP_STEPS:
                torch.cuda.synchronize()
                with torch.cuda.stream(self._stream):
                    self._work()
                torch.cuda.synchronize()
            else:
                if self._calls == WARM_UP_STEPS:
                    self._record()
                self._graph.replay()
        self._calls += 1

    def _record(self) -> None:
        self._graph.register_generator_state(self._generator)
        # The loader's thread goes on pinning memory, which the default mode would forbid.
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._work()
