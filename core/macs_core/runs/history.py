"""How rounds hang together: a run names the runs before it, and a model the runs it learnt from.

Both store relative paths, so that a project can be moved as one folder.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from macs_core.errors import require
from macs_core.models.folder import Model
from macs_core.progress import log
from macs_core.runs.folder import Run, RunLike, is_run, open_queue, open_run
from macs_core.runs.record import Settings
from macs_core.staging import job_key


class Round(BaseModel):
    """What `finetune` records in the manifest, under `training`."""

    round: int = 0
    patches: int = 0
    steps: int = 0
    gamma: float = 0.0
    seed: int = 0
    runs: list[str] = []
    labels: list[str] | None = None
    """Label volumes. Only the first release lists them: it kept no copy of what was learnt."""
    held_out_dice_before: float | None = None
    held_out_dice_after: float | None = None
    still_improving: bool | None = None

    @classmethod
    def of(cls, model: Model) -> Self:
        """Round 0, for a model that has never been fine-tuned."""
        return cls.model_validate(model.manifest.training)


def links_to(runs: Sequence[Run], home: Path) -> list[str]:
    return [os.path.relpath(run.path, home.resolve()) for run in runs]


def followed(links: Sequence[str], home: Path) -> list[Path]:
    return [Path(os.path.normpath(home / link)) for link in links]


def excluded_by(run: Run) -> list[Path]:
    return followed(run.record.settings.exclude, run.path)


def newest_first(runs: Sequence[RunLike]) -> list[Run]:
    """Users name their rounds in the order in which they did them."""
    require(runs, "Give at least one run.")
    return list(map(open_queue, reversed(runs)))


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
