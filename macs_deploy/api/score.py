"""`score`: rank a volume's patches and write a run folder."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from macs_deploy.api.jobs import open_workers, start_plan, torch_module
from macs_deploy.core.errors import BadVolume, MacsError, TransientError, require
from macs_deploy.core.model import Model, PathLike, open_model
from macs_deploy.core.progress import log
from macs_deploy.core.staging import is_free, job_key, staged
from macs_deploy.core.volumes import Volume, VolumeLike, open_volume
from macs_serving import cells
from macs_serving.checkpoint import Checkpoint
from macs_serving.finish import finish_run
from macs_serving.pipeline import run_blocks
from macs_serving.plan import Options, Plan, lay_out
from macs_serving.run import (
    RECORD,
    ModelRecord,
    Run,
    RunRecord,
    Settings,
    VolumeRecord,
    open_run,
    with_earlier_rounds,
)
from macs_serving.scores import ScoreSink, scores_name
from macs_serving.selection import check_settings
from macs_serving.shards import Shard


def score(
    volume: VolumeLike,
    *more: VolumeLike,
    model: PathLike | Model | None = None,
    out: PathLike | None = None,
    k: int = 50,
    patch: int = 256,
    strategy: str = "diverse",
    exclude: PathLike | Run | Sequence[PathLike | Run] = (),
    nearby: int | None = None,
    seed: int = 0,
    shard: str | None = None,
    **options: Any,
) -> Run:
    """Rank the patches of one or more volumes, and queue the `k` most worth annotating.

    `options` are those of `macs_serving.plan.Options`: runtime, device, precision, roi, mask,
    pixel_size, membranes, threads, block, cluster and workers. Without `out`, the run is named
    after the volume. A stopped job continues when called again. In a batch, a volume that cannot
    be scored is listed in `record.failed` and does not stop the others. A `shard`, as "I/N",
    writes scores only; `select` makes the queue from all N runs.
    """
    started = time.monotonic()
    job, scorer = Options(**options), open_model(model)
    settings = Settings(k=k, patch=patch, strategy=strategy, nearby=nearby, seed=seed)
    check_settings(settings)
    part = None if shard is None else Shard.parse(shard)
    earlier = with_earlier_rounds(as_list(exclude))
    volumes, failed = _open_all([*as_list(volume), *more])

    scoring = job_key([(v.name, v.identity) for v in volumes], scorer.identity, job.key(), patch)
    key = queue_key(job_key(scoring, part), settings, earlier)
    path = _default_out(volumes[0], key, part) if out is None else Path(out).resolve()
    if run := finished(path, key):
        return run
    settings.exclude = relative_paths(earlier, path)

    plans: dict[str, Plan] = {}
    records, pixels, seconds = [], 0, 0.0
    names, watched = [v.name for v in volumes], job.watched(*volumes)
    with staged(path, job_key(scoring, part), inputs=names, watched=watched) as stage:
        stage.path.mkdir(exist_ok=True)
        with open_workers(job) as workers:
            for number, source in enumerate(volumes, 1):
                scores = stage.path / scores_name(number)
                try:
                    with _faults_of_the_volume():
                        laid_out = lay_out(source, scorer, cells.OUTPUTS, job, torch_module)
                    plan = start_plan(laid_out, workers)
                    region = part.share_of_cells(plan, patch // 2) if part else plan.extent
                    checkpoint = Checkpoint.resume(stage.checkpoint, scores, plan, patch // 2)
                    sink = ScoreSink(scores, source.shape, patch // 2, checkpoint.block[0])
                    left, began = region.size - checkpoint.done.total, time.monotonic()
                    coverage = run_blocks(plan, region, [(sink, checkpoint)], "Scoring", workers)
                except BadVolume as error:  # Any other failure stops the job, to be continued.
                    if len(volumes) + len(failed) == 1:
                        raise
                    _skip(source.name, error, failed)
                else:
                    pixels, seconds = pixels + left, seconds + time.monotonic() - began
                    plans[source.name] = plan.stopped(job.threads)
                    same_job = job_key(source.identity, scorer.identity, job.key(), patch)
                    records.append(VolumeRecord.of(plan, scores.name, same_job, coverage))
        require(records, "No volume could be scored.\n" + "\n".join(failed.values()))

        del plan  # With it go the scoring graph's buffers, before selection needs memory.
        record = RunRecord(
            job=key,
            volume=records[0].name,
            volumes=records,
            failed=failed,
            model=ModelRecord.of(scorer),
            settings=settings,
            shard=str(part or ""),
            **asdict(plans[records[0].name].choice),
        )
        run = Run(stage.path, record)
        if not part:
            finish_run(run, earlier, plans.__getitem__)
        record.timings = {
            "total_s": round(time.monotonic() - started, 3),
            "scoring_s": round(seconds, 3),
            "scored_mpx": round(pixels / 1e6, 3),
        }
        run.save()
    return Run(path.resolve(), record)


def as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def queue_key(scoring: str, settings: Settings, earlier: Sequence[Run]) -> str:
    return job_key(scoring, settings, [(run.record.job, run.rejected()) for run in earlier])


def relative_paths(runs: Sequence[Run], out: Path) -> list[str]:
    """Relative, so that a project's rounds can be moved together."""
    return [os.path.relpath(run.path, out.resolve()) for run in runs]


def finished(path: Path, key: str) -> Run | None:
    if (path / RECORD).is_file() and (run := open_run(path)).record.job == key:
        log.info("%s is already the result of this job.", path)
        return run
    return None


def _open_all(sources: Sequence[VolumeLike]) -> tuple[list[Volume], dict[str, str]]:
    volumes: dict[str, Volume] = {}
    errors = {}
    for number, source in enumerate(sources, 1):
        try:
            with _faults_of_the_volume():
                volume = open_volume(source)
                if volume.name == "<array>" and len(sources) > 1:
                    volume = replace(volume, name=f"<array {number}>")
                _ = volume.identity  # This reads a store's first chunks, which may be damaged.
        except BadVolume as error:
            errors[str(source)] = error
            continue
        volumes[volume.name] = volume
    require(volumes, "\n".join(map(str, errors.values())) or "Give at least one volume.")
    failed: dict[str, str] = {}
    for name, reason in errors.items():
        _skip(name, reason, failed)
    return list(volumes.values()), failed


@contextmanager
def _faults_of_the_volume() -> Iterator[None]:
    try:
        yield
    except (TransientError, BadVolume):
        raise
    except MacsError as error:
        raise BadVolume(str(error)) from error


def _skip(name: str, error: MacsError, failed: dict[str, str]) -> None:
    failed[name] = str(error)
    facts = {"event": "volume_failed", "volume": name}
    log.warning("Skipping %s. %s", name, error, extra={"facts": facts})


def _default_out(volume: Volume, key: str, shard: Shard | None) -> Path:
    """VOLUME-run, or the next free number after it, unless one of them is this very job."""
    source = Path(volume.name)
    file = next((p for p in source.parents if p.is_file()), source)
    stem = file.name.split(".")[0].strip("<>") or "volume"
    stem = stem.encode(errors="replace").decode().replace("?", "_")  # The scores need UTF-8.
    folder = source.parent if Path.cwd().is_relative_to(source) else Path()
    stem += f"-shard-{shard.number}-of-{shard.count}" if shard else "-run"
    names = (folder / f"{stem}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(
        p for p in names if is_free(p) or ((p / RECORD).is_file() and open_run(p).record.job == key)
    )
