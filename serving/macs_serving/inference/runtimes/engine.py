"""Chooses a runtime and precision, and makes them prove themselves before a job relies on them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import import_module
from weakref import WeakValueDictionary

import numpy as np

from macs_core.defaults import AUTO
from macs_core.errors import MacsError, needs_extra, require
from macs_core.grid import pad_to
from macs_core.models.folder import SELF_TEST, Model
from macs_core.models.graph import GAIN, OFFSET, PIXELS, UNCHECKED, Runner, disagreement, on_tiles
from macs_core.progress import log
from macs_core.types import Bytes, Tensors, Triple
from macs_serving.inference.runtimes.catalogue import Backend, Choice, Request
from macs_serving.inference.runtimes.pieces import InPieces, one_by_one

SPOT_CHECK_WINDOWS = 8
UNAVAILABLE = (MacsError, ImportError, OSError, RuntimeError)
"""How a runtime's library fails on a machine that it does not suit. Anything else is a bug."""
REFERENCE = Choice("openvino", "cpu", "float32")

_in_use: WeakValueDictionary[object, Runner] = WeakValueDictionary()
"""The volumes of a batch share one compiled graph, which goes when the last of them does."""


@dataclass(frozen=True)
class Engine:
    """A model's graph on a runtime that has proved itself."""

    run: Runner
    """It takes a batch of normalised images, or of raw ones with their `SCALING`."""
    choice: Choice
    expect: Callable[[Sequence[Triple]], None]
    """Tells the runtime the number, height and width of the images in most batches."""


def open_engine(
    model: Model,
    outputs: Sequence[str],
    tissue: Sequence[Bytes],
    choice: Choice,
    threads: int,
    volume_px: int = 0,
) -> Engine:
    """The first candidate that passes the self-test and, on `tissue`, the spot check.

    Of `outputs`, it computes those that the model has.
    """
    manifest, failures = model.manifest, list[str]()
    outputs = [name for name in outputs if name in manifest.outputs]
    attempts = _attempts(model, choice, volume_px)
    for name in manifest.parity:  # A damaged model is an error, not a reason to try the next.
        model.graph(name)
    expected = model.arrays(SELF_TEST)
    test = expected.pop(PIXELS)
    some = tissue[:: 1 + (len(tissue) - 1) // SPOT_CHECK_WINDOWS or 1]
    sample = [pad_to(window, manifest.stride_px) for window in some]

    def reference(tried: Choice) -> Tensors:
        """On the CPU, for a GPU too. Where ONNX Runtime has its turn there, OpenVINO may have
        failed. PyTorch cannot trace two modules at once."""
        own = (tried.runtime, tried.device) == ("onnxruntime", "cpu")
        exact = replace(tried, precision="float32") if own else REFERENCE
        return _maps(_open(Request(model, outputs, exact, 1)).run, sample)

    for backend, precision in attempts:
        tried = Choice(
            backend.runtime, backend.device if choice.device == AUTO else choice.device, precision
        )
        parity = manifest.parity[backend.graph(precision)]
        try:
            with ThreadPoolExecutor(1) as beside:
                right = precision != "float32" and sample and beside.submit(reference, tried)
                engine = _open(Request(model, outputs, tried, threads))
            _check(engine, [test], expected, parity.self_test_tolerance, "the model's self-test")
            if right:
                _check(
                    engine, sample, right.result(), parity.tolerance, "a spot check on this volume"
                )
        except UNAVAILABLE as error:
            failures.append(
                str(error) if isinstance(error, MacsError) else f"Cannot run {tried}: {error}"
            )
        else:
            for reason in dict.fromkeys(failures):
                log.info("Passed over: %s", reason)
            return engine
    raise MacsError("\n".join(dict.fromkeys(failures)))


def _open(request: Request) -> Engine:
    manifest, choice = request.model.manifest, request.choice
    backend = choice.backends()[0]
    key = request.model.hash, tuple(request.outputs), choice, request.threads
    if (runner := _in_use.get(key)) is None:
        with needs_extra(backend.extra):
            _in_use[key] = runner = import_module(f"{__package__}.{choice.runtime}").Runner(request)
    run: Runner = (
        on_tiles(runner, manifest.tile_px)
        if manifest.tile_px
        else InPieces(runner, manifest.halo_px, manifest.stride_px)
    )
    # An imported graph may have been written for one image.
    batches = backend.batches and not any(member.foreign for member in manifest.members)

    def run_any(inputs: Tensors) -> Tensors:
        ones = np.ones((len(inputs[PIXELS]), 1, 1, 1), np.float32)
        inputs = {GAIN: ones, OFFSET: 0 * ones} | inputs
        return run(inputs) if batches else one_by_one(run, inputs)

    def expect(shapes: Sequence[Triple]) -> None:
        if hasattr(runner, "expect"):
            runner.expect([(n if batches else 1, height, width) for n, height, width in shapes])

    return Engine(run_any, choice, expect)


def _check(
    engine: Engine, images: Sequence[Bytes], right: Tensors, allowed: float, name: str
) -> None:
    error = disagreement(_maps(engine.run, images), right)
    require(
        error <= allowed, f"{engine.choice} fails {name}: error {error:.3g}, allowed {allowed:.3g}."
    )


def _attempts(model: Model, choice: Choice, volume_px: int) -> list[tuple[Backend, str]]:
    backends = choice.candidates(volume_px * model.manifest.cost)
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


def _maps(runner: Runner, images: Sequence[Bytes]) -> Tensors:
    """Each output of all the images, flattened and joined. They go in inverted, for the runtime
    to turn back, which checks its scaling too. The extra half keeps the floor off a tie."""
    ones = np.ones((1, 1, 1, 1), np.float32)
    results = [
        runner({PIXELS: ~im[None, None], GAIN: -ones, OFFSET: 255.5 * ones}) for im in images
    ]
    names = [name for name in results[0] if name not in UNCHECKED]
    return {name: np.concatenate([r[name].ravel() for r in results]) for name in names}
