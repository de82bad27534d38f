"""Brings an ONNX file from any framework into one form, and measures what it does not state."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, inliner, shape_inference, version_converter

from macs_core.box import round_up
from macs_core.errors import MacsError, explained, require
from macs_core.grid import nearest_power_of_two
from macs_core.models.cpu import CpuRunner
from macs_core.models.graph import FEATURES, PIXELS, Runner
from macs_core.types import Array
from macs_export.foreign import PREDICTION
from macs_export.graphs import IR_VERSION, OPSET

PROBE_PX = 256
STRIP = (128, 1024)
MAX_HALO_PX = 384
_RESHAPES = {
    "Identity",
    "Transpose",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Cast",
    "Slice",
    "Gather",
    "Resize",
}


@dataclass(frozen=True)
class Graph:
    """The file at `path` maps float (N, C, H, W) to `prediction` and `features`, channels first."""

    path: Path
    run: Runner
    channels: int
    size: tuple[int, int]
    """The input size that the file states, or else the one that it was probed with."""
    stride_px: int
    squashed: bool
    """It ends in a sigmoid or softmax."""

    def predict(self, image: Array) -> Array:
        """(H, W, C) to (K, h, w)."""
        x = np.broadcast_to(image, (*image.shape[:2], self.channels)).transpose(2, 0, 1)
        prediction: Array = self.run({PIXELS: np.ascontiguousarray(x, np.float32)[None]})[
            PREDICTION
        ][0]
        return prediction


def external_files(file: Path) -> list[Path]:
    """Those in which a large graph keeps its weights, as far as they exist."""
    with explained(f"Cannot import {file} as ONNX"):
        tensors = onnx.load(file, load_external_data=False).graph.initializer
    names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return list(filter(Path.is_file, (file.parent / name for name in names)))


def standardise(file: Path, out: Path) -> Graph:
    with explained(f"Cannot import {file} as ONNX"):
        model = inliner.inline_local_functions(onnx.load(file))
        foreign = {node.domain for node in model.graph.node} - {"", "ai.onnx"}
        require(not foreign, f"{file} uses operators outside standard ONNX: {sorted(foreign)}.")
        model = compose.add_prefix(version_converter.convert_version(model, OPSET), "in/")
        graph, model.ir_version = model.graph, IR_VERSION
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in weights]
        require(len(inputs) == 1, f"{file} has {len(inputs)} inputs; a 2D network has one.")
        source, result = copy.deepcopy(inputs[0]), graph.output[0].name
        kind, dims = (
            source.type.tensor_type.elem_type,
            [d.dim_value for d in source.type.tensor_type.shape.dim],
        )
        require(len(dims) == 4, f"{file} takes {len(dims)} axes; a 2D network takes 4.")
        last = dims[3] in (1, 3) and dims[1] not in (1, 3)
        _, channels, height, width = [dims[i] for i in (0, 3, 1, 2)] if last else dims
        channels, size = (
            max(channels, 1),
            (height if height > 0 else PROBE_PX, width if width > 0 else PROBE_PX),
        )
        require(
            channels in (1, 3), f"{file} takes {channels} channels; grey or RGB can be imported."
        )

        head = [
            helper.make_node(
                "Transpose", [PIXELS], ["ordered"], perm=[0, 2, 3, 1] if last else [0, 1, 2, 3]
            ),
            helper.make_node("Cast", ["ordered"], [source.name], to=kind),
        ]
        nodes = head + [copy.deepcopy(node) for node in graph.node]
        del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:]
        graph.node.extend(nodes)
        graph.input.append(
            helper.make_tensor_value_info(PIXELS, TensorProto.FLOAT, [1, channels, *size])
        )
        inferred = shape_inference.infer_shapes(model, data_prop=True).graph.value_info
        shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in inferred}
        deepest = _deepest(graph, shapes)
        require(deepest, f"{file} has no 2D convolution.")

        def finish(axes: list[int] | None, rank: int = 4) -> Runner:
            whole = copy.deepcopy(model)
            whole.graph.input[0].CopyFrom(
                helper.make_tensor_value_info(PIXELS, TensorProto.FLOAT, ["n", channels, "h", "w"])
            )
            tail = [helper.make_node("Cast", [deepest], [FEATURES], to=TensorProto.FLOAT)]
            tail += _channels_first(result, axes, rank)
            whole.graph.node.extend(tail)
            for name in (PREDICTION, FEATURES):
                whole.graph.output.append(
                    helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
                )
            for number, node in enumerate(whole.graph.node):
                node.name = f"node{number}"
            path = out if axes else out.with_suffix(".probe")
            onnx.save(whole, path)
            return CpuRunner(path, [PREDICTION, FEATURES], 1)

        probe = finish(None)({PIXELS: np.zeros((1, channels, *size), np.float32)})
        shape = probe[PREDICTION].shape
        require(
            len(shape) in (3, 4) and sorted(shape)[-2] >= 16,
            f"{file} gives the shape {shape}, which is no map of the image.",
        )
        run = finish(
            [0, 3, 1, 2] if len(shape) == 4 and shape[3] < shape[1] else [0, 1, 2, 3], len(shape)
        )
        stride = int(nearest_power_of_two(size[0] / probe[FEATURES].shape[2]))
        return Graph(out, run, channels, size, max(16, stride), _ends_squashed(graph, result))


def _channels_first(name: str, axes: list[int] | None, rank: int) -> list[onnx.NodeProto]:
    nodes = []
    if rank == 3:
        nodes.append(helper.make_node("Constant", [], ["one"], value_ints=[1]))
        nodes.append(helper.make_node("Unsqueeze", [name, "one"], [name := "widened"]))
    if axes:
        nodes.append(helper.make_node("Transpose", [name], [name := "turned"], perm=axes))
    return [*nodes, helper.make_node("Cast", [name], [PREDICTION], to=TensorProto.FLOAT)]


def _deepest(graph: onnx.GraphProto, shapes: dict[str, list[int]]) -> str:
    """Of the convolutions of lowest resolution, short of global pooling, the widest and last."""
    outputs = [node.output[0] for node in graph.node if node.op_type == "Conv"]
    known = [n for n in outputs if len(shapes.get(n, ())) == 4 and min(shapes[n][2:]) > 1]
    ranked = sorted(known, key=lambda name: (-shapes[name][2], shapes[name][1]))
    return str((ranked or outputs or [""])[-1])


def _ends_squashed(graph: onnx.GraphProto, name: str) -> bool:
    makers = {output: node for node in graph.node for output in node.output}
    while name in makers and makers[name].op_type in _RESHAPES:
        name = makers[name].input[0]
    return name in makers and makers[name].op_type in ("Sigmoid", "Softmax", "HardSigmoid")


def measure_halo(graph: Graph, image: Array) -> int | None:
    """How far a change of the input carries; None for global pooling or a fixed size."""
    # With a runner of its own, because one that has refused a size may never work again.
    graph = replace(graph, run=CpuRunner(graph.path, [PREDICTION], 1))
    middle = STRIP[1] // 2
    strip = np.pad(image, [(0, STRIP[0]), (0, STRIP[1]), (0, 0)], "symmetric")[
        : STRIP[0], : STRIP[1]
    ]
    try:
        with explained("The graph refuses this size"):
            plain, tall = graph.predict(strip), graph.predict(strip.swapaxes(0, 1))
    except MacsError:
        return None
    if plain.shape[1:] != STRIP or tall.shape[1:] != STRIP[::-1]:
        return None
    reach = 0
    for side, other in (
        (np.s_[middle:], np.s_[middle - 1 :: -1]),
        (np.s_[:middle], np.s_[middle:]),
    ):
        changed = strip.copy()
        changed[:, side] = strip.mean() + 3 * (strip.mean() - strip[::-1, side])
        moved = np.abs(graph.predict(changed) - plain).max((0, 1))[other] > 1e-5 * np.ptp(plain)
        reach = max(reach, int(np.flatnonzero(moved).max(initial=0)) + 1)
    return round_up(reach, 16) if reach <= MAX_HALO_PX else None
