"""`select`: a new queue from stored scores."""

import shutil
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from macs_deploy.api.jobs import torch_module
from macs_deploy.api.score import as_list, finished, queue_key, relative_paths
from macs_deploy.core.errors import require
from macs_deploy.core.model import Model, PathLike, open_model
from macs_deploy.core.staging import job_key, staged
from macs_deploy.core.survey import survey
from macs_deploy.core.volumes import VolumeLike
from macs_serving import crops
from macs_serving.finish import finish_run
from macs_serving.merge import copy_scores, group_by_volume
from macs_serving.plan import Options, Plan, lay_out
from macs_serving.run import Run, Settings, VolumeRecord, open_run, with_earlier_rounds
from macs_serving.selection import check_settings
from macs_serving.whereabouts import find_model, find_volume


def select(
    runs: PathLike | Run | Sequence[PathLike | Run],
    *more: PathLike | Run,
    out: PathLike,
    k: int | None = None,
    patch: int | None = None,
    strategy: str | None = None,
    exclude: PathLike | Run | Sequence[PathLike | Run] = (),
    nearby: int | None = None,
    seed: int | None = None,
    volume: VolumeLike = None,
    model: PathLike | Model | None = None,
) -> Run:
    """Choose again from the scores of one or more runs, with no new pass over their volumes.

    The defaults are `score`'s or, for shards, what the shards were given.
    `volume` and `model` say where those of the run are now, if they have moved or were arrays.
    """
    started = time.monotonic()
    sources = [open_run(run) for run in [*as_list(runs), *more]]
    require(sources, "Give at least one run.")
    # Shards come first, and the order in which they are named cannot show.
    sources.sort(key=lambda r: (-len(r.record.volumes) if r.record.shard else 0, r.record.shard))
    first = sources[0].record
    for run in sources:
        require(
            (run.record.model.hash, run.record.settings.patch)
            == (first.model.hash, first.settings.patch),
            f"{run.path} and {sources[0].path} differ in model or patch size, so their scores "
            "cannot be compared.",
        )
    require(
        patch in (None, first.settings.patch),
        f"These scores are for patches of {first.settings.patch} px. For {patch} px, score again.",
    )
    usual = first.settings if first.shard else Settings(patch=first.settings.patch)
    given: dict[str, Any] = {
        "k": k,
        "strategy": strategy,
        "nearby": nearby,
        "seed": seed,
        "exclude": [],
    }
    settings = Settings(**usual.model_dump() | {n: v for n, v in given.items() if v is not None})
    check_settings(settings)
    scorer = find_model(sources[0]) if model is None else open_model(model)
    require(
        scorer.is_or_was(first.model.hash),
        f"{scorer.path} is not the model that gave these scores.",
    )
    earlier = with_earlier_rounds(
        [*as_list(exclude), *(sources[0].path / n for n in usual.exclude)]
    )
    out, key = (
        Path(out).resolve(),
        queue_key(job_key([run.record.job for run in sources]), settings, earlier),
    )
    if done := finished(out, key):
        return done
    settings.exclude = relative_paths(earlier, out)

    groups, failed = group_by_volume(sources)
    require(volume is None or len(groups) == 1, "--volume can stand for a single volume only.")
    by_name = {parts[0][1].name: parts[0] for parts in groups}
    with staged(out, key, inputs=list(by_name)) as stage:
        shutil.rmtree(stage.path, ignore_errors=True)
        records = copy_scores(groups, stage.path)
        changes = {"job": key, "settings": settings, "failed": failed, "shard": ""}
        record = first.model_copy(update=changes | {"volume": records[0].name, "volumes": records})
        result = Run(stage.path, record)
        finish_run(result, earlier, cache(lambda name: _replan(*by_name[name], scorer, volume)))
        record.timings = {"total_s": round(time.monotonic() - started, 3)}
        result.save()
    return Run(out, record)


def _replan(run: Run, record: VolumeRecord, model: Model, given: VolumeLike) -> Plan:
    """A plan that sees the volume of an earlier run just as that run did."""
    volume = find_volume(run, record, given)
    whole = survey([volume], record.resampling)
    require(
        # The crops of a run from the first release have told already, and more exactly.
        record.has_levels(whole.levels, exactly=bool(record.identity))
        or (run.queue and not record.identity),
        f"{volume.name} does not hold the data that was scored. Score it again.",
    )
    options = Options(device="cpu", roi=record.roi, pixel_size=record.pixel_size_nm)
    whole = whole.inverted() if record.membranes == "bright" else whole
    return lay_out(volume, model, crops.OUTPUTS, options, torch_module, whole)
