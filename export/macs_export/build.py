"""Writes a model's graphs and self-test, keeping only the precisions that pass the parity check."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from macs_core.errors import require
from macs_core.grid import pad_to
from macs_core.models.cpu import CpuRunner
from macs_core.models.folder import SELF_TEST, write_arrays
from macs_core.models.graph import PIXELS, PROBABILITY, UNCHECKED, disagreement, on_tiles, run_image
from macs_core.models.manifest import SYMMETRIC_INT8, Manifest
from macs_core.phantom import phantom
from macs_core.preprocessing.intensity import measure_levels, normalise
from macs_core.preprocessing.sampling import GRID_PX
from macs_core.progress import log
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import Bytes, Tensors
from macs_export.foreign import splice
from macs_export.graphs import quantise, symmetric, trace, unsigned
from macs_export.parity import measure_parity, passes
from macs_export.specialise import specialise
from macs_training.data.crops import Example

SELF_TEST_SHAPE = (1, 192, 256)
MAX_SELF_TEST_ERROR = 0.2
"""The test image is unlike real tissue, so a sound int8 graph may be ten times as far off on it."""


def build_graphs(
    folder: Path,
    manifest: Manifest,
    module: nn.Module,
    precisions: Sequence[str],
    calibration: Sequence[Bytes],
    windows: Sequence[Example | Bytes],
) -> None:
    """Fills in the manifest's outputs and parity. `windows` are real tissue to check on.

    Where they have no labels, PyTorch's own probabilities stand in for the truth.
    """

    @torch.no_grad()
    def in_pytorch(inputs: Tensors) -> Tensors:
        outputs = module(**{name: torch.tensor(values) for name, values in inputs.items()})
        return {name: value.numpy() for name, value in outputs.items()}

    raw = phantom(SELF_TEST_SHAPE)[0][0]
    test = pad_to(normalise(raw, measure_levels(raw.ravel())), manifest.stride_px)
    reference = on_tiles(in_pytorch, manifest.tile_px)
    graph = trace(module, np.resize(test, manifest.tile_px or test.shape))
    splice(graph)
    manifest.outputs = [output.name for output in graph.graph.output]
    answers = run_image(reference, test)
    answers = {name: value for name, value in answers.items() if name not in UNCHECKED}
    write_arrays(folder / SELF_TEST, {PIXELS: test, **answers})

    step = math.lcm(GRID_PX, manifest.stride_px)
    greys = [pad_to(w.grey if isinstance(w, Example) else w, step) for w in windows]
    calibration = [pad_to(grey, step) for grey in calibration]
    expected = [run_image(reference, grey) for grey in greys]
    truths = [
        w if isinstance(w, Example) else Example.soft(grey, outputs[PROBABILITY])
        for w, grey, outputs in zip(windows, greys, expected, strict=True)
    ]
    graphs = {"float32": graph}
    if "float16" in precisions:
        # A corner is enough to trace, and most processors only emulate float16.
        corner = test[: 2 * manifest.stride_px, : 2 * manifest.stride_px]
        graphs["float16"] = trace(specialise(module, manifest.outputs, "float16"), corner)
    if "int8" in precisions:
        quantised = quantise(graph, calibration)
        graphs["int8"] = unsigned(quantised)
        # The CPU computes signed graphs wrongly, so it checks an unsigned copy of equal values.
        # If that passes, the signed graph replaces it.
        graphs[SYMMETRIC_INT8] = unsigned(signed := symmetric(quantised))
    for precision, built in graphs.items():
        path = folder / f"{precision}.onnx"
        path.write_bytes(built.SerializeToString())
        runner = on_tiles(CpuRunner(path, list(answers), usable_cores()), manifest.tile_px)
        results = list(ordered_map(lambda g: run_image(runner, g), greys, usable_cores()))  # noqa: B023
        parity = measure_parity(results, expected, truths, precision)
        error = disagreement(run_image(runner, test), answers)
        if precision.startswith("int8"):
            parity.self_test_error = round(min(error, MAX_SELF_TEST_ERROR), 4)
        manifest.parity.pop(precision, None)
        manifest.refused.pop(precision, None)
        # Rounding alone can reorder the patches of a model whose scores are all but equal.
        if error <= parity.self_test_tolerance and (passes(parity) or precision == "float32"):
            manifest.parity[precision] = parity
            if precision == SYMMETRIC_INT8:
                path.write_bytes(signed.SerializeToString())
            continue
        figures = (
            f"Spearman {parity.spearman:.4f}, Dice differs by {parity.dice_difference:.4f}, "
            f"self-test error {error:.3g}"
        )
        require(precision != "float32", f"The float32 graph differs from its network: {figures}.")
        log.info("%s failed the parity check (%s), so it is not offered.", precision, figures)
        manifest.refused[precision] = parity
        path.unlink()
