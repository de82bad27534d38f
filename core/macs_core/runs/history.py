"""How rounds hang together: a run names the runs before it, and a model the runs it learnt from.

Both store relative paths, so that a project can be moved as one folder.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from macs_core.errors import MacsError, require
from macs_core.models.folder import SHIPPED, Model, open_model
from macs_core.progress import log
from macs_core.runs.folder import Run, RunLike, is_run, open_queue, open_run, runs_in
from macs_core.runs.record import Settings, VolumeRecord
from macs_core.staging import job_key


class Ruling(BaseModel):
    """What labels that a round was not trained on say of it."""

    verdict: str = ""
    advice: str = ""
    kept_earlier_weights: bool = False
    """The round did harm, so its model predicts just as its parent does."""
    audit: dict[str, Any] | None = None
    """The figures of the weights that the round gave, whether or not they were kept."""


class Round(Ruling):
    """What `finetune` records in the manifest, under `training`."""

    round: int = 0
    patches: int = 0
    steps: int = 0
    gamma: float = 0.0
    seed: int = 0
    runs: list[str] = []
    labels: list[str] | None = None
    """Label volumes. Only the first release lists them: it kept no copy of what was learnt."""
    parent: str | None = None
    """A link to the model that the round began with, or the name of a shipped one."""
    parent_hash: str | None = None

    @classmethod
    def of(cls, model: Model) -> Self:
        """Round 0, for a model that has never been fine-tuned."""
        return cls.model_validate(model.manifest.training)


def links_to(runs: Sequence[Run], home: Path) -> list[str]:
    return [os.path.relpath(run.path, home.resolve()) for run in runs]


def link_to_model(model: Model, home: Path) -> str:
    """A shipped model's name, or a path that begins with a dot."""
    if model.path.parent == SHIPPED:
        return model.reference
    return f"./{os.path.relpath(model.path, home.resolve())}"


def lineage(model: Model) -> list[Model]:
    """The models of the rounds that led to `model`, as far as they still exist, and then itself."""
    models = [model]
    while link := (record := Round.of(models[0])).parent:
        try:
            parent = open_model((models[0].path if link.startswith(".") else SHIPPED) / link)
        except MacsError:
            break
        if not parent.is_or_was(record.parent_hash or "") or Round.of(parent).round >= record.round:
            break
        models.insert(0, parent)
    return models


def followed(links: Sequence[str], home: Path) -> list[Path]:
    return [Path(os.path.normpath(home / link)) for link in links]


def excluded_by(run: Run) -> list[Path]:
    return followed(run.record.settings.exclude, run.path)


def newest_first(runs: Sequence[RunLike]) -> list[Run]:
    """Users name their rounds in the order in which they did them. Audits come last."""
    require(runs, "Give at least one run.")
    return sorted(map(open_queue, reversed(runs)), key=lambda run: run.record.settings.audit)


def runs_beside(path: Path, volumes: Sequence[VolumeRecord], audits_only: bool) -> list[Run]:
    """The other runs of these volumes in the folder of `path`, so that nobody has to name them."""
    return [
        run
        for run in runs_in(path.resolve().parent, audits_only)
        if run.path != path.resolve()
        and any(its.looks_like(ours) for its in run.record.volumes for ours in volumes)
    ]


def with_earlier_rounds(runs: Sequence[RunLike], quiet: bool = False) -> list[Run]:
    """The runs, and those that they excluded in their turn, as far as these still exist."""
    found: dict[Path, Run] = {}
    pending = list(map(open_queue, runs))
    while pending:
        if (run := pending.pop(0)).path in found:
            continue
        found[run.path] = run
        for path in excluded_by(run):
            if is_run(path):
                pending.append(open_run(path))
            elif not quiet:
                log.warning("An earlier round is no longer at %s. If it moved, name it too.", path)
    return list(found.values())


def queue_key(scoring_key: str, settings: Settings, earlier: Sequence[Run]) -> str:
    """Of all that decides a queue: its scores, its settings and what it has to keep out."""
    return job_key(scoring_key, settings, [(run.record.job, run.rejected()) for run in earlier])
