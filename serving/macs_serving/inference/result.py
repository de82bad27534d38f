"""One box through the graph, and the result back in the volume's own pixels."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from macs_core.box import Box, round_up
from macs_core.grid import pad_to, repeat, resample, stacked
from macs_core.models.graph import PIXELS, Runner
from macs_core.preprocessing.prepared import Prepared
from macs_core.preprocessing.tissue import SQUARE_PX
from macs_core.runs.coverage import Coverage
from macs_core.types import Array, Bytes, Mask, Tensors, Triple
from macs_serving.inference.plan import Plan

LONG_JOB_BLOCKS = 16
"""Compiling for one shape takes about as long as it saves on this many blocks."""
MOST_SHAPES = 4
"""Inner blocks, and those at the right, the bottom and the corner."""


@dataclass(frozen=True)
class Inferred:
    """Each array begins with an axis for the sections."""

    box: Box
    """What was asked for."""
    read: Box
    """The same with its halo: what `prepared` and `outputs` cover."""
    resampling: float
    prepared: Prepared
    outputs: Tensors
    inside: Mask | bool
    """The user's mask over `box`."""
    computed: Mask
    """Whether each section went through the graph. The outputs of the others are zero."""

    def pixels(self, name: str) -> Bytes:
        """A uint8 output over `box`, with zero in padding, plain resin, and outside the mask."""
        live = self.prepared.live
        # The graph's stride may be coarser than the squares; what it added is cut off again.
        values = self.outputs[name][:, 0, : SQUARE_PX * live.shape[1], : SQUARE_PX * live.shape[2]]
        if not live.all():
            values = values * repeat(live, SQUARE_PX)[:, : values.shape[1], : values.shape[2]]
        if self.resampling != 1:
            values = stacked([resample(section, 1 / self.resampling) for section in values])
        values = values[self.box.within(self.read)]
        return values if self.inside is True else values * self.inside

    def alive(self) -> Mask:
        """Where `pixels` does not put a zero."""
        live = repeat(self.prepared.live, int(SQUARE_PX * self.resampling))
        return live[self.box.within(self.read)] & self.inside

    def levels(self) -> tuple[float, float]:
        """The mean and standard deviation that normalised the middle of the first section."""
        row, column = (
            int((axis[len(axis) // 2] - origin) / self.resampling) // SQUARE_PX
            for axis, origin in zip(self.box.axes[1:], self.read.start[1:], strict=True)
        )
        return float(self.prepared.mean[0, row, column]), float(self.prepared.std[0, row, column])


def infer(
    plan: Plan, runner: Runner, box: Box, raw: Array | None = None
) -> tuple[Inferred | None, Coverage]:
    """`raw` holds the pixels of `plan.with_halo(box)`. Its sections go through the graph as one
    batch. Those that are blank or masked cost no inference."""
    inside = plan.target.mask.inside(box) if plan.target.mask else True
    if inside is False:
        return None, Coverage(masked=box.size)
    wanted = box.size if inside is True else int(np.count_nonzero(inside))
    masked = Coverage(masked=box.size - wanted)
    read, resampling = plan.with_halo(box), plan.view.resampling
    raw = plan.volume.read(read) if raw is None else raw
    if raw.flat[0] == raw.flat[-1] and raw.min() == raw.max():
        return None, masked + Coverage(blank=wanted)
    prepared = plan.view.prepare(raw, read)
    blank, dead = (
        _pixels_in(squares, box, read, resampling, inside)
        for squares in (prepared.squares.empty, ~prepared.live)
    )
    coverage = masked + Coverage(predicted=wanted - dead, blank=blank, resin=dead - blank)
    computed = np.asarray(prepared.live.any((1, 2)) & (inside is True or inside.any((1, 2))))
    if not computed.any():
        return None, coverage
    height, width = _image_shape(plan, read)
    inputs = (prepared if computed.all() else prepared[computed]).graph_inputs()
    pixels = pad_to(inputs[PIXELS], plan.model.manifest.stride_px)[..., :height, :width]
    outputs = runner(inputs | {PIXELS: np.ascontiguousarray(pixels)})
    if not computed.all():
        outputs = {name: _spread(values, computed) for name, values in outputs.items()}
    return Inferred(box, read, resampling, prepared, outputs, inside, computed), coverage


def _spread(values: Array, places: Mask) -> Array:
    spread = np.zeros((len(places), *values.shape[1:]), values.dtype)
    spread[places] = values
    return spread


def _pixels_in(squares: Mask, box: Box, read: Box, resampling: float, inside: Mask | bool) -> int:
    """How many pixels of `box` lie inside the mask and in the marked `squares` of `read`."""
    if not squares.any():
        return 0
    rows, columns = (
        (np.arange(len(axis)) + axis.start - origin) // int(SQUARE_PX * resampling)
        for axis, origin in zip(box.axes[1:], read.start[1:], strict=True)
    )
    if inside is True:
        heights, widths = map(np.bincount, (rows, columns))
        return int(heights @ squares.sum(0)[: len(heights), : len(widths)] @ widths)
    return int(np.count_nonzero(squares.take(columns, 2).take(rows, 1) & inside))


def _image_shape(plan: Plan, read: Box) -> tuple[int, int]:
    stride = plan.model.manifest.stride_px
    height, width = (round_up(math.ceil(n / plan.view.resampling), stride) for n in read.shape[1:])
    return height, width


def usual_batch_shapes(plan: Plan, block: Triple) -> list[Triple]:
    """What the graph sees most in a long job. Neither a region nor a shard changes that."""
    manifest = plan.model.manifest
    # A wide network gains little, and each shape takes memory.
    if manifest.tile_px or manifest.is_wide or plan.sample_px:
        return []
    (depth, height, width), count = plan.volume.shape, plan.sections_at_once(block)
    column, row = Box.of((1, height, 1)).split(block), Box.of((1, 1, width)).split(block)
    heights = Counter(_image_shape(plan, plan.with_halo(box))[0] for box in column)
    widths = Counter(_image_shape(plan, plan.with_halo(box))[1] for box in row)
    pixels = Counter(
        {
            (count, h, w): depth * m * h * n * w
            for h, m in heights.items()
            for w, n in widths.items()
        }
    )
    worthwhile = LONG_JOB_BLOCKS * manifest.block_px**2
    return [shape for shape, px in pixels.most_common(MOST_SHAPES) if px >= worthwhile]
