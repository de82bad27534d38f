"""For near-cubic voxels: the mean of predictions on planes across all three axes.

A membrane that lies flat in a section cannot be seen there, but shows clearly from the side.
"""

import math
from functools import partial

import numpy as np

from macs_core.box import Box, round_up
from macs_core.models.graph import PROBABILITY, predict_image
from macs_core.preprocessing.intensity import normalise
from macs_core.preprocessing.survey import without_nan
from macs_core.runs.coverage import Coverage
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import Array, Bytes, Triple
from macs_serving.blocks.task import Block
from macs_serving.blocks.workers import Workers
from macs_serving.inference.result import infer
from macs_serving.inference.task import Inference, Outcome

BLOCK = (256, 512, 512)
SIDE_HALO_PX = 32
"""Half the network's reach, which is all that matters to a mean of three. The blocks are always
the same, so the result is too."""


class ThreeAxes(Inference):
    """Its one output is the probability."""

    by_section = False

    def block_shape(self, workers: Workers, side_px: int | None, multiple_px: int) -> Triple:
        side = round_up(BLOCK[1], math.lcm(self.plan.grid_px, multiple_px))
        return BLOCK[0], side, side

    @property
    def _margin(self) -> int:
        return math.ceil(SIDE_HALO_PX * self.plan.view.resampling)

    def with_halo(self, box: Box) -> Box:
        return self.plan.with_halo(box).grow(0, self._margin) & self.plan.volume.box

    def helpers_wanted(self, threads: int) -> int:
        return 0  # Each would hold a whole block.

    def do(self, block: Block, pixels: Array | None) -> Outcome:
        assert self._engine
        plan, run, box, read = self.plan, self._engine.run, block.write, block.read
        if pixels is None:
            return Coverage(masked=box.size), []
        mean, alive = np.zeros(box.shape, np.uint8), np.zeros(box.shape, bool)

        def from_above(z: int) -> Coverage:
            result, coverage = infer(plan, run, box.section(z), pixels[z - read.z.start, None])
            if result:
                mean[z - box.z.start] = _third(result.pixels(PROBABILITY)[0])
                alive[z - box.z.start] = result.alive()[0]
            return coverage

        coverage = sum(ordered_map(from_above, box.z, usable_cores()), Coverage())
        if not alive.any():
            return coverage, []
        near = box.grow(self._margin, self._margin) & read
        grey, (z, y, x) = self._grey(pixels[near.within(read)], near), box.within(near)
        for planes, thirds, across in (
            (grey[:, y].swapaxes(0, 1), mean.swapaxes(0, 1), x),
            (grey[..., x].transpose(2, 0, 1), mean.transpose(2, 0, 1), y),
        ):
            predict = partial(predict_image, run, plan.model.manifest, plan.view.resampling)
            for total, side in zip(
                thirds, ordered_map(predict, planes, usable_cores()), strict=True
            ):
                total += _third(side[z, across])
        mean *= alive
        return coverage, [mean]

    def _grey(self, pixels: Array, box: Box) -> Bytes:
        """From the side, a lost section would look like a membrane, so a neighbour stands in."""
        sections = [without_nan(section) for section in pixels]
        sound = np.flatnonzero([section.min() < section.max() for section in sections])
        nearest = (
            sound[np.abs(sound - i).argmin()] if len(sound) else i for i in range(len(sections))
        )
        return np.stack([normalise(sections[i], self.plan.view.levels(box.z[i])) for i in nearest])


def _third(probability: Bytes) -> Bytes:
    return np.asarray(probability // 3 + (probability % 3 == 2))
