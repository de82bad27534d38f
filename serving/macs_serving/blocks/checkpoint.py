"""How far one output of a job has come. Blocks finish in order, so a count of pixels says it."""

import json
import math
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from macs_core.staging import write_whole
from macs_core.types import Triple
from macs_serving.blocks.task import DONE_PX, Block, Counts


@dataclass
class Checkpoint:
    file: Path
    """It has an entry for each output of its stage."""
    output: Path
    key: str
    """Of whatever decides the result and is not in the stage's own key."""
    shape: Triple
    """Of the blocks."""
    counts: Counts = field(default_factory=Counter)

    @classmethod
    def resume(cls, file: Path, output: Path, key: str, shape: Triple, any_shape: bool) -> Self:
        """Continue if `key` is the same; otherwise clear `output`.

        With `any_shape`, a job keeps the blocks that it began with. Without, it starts again if
        they are larger than `shape`: the user has asked for less, perhaps as memory ran out.
        """
        old_key, old_shape, counts = _read(file).get(output.name, ("", shape, {}))
        fits = any_shape or math.prod(old_shape[1:]) <= math.prod(shape[1:])
        if fits and old_key == key and counts and output.exists():
            return cls(file, output, key, tuple(old_shape), Counter(counts))
        (fresh := cls(file, output, key, shape)).restart(shape)
        return fresh

    @classmethod
    def of_shard(cls, file: Path, output: Path, key: str, shape: Triple) -> Self:
        """The output is shared with other shards, and so is never cleared."""
        old_key, _, counts = _read(file).get(output.name, ("", shape, {}))
        return cls(file, output, key, shape, Counter(counts if old_key == key else {}))

    def covers(self, block: Block) -> bool:
        return block.position + block.write.size <= self.counts[DONE_PX]

    def restart(self, shape: Triple) -> None:
        self.shape, self.counts = shape, Counter()
        if self.file.exists():
            self.save()
        if self.output.is_dir():
            shutil.rmtree(self.output)
        self.output.unlink(missing_ok=True)

    def save(self) -> None:
        entry = {self.output.name: (self.key, self.shape, self.counts)}
        write_whole(self.file, json.dumps(_read(self.file) | entry).encode())


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}
