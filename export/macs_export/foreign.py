"""Someone else's ONNX graph, wrapped so that it can be called, traced and fused like a network."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import compose, helper
from torch import Tensor
from torch.nn import functional as F

from macs_core.models.cpu import CpuRunner
from macs_core.models.graph import FEATURES, PIXELS
from macs_core.models.manifest import ForeignSpec
from macs_training.networks.base import Predictor

PREDICTION = "prediction"
DOMAIN = "macs_deploy"
EPSILON = 1e-6


class _Placeholder(torch.autograd.Function):
    """Runs the foreign graph when called, and traces to one node that `splice` then replaces."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, foreign: "Foreign") -> Tensor:
        return foreign.run(x, PREDICTION)

    @staticmethod
    def symbolic(graph: Any, x: Any, foreign: "Foreign") -> Any:
        node = graph.op(f"{DOMAIN}::Foreign", x, path_s=str(foreign.path))
        return node.setType(x.type().with_sizes([None] * 4))


class Foreign(Predictor):
    """The graph at `path` is in the form that `importing.onnx_file.standardise` gives."""

    has_batch_norm = False
    gain: Tensor
    offset: Tensor

    def __init__(self, path: Path, spec: ForeignSpec) -> None:
        super().__init__()
        self.path, self.spec = path, spec
        self.halo_px, self.stride_px, self.tile_px = spec.halo_px, spec.stride_px, spec.tile_px
        self._runner = CpuRunner(path, [PREDICTION, FEATURES], 1)
        for name, values in {"gain": spec.gain, "offset": spec.offset}.items():
            self.register_buffer(name, torch.tensor(values).view(1, -1, 1, 1), persistent=False)

    def run(self, x: Tensor, output: str) -> Tensor:
        images = np.ascontiguousarray(x.numpy(force=True))[:, None]
        return torch.tensor(np.concatenate([self._runner({PIXELS: i})[output] for i in images]))

    def prepare(self, grey: Tensor) -> Tensor:
        """Our grey levels as the intensities, channels and size that the graph was trained on."""
        x = grey * self.gain + self.offset
        if self.spec.clip:
            x = x.clamp(*self.spec.clip)
        return F.pad(x, self.spec.padding, mode="reflect") if any(self.spec.padding) else x

    def deepest(self, grey: Tensor) -> Tensor:
        return self.run(self.prepare(grey), FEATURES)

    def forward(self, grey: Tensor) -> Tensor:
        y: Tensor = _Placeholder.apply(self.prepare(grey), self)  # type: ignore[no-untyped-call]
        return to_logits(
            y[:, :, : self.tile_px[0], : self.tile_px[1]] if self.tile_px else y, self.spec
        )


def to_logits(y: Tensor, spec: ForeignSpec) -> Tensor:
    logits = y[:, spec.channel : spec.channel + 1]
    if spec.activation == "none":
        logits = logit(logits)
    elif spec.activation == "softmax":
        logits = logits - y[:, 1 - spec.channel : 2 - spec.channel]
    return -logits if spec.inverted else logits


def logit(probability: Tensor) -> Tensor:
    p = probability.clamp(EPSILON, 1 - EPSILON)
    return p.log() - (1 - p).log()


def splice(model: onnx.ModelProto) -> None:
    """Replace each placeholder node by the nodes of its graph."""
    nodes = []
    for index, node in enumerate(model.graph.node):
        if node.domain != DOMAIN:
            nodes.append(node)
            continue
        prefix = f"foreign{index}/"
        inner = compose.add_prefix(onnx.load(node.attribute[0].s.decode()), prefix).graph
        nodes.append(helper.make_node("Identity", node.input, [inner.input[0].name], f"{prefix}in"))
        nodes += inner.node
        nodes.append(
            helper.make_node("Identity", [prefix + PREDICTION], node.output, f"{prefix}out")
        )
        model.graph.initializer.extend(inner.initializer)
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(copies)
    for entry in [entry for entry in model.opset_import if entry.domain == DOMAIN]:
        model.opset_import.remove(entry)
