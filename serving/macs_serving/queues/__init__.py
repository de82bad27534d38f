"""A run's queue in the formats of annotation tools."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from macs_core.errors import explained, require
from macs_core.runs.folder import Run
from macs_core.runs.record import Patch, VolumeRecord
from macs_core.staging import write_whole

Writer = Callable[[Path, VolumeRecord, Sequence[Patch]], None]
"""Writes one volume's patches into a folder."""


def write_queue(run: Run, tool: str, write: Writer) -> list[Path]:
    """Into `RUN/tool`. With several volumes, each gets a numbered folder."""
    volumes, accepted = run.record.volumes, run.accepted()
    require(accepted, f"Every patch of {run.path} was rejected.")
    with tempfile.TemporaryDirectory() as scratch:
        for number, volume in enumerate(volumes, 1):
            if patches := [patch for patch in accepted if patch.volume == volume.name]:
                folder = Path(scratch, str(number) if len(volumes) > 1 else "")
                folder.mkdir(exist_ok=True)
                write(folder, volume, patches)
        files = sorted(filter(Path.is_file, Path(scratch).rglob("*")))
        return [_deliver(f.read_bytes(), run.path / tool / f.relative_to(scratch)) for f in files]


def _deliver(data: bytes, path: Path) -> Path:
    """File by file: annotators save their work in this folder, perhaps over these very files."""
    with explained(f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.read_bytes() != data:
            path.rename(path.with_stem(f"{path.stem}-before-{path.stat().st_mtime_ns}"))
        if not path.exists():
            write_whole(path, data)
    return path
