"""A stored ONNX graph as a job needs it: with the `SCALING`, and with no other outputs."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from macs_core.models.graph import GAIN, OFFSET, PIXELS, SCALING


def subgraph(graph: Path, outputs: Sequence[str]) -> bytes:
    whole = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph.read_bytes()))
    part = onnx.utils.Extractor(whole).extract_model([PIXELS], list(outputs))
    _scale(part.graph)
    return bytes(part.SerializeToString())


def _scale(graph: onnx.GraphProto) -> None:
    low, high, grey = "scaling/low", "scaling/high", "scaling/Floor"
    for node in graph.node:
        node.input[:] = [grey if name == PIXELS else name for name in node.input]
    for name in SCALING:
        graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 1, 1, 1]))
    for name, value in (low, 0), (high, 255):
        graph.initializer.append(helper.make_tensor(name, TensorProto.FLOAT, [], [value]))
    steps = [helper.make_node("Cast", [PIXELS], ["scaling/Cast"], to=TensorProto.FLOAT)]
    for kind, *others in ("Mul", GAIN), ("Add", OFFSET), ("Clip", low, high), ("Floor",):
        steps.append(helper.make_node(kind, [*steps[-1].output, *others], [f"scaling/{kind}"]))
    for step in reversed(steps):
        graph.node.insert(0, step)
