"""`--shard I/N`: separate jobs that each take a part of a volume, with no scheduler of ours."""

import json
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from macs_core.box import Box, ceil_div
from macs_core.errors import require
from macs_core.staging import Stage, job_key, staged, write_whole
from macs_core.types import Triple
from macs_core.volumes import Volume

MAX_SHARDS = 10_000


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

    def staged(
        self, out: Path, key: str, inputs: Sequence[Volume]
    ) -> AbstractContextManager[Stage]:
        """For an output that all shards write together. It appears when the last has finished."""
        return staged(out, job_key(key, self.count), inputs, part=(self.number, self.count))


def agree(stages: Sequence[Stage], proposal: object) -> Any:
    """What the first shard to get here proposed, as JSON gives it back."""
    files = [stage.path.with_name("agreed.json") for stage in stages]
    with stages[0].alone():
        known = next(filter(Path.exists, files), None)
        text = known.read_bytes() if known else json.dumps(proposal).encode()
        for file in files:
            write_whole(file, text)
    return json.loads(text)
