"""What a model is to compute over a volume, and how that divides into blocks.

A plan is settled once, before any block runs. All lengths are in the volume's own pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from macs_core.box import Box, round_up
from macs_core.models.folder import Model
from macs_core.preprocessing.target import Target
from macs_core.preprocessing.tissue import REACH_PX, SQUARE_PX
from macs_core.preprocessing.view import View
from macs_core.progress import log
from macs_core.types import Triple
from macs_core.volumes import Volume
from macs_serving.blocks.workers import MAX_BLOCK_PX
from macs_serving.inference.runtimes.catalogue import Choice, block_px
from macs_serving.inference.runtimes.engine import Engine, open_engine

BLOCK_BYTES = 192 << 20
"""The most that one block may hold, with its halo, when it follows a file's deep chunks."""
MIN_BLOCK_PX = 512
"""Below this, halos would be more than a third of the work. The block gets shallower instead."""
THREAD_BYTES = 340 << 20
"""Two threads with this much each keep a job under 1 GB."""
HELD_COPIES = 5
"""For each thread, so many blocks may have been read and not yet done."""
LEAST_BATCHES = 8
"""A short volume is still cut into so many, for the threads to share."""


@dataclass(frozen=True)
class Plan:
    target: Target
    view: View
    model: Model
    sample_px: int | None = None
    """If only a sample is computed, about how large that is."""

    @classmethod
    def of(cls, target: Target, model: Model) -> Self:
        for note in target.volume.notes:
            log.info("%s: %s", target.volume.name, note)
        return cls(target, target.seen_by(model), model)

    def for_sample(self, pixels: int) -> Self:
        view = View(self.volume, self.view.survey, scattered=True)
        return replace(self, view=view, sample_px=pixels)

    @property
    def volume(self) -> Volume:
        return self.view.volume

    @property
    def grid_px(self) -> int:
        """Blocks start on multiples of this, so pooling and squares fall alike in all of them."""
        step = math.lcm(SQUARE_PX, self.model.manifest.stride_px)
        return max(int(step * self.view.resampling), SQUARE_PX)

    @cached_property
    def halo_px(self) -> int:
        reach, resampling = max(self.model.manifest.halo_px, REACH_PX), self.view.resampling
        # Interpolation, on the way in or out, looks one pixel further.
        return round_up(math.ceil((reach + (resampling != 1)) * resampling), self.grid_px)

    def with_halo(self, box: Box) -> Box:
        """A block at the volume's start needs no halo there, but reads as much further on instead.

        That gives it its neighbours' size, and a runtime is quickest on sizes that it has met.
        """
        grown = box.snap(self.grid_px).grow(self.halo_px)
        axes = zip(grown.axes[1:], box.axes[1:], self.volume.shape[1:], strict=True)
        y, x = (
            range(len(axis)) if inner.start == 0 and 2 * len(inner) < length else axis
            for axis, inner, length in axes
        )
        return Box(box.z, y, x) & self.volume.box

    def block_shape(self, sides_px: tuple[int, int], multiple_px: int) -> Triple:
        """As deep as the file's chunks, so that each is decoded once, or as a batch of small
        sections; and smaller if need be."""
        step, sizes = math.lcm(self.grid_px, multiple_px), self.volume.shape[1:]
        height, width = (round_up(side, step) for side in sides_px)
        depth = 1 if self.sample_px else self.volume.chunks[0]
        depth *= max(1, self._fitting(height, width) // depth)

        def section_bytes() -> int:
            spans = map(min, (height + 2 * self.halo_px, width + 2 * self.halo_px), sizes)
            return math.prod(spans) * self.volume.dtype.itemsize

        while depth * section_bytes() > BLOCK_BYTES and width >= 2 * max(MIN_BLOCK_PX, step):
            height, width = sorted((height, round_up(width // 2, step)))
        while depth > 1 and depth * section_bytes() > BLOCK_BYTES:
            depth = (depth + 1) // 2
        return depth, height, width

    def usual_block_sides(self, choice: Choice, threads: int) -> tuple[int, int]:
        """If the memory allows, a light network on the CPU takes whole sections, or else whole
        rows of blocks. That saves their halos."""
        manifest, resampling = self.model.manifest, self.view.resampling
        side = min(int(block_px(manifest, choice, threads) * resampling), MAX_BLOCK_PX // 2)
        if manifest.cost > 1 or manifest.members or choice.device != "cpu" or resampling != 1:
            return side, side
        # Its activations take about a byte a pixel for each channel of its width.
        held_bytes = HELD_COPIES * self.volume.chunks[0] * self.volume.dtype.itemsize
        bytes_per_px = (manifest.width or 0) + held_bytes
        _, rows, columns = self.volume.shape
        # The runtime keeps memory for each shape, so a shorter last row of blocks counts too.
        for height, held in (round_up(rows, side), rows), (side, side + rows % side):
            if held * columns * bytes_per_px <= THREAD_BYTES:
                return height, round_up(columns, side)
        return side, side

    def sections_at_once(self, block: Triple) -> int:
        """How many sections of such a block make one batch."""
        return min(block[0], self._fitting(*block[1:]))

    def _fitting(self, height: int, width: int) -> int:
        """As many whole sections as fill half a block, in a power of two."""
        depth, rows, columns = self.volume.shape
        count = min(min(height, width) ** 2 // (2 * rows * columns), depth // LEAST_BATCHES)
        whole = rows <= height and columns <= width and not self.sample_px
        return 1 << (count.bit_length() - 1) if count and whole else 1

    def open_engine(self, outputs: Sequence[str], choice: Choice, threads: int) -> Engine:
        """One that has proved itself on this volume's tissue."""
        tissue = self.view.survey.windows
        pixels = self.sample_px or self.volume.box.size
        return open_engine(self.model, outputs, tissue, choice, threads, pixels)
