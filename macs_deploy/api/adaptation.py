"""The commands that fit a model to a volume that has no labels."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from macs_core.defaults import AUTO, DISTILL_STEPS, METHOD, SEED
from macs_core.progress import log
from macs_deploy.api import as_list, trains

if TYPE_CHECKING:
    from macs_core.models.folder import Model, ModelLike
    from macs_core.models.graph import Runner
    from macs_core.models.manifest import Manifest
    from macs_core.staging import Stage
    from macs_core.types import Bytes, PathLike
    from macs_core.volumes import VolumeLike
    from macs_training.adaptation.student import Distillation
    from macs_training.adaptation.teacher import Weighing


@trains
def weigh(
    volume: VolumeLike,
    out: PathLike,
    *,
    source: ModelLike | Sequence[ModelLike] | None = None,
    method: str = METHOD,
    cap: Mapping[str, float] | None = None,
    labels: PathLike | None = None,
    seed: int = SEED,
    roi: str | None = None,
    mask: VolumeLike = None,
    pixel_size: float | None = None,
    membranes: str = AUTO,
    threads: int | None = None,
) -> Model:
    """Weigh source models by their likeness to a volume, and write their ensemble.

    `cap` limits sources' weights by name. With `labels`, a labelled piece of the volume, each
    source's LEEP is reported too. The table is in the manifest's `training["sources"]`.
    """
    from macs_core.preprocessing.target import Target
    from macs_training.adaptation.teacher import Weighing

    target = Target.open(volume, roi, mask, pixel_size, membranes)
    return _teacher(Weighing(target, as_list(source), method, cap or {}, labels, seed), out)


@trains
def distill(
    volume: VolumeLike,
    out: PathLike,
    *,
    teacher: ModelLike,
    arch: str | None = None,
    width: int | None = None,
    steps: int = DISTILL_STEPS,
    start: ModelLike = AUTO,
    seed: int = SEED,
    device: str = AUTO,
    runtime: str = AUTO,
    precision: str = AUTO,
    roi: str | None = None,
    mask: VolumeLike = None,
    pixel_size: float | None = None,
    membranes: str = AUTO,
    threads: int | None = None,
) -> Model:
    """Train a fast student on a teacher's pseudo-labels for a volume.

    `start` is a model to begin with, "scratch", or "auto": a network of the student's form from
    within the teacher, which is `general` or else the heaviest. `arch` is slim, or that of a
    `start` that is named. `device` is where to train. A stopped job continues.
    """
    from macs_core.models.folder import open_model
    from macs_core.preprocessing.target import Target
    from macs_training.adaptation.student import Distillation

    target = Target.open(volume, roi, mask, pixel_size, membranes)
    job = Distillation(target, arch, width, steps, start, seed, device)
    return _student(job, open_model(teacher), runtime, precision, out)


@trains
def adapt(
    volume: VolumeLike,
    out: PathLike,
    *,
    source: ModelLike | Sequence[ModelLike] | None = None,
    method: str = METHOD,
    cap: Mapping[str, float] | None = None,
    labels: PathLike | None = None,
    arch: str | None = None,
    width: int | None = None,
    steps: int = DISTILL_STEPS,
    start: ModelLike = AUTO,
    seed: int = SEED,
    device: str = AUTO,
    runtime: str = AUTO,
    precision: str = AUTO,
    roi: str | None = None,
    mask: VolumeLike = None,
    pixel_size: float | None = None,
    membranes: str = AUTO,
    threads: int | None = None,
) -> Model:
    """Make a model for a volume that has no labels: weigh, then distill.

    The teacher is kept in the folder `teacher` inside `out`. A stopped job continues.
    """
    from macs_core.models.folder import write_model
    from macs_core.preprocessing.target import Target
    from macs_core.staging import job_key
    from macs_training.adaptation.student import Distillation
    from macs_training.adaptation.teacher import Weighing

    target = Target.open(volume, roi, mask, pixel_size, membranes)
    distillation = Distillation(target, arch, width, steps, start, seed, device)
    weighing = Weighing(target, as_list(source), method, cap or {}, labels, seed)

    def both(stage: Stage) -> Manifest:
        teacher = _teacher(weighing, stage.path.with_name("teacher"))
        stage.checkpoint.touch()
        student = _student(
            distillation, teacher, runtime, precision, stage.path.with_name("student")
        )
        shutil.copytree(student.path, stage.path, dirs_exist_ok=True)
        shutil.copytree(teacher.path, stage.path / "teacher", dirs_exist_ok=True)
        return student.manifest.model_copy(update={"parents": list(weighing.sources)})

    key = job_key(weighing.key, distillation.key, runtime, precision)
    return write_model(out, key, both, target.inputs)


def _teacher(job: Weighing, out: PathLike) -> Model:
    from macs_core.models.folder import write_model
    from macs_export.ensemble import load_source
    from macs_export.writing import write_ensemble

    def make(stage: Stage) -> Manifest:
        networks = {name: load_source(model) for name, model in job.sources.items()}
        return write_ensemble(stage.path, job.run(networks, stage.path))

    return write_model(out, job.key, make, job.target.inputs)


def _student(
    job: Distillation, teacher: Model, runtime: str, precision: str, out: PathLike
) -> Model:
    from macs_core.models.folder import write_model
    from macs_core.staging import job_key
    from macs_core.threads import usable_cores
    from macs_export.writing import write_network
    from macs_serving.inference.runtimes.catalogue import Choice
    from macs_serving.inference.runtimes.engine import open_engine

    # The sample is small, so a GPU would take longer to set up than the CPU takes to label it.
    choice = Choice(runtime, "cpu" if runtime == AUTO else AUTO, precision)

    def open_teacher(tissue: Sequence[Bytes]) -> Runner:
        engine = open_engine(teacher, ["probability"], tissue, choice, usable_cores())
        log.info("Pseudo-labelling with %s, %s.", teacher.manifest.name, engine.choice)
        return engine.run

    def make(stage: Stage) -> Manifest:
        return write_network(stage.path, job.run(teacher, open_teacher, stage.checkpoint))

    return write_model(out, job_key(job.key, teacher.identity, choice), make, job.target.inputs)
