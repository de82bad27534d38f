"""The commands that help to get started."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from macs_core import __version__
from macs_deploy.api.volumes import score

if TYPE_CHECKING:
    from macs_core.models.folder import ModelLike
    from macs_core.runs.folder import Run
    from macs_core.types import PathLike
    from macs_core.volumes import VolumeLike


def info(path: VolumeLike) -> dict[str, Any]:
    """Show what a volume, model or run holds, and how it is understood."""
    from macs_core import facts
    from macs_core.models.folder import is_model, open_model
    from macs_core.runs.folder import is_run, open_run
    from macs_core.volumes import open_volume

    if isinstance(path, str | os.PathLike) and is_model(Path(path)):
        return facts.model_facts(open_model(path))
    if isinstance(path, str | os.PathLike) and is_run(Path(path)):
        return facts.run_facts(open_run(path))
    return facts.volume_facts(open_volume(path))


def doctor(model: ModelLike | None = None) -> dict[str, Any]:
    """Show which runtimes work here and, for the others, what to do."""
    from macs_core.models.folder import open_model
    from macs_serving.inference.diagnosis import diagnose

    return {"version": __version__} | diagnose(open_model(model))


def demo(out: PathLike = "macs-demo") -> Run:
    """Generate an EM-like volume and score it."""
    from macs_core.phantom import write_demo

    if not (volume := Path(out, "volume.tif")).exists():
        write_demo(volume)
    return score(volume, out=Path(out, "run"), k=10)
