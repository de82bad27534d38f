"""`queue`: a run's queue in an annotation tool's own format."""

import tempfile
from pathlib import Path

from macs_deploy.core.errors import explained, require, require_choice
from macs_deploy.core.model import PathLike
from macs_deploy.core.staging import write_whole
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
    with tempfile.TemporaryDirectory() as scratch:
        for number, volume in enumerate(volumes, 1):
            patches = [p for p in opened.queue if p.volume == volume.name and p not in rejected]
            if not patches:
                continue
            folder = Path(scratch, str(number) if len(volumes) > 1 else "")
            folder.mkdir(exist_ok=True)
            if tool == "webknossos":
                webknossos.write(folder, volume, patches, dataset, task_type, project, experience)
            elif tool == "neuroglancer":
                neuroglancer.write(folder, volume, patches, source, viewer)
            else:
                {"napari": desktop.write_napari, "fiji": desktop.write_fiji}[tool](folder, patches)
        files = sorted(filter(Path.is_file, Path(scratch).rglob("*")))
        return [_deliver(file.read_bytes(), out / file.relative_to(scratch)) for file in files]


def _deliver(data: bytes, path: Path) -> Path:
    """File by file: annotators save their work in this folder, perhaps over these very files."""
    with explained(f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.read_bytes() != data:
            path.rename(path.with_stem(f"{path.stem}-before-{path.stat().st_mtime_ns}"))
        if not path.exists():
            write_whole(path, data)
    return path
