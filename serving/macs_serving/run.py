"""The run folder's record: run.json, and queue.csv beside it."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from macs_deploy.core.box import Box
from macs_deploy.core.errors import require
from macs_deploy.core.model import (
    SHIPPED,
    Model,
    PathLike,
    Versioned,
    open_model,
    read_versioned,
    write_record,
)
from macs_deploy.core.progress import log
from macs_deploy.core.types import Triple
from macs_serving.coverage import Coverage
from macs_serving.plan import Plan

RECORD = "run.json"
ORIGINALS = ".proposals"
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
    identity: str = ""
    """A digest of the volume alone."""
    coverage: Coverage | None = None

    @classmethod
    def of(cls, plan: Plan, scores: str, scoring: str, coverage: Coverage) -> Self:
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
            membranes=survey.membranes,
            levels=survey.levels,
            precision=plan.choice.precision,
            scores=scores,
            scoring=scoring,
            identity=volume.identity,
            coverage=coverage,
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

    @property
    def is_array(self) -> bool:
        return self.name.startswith("<array")

    def is_known_as(self, other: Self) -> bool:
        """The very same file or array. For one that was moved, see `whereabouts`."""
        named = self.name == other.name and not self.is_array
        return self.shape == other.shape and (named or self.identity == other.identity != "")

    def looks_like(self, other: Self) -> bool:
        """That or, as far as the records can tell, the same pixels."""
        alike = self.has_levels(other.levels, exactly=bool(self.identity and other.identity))
        return self.is_known_as(other) or (self.shape == other.shape and alike)

    def has_levels(self, levels: tuple[float, float], exactly: bool) -> bool:
        """Runs of the first release, which have no `identity`, sampled a little differently."""
        (mean, std), slack = self.levels, 0 if exactly else 0.1 * abs(self.levels[1])
        return abs(mean - levels[0]) <= slack and abs(abs(std) - abs(levels[1])) <= slack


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

    @property
    def coverage(self) -> Coverage | None:
        """Of all its volumes together. Runs of the first release did not count it."""
        counts = [volume.coverage for volume in self.record.volumes]
        return sum(filter(None, counts), Coverage()) if all(counts) else None

    def context_of(self, patch: Patch) -> Path:
        return self.path / "context" / f"{patch.stem}.tif"

    def proposal_of(self, patch: Patch) -> Path:
        return self.path / "proposals" / f"{patch.stem}.tif"

    def original_proposal_of(self, patch: Patch) -> Path:
        """A second copy, by which work that was saved over the proposal is noticed."""
        return self.path / ORIGINALS / f"{patch.stem}.tif"

    def rejected(self) -> list[Patch]:
        ranks = {rank_of(path) for path in (self.path / "rejected").glob("*")}
        return [patch for patch in self.queue if patch.rank in ranks]

    def summary(self) -> dict[str, Any]:
        fields = json.loads(json.dumps(self.record.model_dump(exclude={"job", "patches"})))
        coverage = self.coverage and self.coverage.shares()
        return {"run": str(self.path), "patches": len(self.queue), "coverage": coverage, **fields}

    def save(self) -> None:
        write_record(self.path / RECORD, self.record)
        if self.record.shard:
            return
        with (self.path / "queue.csv").open(
            "w", newline="", encoding="utf-8", errors="backslashreplace"
        ) as file:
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


def with_earlier_rounds(runs: "list[PathLike | Run]", quiet: bool = False) -> list[Run]:
    """The runs, and those that they excluded in their turn, as far as these still exist."""
    found: dict[Path, Run] = {}
    pending = [open_queue(run) for run in runs]
    while pending:
        if (run := pending.pop(0)).path not in found:
            found[run.path] = run
            earlier = ((run.path / name).resolve() for name in run.record.settings.exclude)
            for path in earlier:
                if (path / RECORD).exists():
                    pending.append(open_run(path))
                elif not quiet:
                    log.warning(
                        "An earlier round is no longer at %s. If it has moved, name it too.", path
                    )
    return list(found.values())
