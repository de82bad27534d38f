"""`evaluate RUN`: each round of a model's history on the same patches, and quality.html."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import cached
from PIL import Image
from scipy import ndimage

from macs_core.defaults import AUTO
from macs_core.errors import require
from macs_core.models.folder import Model
from macs_core.models.graph import PROBABILITY, Contestant, Runner, predict_image
from macs_core.progress import log
from macs_core.runs.corrections import Correction
from macs_core.runs.folder import Run
from macs_core.runs.gathering import Gathered
from macs_core.runs.history import Round, lineage
from macs_core.staging import write_whole
from macs_core.threads import usable_cores
from macs_core.types import Array, Bytes
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.inference.runtimes.engine import open_engine
from macs_serving.outputs.pages import coloured, data_address, render, thinned
from macs_serving.quality import intervals
from macs_serving.quality.advice import ADVICE, verdict
from macs_serving.quality.errors import COLUMNS, Errors
from macs_serving.quality.ledger import Ledger
from macs_serving.segmentation.patches import matched

MAX_ROUNDS = 12
"""A longer history is shown by its first model and its latest ones."""
MAX_PICTURES = 24
NAMES = {"vi_merges": "Merges", "vi_splits": "Splits", "vi_segments": "Both", "dice": "Dice"}


def contestants(model: Model, choice: Choice) -> list[Contestant]:
    """`model`, after those that led to it. Patches are few, so the CPU and float32 will do."""
    if choice.precision == AUTO:
        choice = replace(choice, precision="float32")
    if choice.device == choice.runtime == AUTO:
        choice = replace(choice, device="cpu")
    first, *later = lineage(model)

    @cached({}, key=lambda each: each.path, condition=threading.Condition())
    def runner(each: Model) -> Runner:
        return open_engine(each, [PROBABILITY], [], choice, usable_cores()).run

    def predict(each: Model, grey: Bytes) -> Bytes:
        return predict_image(runner(each), each.manifest, 1, grey)

    shown = first, *later[1 - MAX_ROUNDS :]
    return [Contestant(each.manifest, partial(predict, each)) for each in shown]


def unseen(
    patches: Sequence[Correction], learnt: Sequence[Correction], runs: Sequence[Run]
) -> list[Correction]:
    """Those of the `runs`' patches that show no tissue which was learnt from."""

    def is_learnt(patch: Correction) -> bool:
        run = next(run for run in runs if run.record.job == patch.origin.job)
        queued = run.queue[patch.origin.rank - 1]
        volume = run.volume_of(queued)
        around = volume.same_tissue(queued.box, run.record.settings.nearby)
        return any(
            other.origin.key == patch.origin.key
            or (other.origin.volume_shape == volume.shape and (other.box & around).size)
            for other in learnt
        )

    kept = [patch for patch in patches if not is_learnt(patch)]
    if count := len(patches) - len(kept):
        log.info(
            "Labelled patches left out, since the model has learnt from their tissue: %d.", count
        )
    return kept


@dataclass(frozen=True)
class Quality:
    patches: Sequence[Correction]
    models: Sequence[Contestant]
    errors: Sequence[Errors]

    @classmethod
    def of(cls, models: Sequence[Contestant], patches: Sequence[Correction], run: Run) -> "Quality":
        """`run` keeps the figures, so that a long history costs no more than a short one."""
        ledger = Ledger(run)
        errors = [ledger.recalled(model, patches) for model in models[:-2]]
        errors += [ledger.noted(model, patches) for model in models[-2:]]  # For their pictures.
        ledger.save()
        return cls(patches, models, errors)

    @property
    def verdict(self) -> str | None:
        """On the last round, if there has been one."""
        return verdict(self.errors) if len(self.errors) > 1 else None

    def rounds(self) -> list[dict[str, Any]]:
        return [
            {"model": model.manifest.name}
            | Round.model_validate(model.manifest.training).model_dump(include={"round", "patches"})
            | _figures({name: intervals.level(errors, name) for name in NAMES})
            for model, errors in zip(self.models, self.errors, strict=True)
        ]

    def changes(self) -> dict[str, intervals.Estimate]:
        before, after = self.errors[-2:]
        return {name: intervals.change(before, after, name) for name in NAMES}

    def summary(self) -> dict[str, Any]:
        rounds = self.rounds()
        facts = {k: v for k, v in rounds[-1].items() if k != "round"}
        facts |= {"patches": len(self.patches), "confidence": intervals.CONFIDENCE}
        if self.verdict:
            facts |= {"change": _figures(self.changes()), "verdict": self.verdict}
            facts |= {"advice": ADVICE[self.verdict]}
        return facts | {"rounds": rounds}

    def write_page(self, run: Run, **instead: str) -> Path:
        """The patches that the last round changed most come first, for better or for worse."""
        shown = self.errors[-2:]
        wrong = [
            e.against_labels[:, [COLUMNS.index("splits"), COLUMNS.index("merges")]] for e in shown
        ]
        area = shown[0].against_labels[:, COLUMNS.index("cell_px")].clip(1)
        vi = np.sum(wrong, axis=2) / area
        order = np.argsort(-np.abs(vi[-1] - (vi[0] if len(vi) > 1 else 0)), kind="stable")
        pictures = [
            {
                "origin": self.patches[i].origin,
                "label": _picture(self.patches[i], None),
                "found": [
                    (_picture(self.patches[i], e.segments[i]), v[i])
                    for e, v in zip(shown, vi, strict=True)
                ],
            }
            for i in order[:MAX_PICTURES]
        ]
        page = render(
            "quality.html",
            run=run,
            facts=self.summary() | instead,
            names=NAMES,
            pictures=pictures,
            edited=sum(patch.began_as is not None for patch in self.patches),
            overlooked=intervals.OVERLOOKED,
        )
        write_whole(path := run.file("quality.html"), page)
        return path


def _figures(estimates: dict[str, intervals.Estimate]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for name, (value, low, high) in estimates.items():
        figures |= {name: value, f"{name}_interval": [low, high]}
    return figures


def _picture(patch: Correction, segments: Array | None) -> str:
    """Of the label's cells, or of segments in the colours of the cells that they match."""
    cells = ndimage.label(patch.label == 0)[0]
    ids = cells if segments is None else matched(segments, cells)
    image: Image.Image = coloured(thinned(patch.image), thinned(ids))
    return data_address(image, "JPEG", quality=85)


def evaluate_run(gathered: Gathered, model: Model, choice: Choice) -> dict[str, Any]:
    run = gathered.rounds[0]
    own = [c for c in gathered.labelled if c.origin.job == run.record.job]
    own = gathered.audited if run.record.settings.audit else own
    gathered.require_usable(own)
    learnt = [c for c in gathered.labelled if c.origin.key in gathered.learnt]
    patches = unseen(own, learnt, gathered.rounds)
    require(
        patches,
        f"{model.manifest.name} has learnt from all the labelled tissue of {run.path.name}, so "
        "that cannot measure it. Label the patches of: macs-deploy score VOLUME --audit",
    )
    if run.record.settings.strategy != "random":
        log.warning("These patches were not drawn at random, so they do not stand for the volume.")
    quality = Quality.of(contestants(model, choice), patches, run)
    return {"run": str(run.path)} | quality.summary() | {"page": str(quality.write_page(run))}
