"""Chooses a runtime and precision, and makes them prove themselves before a job relies on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from macs_deploy.core.errors import MacsError, explained, needs_extra, require, require_choice
from macs_deploy.core.grid import pad_to
from macs_deploy.core.model import PRECISIONS, SELF_TEST, Model
from macs_deploy.core.progress import log
from macs_deploy.core.runner import PIXELS, UNCHECKED, Runner, disagreement, on_tiles, run_image
from macs_deploy.core.types import Bytes

DEVICES = {"openvino": ("cpu",), "onnxruntime": ("cpu", "cuda")}
"""The runtimes, fastest first. A fixed order, unlike a race, lets a repeated run repeat."""
SPOT_CHECK_WINDOWS = 8

_in_use: WeakValueDictionary[object, Runner] = WeakValueDictionary()
"""The volumes of a batch share one compiled graph, which goes when the last of them does."""


@dataclass(frozen=True)
class Engine:
    run: Runner
    runtime: str
    device: str
    precision: str
    threads: int

    def __str__(self) -> str:
        return f"{self.runtime} {self.precision} on {self.device}"


def open_runner(
    graph: Path,
    outputs: Sequence[str],
    threads: int,
    runtime: str = "openvino",
    device: str = "cpu",
) -> Runner:
    key = (graph, graph.stat().st_mtime_ns, tuple(outputs), threads, runtime, device)
    if (runner := _in_use.get(key)) is None:
        with explained(f"{runtime} cannot run {graph.name} on {device}"), needs_extra(runtime):
            module = import_module(f"{__name__}.{runtime}")
            runner = _in_use[key] = module.Runner(graph, outputs, threads, device)
    return runner


def open_engine(
    model: Model,
    outputs: Sequence[str],
    tissue: Sequence[Bytes],
    *,
    runtime: str,
    device: str,
    precision: str,
    threads: int,
) -> Engine:
    """The first candidate that passes the self-test and, on `tissue`, the spot check.

    Of `outputs`, it computes those that the model has.
    """
    outputs = [name for name in outputs if name in model.manifest.outputs]
    require_choice("--runtime", runtime, ("auto", *DEVICES))
    require_choice("--precision", precision, ("auto", *PRECISIONS))
    offered = [p for p in PRECISIONS if p in model.manifest.parity]
    require(
        precision in ("auto", *offered),
        f"{model.manifest.name} is offered in {' and '.join(offered)} only. "
        f"To try for {precision}, run: macs-deploy export {model.path} --sample VOLUME",
    )
    device = "cpu" if device == "auto" else device
    runtimes = [r for r in DEVICES if runtime in ("auto", r) and device.split(":")[0] in DEVICES[r]]
    require(runtimes, f"--runtime {runtime} has no --device {device}. There are: {DEVICES}.")
    # A damaged model is an error, not a reason to try the next candidate.
    graphs = {p: model.graph(p) for p in offered}
    expected = model.arrays(SELF_TEST)
    test, tile = expected.pop(PIXELS), model.manifest.tile_px
    sample = [
        pad_to(w, model.manifest.stride_px)
        for w in tissue[:: 1 + (len(tissue) - 1) // SPOT_CHECK_WINDOWS or 1]
    ]

    failures = []
    for name in runtimes:
        for level in offered if precision == "auto" else [precision]:
            try:
                runner = on_tiles(open_runner(graphs[level], outputs, threads, name, device), tile)
                with explained(f"{name} cannot run the {level} graph"):
                    checks = {"the model's self-test": (_maps(runner, [test]), expected)}
                    if level != "float32" and tissue:
                        exact = on_tiles(
                            open_runner(graphs["float32"], outputs, 1, name, device), tile
                        )
                        checks["a spot check on this volume"] = (
                            _maps(runner, sample),
                            _maps(exact, sample),
                        )
                tolerance = model.manifest.parity[level].tolerance
                for check, (result, truth) in checks.items():
                    error = disagreement(result, truth)
                    require(
                        error <= tolerance,
                        f"{name} {level} fails {check}: error {error:.3g}, allowed {tolerance}.",
                    )
            except MacsError as failure:
                failures.append(str(failure))
            else:
                for reason in dict.fromkeys(failures):
                    log.info("Passed over: %s", reason)
                return Engine(runner, name, device, level, threads)
    raise MacsError("\n".join(dict.fromkeys(failures)))


def _maps(runner: Runner, images: Sequence[Bytes]) -> dict[str, np.ndarray]:
    """Each output of all the images, flattened and joined."""
    results = [run_image(runner, image) for image in images]
    names = [name for name in results[0] if name not in UNCHECKED]
    return {name: np.concatenate([r[name].ravel() for r in results]) for name in names}
