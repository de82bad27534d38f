"""What every command that writes a model shares."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from macs_deploy.core.model import (
    EMBEDDINGS,
    MANIFEST,
    PRECISIONS,
    Manifest,
    Model,
    PathLike,
    open_model,
    seal,
    write_arrays,
)
from macs_deploy.core.progress import log
from macs_deploy.core.staging import Stage, Watched, staged
from macs_deploy.core.types import Bytes
from macs_export.build import build_graphs
from macs_export.ensemble import save_ensemble
from macs_export.fused import Fused
from macs_serving.runtimes.engine import open_runner
from macs_training.crops import Example
from macs_training.embeddings import embed
from macs_training.members import Member
from macs_training.networks import Network
from macs_training.weights import Fits, save_weights

FIT_WINDOWS = 96
CALIBRATION_WINDOWS = 32
PARITY_WINDOWS = 48
ENSEMBLE_WINDOWS = 16


def write_model(
    out: PathLike, key: str, make: Callable[[Stage], Manifest], watched: Sequence[Watched] = ()
) -> Model:
    """`make` fills the stage's folder. If this very job has finished before, nothing is done."""
    out = Path(out).resolve()
    if (out / MANIFEST).exists() and (model := open_model(out)).manifest.job == key:
        log.info("%s is already the result of this job.", out)
        return model
    with staged(out, key, watched=watched) as stage:
        stage.path.mkdir(exist_ok=True)
        manifest = make(stage)
        manifest.job = key
        seal(stage.path, manifest)
    return open_model(out)


def write_network(
    folder: Path,
    manifest: Manifest,
    network: Network,
    images: Sequence[Bytes],
    checks: Sequence[Example | Bytes] = (),
) -> Manifest:
    """Fit the Laplace head on `images`, embed them, export, and check parity on `checks`.

    Without `checks`, some of the images serve for that, and int8 is calibrated on the others.
    """
    log.info("Fitting the Laplace head and exporting.")
    calibration = images
    if not checks:
        calibration, checks = held_apart(images, PARITY_WINDOWS)
    if network.block_px < 1024:  # A network this wide takes seconds for each window.
        images, calibration = (some[:: 1 + len(some) // 12] for some in (images, calibration))
        checks = checks[:: 1 + len(checks) // 8]
    fits = Fits.of(network, images)
    save_weights(folder, network, fits)
    write_arrays(folder / EMBEDDINGS, {"embeddings": embed(network, images)})
    manifest.halo_px, manifest.stride_px = network.halo_px, network.stride_px
    manifest.block_px = network.block_px
    calibration = calibration[:: 1 + (len(calibration) - 1) // CALIBRATION_WINDOWS]
    build_graphs(
        folder, manifest, Fused(network, fits), offered(manifest), calibration, checks, open_runner
    )
    return manifest


def write_ensemble(
    folder: Path, manifest: Manifest, members: Sequence[Member], tissue: Sequence[Bytes]
) -> Manifest:
    log.info("Fusing and exporting.")
    module = save_ensemble(folder, manifest, members)
    calibration, checks = held_apart(tissue[: 2 * ENSEMBLE_WINDOWS], ENSEMBLE_WINDOWS)
    build_graphs(folder, manifest, module, offered(manifest), calibration, checks, open_runner)
    return manifest


def held_apart(
    windows: Sequence[Bytes], most_checks: int
) -> tuple[Sequence[Bytes], Sequence[Bytes]]:
    """Windows to calibrate int8 on, and others to check it on, so that the check is fair."""
    if len(windows) == 1:
        windows = np.array_split(windows[0], 2)
    checked = range(1, len(windows), 2)[:most_checks]
    return [w for i, w in enumerate(windows) if i not in checked], [windows[i] for i in checked]


def offered(manifest: Manifest) -> Sequence[str]:
    """A foreign graph's last layer, which must stay in float32, cannot be told from the rest."""
    return ["float32"] if any(member.foreign for member in manifest.members) else PRECISIONS
