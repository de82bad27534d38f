"""The run folder's record: run.json, and queue.csv beside it."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from macs_deploy.core.box import Box
from macs_deploy.core.errors import require
from macs_deploy.core.model import SHIPPED, Model, PathLike, Versioned, open_model, read_versioned
from macs_deploy.core.types import Triple
from macs_serving.plan import Plan

RECORD = "run.json"
QUEUE_COLUMNS = ("rank", "z", "y", "x", "height", "width", "score", "entropy", "variance", "volume")


class Patch(BaseModel):
    rank: int
    z: int
    y: int
    x: int
    height: int
    width: int
    score: float
    entropy: float
    variance: float
    volume: str
    levels: tuple[float, float] = (0.0, 1.0)
    """Its section's mean and standard deviation, which normalise its crops for fine-tuning."""

    @property
    def box(self) -> Box:
        return Box.at((self.z, self.y, self.x), (1, self.height, self.width))

    @property
    def stem(self) -> str:
        return f"{self.rank:04d}"


class VolumeRecord(BaseModel):
    name: str
    format: str
    shape: Triple
    roi: str
    mask: str | None = None
    offset: Triple = (0, 0, 0)
    stored_axes: dict[str, str] = {}
    pixel_size_nm: float | None = None
    section_nm: float | None = None
    resampling: float = 1.0
    """Volume pixels along one model pixel."""
    membranes: str = "dark"
    levels: tuple[float, float] = (0.0, 1.0)
    """Its tissue's mean and standard deviation, the latter negative for bright membranes."""
    precision: str = ""
    scores: str = "scores.zarr"
    scoring: str = ""
    """A digest of the volume, model and options, which the shards of one job share."""

    @classmethod
    def of(cls, plan: Plan, scores: str, scoring: str) -> Self:
        volume, survey = plan.volume, plan.feed.survey
        return cls(
            name=volume.name,
            format=volume.format,
            shape=volume.shape,
            roi=str(plan.extent),
            mask=plan.mask.volume.name if plan.mask else None,
            offset=volume.offset,
            stored_axes=volume.stored_axes,
            pixel_size_nm=plan.pixel_size_nm,
            section_nm=volume.spacing_nm[0] if plan.pixel_size_nm else None,
            resampling=plan.feed.factor,
            membranes="bright" if survey.bright_membranes else "dark",
            levels=survey.levels,
            precision=plan.choice.precision,
            scores=scores,
            scoring=scoring,
        )

    @property
    def extent(self) -> Box:
        return Box.parse(self.roi, self.shape)

    @property
    def spacing_nm(self) -> tuple[float, float, float]:
        """For viewers, which need some size: 1 where it is unknown."""
        size = self.pixel_size_nm or 1.0
        return self.section_nm or size, size, size

    def in_viewer(self, box: Box) -> Box:
        z, y, x = (a + b for a, b in zip(box.start, self.offset, strict=True))
        return Box.at((z, y, x), box.shape)

    def is_same_data(self, other: Self) -> bool:
        """By content, so that a volume is still known after it has been moved or converted."""
        same_levels = self.levels[0] == other.levels[0] and abs(self.levels[1]) == abs(
            other.levels[1]
        )
        return self.shape == other.shape and (same_levels or self.name == other.name != "<array>")


class ModelRecord(BaseModel):
    name: str
    path: str
    """For a shipped model, its name."""
    hash: str

    @classmethod
    def of(cls, model: Model) -> Self:
        shipped = model.path.parent == SHIPPED.resolve()
        path = model.path.name if shipped else str(model.path)
        return cls(name=model.manifest.name, path=path, hash=model.hash)

    def open(self) -> Model:
        return open_model(self.path if Path(self.path).is_absolute() else SHIPPED / self.path)


class Settings(BaseModel):
    k: int = 50
    patch: int = 256
    strategy: str = "diverse"
    seed: int = 0
    nearby: int | None = None
    exclude: list[str] = []


class RunRecord(Versioned):
    job: str
    volume: str
    """The first of `volumes`."""
    volumes: list[VolumeRecord]
    failed: dict[str, str] = {}
    """Volumes of a batch that could not be scored, with the reason."""
    model: ModelRecord
    settings: Settings
    runtime: str
    device: str
    precision: str
    shard: str = ""
    """I/N, if this is one shard of a job. It then has scores but no queue."""
    timings: dict[str, float] = {}
    patches: list[Patch] = []


@dataclass(frozen=True)
class Run:
    path: Path
    record: RunRecord

    @property
    def queue(self) -> list[Patch]:
        return self.record.patches

    def volume_of(self, patch: Patch) -> VolumeRecord:
        return next(volume for volume in self.record.volumes if volume.name == patch.volume)

    def rejected(self) -> list[Patch]:
        ranks = {rank_of(path) for path in (self.path / "rejected").glob("*")}
        return [patch for patch in self.queue if patch.rank in ranks]

    def summary(self) -> dict[str, Any]:
        fields = self.record.model_dump(mode="json", exclude={"job", "patches"})
        return {"run": str(self.path), "patches": len(self.queue), **fields}

    def save(self) -> None:
        (self.path / RECORD).write_text(self.record.model_dump_json(indent=2) + "\n", "utf-8")
        if self.record.shard:
            return
        with (self.path / "queue.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, QUEUE_COLUMNS, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(patch.model_dump() for patch in self.queue)


def rank_of(path: Path) -> int:
    """7 for 0007.tif; 0 for a name that is no rank."""
    stem = path.name.split(".")[0]
    return int(stem) if stem.isdecimal() else 0


def open_run(run: "PathLike | Run") -> Run:
    if isinstance(run, Run):
        return run
    path = Path(run).resolve()
    require((path / RECORD).is_file(), f"{path} is not a finished run: it has no {RECORD}.")
    return Run(path, read_versioned(RunRecord, path / RECORD))


def open_queue(source: "PathLike | Run") -> Run:
    run = open_run(source)
    require(
        not run.record.shard,
        f"{run.path} is shard {run.record.shard} of a job, and has no queue. "
        "Merge the shards first: macs-deploy select SHARD... --out RUN",
    )
    return run


def with_earlier_rounds(runs: "list[PathLike | Run]") -> list[Run]:
    """The runs, and those that they excluded in their turn, as far as these still exist."""
    found: dict[Path, Run] = {}
    pending = [open_queue(run) for run in runs]
    while pending:
        if (run := pending.pop(0)).path not in found:
            found[run.path] = run
            earlier = ((run.path / name).resolve() for name in run.record.settings.exclude)
            pending += [open_run(path) for path in earlier if (path / RECORD).exists()]
    return list(found.values())
