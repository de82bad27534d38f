"""Convolutions in other forms that give the same numbers, and suit a CPU's int8 kernels better."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from macs_core.types import Array

Constant = Callable[[Array], str]
"""Stores an array in the graph, and returns its name."""


def for_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with the layers rewritten. It is for our own networks, not for imported graphs."""
    copy: onnx.ModelProto = onnx.ModelProto.FromString(model.SerializeToString())
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}

    def constant(values: Array) -> str:
        name = f"rewritten/{len(copy.graph.initializer)}"
        copy.graph.initializer.append(numpy_helper.from_array(np.ascontiguousarray(values), name))
        return name

    del copy.graph.node[:]
    for node in model.graph.node:
        form: dict[str, Any] = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        kind = node.op_type, form.get("kernel_shape"), form.get("strides")
        stored = [arrays[name] for name in takewhile(arrays.__contains__, node.input[1:])]
        if kind == ("ConvTranspose", [2, 2], [2, 2]) and len(stored) == 2:
            copy.graph.node.extend(_shuffled(node, stored[0], stored[1], constant))
        elif kind == ("Conv", [6, 6], [4, 4]) and stored:
            copy.graph.node.extend(_grouped(node, stored[0], constant))
        else:
            copy.graph.node.append(node)
    used = {name for node in copy.graph.node for name in node.input}
    for index in reversed(range(len(copy.graph.initializer))):
        if copy.graph.initializer[index].name not in used:
            del copy.graph.initializer[index]
    return copy


def _shuffled(node: NodeProto, weight: Array, bias: Array, constant: Constant) -> list[NodeProto]:
    """A 2×2 transposed convolution, which would stay in float32, as a 1×1 one and a shuffle."""
    deep, matrix = f"{node.name}/deep", weight.transpose(2, 3, 1, 0).reshape(-1, len(weight), 1, 1)
    inputs = [node.input[0], constant(matrix), constant(np.tile(bias, 4))]
    return [
        helper.make_node("Conv", inputs, [deep], node.name, kernel_shape=[1, 1]),
        helper.make_node("DepthToSpace", [deep], node.output, f"{node.name}/shuffle", blocksize=2),
    ]


def _grouped(node: NodeProto, weight: Array, constant: Constant) -> list[NodeProto]:
    """The compact stem, with every four pixels of a row as the four channels of one position.

    The kernels take four channels at a time, so a single one wastes three quarters of their work.
    """
    x, _, bias = node.input
    split, rows, turned = (f"{node.name}/{step}" for step in ("split", "rows", "turned"))
    kernel = np.pad(weight[:, 0], [(0, 0), (0, 0), (3, 3)]).reshape(-1, 6, 3, 4)
    inputs = [turned, constant(kernel.transpose(0, 3, 1, 2)), bias]
    form: dict[str, Any] = {"kernel_shape": [6, 3], "strides": [4, 1], "pads": [1] * 4}
    return [
        helper.make_node("Reshape", [x, constant(np.array([0, 0, 0, -1, 4]))], [split], split),
        helper.make_node("Squeeze", [split, constant(np.array([1]))], [rows], rows),
        helper.make_node("Transpose", [rows], [turned], turned, perm=[0, 3, 1, 2]),
        helper.make_node("Conv", inputs, node.output, node.name, **form),
    ]
