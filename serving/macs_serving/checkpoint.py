"""How far a job over a volume has come."""

import json
import os
import shutil
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

from macs_deploy.core.types import Triple
from macs_serving.coverage import Coverage
from macs_serving.plan import Plan


@dataclass
class Checkpoint:
    """One output's entry in a stage's checkpoint file."""

    file: Path
    output: Path
    key: str
    block: Triple
    done: Coverage = Coverage()  # noqa: RUF009

    @classmethod
    def resume(cls, file: Path, output: Path, plan: Plan, multiple_px: int) -> Self:
        """Continue if the plan is the same; otherwise clear `output`.

        Blocks do not show in a result, so a job keeps those that it began with, unless it is
        told to use smaller ones.
        """
        fresh = cls(file, output, plan.key, plan.block_shape(multiple_px))
        if entry := _read(file).get(output.name):
            key, (depth, height, width), counts = entry
            fits = plan.block_px is None or height * width <= fresh.block[1] * fresh.block[2]
            if key == plan.key and any(counts) and fits and output.exists():
                return cls(file, output, key, (depth, height, width), Coverage(*counts))
        fresh.restart(fresh.block)
        return fresh

    @classmethod
    def of_shard(cls, file: Path, output: Path, plan: Plan, block: Triple) -> Self:
        """The output is shared with other shards, and so is never cleared."""
        key, _, counts = _read(file).get(output.name, ("", block, []))
        return cls(file, output, plan.key, block, Coverage(*counts if key == plan.key else []))

    def restart(self, block: Triple) -> None:
        self.block, self.done = block, Coverage()
        if self.file.exists():
            self.save()
        if self.output.is_dir():
            shutil.rmtree(self.output)
        self.output.unlink(missing_ok=True)

    def save(self) -> None:
        entries = _read(self.file) | {self.output.name: (self.key, self.block, astuple(self.done))}
        draft = self.file.with_suffix(".draft")
        with draft.open("w") as file:
            json.dump(entries, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.file)


def _read(file: Path) -> dict[str, tuple[str, Triple, list[int]]]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}
