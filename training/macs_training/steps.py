"""Optimiser steps, taken in the way that suits the device.

A small network's step is hundreds of short operations. They are too short to share among a CPU's
cores, and shorter on a GPU than Python takes to launch them.
"""

import copy
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from macs_training.augment import augment
from macs_training.crops import Batches, Pool
from macs_training.networks import Network
from macs_training.recipe import Recipe

FEWEST_CROPS = 4
"""In one part of a batch. Batch norm takes its statistics from each part by itself."""
MAX_LOADERS = 12
WARM_UP_STEPS = 2

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
Lesson = tuple[Tensor, Tensor, Tensor]
"""Augmented grey levels, the target, and the weight of each pixel."""
Steps = Generator[int, None, None]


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
        self.network, self.recipe, self.device = network, recipe, device
        self._loss, self._mixed = loss, mixed_precision(device)
        self._anchor = [start.to(device) for start in anchor]
        self.rate = torch.zeros((), device=device)  # A CUDA graph would freeze a plain number.
        self._settings: dict[str, Any] = {"lr": self.rate, "capturable": device.type == "cuda"}
        self._optimiser = torch.optim.AdamW(
            network.parameters(), weight_decay=0.0 if anchor else 0.02, fused=True, **self._settings
        )

    def state(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "optimiser": self._optimiser.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self._optimiser.load_state_dict(state["optimiser"])
        self._optimiser.param_groups[0].update(self._settings)

    def prepare(self, crops: Tensor, generator: torch.Generator) -> Lesson:
        """Labels take the logits' order and layout, so that gradients stay channels-last."""
        target, judged = (
            F.pixel_unshuffle(part, self.network.shuffle).contiguous(
                memory_format=torch.channels_last
            )
            for part in crops[:, 1:].split(1, dim=1)
        )
        grey = augment(crops[:, :1].float(), self.recipe.augmentation, generator)
        return grey, target / 255, judged / 255

    def differentiate(self, network: Network, lesson: Lesson) -> None:
        """Set the gradients of `network`, which is our own or a twin of it."""
        grey, target, judged = lesson
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._mixed):
            logits = network.activations(grey).logits
        network.zero_grad()
        share = len(grey) / self.recipe.batch
        (share * self._loss(logits.float(), target, judged)).backward()

    @torch.no_grad()
    def update(self, twins: Sequence[Network] = ()) -> None:
        parameters, gradients = list(self.network.parameters()), _gradients(self.network)
        for twin in twins:
            torch._foreach_add_(gradients, _gradients(twin))
        if self._anchor:  # The γ term's gradient, added directly.
            drift = torch._foreach_sub([*parameters], self._anchor)
            torch._foreach_add_(gradients, drift, alpha=2 * self.recipe.gamma)
        self._optimiser.step()


def _gradients(network: Network) -> list[Tensor]:
    return [parameter.grad for parameter in network.parameters() if parameter.grad is not None]


def take_steps(learner: Learner, pools: Sequence[Pool], steps: range) -> Steps:
    """Yields each step's number once it is taken. Its crops and noise follow from that number."""
    return (_on_cpu if learner.device.type == "cpu" else _on_gpu)(learner, pools, steps)


def _on_cpu(learner: Learner, pools: Sequence[Pool], steps: range) -> Steps:
    """Each half of a batch has half of the cores."""
    recipe, threads = learner.recipe, torch.get_num_threads()
    parts = 2 if recipe.batch % 2 == 0 and recipe.batch >= 2 * FEWEST_CROPS else 1
    batches = Batches(pools, recipe.batch // parts, recipe.crop_px, recipe.seed)
    networks = [learner.network, *(_twin(learner.network) for _ in range(parts - 1))]

    def prepare(step: int, part: int) -> Lesson:
        index = step * parts + part
        return learner.prepare(
            batches[index], torch.Generator().manual_seed(hash((recipe.seed, index)))
        )

    torch.set_num_threads(max(1, threads // parts))
    try:
        with ThreadPoolExecutor(min(parts, threads)) as pool:
            lessons = [pool.submit(prepare, steps.start, part) for part in range(parts)]
            for step in steps:
                working = []
                # In turns, so that one thread is in long operations while the other needs the GIL.
                for part, network in enumerate(networks):
                    working.append(
                        pool.submit(learner.differentiate, network, lessons[part].result())
                    )
                    lessons[part] = pool.submit(prepare, step + 1, part)
                for work in working:
                    work.result()
                learner.rate.fill_(recipe.rate(step))
                learner.update(networks[1:])
                yield step
    finally:
        torch.set_num_threads(threads)


def _twin(network: Network) -> Network:
    """The same weights in the same memory, with gradients and running statistics of its own."""
    twin = copy.deepcopy(network)
    for theirs, ours in zip(twin.parameters(), network.parameters(), strict=True):
        theirs.data = ours.data
    return twin


def _on_gpu(learner: Learner, pools: Sequence[Pool], steps: range) -> Steps:
    """Other processes cut the crops. On CUDA, a step is recorded once and then replayed."""
    recipe, device = learner.recipe, learner.device
    batches = DataLoader(
        Batches(pools, recipe.batch, recipe.crop_px, recipe.seed),
        batch_size=None,
        sampler=steps,
        num_workers=min(MAX_LOADERS, torch.get_num_threads()),
        pin_memory=device.type == "cuda",
    )
    crops = torch.empty((recipe.batch, 3, *[recipe.crop_px] * 2), dtype=torch.uint8, device=device)
    generator = torch.Generator(device)

    def learn() -> None:
        learner.differentiate(learner.network, learner.prepare(crops, generator))
        learner.update()

    run = _Replayed(learn, generator) if device.type == "cuda" else learn
    for step, batch in zip(steps, batches, strict=True):
        crops.copy_(batch, non_blocking=True)
        generator.manual_seed(hash((recipe.seed, step)))
        learner.rate.fill_(recipe.rate(step))
        run()
        yield step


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
