"""`queue`: a run's queue in an annotation tool's own format."""

import shutil
from pathlib import Path

from macs_deploy.core.errors import require, require_choice
from macs_deploy.core.model import PathLike
from macs_deploy.core.staging import job_key, staged
from macs_serving.queues import desktop, neuroglancer, webknossos
from macs_serving.run import Run, open_queue

TOOLS = ("webknossos", "neuroglancer", "napari", "fiji")


def queue(
    run: PathLike | Run,
    tool: str,
    *,
    source: str | None = None,
    viewer: str = neuroglancer.VIEWER,
    dataset: str = "DATASET_ID",
    task_type: str = "TASK_TYPE_ID",
    project: str = "PROJECT",
    experience: str = "membranes",
) -> list[Path]:
    """Write the tool's files into `RUN/tool`, and return them. Rejected patches are left out.

    `source` (the volume's address) and `viewer` are for Neuroglancer; the rest for WEBKNOSSOS.
    With several volumes, each gets a numbered folder.
    """
    require_choice("--for", tool, TOOLS)
    opened = open_queue(run)
    volumes, rejected = opened.record.volumes, opened.rejected()
    require(len(rejected) < len(opened.queue), f"Every patch of {opened.path} was rejected.")
    require(source is None or len(volumes) == 1, "--source can stand for a single volume only.")
    out = opened.path / tool
    with staged(out, job_key(tool), replace=out.exists()) as stage:
        written = []
        for number, volume in enumerate(volumes, 1):
            patches = [p for p in opened.queue if p.volume == volume.name and p not in rejected]
            if not patches:
                continue
            folder = stage.path / (str(number) if len(volumes) > 1 else "")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            if tool == "webknossos":
                webknossos.write(folder, volume, patches, dataset, task_type, project, experience)
            elif tool == "neuroglancer":
                neuroglancer.write(folder, volume, patches, source, viewer)
            else:
                {"napari": desktop.write_napari, "fiji": desktop.write_fiji}[tool](folder, patches)
            written += sorted(path.relative_to(stage.path) for path in folder.iterdir())
        # Annotators save their work where they opened the queue, perhaps over its files.
        for old in [path for path in out.rglob("*") if path.is_file()]:
            new = stage.path / old.relative_to(out)
            if new.exists() and new.read_bytes() != old.read_bytes():
                new = new.with_stem(f"{new.stem}-before-{old.stat().st_mtime_ns}")
            new.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(old, new)
    return [out / path for path in written]
