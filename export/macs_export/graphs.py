"""Tracing a module to ONNX, and quantising the result."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import nn

from macs_core.models.graph import PIXELS
from macs_core.types import Array, Bytes
from macs_export.rewrites import for_int8

# Newer versions of either are refused by ONNX Runtime.
OPSET = 19
IR_VERSION = 10


def trace(module: nn.Module, example: Bytes) -> onnx.ModelProto:
    """A graph that takes any batch size, height and width."""
    pixels = torch.tensor(example)[None, None]
    with torch.no_grad():
        outputs = list(module.eval()(pixels))
    axes = {name: {0: "n", 2: f"{name}_height", 3: f"{name}_width"} for name in [PIXELS, *outputs]}
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The TorchScript exporter is deprecated, but takes a tenth of its successor's time.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (pixels,),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=[PIXELS],
            output_names=outputs,
            dynamic_axes=axes,
        )
    graph = onnx.load_from_string(buffer.getvalue())
    graph.ir_version = IR_VERSION
    return graph


def quantise(graph: onnx.ModelProto, calibration: Sequence[Bytes]) -> onnx.ModelProto:
    """int8 for the body of each network. Last layers and everything after them stay float32."""
    import nncf
    from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters, OverflowFix
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    graph, floats, after = for_int8(graph), [], set[str]()
    for node in graph.graph.node:
        is_head = any(name in node.name for name in ("/head", "/laplace", "/descriptor"))
        if is_head or after.intersection(node.input):
            floats.append(node.name)
            after.update(node.output)
        elif node.op_type in ("Sub", "Div", "Mul", "AveragePool"):
            floats.append(node.name)
    with redirect_stdout(io.StringIO()), _quiet_nncf():  # NNCF draws progress bars.
        quantised: onnx.ModelProto = nncf.quantize(
            graph,
            nncf.Dataset([{PIXELS: np.ascontiguousarray(g)[None, None]} for g in calibration]),
            subset_size=len(calibration),
            ignored_scope=nncf.IgnoredScope(names=floats, validate=False),
            advanced_parameters=AdvancedQuantizationParameters(
                # Without VNNI, products of 8-bit weights overflow their 16-bit sums. 7 bits cannot.
                overflow_fix=OverflowFix.ENABLE,
                # NNCF's own choice, the mean of the windows' maxima, clips on clear membranes.
                activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
            ),
        )
    return quantised


@contextmanager
def _quiet_nncf() -> Iterator[None]:
    level = (logger := logging.getLogger("nncf")).level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def symmetric(quantised: onnx.ModelProto) -> onnx.ModelProto:
    """The same int8 graph with each activation's range widened to lie evenly about zero."""

    def widened(name: str, scale: Array, zero: Array) -> tuple[Any, Any]:
        if zero.dtype == np.int8:
            return scale, zero
        return np.float32(scale * max(int(zero), 255 - int(zero)) / 127), np.int8(0)

    return _requantised(quantised, widened)


def unsigned(quantised: onnx.ModelProto) -> onnx.ModelProto:
    """Signed activations stored 128 higher, which changes no value.

    OpenVINO computes some inner layers wrongly on signed ones, such as those after a U-Net's skips.
    A network's normalised input stays signed.
    """
    inputs = {node.output[0] for node in quantised.graph.node if node.op_type == "Div"}

    def shifted(name: str, scale: Array, zero: Array) -> tuple[Any, Any]:
        shift = zero.dtype == np.int8 and name not in inputs
        return scale, np.uint8(int(zero) + 128) if shift else zero

    return _requantised(quantised, shifted)


def _requantised(
    quantised: onnx.ModelProto, change: Callable[[str, Array, Array], tuple[Any, Any]]
) -> onnx.ModelProto:
    """A copy in which `change` gives each activation its new scale and zero point."""
    graph: onnx.ModelProto = onnx.ModelProto.FromString(quantised.SerializeToString())
    old = {tensor.name: numpy_helper.to_array(tensor) for tensor in quantised.graph.initializer}
    new = {tensor.name: tensor for tensor in graph.graph.initializer}
    for activation, *names in (n.input for n in graph.graph.node if n.op_type == "QuantizeLinear"):
        scale, zero = (old[name] for name in names)
        if not zero.ndim:  # Otherwise these are weights.
            for name, value in zip(names, change(activation, scale, zero), strict=True):
                new[name].CopyFrom(numpy_helper.from_array(np.asarray(value), name))
    del graph.graph.value_info[:]
    return graph
