"""The commands of an annotation round."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from macs_core.defaults import AUTO, DISTILL_STEPS, FINETUNE_STEPS, PATCH_PX, SEED, SPLIT, STRATEGY
from macs_core.errors import MacsError, TransientError, require, require_choice
from macs_core.progress import log
from macs_deploy.api import as_list, trains
from macs_deploy.api.adaptation import adapt
from macs_deploy.api.models import evaluate
from macs_deploy.api.volumes import score

if TYPE_CHECKING:
    from macs_core.models.folder import Model, ModelLike
    from macs_core.models.manifest import Manifest
    from macs_core.runs.folder import RunLike
    from macs_core.staging import Stage
    from macs_core.types import PathLike
    from macs_core.volumes import VolumeLike


def queue(
    run: RunLike,
    tool: str,
    *,
    source: str | None = None,
    viewer: str = "https://neuroglancer-demo.appspot.com",
    dataset: str = "DATASET_ID",
    task_type: str = "TASK_TYPE_ID",
    project: str = "PROJECT",
    experience: str = "membranes",
) -> list[Path]:
    """Write a run's queue in an annotation tool's format.

    Returns the files, which are in `RUN/tool`. `source` (the volume's address) and `viewer` are
    for Neuroglancer, and the rest for WEBKNOSSOS.
    """
    from macs_core.runs.folder import open_queue
    from macs_serving.queues import Writer, desktop, neuroglancer, webknossos, write_queue

    writers: dict[str, Writer] = {
        "webknossos": partial(webknossos.write, names=(dataset, task_type, project, experience)),
        "neuroglancer": partial(neuroglancer.write, source=source, viewer=viewer),
        "napari": desktop.write_napari,
        "fiji": desktop.write_fiji,
    }
    require_choice("--for", tool, writers)
    opened = open_queue(run)
    require(
        not source or len(opened.record.volumes) == 1, "--source can stand for one volume only."
    )
    return write_queue(opened, tool, writers[tool])


def review(
    runs: RunLike | Sequence[RunLike],
    *more: RunLike,
    labels: VolumeLike = None,
    encoding: str | None = None,
    model: ModelLike | None = None,
) -> dict[str, Any]:
    """Show each correction as it will be learnt, and list every problem.

    Writes review.html into the last run. Labels that `finetune` would refuse are listed in the
    result's `problems`, and raise no error here.
    """
    from macs_core.models.folder import open_model
    from macs_core.runs import gathering, history, whereabouts
    from macs_serving.outputs.review import summary, write_review

    given = history.newest_first([*as_list(runs), *more])
    parent = None if model is None else open_model(model)
    with suppress(MacsError):  # An annotator may have been sent the run without its model.
        parent = parent or whereabouts.find_model(given[0])
    gathered = gathering.gather(given, as_list(labels), parent, encoding)
    return {
        "page": str(write_review(gathered)),
        "labelled": len(gathered.labelled),
        "problems": [problem.message for problem in gathered.problems],
        "notes": gathered.notes,
        "corrections": list(map(summary, gathered.labelled)),
    }


@trains
def finetune(
    runs: RunLike | Sequence[RunLike],
    *more: RunLike,
    out: PathLike,
    model: ModelLike | None = None,
    labels: VolumeLike = None,
    encoding: str | None = None,
    volume: VolumeLike = None,
    steps: int = FINETUNE_STEPS,
    gamma: float = 1e-4,
    seed: int = SEED,
    device: str = AUTO,
    threads: int | None = None,
) -> Model:
    """Learn from the corrections of all rounds so far, and write a new model.

    Those are in the runs given, in the runs that they excluded, and in the model's own copy of
    what it has learnt. `labels` adds painted label volumes or WEBKNOSSOS downloads. `volume` is
    where the last run's volume is now, if it has moved or was an array. Any audit among those runs,
    or beside them, measures the round. If it has done harm, the model keeps its earlier weights.
    """
    from macs_core.models.folder import open_model, write_model
    from macs_core.runs import gathering, history, whereabouts
    from macs_export.writing import write_network
    from macs_serving.outputs.review import write_review
    from macs_serving.quality.referee import judge_round
    from macs_training.adaptation.rounds import FineTuning

    given = history.newest_first([*as_list(runs), *more])
    require(
        not given[0].record.settings.audit,
        f"{given[0].path} is an audit, which is never trained on. Give another run to learn from.",
    )
    parent = whereabouts.find_model(given[0]) if model is None else open_model(model)
    job = FineTuning(parent, steps, seed, gamma, device)
    gathered = gathering.gather(given, as_list(labels), parent, encoding, volume)
    try:
        log.info("To see how each label was read, open %s", write_review(gathered))
    except TransientError as error:  # Someone else's run may be open for reading only.
        log.warning("%s", error)
    gathered.require_usable(gathered.corrections)

    def make(stage: Stage) -> Manifest:
        tuned = job.run(gathered, volume, stage.path, Path(out))
        ruling = judge_round(gathered, parent, tuned.final, tuned.held_out, tuned.halfway)
        return write_network(stage.path, job.conclude(tuned.trained, ruling))

    return write_model(out, job.key(gathered), make)


@trains
def simulate(
    dataset: PathLike,
    *,
    out: PathLike | None = None,
    source: ModelLike | Sequence[ModelLike] | None = None,
    model: ModelLike | None = None,
    budget: float | Sequence[float] = (0.1, 0.2, 0.4, 0.6, 0.8, 1.0),
    k: int | None = None,
    rounds: int = 6,
    patch: int = PATCH_PX,
    strategy: str | Sequence[str] = (STRATEGY,),
    annotator: str = "exact",
    seeds: int = 1,
    split: str = SPLIT,
    steps: int = FINETUNE_STEPS,
    adapt_steps: int = DISTILL_STEPS,
    pixel_size: float | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Run the whole loop on a labelled dataset, and plot the learning curve.

    The first student is `model`, or else `adapt`'s. Each round labels `train` up to the next
    `budget` or, given `k`, adds `k` patches for `rounds` rounds. A stopped job continues.
    """
    from macs_core.labels.datasets import load_dataset
    from macs_core.staging import job_key, staged
    from macs_serving.quality.annotators import annotator_named
    from macs_training.adaptation import simulation
    from macs_training.adaptation.teacher import open_sources

    data, test = (load_dataset(dataset, part, pixel_size) for part in ("train", split))
    require(data.has_splits, f"{dataset} needs a train and a {split} folder.")
    trials, paint = (
        simulation.trials(as_list(strategy), seeds, k, patch),
        annotator_named(annotator),
    )
    totals = simulation.patch_totals(data, patch, k, rounds, as_list(budget))
    origins = list(open_sources(as_list(model or source)).values())
    size, folder = data.pixel_size_nm, Path(out or f"{data.name}-simulation").resolve()
    settings = totals, patch, trials, steps, adapt_steps, size, bool(model), annotator
    key = job_key(data.digest, test.digest, [origin.identity for origin in origins], settings)
    with staged(folder, key) as stage:
        stage.checkpoint.touch()
        person = simulation.Annotator.of(data, (work := stage.path.parent) / "volumes", paint)
        first = (
            origins[0]
            if model
            else adapt(
                person.volumes[0],
                work / "student",
                source=origins,
                steps=adapt_steps,
                pixel_size=size,
            )
        )
        loop = simulation.Simulation(
            person,
            totals,
            patch,
            partial(score, person.volumes, pixel_size=size),
            partial(finetune, steps=steps),
            partial(evaluate, dataset, split=split, pixel_size=pixel_size),
        )
        rows = [row for trial in trials for row in loop.curve(first, *trial, work)]
        simulation.write_curves(stage.path, rows)
    return {"csv": str(folder / "curve.csv"), "plot": str(folder / "curve.png"), "rounds": rows}
