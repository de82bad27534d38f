"""One piece of one section through the graph, and the result back in the volume's own pixels."""

import math
from dataclasses import dataclass

import numpy as np

from macs_deploy.core.box import Box, round_up
from macs_deploy.core.feed import Tile
from macs_deploy.core.grid import pad_to, pool_sum, repeat, shrink
from macs_deploy.core.runner import POOL_PX, PROBABILITY, run_image
from macs_deploy.core.tissue import SQUARE_PX
from macs_deploy.core.types import Array, Bytes, Mask, Triple
from macs_serving.plan import Plan

LONG_JOB_BLOCKS = 16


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
        """A uint8 output over `box`, with zero away from tissue and outside the mask."""
        values = self.outputs[name]
        if not self.tile.live.all():
            values = values * repeat(self.tile.live, SQUARE_PX)[: len(values), : values.shape[1]]
        values = shrink(values, 1 / self.factor)[self.box.within(self.read)[1:]]
        return values if self.inside is True else values * self.inside

    def pooled(self, values: Array, step_px: int) -> Array:
        """A map with one value per `step_px` model pixels, as one per 16 px of `box`."""
        scale = step_px * self.factor / POOL_PX
        if scale > 1:
            values = repeat(values, int(scale))
        elif scale < 1:
            values = pool_sum(pad_to(values, int(1 / scale)), int(1 / scale)) * scale**2
        return values[..., *self.box.coarsen(POOL_PX).within(self.read.coarsen(POOL_PX))[1:]]


def infer(plan: Plan, box: Box, raw: Array | None = None) -> Inferred | None:
    """`raw` is the section over `plan.with_halo(box)`. Blank or masked boxes cost no inference."""
    inside = plan.mask.inside(box) if plan.mask else True
    if inside is False:
        return None
    read, factor = plan.with_halo(box), plan.feed.factor
    raw = plan.volume.read(read)[0] if raw is None else raw
    if raw[0, 0] == raw[-1, -1] and raw.min() == raw.max():
        return None
    tile = plan.feed.prepare(raw, box.z.start)
    if not tile.live.any():
        return None
    height, width = _image_shape(plan, read)
    grey = pad_to(tile.grey, plan.model.manifest.stride_px)[:height, :width]
    outputs = run_image(plan.engine.run, grey)
    # The graph's stride may be coarser than the squares; what it added is cut off again.
    rows, columns = tile.grey.shape
    outputs = {k: v[:rows, :columns] if v.dtype == np.uint8 else v for k, v in outputs.items()}
    return Inferred(box, read, factor, tile, outputs, inside)


def _image_shape(plan: Plan, read: Box) -> tuple[int, int]:
    stride = plan.model.manifest.stride_px
    height, width = (round_up(math.ceil(n / plan.feed.factor), stride) for n in read.shape[1:])
    return height, width


def usual_image_shape(plan: Plan, block: Triple) -> tuple[int, int] | None:
    """What the graph sees most often in a long job. Neither a region nor a shard changes it."""
    if plan.volume.box.size < LONG_JOB_BLOCKS * math.prod(block[1:]) or plan.model.manifest.tile_px:
        return None
    # A block with whole neighbours on both sides, along each axis that has one.
    y, x = (n * (size > 2 * n) for n, size in zip(block[1:], plan.volume.shape[1:], strict=True))
    return _image_shape(plan, plan.with_halo(Box.at((0, y, x), block) & plan.volume.box))


def predict_box(plan: Plan, box: Box) -> Bytes:
    """Membrane probability over one section's box, in memory."""
    probability = np.zeros(box.shape[1:], np.uint8)
    for part in box.split(plan.block_shape(1)):
        if result := infer(plan, part):
            probability[part.within(box)[1:]] = result.pixels(PROBABILITY)
    return probability
