"""`score`: one pass over each volume of a batch, into a run's scores, and then its queue."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from macs_core.box import round_up
from macs_core.errors import BadVolume, MacsError, TransientError, require
from macs_core.models.folder import Model
from macs_core.models.graph import SCORING_OUTPUTS
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.runs.folder import Run, is_run, open_run, scores_name
from macs_core.runs.history import links_to, queue_key
from macs_core.runs.record import ModelRecord, RunRecord, Settings, VolumeRecord
from macs_core.staging import Stage, is_free, job_key, stem_for
from macs_core.volumes import Volume, VolumeLike, open_volume
from macs_serving.blocks.checkpoint import Checkpoint
from macs_serving.blocks.shards import Shard
from macs_serving.blocks.workers import Resources, Workers
from macs_serving.inference.plan import Plan
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.inference.task import Inference, open_workers_for
from macs_serving.scoring.finish import finish_run
from macs_serving.scoring.quadrants import reduce_to_quadrants
from macs_serving.scoring.sample import sample_tiles
from macs_serving.scoring.store import ScoreSink

MAX_SAMPLE_MPX = 10_000
SHARD_UNIT_PX = 2048
"""Shards of `score` divide a volume by this and not by blocks, whose size depends on the device."""


@dataclass
class Batch:
    """The volumes of a job. One that is at fault is skipped, unless it is the only one."""

    targets: list[Target] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)

    @classmethod
    def open(
        cls, sources: Sequence[VolumeLike], open_target: Callable[[Volume], Target], sampled: bool
    ) -> Self:
        batch, targets, errors = cls(), {}, {}
        for number, source in enumerate(sources, 1):
            try:
                with _faults_of_the_volume():
                    volume = open_volume(source)
                    if volume.name == "<array>" and len(sources) > 1:
                        volume = replace(volume, name=f"<array {number}>")
                    if sampled:  # To list a store's chunks would take longer than the job.
                        volume = replace(volume, identify_chunks=str)
                    _ = volume.identity  # This reads a store's first chunks, which may be damaged.
                    targets[volume.name] = open_target(volume)
            except BadVolume as error:
                errors[str(source)] = error
        reasons = "\n".join(dict.fromkeys(map(str, errors.values())))
        require(targets, reasons or "Give at least one volume.")
        batch.targets = list(targets.values())
        for name, reason in errors.items():
            batch.skip(name, reason)
        return batch

    def skip(self, name: str, error: MacsError) -> None:
        self.failed[name] = str(error)
        facts = {"event": "volume_failed", "volume": name}
        log.warning("Skipping %s. %s", name, error, extra={"facts": facts})


@contextmanager
def _faults_of_the_volume() -> Iterator[None]:
    try:
        yield
    except (TransientError, BadVolume):
        raise
    except MacsError as error:
        raise BadVolume(str(error)) from error


@dataclass(frozen=True)
class Scoring:
    batch: Batch
    model: Model
    settings: Settings
    earlier: Sequence[Run]
    choice: Choice
    resources: Resources
    shard: Shard | None
    sample_mpx: float | None

    def __post_init__(self) -> None:
        if self.sample_mpx is not None:
            require(
                0 < self.sample_mpx <= MAX_SAMPLE_MPX,
                f"--sample must be above 0, and at most {MAX_SAMPLE_MPX:,} Mpx.",
            )
            require(not self.shard, "A sample is one short job. Give --sample or --shard.")

    def _key_of(self, target: Target) -> str:
        """Of what decides one volume's scores. All shards of a job have the same."""
        choice, patch = self.choice.on_any_gpu(), self.settings.patch
        return job_key(target.key, self.model.identity, choice, patch, self.sample_mpx)

    @cached_property
    def scoring_key(self) -> str:
        return job_key([(t.volume.name, self._key_of(t)) for t in self.batch.targets], self.shard)

    @cached_property
    def key(self) -> str:
        return queue_key(self.scoring_key, self.settings, self.earlier)

    def default_out(self) -> Path:
        """VOLUME-run, or the next free number after it, unless one of them is this very job."""
        source, shard = Path(self.batch.targets[0].volume.name), self.shard
        stem = stem_for(self.batch.targets[0].volume.name)
        stem += f"-shard-{shard.number}-of-{shard.count}" if shard else "-run"
        folder = source.parent if Path.cwd().is_relative_to(source) else Path()
        names = (folder / f"{stem}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        return next(
            p for p in names if is_free(p) or (is_run(p) and open_run(p).record.job == self.key)
        )

    def run(self, stage: Stage, out: Path) -> RunRecord:
        batch, timings = self.batch, defaultdict[str, float](float)
        plans: dict[str, Plan] = {}
        records, task = [], None
        with open_workers_for(self.choice, self.resources) as workers:
            for number, target in enumerate(batch.targets, 1):
                try:
                    # Until it is replaced, the last task keeps the compiled graph for this one.
                    task, record = self._score(target, stage, number, workers, timings)
                except BadVolume as error:  # Any other failure stops the job, to be continued.
                    if len(batch.targets) + len(batch.failed) == 1:
                        raise
                    batch.skip(target.volume.name, error)
                else:
                    plans[record.name], choice = task.plan, task.choice
                    records.append(record)
        require(records, "No volume could be scored.\n" + "\n".join(batch.failed.values()))
        del task  # With it go the graph's buffers, before selection needs the memory.
        result = RunRecord(
            job=self.key,
            volume=records[0].name,
            volumes=records,
            failed=batch.failed,
            model=ModelRecord.of(self.model),
            settings=self.settings.model_copy(update={"exclude": links_to(self.earlier, out)}),
            shard=str(self.shard or ""),
            timings={name: round(value, 3) for name, value in timings.items()},
            **asdict(choice),
        )
        if not self.shard:
            run, threads = Run(stage.path, result), self.resources.local_threads
            finish_run(run, out, self.earlier, plans.__getitem__, choice, threads)
        return result

    def _score(
        self, target: Target, stage: Stage, number: int, workers: Workers, timings: dict[str, float]
    ) -> tuple[Inference, VolumeRecord]:
        with _faults_of_the_volume():
            plan = Plan.of(target, self.model)
        quadrant_px, side_px = self.settings.quadrant_px, self.resources.block_px
        tiles = sample_tiles(plan, self.sample_mpx, quadrant_px) if self.sample_mpx else None
        if tiles is not None:
            with _faults_of_the_volume():
                require(tiles, "No tile of the sample lies in the mask. Point --roi at it.")
            plan = plan.for_sample(sum(tile.size for tile in tiles))
        reducer = partial(reduce_to_quadrants, quadrant_px=quadrant_px)
        (task := Inference(plan, SCORING_OUTPUTS, [reducer], self.choice)).settle(workers)
        unit = round_up(SHARD_UNIT_PX, math.lcm(plan.grid_px, quadrant_px))
        region = (self.shard or Shard(1, 1)).share(
            target.extent, (plan.volume.chunks[0], unit, unit)
        )
        path, shape = (
            stage.path / scores_name(number),
            task.block_shape(workers, side_px, quadrant_px),
        )
        checkpoint = Checkpoint.resume(stage.checkpoint, path, task.key, shape, not side_px)
        sink = ScoreSink(path, plan.volume.shape, quadrant_px, checkpoint.shape[0])
        began, record = time.monotonic(), VolumeRecord.of(target, plan.view.survey)
        record.coverage, left = task.run(region, [(sink, checkpoint)], workers, "Scoring", tiles)
        record.sample = None if tiles is None else list(map(str, tiles))
        record.scores, record.scoring = path.name, self._key_of(target)
        record.precision = task.choice.precision
        timings["scoring_s"] += time.monotonic() - began
        timings["scored_mpx"] += left / 1e6
        return task, record
