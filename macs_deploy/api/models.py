"""The commands that make and measure source models."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from macs_core.defaults import ARCH, AUTO, BATCH, SEED, SPLIT
from macs_core.errors import require, require_choice
from macs_deploy.api import as_list, trains

if TYPE_CHECKING:
    from macs_core.models.folder import Model, ModelLike
    from macs_core.runs.folder import RunLike
    from macs_core.types import PathLike
    from macs_core.volumes import VolumeLike


@trains
def train(
    datasets: PathLike | Sequence[PathLike],
    *more: PathLike,
    out: PathLike,
    arch: str = ARCH,
    width: int | None = None,
    steps: int = 4000,
    batch: int = BATCH,
    variety: float = 0.5,
    seed: int = SEED,
    pixel_size: float | Sequence[float] | None = None,
    membrane_width: float | Sequence[float] | None = None,
    terms: str | Sequence[str] | None = None,
    membranes: str = AUTO,
    device: str = AUTO,
    threads: int | None = None,
) -> Model:
    """Fit a source model on labelled data. Run it again to continue after an interruption.

    `pixel_size` (nm), `membrane_width` (px, to draw membranes from neuron ids) and `terms`
    (a licence, for the manifest) are each given once for all datasets, or once for each.
    `variety` is the share of crops that get generated organelles, myelin and faint membranes.
    """
    from macs_core.labels.datasets import load_train_and_val
    from macs_core.models.folder import write_model
    from macs_export.writing import write_network
    from macs_training.recipe import Recipe
    from macs_training.source import SourceTraining

    require(paths := [*as_list(datasets), *more], "Give at least one dataset.")
    job, columns = SourceTraining(arch, width, Recipe(steps, seed, batch), variety, device), []
    for name, given in (
        ("pixel-size", pixel_size),
        ("membrane-width", membrane_width),
        ("terms", terms),
    ):
        values = as_list(given) or [None]
        require(len(values) in (1, len(paths)), f"Give --{name} once, or once for each dataset.")
        columns.append(values * (len(paths) // len(values)))
    for path, size, band, licence in zip(paths, *columns, strict=True):
        job.add(*load_train_and_val(path, size, membranes, band), licence)
    return write_model(out, job.key, lambda s: write_network(s.path, job.run(s.checkpoint)))


@trains
def import_model(
    file: PathLike,
    *,
    trained_on: VolumeLike,
    out: PathLike,
    scaling: str = AUTO,
    channel: int | None = None,
    pixel_size: float | None = None,
    membranes: str = AUTO,
    threads: int | None = None,
) -> Model:
    """Make a source model of someone else's network.

    `trained_on` is a sample of the network's own tissue, stored as it was for training; never
    the target. `scaling` is how the network wants its input, and `channel` its membrane output.
    """
    from macs_core.models.folder import write_model
    from macs_core.preprocessing.target import Target
    from macs_export.importing.source import Import

    own = Target.open(trained_on, pixel_size=pixel_size, membranes=membranes)
    job, name = Import(file, own, scaling, channel), Path(out).resolve().name
    return write_model(out, job.key, lambda stage: job.run(stage.path, name), own.inputs)


@trains
def export(
    model: ModelLike,
    *,
    precision: str = AUTO,
    sample: VolumeLike = None,
    pixel_size: float | None = None,
    membranes: str = AUTO,
    threads: int | None = None,
) -> Model:
    """Rebuild a model's graphs. Every command that writes a model has already done so.

    int8 is calibrated, and parity checked, on `sample`. Without one, only float32 is rebuilt.
    """
    from macs_core.models.folder import open_model
    from macs_core.models.manifest import PRECISIONS
    from macs_core.preprocessing.target import Target
    from macs_core.staging import job_key, staged
    from macs_export.writing import rebuild_graphs

    require_choice("--precision", precision, (AUTO, *PRECISIONS))
    require(
        sample is not None or precision in (AUTO, "float32"),
        f"{precision} has to be checked on real tissue: give --sample VOLUME.",
    )
    source = open_model(model)
    tissue = None if sample is None else Target.open(sample, None, None, pixel_size, membranes)
    with staged(source.path, job_key("export"), replace=True) as stage:
        rebuild_graphs(source, stage.path, precision, tissue)
    return open_model(source.path)


def evaluate(
    dataset: RunLike,
    *,
    model: ModelLike | None = None,
    labels: VolumeLike = None,
    encoding: str | None = None,
    split: str = SPLIT,
    pixel_size: float | None = None,
    membranes: str = AUTO,
    runtime: str = AUTO,
    device: str = AUTO,
    precision: str = AUTO,
) -> dict[str, Any]:
    """Measure a model's membranes and segments on a labelled dataset or run.

    On a run, which is best an audit, each figure has an interval. The rounds that led to the model
    are measured too, and drawn in the run's quality.html. `labels` and `encoding` are as for
    `finetune`, and the default model is the one that scored the run.
    """
    from macs_core.labels.datasets import load_dataset
    from macs_core.models.folder import open_model
    from macs_core.runs import folder, gathering, whereabouts
    from macs_serving.inference.runtimes.catalogue import Choice
    from macs_serving.quality.report import evaluate_run
    from macs_serving.segmentation.evaluation import evaluate_on

    choice = Choice(runtime, device, precision)
    if isinstance(dataset, folder.Run) or folder.is_run(Path(dataset)):
        settled = (split, pixel_size, membranes) == (SPLIT, None, AUTO)
        require(settled, "--split, --pixel-size and --membranes are for a dataset, not for a run.")
        run = folder.open_queue(dataset)
        predictor = whereabouts.find_model(run) if model is None else open_model(model)
        gathered = gathering.gather([run], as_list(labels), predictor, encoding)
        return evaluate_run(gathered, predictor, choice)
    require(labels is None and not encoding, "--labels and --encoding are for a run.")
    predictor = open_model(model)
    return evaluate_on(
        load_dataset(dataset, split, pixel_size, membranes), split, predictor, choice
    )
