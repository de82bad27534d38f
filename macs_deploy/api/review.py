"""`review`: how each correction was read."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from macs_deploy.api.score import as_list
from macs_deploy.core.errors import MacsError, require
from macs_deploy.core.model import Model, PathLike, open_model
from macs_deploy.core.volumes import VolumeLike
from macs_serving.corrections.gathering import gather
from macs_serving.corrections.review import summary, write_review
from macs_serving.run import Run, open_queue
from macs_serving.whereabouts import find_model


def review(
    runs: PathLike | Run | Sequence[PathLike | Run],
    *more: PathLike | Run,
    labels: VolumeLike = (),
    encoding: str | None = None,
    model: PathLike | Model | None = None,
) -> dict[str, Any]:
    """Write review.html into the last run: all that `finetune` would learn with these arguments.

    Labels that it would refuse are listed in the result's `problems`, and raise no error here.
    """
    given = [open_queue(run) for run in [*as_list(runs), *more]][::-1]
    require(given, "Give at least one run.")
    parent = None if model is None else open_model(model)
    with suppress(MacsError):  # An annotator may have been sent the run without its model.
        parent = parent or find_model(given[0])
    gathered = gather(given, as_list(labels), parent, encoding)
    return {
        "page": str(write_review(gathered)),
        "labelled": len(gathered.corrections),
        "problems": [problem.message for problem in gathered.problems],
        "notes": gathered.notes,
        "corrections": list(map(summary, gathered.corrections)),
    }
