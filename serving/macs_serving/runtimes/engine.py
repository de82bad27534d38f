"""Chooses a runtime and precision, and makes them prove themselves before a job relies on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from macs_deploy.core.errors import MacsError, explained, needs_extra, require, require_choice
from macs_deploy.core.grid import pad_to
from macs_deploy.core.model import PRECISIONS, SELF_TEST, Model
from macs_deploy.core.progress import log
from macs_deploy.core.runner import PIXELS, UNCHECKED, Runner, disagreement, on_tiles, run_image
from macs_deploy.core.threads import usable_cores
from macs_deploy.core.types import Array, Bytes
from macs_deploy.core.viewpoint import PROBE_OUTPUTS
from macs_serving.runtimes.catalogue import Backend, candidates, cost, shares_blocks
from macs_serving.runtimes.pieces import InPieces

SPOT_CHECK_WINDOWS = 8

LoadModule = Callable[[Model, Sequence[str], str], Any]
"""From a model, its outputs and a precision to the module that the `torch` runtime runs."""

_in_use: WeakValueDictionary[object, Runner] = WeakValueDictionary()
"""The volumes of a batch share one compiled graph, which goes when the last of them does."""


@dataclass(frozen=True)
class Choice:
    """What a user asks for or, with no "auto" left, what runs."""

    runtime: str = "auto"
    device: str = "auto"
    precision: str = "auto"

    def __str__(self) -> str:
        return f"{self.runtime} {self.precision} on {self.device}"

    def on_any_gpu(self) -> Self:
        """Which of a machine's GPUs runs a job does not show in its result."""
        return replace(self, device=self.device.split(":")[0])


@dataclass(frozen=True)
class Engine:
    run: Runner
    choice: Choice
    expect: Callable[[Sequence[tuple[int, int]]], None]
    """Tells the runtime the heights and widths that most images will have."""


def open_runner(graph: Path, outputs: Sequence[str], threads: int) -> Runner:
    """Any ONNX file, on the CPU and unchecked."""
    with explained(f"openvino cannot run {graph.name}"):
        runner: Runner = _adapter("openvino").Runner(graph, outputs, threads, "cpu")
    return runner


def open_probe(model: Model) -> Runner:
    """For `choose_viewpoint`. In float32 on the CPU, so that all machines choose alike."""
    choice = Choice(device="cpu", precision="float32")
    return open_engine(model, PROBE_OUTPUTS, [], choice, usable_cores(), None).run


def open_engine(
    model: Model,
    outputs: Sequence[str],
    tissue: Sequence[Bytes],
    choice: Choice,
    threads: int,
    load_module: LoadModule | None,
    volume_px: int = 0,
) -> Engine:
    """The first candidate that passes the self-test and, on `tissue`, the spot check.

    Of `outputs`, it computes those that the model has.
    """
    form = model.manifest
    outputs = [name for name in outputs if name in form.outputs]
    attempts = _attempts(model, choice, volume_px)
    # A damaged model is an error, not a reason to try the next candidate.
    graphs = {name: model.graph(name) for name in form.parity}
    expected = model.arrays(SELF_TEST)
    test = expected.pop(PIXELS)
    some = tissue[:: 1 + (len(tissue) - 1) // SPOT_CHECK_WINDOWS or 1]
    sample = [pad_to(window, form.stride_px) for window in some]

    def start(backend: Backend, device: str, precision: str, threads: int) -> Runner:
        name, graph = backend.runtime, graphs[backend.graph(precision)]
        key = model.hash, graph.name, tuple(outputs), threads, name, device
        if (runner := _in_use.get(key)) is None:
            with needs_extra(backend.extra):
                adapter = _adapter(name).Runner
                if name == "torch":
                    assert load_module  # `auto` never takes PyTorch on the CPU.
                    runner = adapter(load_module(model, outputs, precision), threads, device)
                elif name == "tensorrt":
                    runner = adapter(graph, outputs, threads, device, form)
                elif shares_blocks(form, name, precision, threads):
                    runner = adapter(graph, outputs, threads, device, streams=1)
                else:
                    runner = adapter(graph, outputs, threads, device)
            _in_use[key] = runner
        return runner

    def whole(runner: Runner) -> Runner:
        if form.tile_px:
            return on_tiles(runner, form.tile_px)
        return InPieces(runner, form.halo_px, form.stride_px)

    failures = []
    for backend, precision in attempts:
        device = backend.device if choice.device == "auto" else choice.device
        tried = Choice(backend.runtime, device, precision)
        try:
            with explained(f"Cannot run {tried}"):
                run = whole(runner := start(backend, device, precision, threads))
                errors = [disagreement(_maps(run, [test]), expected)]
                if precision != "float32" and tissue:
                    # The CPU is the reference for a GPU too, which saves building a second engine.
                    cpu = backend if device == "cpu" else candidates("openvino", "cpu", 0)[0]
                    exact = whole(start(cpu, "cpu", "float32", 1))
                    errors.append(disagreement(_maps(run, sample), _maps(exact, sample)))
            parity = form.parity[backend.graph(precision)]
            checks = {
                "the model's self-test": parity.self_test_tolerance,
                "a spot check on this volume": parity.tolerance,
            }
            for (check, tolerance), error in zip(checks.items(), errors, strict=False):
                require(
                    error <= tolerance,
                    f"{tried} fails {check}: error {error:.3g}, allowed {tolerance:.3g}.",
                )
        except MacsError as failure:
            failures.append(str(failure))
        else:
            for reason in dict.fromkeys(failures):
                log.info("Passed over: %s", reason)
            return Engine(run, tried, getattr(runner, "expect", lambda sizes: None))
    raise MacsError("\n".join(dict.fromkeys(failures)))


def _adapter(runtime: str) -> Any:
    return import_module(f"{__package__}.{runtime}")


def _attempts(model: Model, choice: Choice, volume_px: int) -> list[tuple[Backend, str]]:
    require_choice("--precision", choice.precision, ("auto", *PRECISIONS))
    backends = candidates(choice.runtime, choice.device, volume_px * cost(model.manifest))
    able = [(b, p) for b in backends for p in b.precisions if choice.precision in ("auto", p)]
    first = backends[0]
    require(
        able,
        f"{first.runtime} on {first.device} runs {' and '.join(first.precisions)}, "
        f"not {choice.precision}.",
    )
    offered = [(b, p) for b, p in able if b.graph(p) in model.manifest.parity]
    require(
        offered,
        f"{model.manifest.name} is offered in {', '.join(model.manifest.parity)} only. "
        f"To try for {choice.precision}, run: macs-deploy export {model.path} --sample VOLUME",
    )
    return offered


def _maps(runner: Runner, images: Sequence[Bytes]) -> dict[str, Array]:
    """Each output of all the images, flattened and joined."""
    results = [run_image(runner, image) for image in images]
    names = [name for name in results[0] if name not in UNCHECKED]
    return {name: np.concatenate([r[name].ravel() for r in results]) for name in names}
