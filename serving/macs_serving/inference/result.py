"""One piece of one section through the graph, and the result back in the volume's own pixels."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from macs_core.box import Box, round_up
from macs_core.grid import pad_to, pool_sum, repeat, resample
from macs_core.models.graph import POOL_PX, Runner, run_image
from macs_core.preprocessing.tissue import SQUARE_PX
from macs_core.preprocessing.view import Prepared
from macs_core.runs.coverage import Coverage
from macs_core.types import Array, Bytes, Mask, Triple
from macs_serving.inference.plan import Plan

LONG_JOB_BLOCKS = 16
"""Compiling for one shape takes about as long as it saves on this many blocks."""
MOST_SHAPES = 4
"""Inner blocks, and those at the right, the bottom and the corner."""


@dataclass(frozen=True)
class Inferred:
    box: Box
    """What was asked for."""
    read: Box
    """The same with its halo: what `prepared` and `outputs` cover."""
    resampling: float
    prepared: Prepared
    outputs: dict[str, Array]
    inside: Mask | bool
    """The user's mask over `box`."""

    def pixels(self, name: str) -> Bytes:
        """A uint8 output over `box`, with zero in padding, plain resin, and outside the mask."""
        values = self.outputs[name]
        if not self.prepared.live.all():
            values = (
                values * repeat(self.prepared.live, SQUARE_PX)[: len(values), : values.shape[1]]
            )
        values = resample(values, 1 / self.resampling)[self.box.within(self.read)[1:]]
        return values if self.inside is True else values * self.inside

    def alive(self) -> Mask:
        """Where `pixels` does not put a zero."""
        live = repeat(self.prepared.live, int(SQUARE_PX * self.resampling))
        return live[self.box.within(self.read)[1:]] & self.inside

    def levels(self) -> tuple[float, float]:
        """The mean and standard deviation that normalised the middle of `box`."""
        row, column = (
            int((axis[len(axis) // 2] - origin) / self.resampling) // SQUARE_PX
            for axis, origin in zip(self.box.axes[1:], self.read.start[1:], strict=True)
        )
        mean, std = self.prepared.levels[:, row, column].tolist()
        return mean, std

    def pooled(self, values: Array, step_px: int) -> Array:
        """A map with one value per `step_px` model pixels, as one per 16 px of `box`."""
        scale = step_px * self.resampling / POOL_PX
        if scale > 1:
            values = repeat(values, int(scale))
        elif scale < 1:
            values = pool_sum(pad_to(values, int(1 / scale)), int(1 / scale)) * scale**2
        return values[..., *self.box.coarsen(POOL_PX).within(self.read.coarsen(POOL_PX))[1:]]


def infer(
    plan: Plan, runner: Runner, box: Box, raw: Array | None = None
) -> tuple[Inferred | None, Coverage]:
    """`raw` is the section over `plan.with_halo(box)`. Blank or masked boxes cost no inference."""
    inside = plan.target.mask.inside(box) if plan.target.mask else True
    if inside is False:
        return None, Coverage(masked=box.size)
    wanted = box.size if inside is True else int(np.count_nonzero(inside))
    masked = Coverage(masked=box.size - wanted)
    read, resampling = plan.with_halo(box), plan.view.resampling
    raw = plan.volume.read(read)[0] if raw is None else raw
    if raw[0, 0] == raw[-1, -1] and raw.min() == raw.max():
        return None, masked + Coverage(blank=wanted)
    prepared = plan.view.prepare(raw, read)
    blank, dead = (
        _pixels_in(m, box, read, resampling, inside) for m in (prepared.empty, ~prepared.live)
    )
    coverage = masked + Coverage(predicted=wanted - dead, blank=blank, resin=dead - blank)
    if not prepared.live.any():
        return None, coverage
    height, width = _image_shape(plan, read)
    grey = pad_to(prepared.grey, plan.model.manifest.stride_px)[:height, :width]
    outputs = run_image(runner, grey)
    # The graph's stride may be coarser than the squares; what it added is cut off again.
    rows, columns = prepared.grey.shape
    outputs = {k: v[:rows, :columns] if v.dtype == np.uint8 else v for k, v in outputs.items()}
    return Inferred(box, read, resampling, prepared, outputs, inside), coverage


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
        return int(heights @ squares[: len(heights), : len(widths)] @ widths)
    return int(np.count_nonzero(squares.take(columns, 1).take(rows, 0) & inside))


def _image_shape(plan: Plan, read: Box) -> tuple[int, int]:
    stride = plan.model.manifest.stride_px
    height, width = (round_up(math.ceil(n / plan.view.resampling), stride) for n in read.shape[1:])
    return height, width


def usual_image_shapes(plan: Plan, block: Triple) -> list[tuple[int, int]]:
    """What the graph sees most in a long job. Neither a region nor a shard changes that."""
    manifest = plan.model.manifest
    # A wide network gains little, and each shape takes memory.
    if manifest.tile_px or manifest.is_wide or plan.sample_px:
        return []
    depth, height, width = plan.volume.shape
    column, row = Box.of((1, height, 1)).split(block), Box.of((1, 1, width)).split(block)
    heights = Counter(_image_shape(plan, plan.with_halo(box))[0] for box in column)
    widths = Counter(_image_shape(plan, plan.with_halo(box))[1] for box in row)
    pixels = Counter(
        {(h, w): depth * m * h * n * w for h, m in heights.items() for w, n in widths.items()}
    )
    worthwhile = LONG_JOB_BLOCKS * manifest.block_px**2
    return [shape for shape, px in pixels.most_common(MOST_SHAPES) if px >= worthwhile]
