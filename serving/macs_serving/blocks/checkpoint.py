"""How far one output of a job has come. Blocks finish in order, so a count of pixels says it."""

import math
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import BaseModel, TypeAdapter

from macs_core.staging import write_whole
from macs_core.types import Triple
from macs_serving.blocks.task import DONE_PX, Block, Counts


class _Entry(BaseModel):
    key: str
    shape: Triple
    counts: dict[str, int]


_FILE = TypeAdapter(dict[str, _Entry])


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
        old = _read(file).get(output.name)
        fits = old and (any_shape or math.prod(old.shape[1:]) <= math.prod(shape[1:]))
        if old and fits and old.key == key and old.counts and output.exists():
            return cls(file, output, key, old.shape, Counter(old.counts))
        (fresh := cls(file, output, key, shape)).restart(shape)
        return fresh

    @classmethod
    def of_shard(cls, file: Path, output: Path, key: str, shape: Triple) -> Self:
        """The output is shared with other shards, and so is never cleared."""
        old = _read(file).get(output.name)
        return cls(file, output, key, shape, Counter(old.counts if old and old.key == key else {}))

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
        entry = _Entry(key=self.key, shape=self.shape, counts=self.counts)
        write_whole(self.file, _FILE.dump_json(_read(self.file) | {self.output.name: entry}))


def _read(file: Path) -> dict[str, _Entry]:
    return _FILE.validate_json(file.read_bytes()) if file.exists() else {}
