"""`finetune`: one round of learning from annotators' corrections."""

import hashlib
from pathlib import Path

import numpy as np

from macs_core.errors import MacsError, require
from macs_core.grid import pad_to, resample
from macs_core.models.folder import Model
from macs_core.models.manifest import Manifest
from macs_core.preprocessing.sampling import GRID_PX
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.runs.corrections import Correction, Origin, save_learnt
from macs_core.runs.folder import MARGIN_PX, Run
from macs_core.runs.gathering import Gathered
from macs_core.runs.history import Round, links_to
from macs_core.runs.record import VolumeRecord
from macs_core.runs.whereabouts import find_mask, find_volume
from macs_core.staging import job_key
from macs_core.types import NOT_JUDGED, Bytes
from macs_core.volumes import VolumeLike
from macs_training.adaptation.tuning import tune, tuning_recipe
from macs_training.data.crops import Example
from macs_training.fit import pick_device
from macs_training.networks.weights import Trained, load_weights

KEPT_MARGIN_PX = 32
"""Of a patch's context, in model pixels: enough for the network, little enough to crop around."""
REPLAY_WINDOWS = 32
WORTHWHILE_DICE = 0.005
HARMFUL_DICE = 0.02
"""A gain and a loss on held-out labels. Between seeds, Dice varies by about the first."""


class FineTuning:
    def __init__(self, parent: Model, steps: int, seed: int, gamma: float, device: str) -> None:
        require(gamma >= 0, f"--gamma is {gamma}, but must not be negative.")
        self._parent, self._network = parent, load_weights(parent)[0]
        self._recipe, self._device = tuning_recipe(steps, seed, gamma), pick_device(device)

    def key(self, gathered: Gathered) -> str:
        labels = [
            (c.origin.key, hashlib.sha256(c.label.tobytes()).hexdigest())
            for c in gathered.corrections
        ]
        return job_key(self._parent.identity, gathered.rounds[0].record.job, labels, self._recipe)

    def run(self, gathered: Gathered, volume: VolumeLike, folder: Path, out: Path) -> Trained:
        """Also stores the corrections in `folder`, which is to become `out`."""
        parent, recipe, last = self._parent, self._recipe, gathered.rounds[0]
        examples = (
            (c.origin, _example(c, _resampling(parent, c.origin))) for c in gathered.corrections
        )
        pairs = [(origin, example) for origin, example in examples if example.judged.any()]
        require(pairs, "Too little is painted to learn from.")
        newest = [e for origin, e in pairs if origin.key not in gathered.learnt]
        older = [e for origin, e in pairs if origin.key in gathered.learnt]
        tissue = unlabelled_tissue(last, volume, parent, recipe.seed)
        names = ", ".join(dict.fromkeys(origin.run for origin, _ in pairs))
        log.info("Learning from %d patches of %s.", len(pairs), names)
        labels = (older, newest) if newest else ([], older)
        before, after = tune(self._network, *labels, tissue, recipe, self._device)

        record = Round(
            round=Round.of(parent).round + 1,
            patches=len(pairs),
            steps=recipe.steps,
            gamma=recipe.gamma,
            seed=recipe.seed,
            runs=links_to(gathered.rounds, out),
        )
        if newest:
            _judge(record, before, after)
        else:
            log.info("The model has learnt from these runs before, so no label can show a gain.")
        kept = {"architecture", "width", "training_data", "usual_resampling"}
        manifest = Manifest(
            kind="student",
            parents=[parent.manifest.name],
            training=record.model_dump(exclude_none=True),
            **parent.manifest.model_dump(include={*kept, "pixel_size_nm", "pixel_size_range_nm"}),
        )
        if not last.record.volumes[0].pixel_size_nm:
            manifest.usual_resampling = last.record.volumes[0].resampling
        save_learnt(folder, gathered.corrections)
        return Trained(manifest, self._network, tissue)


def _judge(record: Round, before: float, after: float) -> None:
    record.held_out_dice_before, record.held_out_dice_after = round(before, 4), round(after, 4)
    record.still_improving = after - before >= WORTHWHILE_DICE
    log.info("Dice on held-out labels: %.3f before, %.3f after.", before, after)
    if after < before - HARMFUL_DICE:
        log.warning("This round made the model worse. Check the labels in review.html.")
    elif not record.still_improving:
        log.info("This round hardly helped, so more rounds are unlikely to.")


def _resampling(model: Model, scored: Origin | VolumeRecord) -> float:
    """Without a pixel size, the scale at which the patch was scored."""
    size = scored.pixel_size_nm
    return model.manifest.resampling(size) if size else scored.resampling


def _example(correction: Correction, resampling: float) -> Example:
    """With some context, at the model's pixel size."""
    margin = min(MARGIN_PX, int(KEPT_MARGIN_PX * resampling))
    inner = slice(MARGIN_PX - margin, (margin - MARGIN_PX) or None)
    grey = resample(correction.grey[inner, inner], resampling)
    whole = Example.labelled(grey, np.pad(correction.label, margin, constant_values=NOT_JUDGED))
    judged = resample(whole.judged, resampling) == 255
    return Example(grey, resample(whole.target & whole.judged, resampling), judged * np.uint8(255))


def unlabelled_tissue(run: Run, volume: VolumeLike, model: Model, seed: int) -> list[Bytes]:
    """A sample of the run's volume or, if that is out of reach, the queue's own crops."""
    record = run.record.volumes[0]
    if volume is not None or len(run.record.volumes) == 1:
        try:
            source, mask = find_volume(run, record, volume), find_mask(run, record)
            target = Target.open(source, record.roi, mask, record.pixel_size_nm, record.membranes)
            return target.sample(_resampling(model, record), REPLAY_WINDOWS, 256, seed)
        except MacsError as error:
            if volume is not None:
                raise
            log.info("Using the queue's crops in place of the volume: %s", error)
    return [
        pad_to(resample(run.context_grey(patch), _resampling(model, run.volume_of(patch))), GRID_PX)
        for patch in run.accepted()[:REPLAY_WINDOWS]
    ]
