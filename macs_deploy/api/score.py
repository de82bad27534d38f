"""`score`: rank a volume's patches and write a run folder."""

import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from macs_deploy.core.errors import MacsError, require
from macs_deploy.core.model import Model, PathLike, open_model
from macs_deploy.core.progress import log
from macs_deploy.core.staging import is_free, job_key, staged
from macs_deploy.core.volumes import Volume, VolumeLike, open_volume
from macs_serving import cells, crops
from macs_serving.checkpoint import Checkpoint
from macs_serving.finish import finish_run
from macs_serving.pipeline import run_blocks
from macs_serving.plan import Options, Plan, make_plan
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
from macs_serving.scores import ScoreSink
from macs_serving.selection import check_settings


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
    **options: Any,
) -> Run:
    """Rank the patches of one or more volumes, and queue the `k` most worth annotating.

    `options` are those of `macs_serving.plan.Options`: runtime, device, precision, roi, mask,
    pixel_size, membranes, threads and block. Without `out`, the run is named after the volume.
    A stopped job continues when called again. In a batch, a volume that cannot be scored is
    listed in `record.failed` and does not stop the others.
    """
    started = time.monotonic()
    job, scorer = Options(**options), open_model(model)
    settings = Settings(k=k, patch=patch, strategy=strategy, nearby=nearby, seed=seed)
    check_settings(settings)
    earlier = with_earlier_rounds(as_list(exclude))
    volumes, failed = _open_all([*as_list(volume), *more])

    scoring = job_key([(v.name, v.identity) for v in volumes], scorer.hash, job.key(), patch)
    key = queue_key(scoring, settings, earlier)
    path = _default_out(volumes[0], key) if out is None else Path(out)
    if run := finished(path, key):
        return run
    settings.exclude = relative_paths(earlier, path)

    plans: dict[str, Plan] = {}
    records, pixels, seconds = [], 0, 0.0
    with staged(path, scoring, inputs=[v.name for v in volumes]) as stage:
        stage.path.mkdir(exist_ok=True)
        for number, source in enumerate(volumes, 1):
            scores = stage.path / ("scores.zarr" if number == 1 else f"scores-{number}.zarr")
            try:
                plan = make_plan(source, scorer, cells.OUTPUTS, job)
                checkpoint = Checkpoint.resume(stage.checkpoint, scores, plan, patch // 2)
                sink = ScoreSink(scores, source.shape, patch // 2, checkpoint.block[0])
                pixels += plan.extent.size - checkpoint.done_px
                seconds += run_blocks(plan, [(sink, checkpoint)], "Scoring")
            except MacsError as error:
                if len(volumes) + len(failed) == 1:
                    raise
                failed[source.name] = str(error)
                log.warning("Skipping %s. %s", source.name, error)
            else:
                plans[source.name] = plan.for_outputs(crops.OUTPUTS)
                records.append(VolumeRecord.of(plan, scores.name))
        require(records, "No volume could be scored.\n" + "\n".join(failed.values()))

        del plan  # With it go the scoring graph's buffers, before selection needs memory.
        engine = plans[records[0].name].engine
        record = RunRecord(
            job=key,
            volume=records[0].name,
            volumes=records,
            failed=failed,
            model=ModelRecord.of(scorer),
            settings=settings,
            runtime=engine.runtime,
            device=engine.device,
            precision=engine.precision,
        )
        run = Run(stage.path, record)
        finish_run(run, earlier, lambda v: plans[v.name])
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
    failed = {}
    for number, source in enumerate(sources, 1):
        try:
            volume = open_volume(source)
        except MacsError as error:
            failed[str(source)] = str(error)
            continue
        if volume.name == "<array>" and len(sources) > 1:
            volume = replace(volume, name=f"<array {number}>")
        volumes[volume.name] = volume
    require(volumes, "\n".join(failed.values()) or "Give at least one volume.")
    for name, reason in failed.items():
        log.warning("Skipping %s. %s", name, reason)
    return list(volumes.values()), failed


def _default_out(volume: Volume, key: str) -> Path:
    """VOLUME-run, or the next free number after it, unless one of them is this very job."""
    source = Path(volume.name)
    file = next((p for p in source.parents if p.is_file()), source)
    stem = file.name.split(".")[0].strip("<>") or "volume"
    folder = source.parent if Path.cwd().is_relative_to(source) else Path()
    names = (folder / f"{stem}-run{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(
        p for p in names if is_free(p) or ((p / RECORD).is_file() and open_run(p).record.job == key)
    )
