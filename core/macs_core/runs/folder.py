"""The layout of a run's folder. No other module spells out a name in it."""

import csv
import json
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import tifffile

from macs_core.errors import MacsError, explained, require
from macs_core.preprocessing.intensity import Levels, normalise
from macs_core.preprocessing.survey import without_nan
from macs_core.progress import log
from macs_core.records import read_versioned, write_record
from macs_core.runs.coverage import Coverage
from macs_core.runs.record import Patch, RunRecord, VolumeRecord
from macs_core.staging import Stage, require_outside, staged
from macs_core.types import Array, Bytes, PathLike
from macs_core.volumes import Volume, open_volume

RECORD = "run.json"
QUEUE_COLUMNS = ("rank", "z", "y", "x", "height", "width", "score", "entropy", "variance", "volume")
AUDIT_MARK = ".audit"
"""An empty file, by which audits are found among many runs without opening each."""
Folder = Literal[
    "patches", "context", "proposals", ".proposals", ".maps", "labels", "rejected", "edits"
]
"""`.proposals` holds a second copy, by which work that was saved over a proposal is noticed.
`.maps` holds the probabilities behind the proposals, and `edits` the work done in `annotate`."""
File = Literal["report.html", "review.html", "quality.html", ".reviewed.json", ".errors.json"]
_UNSHOWN: dict[str, Any] = {"job": True, "patches": True, "volumes": {"__all__": {"sample"}}}
MARGIN_PX = 64
"""How much of its surroundings is stored with each patch."""


@dataclass(frozen=True)
class Run:
    path: Path
    record: RunRecord

    @property
    def queue(self) -> list[Patch]:
        return self.record.patches

    @property
    def coverage(self) -> Coverage | None:
        """Of all its volumes together. Runs of the first release did not count it."""
        counts = [volume.coverage for volume in self.record.volumes]
        return sum(filter(None, counts), Coverage()) if all(counts) else None

    def volume_of(self, patch: Patch) -> VolumeRecord:
        return next(volume for volume in self.record.volumes if volume.name == patch.volume)

    def file(self, kind: File) -> Path:
        return self.path / kind

    def folder(self, kind: Folder) -> Path:
        return self.path / kind

    def crop(self, kind: Folder, patch: Patch) -> Path:
        return self.folder(kind) / f"{patch.stem}.tif"

    def make_folders(self) -> None:
        for folder in (self.folder(kind) for kind in get_args(Folder) if kind != "edits"):
            shutil.rmtree(folder, ignore_errors=True)  # Left by an attempt that was stopped.
            folder.mkdir()

    def write_crop(self, kind: Folder, patch: Patch, image: Array) -> None:
        axes = {"axes": "ZYX"[-image.ndim :]}
        tifffile.imwrite(self.crop(kind, patch), image, photometric="minisblack", metadata=axes)

    def read_context(self, patch: Patch, margin_px: int = MARGIN_PX) -> Array:
        """The patch with that much around it, in the volume's own values."""
        context = open_volume(self.crop("context", patch))
        return without_nan(context.read(context.box.section(1).grow(margin_px - MARGIN_PX))[0])

    def read_map(self, patch: Patch) -> Bytes:
        """255 × the probability behind the patch's proposal."""
        with explained(f"Cannot read {(path := self.crop('.maps', patch))}"):
            return tifffile.imread(path)

    def context_grey(self, patch: Patch) -> Bytes:
        return normalise(self.read_context(patch), Levels(*patch.levels))

    def rejected(self) -> list[Patch]:
        ranks = set(map(rank_of, self.folder("rejected").glob("*")))
        return [patch for patch in self.queue if patch.rank in ranks]

    def accepted(self) -> list[Patch]:
        rejected = self.rejected()
        return [patch for patch in self.queue if patch not in rejected]

    def summary(self) -> dict[str, Any]:
        fields = json.loads(json.dumps(self.record.model_dump(exclude=_UNSHOWN)))
        coverage = self.coverage and self.coverage.shares()
        return {"run": str(self.path), "patches": len(self.queue), "coverage": coverage, **fields}

    def save(self) -> None:
        write_record(self.path / RECORD, self.record)
        if self.record.shard:
            return
        if self.record.settings.audit:
            (self.path / AUDIT_MARK).touch()
        table = self.path / "queue.csv"
        with table.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.DictWriter(file, QUEUE_COLUMNS, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(patch.model_dump() for patch in self.queue)


RunLike = PathLike | Run


def scores_name(volume_number: int) -> str:
    return "scores.zarr" if volume_number == 1 else f"scores-{volume_number}.zarr"


def rank_of(path: Path) -> int:
    """7 for 0007.tif; 0 for a name that is no rank."""
    stem = path.name.split(".")[0]
    return int(stem) if stem.isdecimal() else 0


def is_run(path: Path) -> bool:
    return (path / RECORD).is_file()


def open_run(run: RunLike) -> Run:
    if isinstance(run, Run):
        return run
    path = Path(run).resolve()
    require(is_run(path), f"{path} is not a finished run: it has no {RECORD}.")
    return Run(path, read_versioned(RunRecord, path / RECORD))


def runs_in(folder: Path, audits_only: bool) -> list[Run]:
    """The runs with a queue that lie directly in `folder`. One that is damaged is passed over."""
    runs = []
    for file in sorted(folder.glob(f"*/{AUDIT_MARK if audits_only else RECORD}")):
        with suppress(MacsError):
            runs.append(open_queue(file.parent))
    return runs


def open_queue(source: RunLike) -> Run:
    run = open_run(source)
    require(
        not run.record.shard,
        f"{run.path} is shard {run.record.shard} of a job, and has no queue. "
        "Merge the shards first: macs-deploy select SHARD... --out RUN",
    )
    return run


def write_run(
    out: Path,
    key: str,
    make: Callable[[Stage, Path], RunRecord],
    scoring_key: str,
    inputs: Sequence[Volume],
) -> Run:
    """`make` fills the stage for `out`. If this very job has finished before, nothing is done.

    A stopped job's work is kept for any later one that has its `scoring_key`.
    """
    if is_run(out) and (run := open_run(out)).record.job == key:
        log.info("%s is already the result of this job.", out)
        return run
    started = time.monotonic()
    require_outside(out, [volume.name for volume in inputs])
    with staged(out, scoring_key, inputs) as stage:
        stage.path.mkdir(exist_ok=True)
        record = make(stage, out)
        record.timings["total_s"] = round(time.monotonic() - started, 3)
        Run(stage.path, record).save()
    return Run(out.resolve(), record)
