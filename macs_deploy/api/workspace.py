"""The command that runs the whole loop in a browser."""

from __future__ import annotations

from typing import TYPE_CHECKING

from macs_core.errors import require

if TYPE_CHECKING:
    from macs_core.models.folder import ModelLike
    from macs_core.runs.folder import Run
    from macs_core.types import PathLike
    from macs_core.volumes import VolumeLike
    from macs_deploy.workspace.server import Workspace


def annotate(
    volume: VolumeLike | Run,
    out: PathLike | None = None,
    *,
    model: ModelLike | None = None,
    port: int = 0,
    host: str = "127.0.0.1",
    browser: bool = True,
    patch: int | None = None,
    roi: str | None = None,
    mask: VolumeLike = None,
    pixel_size: float | None = None,
    membranes: str | None = None,
) -> Workspace:
    """Correct patches in a browser, while the model learns from them.

    `volume` may also be a run, which is annotated in place unless `out` is given, or a project to
    continue. Returns at once. The result has the `address`, and serves until its `close()`.
    """
    import threading
    import webbrowser

    from macs_deploy.workspace.opening import open_project
    from macs_deploy.workspace.server import Workspace

    require(host.strip(), "--host is empty. To listen on every network, give 0.0.0.0.")
    require(0 <= port < 65536, f"--port is {port}, but must be from 0 to 65535.")
    named = {"patch": patch, "roi": roi, "mask": mask, "pixel_size": pixel_size}
    given = {k: v for k, v in (named | {"membranes": membranes}).items() if v is not None}
    workspace = Workspace(open_project(volume, out, model, given), host, port)
    if browser:  # Some browsers do not return until they are closed.
        threading.Thread(target=webbrowser.open, args=(workspace.address,), daemon=True).start()
    return workspace
