"""How a volume is segmented: by which method, at which scale, and in which blocks and regions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from macs_core.box import Box, round_up
from macs_core.defaults import AUTO
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.types import Triple
from macs_core.volumes import Volume
from macs_serving.blocks.task import BlockGrid
from macs_serving.segmentation.fragments import Method
from macs_serving.segmentation.maps import sample_boxes

VOXELS = ("auto", "thick", "cubic")
NEAR_CUBIC = 1.75
"""The most that a section's thickness may be, in pixels. FIB-SEM has 1–1.5, and cut ones 3–12."""
UNRELATED = 0.05
"""Where neighbouring sections correlate less than this, they are taken for separate images.
Consecutive sections of 50 nm still give 0.2."""
REGION_VX = 1 << 28
"""About this much is agglomerated in one piece, which bounds the memory of the graph."""


@dataclass(frozen=True)
class Layout:
    extent: Box
    method: Method
    scale: int
    """The volume's pixels along one of a model's, or 1 if they are coarser."""
    block: Triple

    @classmethod
    def of(cls, extent: Box, method: Method, scale: int, block_px: int | None) -> Self:
        depth, side = (64, 512) if method == "cubic" else (16, 1024)
        # Smaller blocks would cut most large cells more than once, and be mostly halo.
        side = round_up(block_px or side, 256)
        return cls(extent, method, scale, (depth, side, side))

    @property
    def region(self) -> Triple:
        """A whole number of blocks."""
        depth, side, _ = self.block
        side = round_up(1024 if self.method == "cubic" else 2048, side)
        return round_up(max(REGION_VX // side**2, 1), depth), side, side

    def blocks(self, part: Box | None = None) -> BlockGrid:
        """With the halo in which fragments are made, so that they meet at the faces."""
        margin, sections = (16, 8) if self.method == "cubic" else (32, 0)
        margin, sections = margin * self.scale, sections * self.scale
        return BlockGrid(
            self.extent if part is None else part,
            self.block,
            lambda b: b.grow(margin, sections) & self.extent,
        )

    def regions(self) -> BlockGrid:
        """With the halo whose fragments have a say in what is joined at the faces."""
        sections = {"2d": 0, "thick": 6, "cubic": 48 * self.scale}[self.method]
        return BlockGrid(
            self.extent, self.region, lambda b: b.grow(96 * self.scale, sections) & self.extent
        )

    def blocks_in(self, box: Box) -> list[Box]:
        """The whole blocks that `box` touches."""
        return [self.containing(part.start, self.block) for part in box.split(self.block)]

    def containing(self, point: Triple, shape: Triple) -> Box:
        z, y, x = (a // n * n for a, n in zip(point, shape, strict=True))
        return Box.at((z, y, x), shape) & self.extent

    def first_id(self, block: Box) -> int:
        """A block's fragment k has this id plus k. It is the number of voxels in earlier blocks."""
        (z, y, x), (depth, height, _) = (
            (axis.start for axis in block.within(self.extent)),
            block.shape,
        )
        _, rows, columns = self.extent.shape
        return int(z * rows * columns + depth * (y * columns + height * x))


def next_along(box: Box, axis: int) -> Triple:
    """Where the neighbour of `box` starts."""
    z, y, x = (a.stop if i == axis else a.start for i, a in enumerate(box.axes))
    return z, y, x


def file_for(folder: Path, box: Box) -> Path:
    return folder / "{}-{}-{}.npz".format(*box.start)


def choose_method(target: Target, shown: Volume, voxels: str, two_d: bool) -> Method:
    """By the stated voxel size or, where there is none or it is contradicted, by what is
    `shown` in the volume or its map."""
    if two_d or len(target.extent.z) == 1:
        return "2d"
    if voxels != AUTO:
        return "cubic" if voxels == "cubic" else "thick"
    size, thickness = target.pixel_size_nm, target.volume.spacing_nm[0]
    between, in_pixels = _likeness(shown, target.extent)
    stated = thickness / size if size and thickness else None
    method: Method = "cubic" if (stated or in_pixels) <= NEAR_CUBIC else "thick"
    # Many programs write the pixel size for z too, when they do not know the thickness.
    if stated and (method == "thick" or in_pixels <= 2 * NEAR_CUBIC):
        reason = f"Voxels measure {thickness:g} × {size:g} × {size:g} nm"
    elif between < UNRELATED:
        method, reason = "2d", "Neighbouring sections show unrelated tissue"
    else:
        method = "cubic" if in_pixels <= NEAR_CUBIC else "thick"
        reason = f"Neighbouring sections differ like a shift of {in_pixels:g} px"
    log.info("%s, so %s; --voxels or --2d overrides this.", reason, DESCRIPTIONS[method])
    return method


DESCRIPTIONS = {
    "2d": "each image is segmented by itself",
    "thick": "cells are found in each section and then linked",
    "cubic": "neurons are segmented in 3D",
}


def _likeness(shown: Volume, extent: Box) -> tuple[float, float]:
    """How neighbouring sections correlate, and the shift within one that gives the same."""
    shifts, rows = np.arange(33), []
    for box in sample_boxes(extent, depth=2):
        stack = np.nan_to_num(shown.read(box).astype(np.float32))
        if min(stack.std((1, 2))) > 0 and stack.shape[2] > 2 * len(shifts):
            a, b = (stack - stack.mean((1, 2), keepdims=True)) / stack.std((1, 2), keepdims=True)
            rows.append(
                [(a * b).mean(), *((a[:, n:] * a[:, : a.shape[1] - n]).mean() for n in shifts)]
            )
        if len(rows) == 8:
            break
    if not rows:
        return 1.0, float(shifts[-1])
    between, *within = np.median(rows, axis=0).tolist()
    return between, round(float(np.interp(-between, -np.minimum.accumulate(within), shifts)), 1)
