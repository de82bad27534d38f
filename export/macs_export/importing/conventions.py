"""Works out what an ONNX file leaves unsaid: its input scale, and which output means membrane."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch

from macs_core.box import round_up
from macs_core.errors import require
from macs_core.labels.overlap import confusion, overlap
from macs_core.models.manifest import ForeignSpec
from macs_core.progress import log
from macs_core.types import Array, Bytes
from macs_export.foreign import to_logits
from macs_export.importing.inputs import Affine
from macs_export.importing.onnx_file import Graph, measure_halo

MIN_TILE_PX = 64
CONVINCING_DICE = 0.55
"""Below this, agreement with our own model is too weak to overrule the usual reading."""
MARGIN = 0.03
"""By how much another reading must beat the usual one."""


def describe(
    graph: Graph,
    scalings: dict[str, Affine],
    channel: int | None,
    sigmoid: bool,
    tissue: Sequence[Bytes],
    guide: Callable[[Bytes], Array],
) -> tuple[ForeignSpec, str]:
    """The usual reading (the first of `scalings`, the last channel), unless another draws
    clearly more of the membranes that `guide`, a model of ours, finds in the network's own tissue.
    """
    greys = [
        np.pad(g, [(0, n) for n in graph.size], "symmetric")[: graph.size[0], : graph.size[1]]
        for g in tissue
    ]
    expected = np.stack([guide(grey) for grey in greys])
    readings = []
    for name, scale in scalings.items():
        y = np.stack([graph.predict(scale(grey)) for grey in greys])
        _, count, height, width = y.shape
        top, left = (graph.size[0] - height) // 2, (graph.size[1] - width) // 2
        require(
            0 <= 2 * top < height and 0 <= 2 * left < width,
            f"The network maps {graph.size} px to {(height, width)}; it must keep the scale.",
        )
        require(
            count <= 2 or (channel is not None and (graph.squashed or sigmoid)),
            f"The network has {count} outputs. More than two must be probabilities, and "
            "--channel must name the membrane's.",
        )
        require(
            (channel or 0) in range(count),
            f"--channel is {channel}, but there are {count} outputs.",
        )
        in_unit_range = y.min() >= 0 and y.max() <= 1 and np.ptp(y) > 0.5
        logits = sigmoid or not (graph.squashed or in_unit_range)
        activation = (
            "none" if not logits else "softmax" if count == 2 and not sigmoid else "sigmoid"
        )
        truth = expected[:, top : top + height, left : left + width]
        choices = range(count)[::-1] if channel is None else [channel]
        for inverted, choice in product([False, True][: 1 + (count == 1)], choices):
            gain, offset = (
                np.broadcast_to(v, graph.channels).tolist() for v in (scale.gain, scale.offset)
            )
            spec = ForeignSpec(
                gain=gain,
                offset=offset,
                clip=scale.clip,
                activation=activation,
                channel=choice,
                inverted=inverted,
            )
            mask = to_logits(torch.tensor(y), spec)[:, 0].numpy() > 0
            counts = confusion(mask, truth * np.uint8(255), np.ones_like(mask))
            readings.append((overlap(counts)["dice"], spec, name))

    best = max(readings, key=lambda reading: reading[0])
    # The earliest, and so most usual, of the readings that are as good as the best.
    dice, spec, name = next(
        r for r in readings if r[0] >= best[0] - MARGIN or best[0] < CONVINCING_DICE
    )
    if dice < CONVINCING_DICE - MARGIN:
        log.warning(
            "The network agrees little with the shipped model on its own tissue (Dice %.2f). "
            "Check --scaling and --channel.",
            dice,
        )
    halo = measure_halo(graph, scalings[name](greys[0]))
    _add_geometry(spec, graph, halo, (height, width))
    return spec, name


def _add_geometry(
    spec: ForeignSpec, graph: Graph, halo: int | None, output: tuple[int, int]
) -> None:
    if halo is not None:
        spec.halo_px, spec.stride_px = halo, graph.stride_px
        return
    height, width = spec.tile_px = round_up(output[0] - 15, 16), round_up(output[1] - 15, 16)
    require(
        min(height, width) >= MIN_TILE_PX, f"The network's fixed size is below {MIN_TILE_PX} px."
    )
    top, left = (graph.size[0] - output[0]) // 2, (graph.size[1] - output[1]) // 2
    spec.padding = left, graph.size[1] - width - left, top, graph.size[0] - height - top
