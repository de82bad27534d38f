"""The part of an ONNX graph that a job needs. A runtime computes every output that it is given."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from macs_deploy.core.runner import PIXELS


def subgraph(graph: Path, outputs: Sequence[str]) -> bytes:
    whole = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph.read_bytes()))
    part = onnx.utils.Extractor(whole).extract_model([PIXELS], list(outputs))
    return bytes(part.SerializeToString())
