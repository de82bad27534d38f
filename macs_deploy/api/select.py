"""`select`: a new queue from stored scores."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from macs_deploy.api.score import as_list, finished, queue_key, relative_paths
from macs_deploy.core.errors import require
from macs_deploy.core.model import Model, PathLike, open_model
from macs_deploy.core.staging import job_key, staged
from macs_deploy.core.volumes import VolumeLike
from macs_serving import crops
from macs_serving.finish import finish_run
from macs_serving.plan import Options, Plan, make_plan
from macs_serving.run import Run, Settings, VolumeRecord, open_run, with_earlier_rounds
from macs_serving.selection import check_settings


def select(
    runs: PathLike | Run | Sequence[PathLike | Run],
    *more: PathLike | Run,
    out: PathLike,
    k: int = 50,
    patch: int | None = None,
    strategy: str = "diverse",
    exclude: PathLike | Run | Sequence[PathLike | Run] = (),
    nearby: int | None = None,
    seed: int = 0,
    volume: VolumeLike = None,
    model: PathLike | Model | None = None,
) -> Run:
    """Choose again from the scores of one or more runs, with no new pass over their volumes.

    `volume` and `model` say where those of the run are now, if they have moved or were arrays.
    """
    started = time.monotonic()
    sources = [open_run(run) for run in [*as_list(runs), *more]]
    require(sources, "Give at least one run.")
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
    settings = Settings(
        k=k, patch=first.settings.patch, strategy=strategy, nearby=nearby, seed=seed
    )
    check_settings(settings)
    scorer = first.model.open() if model is None else open_model(model)
    require(
        scorer.hash == first.model.hash, f"{scorer.path} is not the model that gave these scores."
    )
    earlier = with_earlier_rounds(as_list(exclude))
    out, key = Path(out), queue_key(job_key([run.record.job for run in sources]), settings, earlier)
    if done := finished(out, key):
        return done
    settings.exclude = relative_paths(earlier, out)

    parts = [(run, part) for run in sources for part in run.record.volumes]
    names = [part.name for _, part in parts]
    require(len(set(names)) == len(names), "The runs share a volume. Give each volume once.")
    require(volume is None or len(parts) == 1, "--volume can stand for a single volume only.")
    with staged(out, key, inputs=names) as stage:
        shutil.rmtree(stage.path, ignore_errors=True)
        records = []
        for number, (run, part) in enumerate(parts, 1):
            scores = "scores.zarr" if number == 1 else f"scores-{number}.zarr"
            shutil.copytree(run.path / part.scores, stage.path / scores)
            records.append(part.model_copy(update={"scores": scores}))
        failed = {
            n: why for run in sources for n, why in run.record.failed.items() if n not in names
        }
        record = first.model_copy(
            update={"job": key, "volumes": records, "settings": settings, "failed": failed}
        )
        result = Run(stage.path, record)
        finish_run(result, earlier, lambda part: replan(part, scorer, crops.OUTPUTS, volume))
        record.timings = {"total_s": round(time.monotonic() - started, 3)}
        result.save()
    return Run(out.resolve(), record)


def replan(
    record: VolumeRecord, model: Model, outputs: Sequence[str], volume: VolumeLike = None
) -> Plan:
    """A plan for the volume of an earlier run, which must still hold the same data."""
    require(
        volume is not None or not record.name.startswith("<array"),
        "The run was made from an array. Pass that array as `volume`.",
    )
    options = Options(roi=record.roi, pixel_size=record.pixel_size_nm, membranes=record.membranes)
    plan = make_plan(record.name if volume is None else volume, model, outputs, options)
    comparable = plan.feed.factor == record.resampling
    require(
        plan.volume.shape == record.shape
        and (not comparable or plan.feed.survey.levels == record.levels),
        f"{plan.volume.name} does not hold the data that was scored. Score it again.",
    )
    return plan
