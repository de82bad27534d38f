"""One piece of one section through the graph, and the result back in the volume's own pixels."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from macs_deploy.core.box import Box, round_up
from macs_deploy.core.feed import Tile
from macs_deploy.core.grid import pad_to, pool_sum, repeat, shrink
from macs_deploy.core.runner import POOL_PX, PROBABILITY, run_image
from macs_deploy.core.tissue import SQUARE_PX
from macs_deploy.core.types import Array, Bytes, Mask, Triple
from macs_serving.coverage import Coverage
from macs_serving.plan import Plan
from macs_serving.runtimes.catalogue import is_wide

LONG_JOB_BLOCKS = 16
MOST_SHAPES = 4


@dataclass(frozen=True)
class Inferred:
    box: Box
    """What was asked for."""
    read: Box
    """The same with its halo: what `tile` and `outputs` cover."""
    factor: float
    tile: Tile
    outputs: dict[str, Array]
    inside: Mask | bool
    """The user's mask over `box`."""

    def pixels(self, name: str) -> Bytes:
        """A uint8 output over `box`, with zero in padding, plain resin, and outside the mask."""
        values = self.outputs[name]
        if not self.tile.live.all():
            values = values * repeat(self.tile.live, SQUARE_PX)[: len(values), : values.shape[1]]
        values = shrink(values, 1 / self.factor)[self.box.within(self.read)[1:]]
        return values if self.inside is True else values * self.inside

    def levels(self) -> tuple[float, float]:
        """The mean and standard deviation that normalised the middle of `box`."""
        row, column = (
            int((axis[len(axis) // 2] - origin) / self.factor) // SQUARE_PX
            for axis, origin in zip(self.box.axes[1:], self.read.start[1:], strict=True)
        )
        mean, std = self.tile.levels[:, row, column].tolist()
        return mean, std

    def pooled(self, values: Array, step_px: int) -> Array:
        """A map with one value per `step_px` model pixels, as one per 16 px of `box`."""
        scale = step_px * self.factor / POOL_PX
        if scale > 1:
            values = repeat(values, int(scale))
        elif scale < 1:
            values = pool_sum(pad_to(values, int(1 / scale)), int(1 / scale)) * scale**2
        return values[..., *self.box.coarsen(POOL_PX).within(self.read.coarsen(POOL_PX))[1:]]


def infer(plan: Plan, box: Box, raw: Array | None = None) -> tuple[Inferred | None, Coverage]:
    """`raw` is the section over `plan.with_halo(box)`. Blank or masked boxes cost no inference."""
    inside = plan.mask.inside(box) if plan.mask else True
    if inside is False:
        return None, Coverage(masked=box.size)
    wanted = box.size if inside is True else int(np.count_nonzero(inside))
    masked = Coverage(masked=box.size - wanted)
    read, factor = plan.with_halo(box), plan.feed.factor
    raw = plan.volume.read(read)[0] if raw is None else raw
    if raw[0, 0] == raw[-1, -1] and raw.min() == raw.max():
        return None, masked + Coverage(blank=wanted)
    tile = plan.feed.prepare(raw, read)
    blank, dead = (_pixels_in(m, box, read, factor, inside) for m in (tile.empty, ~tile.live))
    coverage = masked + Coverage(predicted=wanted - dead, blank=blank, resin=dead - blank)
    if not tile.live.any():
        return None, coverage
    height, width = _image_shape(plan, read)
    grey = pad_to(tile.grey, plan.model.manifest.stride_px)[:height, :width]
    outputs = run_image(plan.engine.run, grey)
    # The graph's stride may be coarser than the squares; what it added is cut off again.
    rows, columns = tile.grey.shape
    outputs = {k: v[:rows, :columns] if v.dtype == np.uint8 else v for k, v in outputs.items()}
    return Inferred(box, read, factor, tile, outputs, inside), coverage


def _pixels_in(squares: Mask, box: Box, read: Box, factor: float, inside: Mask | bool) -> int:
    """How many pixels of `box` lie inside the mask and in the marked `squares` of `read`."""
    if not squares.any():
        return 0
    rows, columns = (
        (np.arange(len(axis)) + axis.start - origin) // int(SQUARE_PX * factor)
        for axis, origin in zip(box.axes[1:], read.start[1:], strict=True)
    )
    if inside is True:
        heights, widths = map(np.bincount, (rows, columns))
        return int(heights @ squares[: len(heights), : len(widths)] @ widths)
    return int(np.count_nonzero(squares.take(columns, 1).take(rows, 0) & inside))


def _image_shape(plan: Plan, read: Box) -> tuple[int, int]:
    stride = plan.model.manifest.stride_px
    height, width = (round_up(math.ceil(n / plan.feed.factor), stride) for n in read.shape[1:])
    return height, width


def usual_image_shapes(plan: Plan, block: Triple) -> list[tuple[int, int]]:
    """What the graph sees most in a long job. Neither a region nor a shard changes that."""
    form = plan.model.manifest
    if form.tile_px or is_wide(form):  # A wide network gains little, and each shape takes memory.
        return []
    depth, height, width = plan.volume.shape
    column, row = Box.of((1, height, 1)).split(block), Box.of((1, 1, width)).split(block)
    heights = Counter(_image_shape(plan, plan.with_halo(box))[0] for box in column)
    widths = Counter(_image_shape(plan, plan.with_halo(box))[1] for box in row)
    pixels = Counter(
        {(h, w): depth * m * h * n * w for h, m in heights.items() for w, n in widths.items()}
    )
    worthwhile = LONG_JOB_BLOCKS * form.block_px**2
    return [shape for shape, px in pixels.most_common(MOST_SHAPES) if px >= worthwhile]


def predict_box(plan: Plan, box: Box) -> Bytes:
    """Membrane probability over one section's box, in memory."""
    probability = np.zeros(box.shape[1:], np.uint8)
    for part in box.split(plan.block_shape(1)):
        if result := infer(plan, part)[0]:
            probability[part.within(box)[1:]] = result.pixels(PROBABILITY)
    return probability
