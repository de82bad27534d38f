"""`predict`: membrane probability for a whole volume."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from macs_deploy.core.errors import require
from macs_deploy.core.model import Model, PathLike, open_model
from macs_deploy.core.progress import log
from macs_deploy.core.runner import PROBABILITY, UNCERTAINTY
from macs_deploy.core.staging import job_key, staged
from macs_deploy.core.volumes import VolumeLike, open_volume
from macs_serving.checkpoint import Checkpoint
from macs_serving.maps import SINKS, SMALLEST_CHUNK_PX, stored_key
from macs_serving.pipeline import run_blocks
from macs_serving.plan import Options, make_plan


def predict(
    volume: VolumeLike,
    out: PathLike,
    *,
    model: PathLike | Model | None = None,
    uncertainty: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write membrane probability as uint8, in the volume's shape, to `.zarr` or `.tif`.

    `uncertainty` names a second output for the per-pixel score; `options` are as for `score`.
    A stopped job continues when called again.
    """
    started = time.monotonic()
    job, predictor, source = Options(**options), open_model(model), open_volume(volume)
    paths = {PROBABILITY: Path(out)} | ({UNCERTAINTY: Path(uncertainty)} if uncertainty else {})
    for path in paths.values():
        require(path.suffix.lower() in SINKS, f"{path} must end in .zarr or .tif.")
    require(
        len({p.resolve() for p in paths.values()}) == len(paths), "The two outputs must differ."
    )
    keys = {name: job_key(source.identity, predictor.hash, job.key(), name) for name in paths}
    summary: dict[str, Any] = {name: str(path.resolve()) for name, path in paths.items()}
    summary |= {"shape": source.shape, "model": predictor.manifest.name}

    missing = [name for name, path in paths.items() if stored_key(path) != keys[name]]
    if not missing:
        log.info("%s is already the result of this job.", out)
        return summary
    with ExitStack() as stack:
        stages = [
            stack.enter_context(staged(paths[n], keys[n], inputs=[source.name])) for n in missing
        ]
        plan = make_plan(source, predictor, missing, job)
        checkpoints = [
            Checkpoint.resume(s.checkpoint, s.path, plan, SMALLEST_CHUNK_PX) for s in stages
        ]
        if len({checkpoint.block for checkpoint in checkpoints}) > 1:
            for checkpoint in checkpoints:
                checkpoint.restart(checkpoints[0].block)
        sinks = [
            (SINKS[c.output.suffix.lower()](c.output, name, plan, c.block, keys[name]), c)
            for name, c in zip(missing, checkpoints, strict=True)
        ]
        run_blocks(plan, sinks, "Predicting")
    return summary | {
        "runtime": plan.engine.runtime,
        "device": plan.engine.device,
        "precision": plan.engine.precision,
        "membranes": "bright" if plan.feed.survey.bright_membranes else "dark",
        "total_s": round(time.monotonic() - started, 3),
    }
