"""`predict`: membrane probability for a whole volume."""

import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from macs_deploy.api.jobs import make_plan, open_workers
from macs_deploy.core.errors import require
from macs_deploy.core.model import Model, PathLike, open_model
from macs_deploy.core.progress import log
from macs_deploy.core.runner import PROBABILITY, UNCERTAINTY
from macs_deploy.core.staging import Stage, job_key, staged
from macs_deploy.core.volumes import VolumeLike, open_volume
from macs_serving.checkpoint import Checkpoint
from macs_serving.maps import SINKS, SMALLEST_CHUNK_PX, stored_key
from macs_serving.pipeline import Workers, run_blocks
from macs_serving.plan import Options, Plan
from macs_serving.shards import Shard, agree


def predict(
    volume: VolumeLike,
    out: PathLike,
    *,
    model: PathLike | Model | None = None,
    uncertainty: PathLike | None = None,
    shard: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write membrane probability as uint8, in the volume's shape, to `.zarr` or `.tif`.

    `uncertainty` names a second output for the per-pixel score; `options` are as for `score`.
    A stopped job continues when called again. The N jobs of `shard`, as "I/N", all name the same
    outputs, which appear when the last job has finished.
    """
    started = time.monotonic()
    job, predictor, source = Options(**options), open_model(model), open_volume(volume)
    paths = {PROBABILITY: Path(out)} | ({UNCERTAINTY: Path(uncertainty)} if uncertainty else {})
    part = Shard.parse("1/1" if shard is None else shard)
    for path in paths.values():
        require(path.suffix.lower() in SINKS, f"{path} must end in .zarr or .tif.")
        require(
            part.count == 1 or path.suffix.lower() == ".zarr",
            "Several nodes cannot safely write to one TIFF. With --shard, write to .zarr.",
        )
    require(
        len({p.resolve() for p in paths.values()}) == len(paths), "The two outputs must differ."
    )
    keys = {name: job_key(source.identity, predictor.identity, job.key(), name) for name in paths}
    summary: dict[str, Any] = {name: str(path.resolve()) for name, path in paths.items()}
    summary |= {"shape": source.shape, "model": predictor.manifest.name}

    missing = [name for name, path in paths.items() if stored_key(path) != keys[name]]
    if not missing:
        log.info("%s is already the result of this job.", out)
        return summary
    with ExitStack() as stack:
        stages = {
            name: stack.enter_context(
                staged(
                    paths[name],
                    job_key(keys[name], part.count),
                    inputs=[source.name],
                    watched=job.watched(source),
                    part=(part.number, part.count),
                )
            )
            for name in missing
        }
        with open_workers(job) as workers:
            plan = make_plan(source, predictor, missing, job, workers)
            if part.count > 1:
                plan, checkpoints = _join(plan, list(stages.values()), workers)
            else:
                checkpoints = _resume(plan, list(stages.values()))
            with stages[missing[0]].alone():
                sinks = [
                    (SINKS[c.output.suffix.lower()](c.output, name, plan, c.block, keys[name]), c)
                    for name, c in zip(missing, checkpoints, strict=True)
                ]
            region = part.share(plan.extent, checkpoints[0].block)
            coverage = run_blocks(plan, region, sinks, "Predicting", workers)
    if shard:
        summary |= {"shard": str(part), "complete": stored_key(Path(out)) == keys[PROBABILITY]}
        if not summary["complete"]:
            log.info("%s will appear when the last shard has finished.", out)
    return summary | {
        **asdict(plan.choice),
        "membranes": plan.feed.survey.membranes,
        "resampling": plan.feed.factor,
        "coverage": coverage.shares(),
        "total_s": round(time.monotonic() - started, 3),
    }


def _resume(plan: Plan, stages: list[Stage]) -> list[Checkpoint]:
    checkpoints = [Checkpoint.resume(s.checkpoint, s.path, plan, SMALLEST_CHUNK_PX) for s in stages]
    if len({checkpoint.block for checkpoint in checkpoints}) > 1:
        for checkpoint in checkpoints:
            checkpoint.restart(checkpoints[0].block)
    return checkpoints


def _join(plan: Plan, stages: list[Stage], workers: Workers) -> tuple[Plan, list[Checkpoint]]:
    """Fall in with the shard that came first."""
    with stages[0].alone():
        folders, own = [stage.path.parent for stage in stages], plan.choice.on_any_gpu()
        choice, block = agree(folders, plan, plan.block_shape(SMALLEST_CHUNK_PX))
    if choice != own:
        log.info("Changing to %s, as the other shards run.", choice)
        device = plan.choice.device if choice.device == own.device else choice.device
        plan = workers.start(replace(plan, choice=replace(choice, device=device)))
    return plan, [Checkpoint.of_shard(s.checkpoint, s.path, plan, block) for s in stages]
