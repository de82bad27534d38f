"""`--shard I/N`: separate jobs that each take a part of a volume, with no scheduler of ours."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

from macs_deploy.core.box import Box, ceil_div
from macs_deploy.core.errors import require
from macs_deploy.core.types import Triple
from macs_serving.plan import Plan
from macs_serving.runtimes.engine import Choice

MAX_SHARDS = 10_000
UNIT_PX = 2048


@dataclass(frozen=True)
class Shard:
    number: int
    """From 1 to `count`."""
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Shard 0 is shard N, so that a job array may count from 0 or from 1."""
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        number, count = map(int, match.groups()) if match else (0, 0)
        require(
            number <= count and 1 <= count <= MAX_SHARDS,
            f"--shard is {text!r}; write I/N, as in 3/8, with I from 1 to N or from 0 to N − 1, "
            f"and N up to {MAX_SHARDS:,}.",
        )
        return cls(number or count, count)

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def share(self, extent: Box, unit: Triple) -> Box:
        """Its slab of whole units, across the axis that divides most evenly. It may be empty."""
        spans = [
            range(axis.start // n, ceil_div(axis.stop, n))
            for axis, n in zip(extent.axes, unit, strict=True)
        ]
        across = min(range(3), key=lambda i: ceil_div(len(spans[i]), self.count) / len(spans[i]))
        units, axes = spans[across], list(extent.axes)
        start, stop = (
            (units.start + len(units) * n // self.count) * unit[across]
            for n in (self.number - 1, self.number)
        )
        axes[across] = range(start, stop)
        return Box(*axes) & extent

    def share_of_cells(self, plan: Plan, cell_px: int) -> Box:
        """Not by blocks, whose size depends on the device: each shard may run on another."""
        side = math.lcm(plan.grid_px, cell_px)
        side *= ceil_div(UNIT_PX, side)
        return self.share(plan.extent, (plan.volume.chunks[0], side, side))


def agree(folders: Sequence[Path], plan: Plan, block: Triple) -> tuple[Choice, Triple]:
    """Shards that write one output follow the first one's runtime and blocks. Call under a lock."""
    choice, viewpoint = plan.choice.on_any_gpu(), [plan.feed.factor, plan.feed.survey.membranes]
    files = [folder / "agreed.json" for folder in folders]
    if known := next((file for file in files if file.exists()), None):
        names, (depth, height, width), theirs = json.loads(known.read_bytes())
        require(
            theirs == viewpoint,
            "This shard chose another scale or polarity than the first. "
            "Give every shard the same --pixel-size and --membranes.",
        )
        choice, block = Choice(*names), (depth, height, width)
    for file in files:
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps([astuple(choice), block, viewpoint]))
        draft.replace(file)
    return choice, block
