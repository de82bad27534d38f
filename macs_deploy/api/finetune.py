"""`finetune`: learn from annotators' corrections."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from macs_deploy.api.corrections import context_grey, gather
from macs_deploy.api.models import write_model, write_network
from macs_deploy.api.score import as_list
from macs_deploy.api.target import Target
from macs_deploy.core.errors import MacsError, require
from macs_deploy.core.grid import pad_to
from macs_deploy.core.model import Manifest, Model, PathLike, open_model
from macs_deploy.core.progress import log
from macs_deploy.core.sampling import GRID_PX
from macs_deploy.core.staging import Stage, job_key
from macs_deploy.core.types import Bytes
from macs_deploy.core.volumes import VolumeLike
from macs_serving.run import RECORD, Run, with_earlier_rounds
from macs_training import tuning
from macs_training.fit import pick_device
from macs_training.weights import load_weights

REPLAY_WINDOWS = 32
WORTHWHILE_DICE = 0.005


def finetune(
    runs: PathLike | Run | Sequence[PathLike | Run],
    *more: PathLike | Run,
    out: PathLike,
    model: PathLike | Model | None = None,
    labels: VolumeLike = (),
    volume: VolumeLike = None,
    steps: int = tuning.STEPS,
    gamma: float = tuning.GAMMA,
    seed: int = 0,
    device: str = "auto",
) -> Model:
    """Train `model`, by default the last run's, on the corrections of all rounds so far.

    Those are the runs given, the runs that they excluded, and the runs that the model has learnt
    from. `labels` are painted label volumes or WEBKNOSSOS downloads, to add to the `labels`
    folders. `volume` is where the last run's volume is now, if it has moved or was an array.
    """
    given = with_earlier_rounds([*as_list(runs), *more][::-1])
    require(given, "Give at least one run.")
    require(gamma >= 0, f"--gamma is {gamma}, but must not be negative.")
    last = given[0]
    parent = last.record.model.open() if model is None else open_model(model)
    require(
        model is not None or parent.is_or_was(last.record.model.hash),
        f"{parent.path} has changed since it scored {last.path}. To use it anyway, give --model.",
    )
    network, _ = load_weights(parent)
    recipe, where = tuning.recipe(steps, seed, gamma), pick_device(device)

    history = parent.manifest.training
    learnt = [(parent.path / name).resolve() for name in history.get("runs", [])]
    for path in learnt:
        if not (path / RECORD).exists():
            log.warning("An earlier round is no longer at %s. If it has moved, name it too.", path)
    rounds = with_earlier_rounds([*given, *(path for path in learnt if (path / RECORD).exists())])
    # A canvas that served an earlier round is needed again for that round's patches.
    canvases = [os.path.abspath(s) if isinstance(s, str | Path) else s for s in as_list(labels)]  # noqa: PTH100
    remembered = (os.path.normpath(parent.path / name) for name in history.get("labels", []))
    named = [s for s in canvases if isinstance(s, str)]
    canvases += [name for name in remembered if name not in named and Path(name).exists()]
    corrections = gather(rounds, canvases)
    require(
        corrections,
        f"Nothing is labelled yet. Save corrections in {last.path / 'labels'}, or give --labels.",
    )

    def factor_of(run: Run, volume_name: str) -> float:
        record = next(v for v in run.record.volumes if v.name == volume_name)
        return parent.manifest.resampling(record.pixel_size_nm)

    def make(stage: Stage) -> Manifest:
        examples = [c.example(factor_of(c.run, c.patch.volume)) for c in corrections]
        pairs = [(c, e) for c, e in zip(corrections, examples, strict=True) if e.judged.any()]
        require(pairs, "Too little is painted to learn from.")
        newest = [e for c, e in pairs if c.run.path not in learnt]
        older = [e for c, e in pairs if c.run.path in learnt and newest]
        unseen = bool(newest)
        tissue = _unlabelled(last, volume, factor_of(last, last.record.volume), seed)
        names = dict.fromkeys(c.run.path.name for c, _ in pairs)
        log.info("Learning from %d patches of %s.", len(pairs), ", ".join(names))
        before, after = tuning.tune(
            network, older, newest or [e for _, e in pairs], tissue, recipe, where
        )

        home = Path(out).resolve()
        report = {
            "round": history.get("round", 0) + 1,
            "patches": len(pairs),
            "steps": steps,
            "gamma": gamma,
            "seed": seed,
            "runs": [os.path.relpath(run.path, home) for run in rounds],
            "labels": [os.path.relpath(s, home) for s in canvases if isinstance(s, str)],
        }
        if unseen:
            helps = after - before >= WORTHWHILE_DICE
            report |= {
                "held_out_dice_before": round(before, 4),
                "held_out_dice_after": round(after, 4),
                "still_improving": helps,
            }
            log.info("Dice on held-out labels: %.3f before, %.3f after.", before, after)
            if not helps:
                log.info("This round hardly helped, so more rounds are unlikely to.")
        else:
            log.info("The model has learnt from these runs before, so no label can show a gain.")
        kept = {"architecture", "width", "pixel_size_nm", "pixel_size_range_nm", "training_data"}
        manifest = Manifest(
            name=home.name,
            kind="student",
            parents=[parent.manifest.name],
            training=report,
            **parent.manifest.model_dump(include=kept),
        )
        return write_network(stage.path, manifest, network, tissue, tissue[::-1][:24])

    painted = [
        (c.run.record.job, c.patch.rank, hashlib.sha256(c.label.tobytes()).hexdigest())
        for c in corrections
    ]
    return write_model(out, job_key(parent.hash, painted, recipe), make)


def _unlabelled(run: Run, volume: VolumeLike, factor: float, seed: int) -> list[Bytes]:
    """A sample of the run's volume or, if that is out of reach, the queue's own crops."""
    record = run.record.volumes[0]
    if volume is not None or len(run.record.volumes) == 1:
        try:
            source = record.name if volume is None else volume
            mask = None if record.mask == "<array>" else record.mask
            target = Target(source, record.roi, mask, record.pixel_size_nm, record.membranes)
            require(target.volume.shape == record.shape, f"{target.volume.name} has another shape.")
            return target.sample(factor, REPLAY_WINDOWS, 256, seed)
        except MacsError as error:
            if volume is not None:
                raise
            log.info("Using the queue's crops in place of the volume: %s", error)
    rejected = run.rejected()
    patches = [patch for patch in run.queue if patch not in rejected][:REPLAY_WINDOWS]
    return [pad_to(context_grey(run, patch, factor), GRID_PX) for patch in patches]
