"""From what the user named to a project that has its first run: a new one, or one to continue."""

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from macs_core.errors import NoPatches, require
from macs_core.models.folder import SHIPPED, Model, ModelLike, open_model
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.runs.corrections import LEARNT
from macs_core.runs.folder import Run, is_run, open_queue
from macs_core.runs.history import Round
from macs_core.runs.record import Settings
from macs_core.runs.whereabouts import find_model, find_volume
from macs_core.staging import is_free, require_outside, stem_for, whole_file
from macs_core.types import PathLike
from macs_core.volumes import VolumeLike
from macs_deploy.api.volumes import score
from macs_deploy.workspace.project import Project, ProjectRecord

SAMPLES_MPX = (8, 64, 512)
"""The first is small, since someone is waiting. The others are for a volume with little tissue."""


def open_project(
    source: VolumeLike | Run, out: PathLike | None, model: ModelLike | None, options: dict[str, Any]
) -> Project:
    """`options` holds those of `score` that the user gave."""
    named = source.path if isinstance(source, Run) else source
    folder = Path(named).resolve() if isinstance(named, str | os.PathLike) else None
    chosen = None if model is None else open_model(model)
    if folder and Project(folder).exists:
        require(out is None or Path(out).resolve() == folder, f"{folder} is a project already.")
        return _continued(Project(folder), chosen, options)
    if folder and is_run(folder):
        require(not options, "A run has its patches already, so it takes no option of the volume.")
        return _from_run(open_queue(folder), Project(Path(out or folder).resolve()), chosen)

    of_volume = {name: value for name, value in options.items() if name != "patch"}
    Settings.of(patch=options.get("patch"))
    volume = Target.open(source, **of_volume).volume
    project = Project(Path(out or f"{stem_for(volume.name)}-project").resolve())
    require_outside(project.path, [volume.name])
    if project.exists and project.folders("round"):
        run = project.first_run
        find_volume(run, run.record.volumes[0], volume)  # Or it is another volume's project.
        if volume.format != "array" and len(run.record.volumes) == 1:
            project.save(project.record.model_copy(update={"volume": volume.name}))
        return _continued(project, chosen, options)
    _require_new(project)
    require(
        volume.format != "array" or isinstance(source, np.ndarray),
        "A project needs a volume that it can open again. Give the array's path or address.",
    )
    created = not project.path.exists()
    try:
        project.save(ProjectRecord(options=_plain(options)))
        if volume.format == "array":
            with whole_file(copy := project.path / "volume.tif") as draft:
                tifffile.imwrite(draft, volume.read(volume.box), photometric="minisblack")
        first = _own_copy(project, chosen) if chosen else None
        _rank(copy if volume.format == "array" else volume, project, first, options)
    except BaseException:
        if created and not project.folders("round"):
            shutil.rmtree(project.path, ignore_errors=True)
        raise
    return project


def _rank(
    volume: VolumeLike, project: Project, model: Model | None, options: dict[str, Any]
) -> None:
    for mpx in SAMPLES_MPX:
        try:
            score(volume, out=project.next_folder("round"), model=model, sample=mpx, **options)
            return
        except NoPatches:
            if mpx == SAMPLES_MPX[-1]:
                raise


def _from_run(run: Run, project: Project, chosen: Model | None) -> Project:
    """In place or, if the project is another folder, on a copy."""
    model = chosen or find_model(run)
    if project.path != run.path:
        if project.exists and project.folders("round"):
            require(
                project.first_run.record.job == run.record.job,
                f"{project.path} is the project of another run. Choose another --out.",
            )
            return _continued(project, chosen, {})
        _require_new(project)
    project.save(ProjectRecord(model=model.reference if chosen else None))
    if project.path != run.path:
        _own_copy(project, model)
        project.adopt(run.path, "round-1")
        log.info("The work goes into %s, and %s stays as it is.", project.path, run.path)
    return project


def _continued(project: Project, chosen: Model | None, options: dict[str, Any]) -> Project:
    require(
        project.folders("round"),
        f"{project.path} has no run yet. Run: macs-deploy annotate VOLUME --out {project.path}",
    )
    before = project.record.options
    for name, value in _plain(options).items():
        require(
            before.get(name) == value,
            f"{project.path} was begun with another --{name.replace('_', '-')}. Leave that option "
            "out to continue, or choose another --out.",
        )
    if chosen and not project.folders("model"):  # Nothing has been learnt, so any model will do.
        project.save(project.record.model_copy(update={"model": chosen.reference}))
    elif chosen:
        known = [project.first_model, *map(open_model, project.folders("model"))]
        require(
            any(model.is_or_was(chosen.hash) for model in known),
            f"{project.path} has models of its own. Leave --model out, or choose another --out.",
        )
    log.info("Continuing %s.", project.path)
    return project


def _require_new(project: Project) -> None:
    require(
        project.exists or is_free(project.path),
        f"{project.path} already exists and is no project. Choose another --out.",
    )


def _own_copy(project: Project, model: Model) -> Model:
    """A model of the first release finds its labels by relative paths, so it stays where it is."""
    tied = Round.of(model).patches and not (model.path / LEARNT).exists()
    if tied or model.path.parent == SHIPPED:
        return model
    return open_model(project.adopt(model.path, "model-0"))


def _plain(options: dict[str, Any]) -> dict[str, str]:
    return {k: str(float(v) if k == "pixel_size" else v) for k, v in options.items()}
