"""`finetune`: one round of learning from annotators' corrections."""

import copy
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from macs_core.errors import MacsError, require
from macs_core.grid import pad_to, resample
from macs_core.models.folder import Model
from macs_core.models.graph import Contestant
from macs_core.models.manifest import Manifest
from macs_core.preprocessing.sampling import GRID_PX
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.runs.corrections import Correction, resampling_for, save_learnt
from macs_core.runs.folder import MARGIN_PX, Run
from macs_core.runs.gathering import Gathered
from macs_core.runs.history import Round, Ruling, link_to_model, links_to
from macs_core.runs.whereabouts import find_mask, find_volume
from macs_core.staging import job_key
from macs_core.types import NOT_JUDGED, Bytes
from macs_core.volumes import VolumeLike
from macs_training.adaptation.tuning import hold_out, tune, tuning_recipe
from macs_training.data.crops import Example
from macs_training.fit import pick_device
from macs_training.networks.members import Member
from macs_training.networks.weights import Trained, load_weights

KEPT_MARGIN_PX = 32
"""Of a patch's context, in model pixels: enough for the network, little enough to crop around."""
REPLAY_WINDOWS = 32


class Tuned(NamedTuple):
    """A round that has yet to be judged."""

    trained: Trained
    held_out: Sequence[Correction]
    final: Contestant
    halfway: Contestant
    """As it was before it learnt from the labels that were held out."""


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

    def run(self, gathered: Gathered, volume: VolumeLike, folder: Path, out: Path) -> Tuned:
        """Also stores the corrections in `folder`, which is to become `out`."""
        parent, recipe, last = self._parent, self._recipe, gathered.rounds[0]
        examples = (
            (c, _example(c, resampling_for(parent.manifest, c.origin)))
            for c in gathered.corrections
        )
        pairs = [(correction, example) for correction, example in examples if example.judged.any()]
        require(pairs, "Too little is painted to learn from.")
        held = hold_out(
            [i for i, (c, _) in enumerate(pairs) if c.origin.key not in gathered.learnt]
        )
        tissue = unlabelled_tissue(last, volume, parent, recipe.seed)
        names = ", ".join(dict.fromkeys(c.origin.run for c, _ in pairs))
        log.info("Learning from %d patches of %s.", len(pairs), names)
        network = copy.deepcopy(self._network)
        halfway = tune(network, [e for _, e in pairs], held, tissue, recipe, self._device)

        record = Round(
            round=Round.of(parent).round + 1,
            patches=len(pairs),
            steps=recipe.steps,
            gamma=recipe.gamma,
            seed=recipe.seed,
            runs=links_to(gathered.rounds, out),
            parent=link_to_model(parent, out),
            parent_hash=parent.hash,
        )
        kept = {"architecture", "width", "training_data", "usual_resampling"}
        manifest = Manifest(
            name=out.resolve().name,
            kind="student",
            parents=[parent.manifest.name],
            training=record.model_dump(exclude_unset=True),
            **parent.manifest.model_dump(include={*kept, "pixel_size_nm", "pixel_size_range_nm"}),
        )
        if not last.record.volumes[0].pixel_size_nm:
            manifest.usual_resampling = last.record.volumes[0].resampling
        save_learnt(folder, gathered.corrections)
        trained, held_out = Trained(manifest, network, tissue), [pairs[i][0] for i in held]
        contestants = (Contestant(manifest, Member(n).predict_bytes) for n in (network, halfway))
        return Tuned(trained, held_out, *contestants)

    def conclude(self, trained: Trained, ruling: Ruling) -> Trained:
        trained.manifest.training |= ruling.model_dump(exclude_none=True)
        return trained._replace(network=self._network) if ruling.kept_earlier_weights else trained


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
            return target.sample(resampling_for(model.manifest, record), REPLAY_WINDOWS, 256, seed)
        except MacsError as error:
            if volume is not None:
                raise
            log.info("Using the queue's crops in place of the volume: %s", error)
    return [
        pad_to(
            resample(run.context_grey(patch), resampling_for(model.manifest, run.volume_of(patch))),
            GRID_PX,
        )
        for patch in run.accepted()[:REPLAY_WINDOWS]
    ]
