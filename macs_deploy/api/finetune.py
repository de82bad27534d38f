"""`finetune`: learn from annotators' corrections."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from macs_deploy.api.models import write_model, write_network
from macs_deploy.api.score import as_list
from macs_deploy.api.target import Target
from macs_deploy.core.errors import MacsError, TransientError, require
from macs_deploy.core.grid import pad_to, shrink
from macs_deploy.core.model import Manifest, Model, PathLike, open_model
from macs_deploy.core.progress import log
from macs_deploy.core.sampling import GRID_PX
from macs_deploy.core.staging import Stage, job_key
from macs_deploy.core.types import NOT_JUDGED, Bytes
from macs_deploy.core.volumes import VolumeLike
from macs_serving.corrections.correction import Correction, Origin, save_learnt
from macs_serving.corrections.gathering import gather
from macs_serving.corrections.review import write_review
from macs_serving.crops import MARGIN_PX, context_grey
from macs_serving.run import Run, VolumeRecord, open_queue
from macs_serving.whereabouts import find_mask, find_model, find_volume
from macs_training import tuning
from macs_training.crops import Example
from macs_training.fit import pick_device
from macs_training.weights import load_weights

KEPT_MARGIN_PX = 32
"""Of a patch's context, in model pixels: enough for the network, little enough to crop around."""
REPLAY_WINDOWS = 32
WORTHWHILE_DICE = 0.005
HARMFUL_DICE = 0.02


def finetune(
    runs: PathLike | Run | Sequence[PathLike | Run],
    *more: PathLike | Run,
    out: PathLike,
    model: PathLike | Model | None = None,
    labels: VolumeLike = (),
    encoding: str | None = None,
    volume: VolumeLike = None,
    steps: int = tuning.STEPS,
    gamma: float = tuning.GAMMA,
    seed: int = 0,
    device: str = "auto",
) -> Model:
    """Train `model`, by default the last run's, on the corrections of all rounds so far.

    Those are in the runs given, in the runs that they excluded, and in the model's own copy of
    what it has learnt. `labels` are painted label volumes or WEBKNOSSOS downloads, to add to the
    `labels` folders, and `encoding` states what their values mean. `volume` is where the last
    run's volume is now, if it has moved or was an array. Also writes the page of `review`.
    """
    given = [open_queue(run) for run in [*as_list(runs), *more]][::-1]
    require(given, "Give at least one run.")
    require(gamma >= 0, f"--gamma is {gamma}, but must not be negative.")
    last = given[0]
    parent = find_model(last) if model is None else open_model(model)
    network, _ = load_weights(parent)
    recipe, where = tuning.recipe(steps, seed, gamma), pick_device(device)

    gathered = gather(given, as_list(labels), parent, encoding, volume)
    try:
        log.info("To see how each label was read, open %s", write_review(gathered))
    except TransientError as error:  # Someone else's run may be open for reading only.
        log.warning("%s", error)
    require(not gathered.problems, gathered.refusal())
    corrections, history = gathered.corrections, parent.manifest.training
    require(
        corrections,
        f"Nothing is labelled yet. Save corrections in {last.path / 'labels'}, or give --labels.",
    )

    def make(stage: Stage) -> Manifest:
        examples = [_example(c, _factor(parent, c.origin)) for c in corrections]
        pairs = [(c, e) for c, e in zip(corrections, examples, strict=True) if e.judged.any()]
        require(pairs, "Too little is painted to learn from.")
        newest = [e for c, e in pairs if c.origin.key not in gathered.learnt]
        older = [e for c, e in pairs if c.origin.key in gathered.learnt and newest]
        unseen = bool(newest)
        tissue = _unlabelled(last, volume, parent, seed)
        names = dict.fromkeys(c.origin.run for c, _ in pairs)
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
            "runs": [os.path.relpath(run.path, home) for run in gathered.rounds],
        }
        if unseen:
            helps = after - before >= WORTHWHILE_DICE
            report |= {
                "held_out_dice_before": round(before, 4),
                "held_out_dice_after": round(after, 4),
                "still_improving": helps,
            }
            log.info("Dice on held-out labels: %.3f before, %.3f after.", before, after)
            if after < before - HARMFUL_DICE:
                log.warning("This round made the model worse. Check the labels in review.html.")
            elif not helps:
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
        newest_volume = last.record.volumes[0]
        manifest.usual_resampling = (
            parent.manifest.usual_resampling
            if newest_volume.pixel_size_nm
            else newest_volume.resampling
        )
        save_learnt(stage.path, corrections)
        return write_network(stage.path, manifest, network, tissue)

    painted = [(c.origin.key, hashlib.sha256(c.label.tobytes()).hexdigest()) for c in corrections]
    return write_model(out, job_key(parent.identity, last.record.job, painted, recipe), make)


def _factor(model: Model, scored: Origin | VolumeRecord) -> float:
    """Without a pixel size, the scale at which the patch was scored."""
    size = scored.pixel_size_nm
    return model.manifest.resampling(size) if size else scored.resampling


def _example(correction: Correction, factor: float) -> Example:
    """With some context, at the model's pixel size."""
    margin = min(MARGIN_PX, int(KEPT_MARGIN_PX * factor))
    inner = slice(MARGIN_PX - margin, (margin - MARGIN_PX) or None)
    grey = shrink(correction.grey[inner, inner], factor)
    whole = Example.labelled(grey, np.pad(correction.label, margin, constant_values=NOT_JUDGED))
    judged = shrink(whole.judged, factor) == 255
    return Example(grey, shrink(whole.target & whole.judged, factor), judged * np.uint8(255))


def _unlabelled(run: Run, volume: VolumeLike, model: Model, seed: int) -> list[Bytes]:
    """A sample of the run's volume or, if that is out of reach, the queue's own crops."""
    record = run.record.volumes[0]
    if volume is not None or len(run.record.volumes) == 1:
        try:
            source, mask = find_volume(run, record, volume), find_mask(run, record)
            target = Target(source, record.roi, mask, record.pixel_size_nm, record.membranes)
            return target.sample(_factor(model, record), REPLAY_WINDOWS, 256, seed)
        except MacsError as error:
            if volume is not None:
                raise
            log.info("Using the queue's crops in place of the volume: %s", error)
    rejected = run.rejected()
    patches = [patch for patch in run.queue if patch not in rejected][:REPLAY_WINDOWS]
    greys = (shrink(context_grey(run, p), _factor(model, run.volume_of(p))) for p in patches)
    return [pad_to(grey, GRID_PX) for grey in greys]
