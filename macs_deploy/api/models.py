"""What every command that writes a model shares."""

from collections.abc import Callable, Sequence
from pathlib import Path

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
from macs_deploy.core.staging import Stage, staged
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


def write_model(out: PathLike, key: str, make: Callable[[Stage], Manifest]) -> Model:
    """`make` fills the stage's folder. If this very job has finished before, nothing is done."""
    out = Path(out)
    if (out / MANIFEST).exists() and (model := open_model(out)).manifest.job == key:
        log.info("%s is already the result of this job.", out)
        return model
    with staged(out, key) as stage:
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
    checks: Sequence[Example | Bytes],
) -> Manifest:
    """Fit the Laplace head on `images`, embed them, export, and check parity on `checks`."""
    log.info("Fitting the Laplace head and exporting.")
    if network.block_px < 1024:  # A network this wide takes seconds for each window.
        images, checks = images[:: 1 + len(images) // 12], checks[:: 1 + len(checks) // 8]
    fits = Fits.of(network, images)
    save_weights(folder, network, fits)
    write_arrays(folder / EMBEDDINGS, {"embeddings": embed(network, images)})
    manifest.halo_px, manifest.stride_px = network.halo_px, network.stride_px
    manifest.block_px = network.block_px
    calibration = images[:: 1 + (len(images) - 1) // CALIBRATION_WINDOWS]
    build_graphs(
        folder, manifest, Fused(network, fits), offered(manifest), calibration, checks, open_runner
    )
    return manifest


def write_ensemble(
    folder: Path, manifest: Manifest, members: Sequence[Member], tissue: Sequence[Bytes]
) -> Manifest:
    log.info("Fusing and exporting.")
    module = save_ensemble(folder, manifest, members)
    calibration, checks = tissue[:ENSEMBLE_WINDOWS], tissue[-ENSEMBLE_WINDOWS:]
    build_graphs(folder, manifest, module, offered(manifest), calibration, checks, open_runner)
    return manifest


def offered(manifest: Manifest) -> Sequence[str]:
    """A foreign graph's last layer, which must stay in float32, cannot be told from the rest."""
    return ["float32"] if any(member.foreign for member in manifest.members) else PRECISIONS
