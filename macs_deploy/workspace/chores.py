"""What a worker does to a project. Most are the very commands that a user could type."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_args

import numpy as np
from PIL import Image

import macs_deploy
from macs_core.box import Box
from macs_core.errors import MacsError, NoPatches, require
from macs_core.models.folder import Model
from macs_core.models.graph import PROBABILITY
from macs_core.preprocessing.target import Target
from macs_core.runs.whereabouts import find_mask
from macs_core.staging import whole_file, write_whole
from macs_core.types import Array
from macs_deploy.workspace.project import Output, Project

SAMPLE_MPX = 32
MPX_PER_PATCH = 0.5
"""The sample grows with the patches that have been queued, so that it never runs dry."""
COMPARED_PX = 1536
"""Of a larger section, the overview compares a piece of this side, in model pixels."""


def _volume_options(project: Project) -> dict[str, Any]:
    """As the first run saw its volume."""
    record = (run := project.first_run).record.volumes[0]
    if len(run.record.volumes) > 1:
        return {}
    facts = {"roi": record.roi, "mask": find_mask(run, record), "membranes": record.membranes}
    return facts | {"pixel_size": record.pixel_size_nm}


def learn(project: Project) -> dict[str, Any]:
    volumes = []
    with suppress(MacsError):  # Without its volume, `finetune` makes do with the crops.
        volumes = project.volumes()
    runs, out = project.runs("round") + project.runs("audit"), project.next_folder("model")
    volume = volumes[0] if len(volumes) == 1 else None
    macs_deploy.finetune(runs, model=project.model, out=out, volume=volume)
    return {}


def rank(project: Project, k: int, audit: bool) -> dict[str, Any]:
    runs = project.runs("round") + project.runs("audit")
    options: dict[str, Any] = _volume_options(project) | {
        "out": project.next_folder("audit" if audit else "round"),
        "model": project.model,
        "patch": project.first_run.record.settings.patch,
        "sample": SAMPLE_MPX + MPX_PER_PATCH * sum(len(run.queue) for run in runs),
        "seed": len(runs),
    }
    # When a small volume runs out, the same spot in the next section will do for learning.
    for nearby in [None] if audit else [None, 0]:
        with suppress(NoPatches):
            macs_deploy.score(
                project.volumes(), k=k, audit=audit, exclude=runs, nearby=nearby, **options
            )
            return {}
    return {"exhausted": True}


def measure(project: Project, key: str) -> dict[str, Any]:
    audits = [run for run in project.runs("round") if run.record.settings.audit]
    result = macs_deploy.evaluate((project.runs("audit") or audits)[-1], model=project.model)
    _keep(project, "quality.json", result | {"key": key})
    return {}


def compare(project: Project, section: int | None, key: str) -> dict[str, Any]:
    """Pictures of one section: bare, and with the segments of the first and the newest model."""
    from macs_serving.inference.plan import Plan
    from macs_serving.inference.result import infer
    from macs_serving.inference.runtimes.catalogue import Choice
    from macs_serving.outputs.pages import coloured
    from macs_serving.segmentation.agglomeration import segment_image
    from macs_serving.segmentation.patches import matched

    run, target = project.first_run, Target.open(project.volumes()[0], **_volume_options(project))
    record, extent = run.record.volumes[0], target.extent
    patch = next((p for p in run.queue if p.volume == record.name), run.queue[0])
    z, side = patch.z if section is None else section, int(COMPARED_PX * record.resampling)
    require(z in extent.z, f"The sections are numbered from {extent.z[0]} to {extent.z[-1]}.")
    top, left = (
        max(axis.start, min(middle - side // 2, axis.stop - side))
        for axis, middle in zip(extent.axes[1:], (patch.y, patch.x), strict=True)
    )
    box, step = Box.at((z, top, left), (1, side, side)) & extent, max(1, int(record.resampling))

    def segments(model: Model) -> Array:
        plan = Plan.of(target, model).for_sample(box.size)
        engine = plan.open_engine([PROBABILITY], Choice(device="cpu", precision="float32"), 1)
        result, _ = infer(plan, engine.run, box)
        require(result, f"Section {z} shows no tissue here.")
        assert result
        ids = segment_image(np.ascontiguousarray(result.pixels(PROBABILITY)[0]), scale=step)
        return np.asarray(ids * result.alive()[0])[::step, ::step]

    first, newest = project.first_model, project.model
    before = segments(first)
    after = (
        before if newest.path == first.path else matched(segments(newest), before) * (before > 0)
    )
    grey = _shown(target.volume.read(box)[0, ::step, ::step])
    pictures = Image.fromarray(grey), coloured(grey, before), coloured(grey, after)
    project.kept("").mkdir(exist_ok=True)
    for name, picture in zip(("image", "before", "after"), pictures, strict=True):
        with whole_file(project.kept(f"{name}.jpg")) as draft:
            picture.save(draft, "JPEG", quality=88)
    facts = {"key": key, "section": z, "whole": box.shape[1:] == extent.shape[1:]}
    names = {"before": first.manifest.name, "after": newest.manifest.name}
    _keep(project, "comparison.json", facts | names | {"first": extent.z[0], "last": extent.z[-1]})
    return {}


def _shown(raw: Array) -> Array:
    from macs_core.preprocessing.intensity import standardise
    from macs_core.preprocessing.survey import without_nan

    return standardise(np.ascontiguousarray(without_nan(raw)))


def _keep(project: Project, name: str, facts: dict[str, Any]) -> None:
    project.kept("").mkdir(exist_ok=True)
    write_whole(project.kept(name), json.dumps(facts).encode())


def _output(kind: Output, command: Callable[..., Any]) -> Callable[[Project], dict[str, Any]]:
    def chore(project: Project) -> dict[str, Any]:
        model = project.model
        out = project.output(kind, model.manifest.name)
        command(project.volumes()[0], out, model=model, **_volume_options(project))
        return {}

    return chore


def view(project: Project, host: str, port: int) -> dict[str, Any]:
    """With the newest of each output. The port is the one asked for, if that is free."""
    from macs_serving.viewer import open_viewer

    found = [list(project.path.glob(f"outputs/{kind}-*.zarr")) for kind in get_args(Output)]
    layers = [max(paths, key=lambda path: path.stat().st_mtime) for paths in found if paths]
    target = Target.open(project.volumes()[0], **_volume_options(project))
    try:
        viewer = open_viewer(target, layers, port, False, host)
    except MacsError:
        viewer = open_viewer(target, layers, 0, False, host)
    return {"address": viewer.get_viewer_url()}


CHORES: dict[str, Callable[..., dict[str, Any]]] = {
    "learn": learn,
    "rank": rank,
    "measure": measure,
    "compare": compare,
    "membranes": _output("membranes", macs_deploy.predict),
    "neurons": _output("neurons", macs_deploy.segment),
    "view": view,
}
