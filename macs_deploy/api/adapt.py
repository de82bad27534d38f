"""`adapt`: `weigh`, then `distill`."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from macs_deploy.api.distill import STEPS, distill
from macs_deploy.api.models import write_model
from macs_deploy.api.target import Target
from macs_deploy.api.weigh import Sources, open_sources, weigh
from macs_deploy.core.model import Manifest, Model, PathLike, open_model
from macs_deploy.core.staging import Stage, job_key
from macs_deploy.core.volumes import VolumeLike
from macs_training.datasets import load_dataset
from macs_training.fit import pick_device
from macs_training.networks import resolve_width
from macs_training.recipe import Recipe


def adapt(
    volume: VolumeLike,
    out: PathLike,
    *,
    source: Sources = None,
    method: str = "default",
    cap: Mapping[str, float] | None = None,
    labels: PathLike | None = None,
    arch: str = "compact",
    width: int | None = None,
    steps: int = STEPS,
    start: PathLike | Model = "auto",
    seed: int = 0,
    runtime: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    **options: Any,
) -> Model:
    """A student for `volume`, with no labels. Its teacher is kept in the folder `teacher` inside.

    The arguments are those of `weigh` and `distill`. A stopped job continues.
    """
    # Mistakes in the student's settings should not wait until the teacher is made.
    width, _, _ = resolve_width(arch, width), Recipe(steps, seed), pick_device(device)
    target, sources = Target(volume, **options), open_sources(source)
    first = start if start in ("auto", "scratch") else open_model(start).identity
    weighing: dict[str, Any] = {"method": method, "cap": cap, "labels": labels, "seed": seed}
    student: dict[str, Any] = {
        "arch": arch,
        "width": width,
        "steps": steps,
        "runtime": runtime,
        "precision": precision,
    }

    def make(stage: Stage) -> Manifest:
        work = stage.path.parent
        teacher = weigh(
            target.volume, work / "teacher", source=list(sources.values()), **weighing, **options
        )
        stage.checkpoint.touch()
        model = distill(
            target.volume,
            work / "student",
            teacher=teacher,
            start=start,
            seed=seed,
            device=device,
            **student,
            **options,
        )
        shutil.copytree(model.path, stage.path, dirs_exist_ok=True)
        shutil.copytree(teacher.path, stage.path / "teacher", dirs_exist_ok=True)
        return model.manifest.model_copy(
            update={"name": Path(out).resolve().name, "parents": list(sources)}
        )

    label_key = (
        labels and load_dataset(labels, "train", target.pixel_size_nm, target.membranes).digest
    )
    hashes = {name: model.identity for name, model in sources.items()}
    return write_model(
        out, job_key(target.key, hashes, weighing, student, first, label_key), make, target.inputs
    )
