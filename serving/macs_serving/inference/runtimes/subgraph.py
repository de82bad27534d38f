"""The part of an ONNX graph that a job needs. A runtime computes every output that it is given."""

from collections.abc import Sequence
from pathlib import Path

import onnx


def subgraph(graph: Path, outputs: Sequence[str]) -> bytes:
    whole = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph.read_bytes()))
    inputs = [value.name for value in whole.graph.input]
    part = onnx.utils.Extractor(whole).extract_model(inputs, list(outputs))
    return bytes(part.SerializeToString())
