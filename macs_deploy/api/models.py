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
from macs_export.build import build_graphs
from macs_export.fused import Fused
from macs_serving.runtimes import open_runner
from macs_training.crops import Example, Pool
from macs_training.embeddings import embed_domain, network_features
from macs_training.networks import Network
from macs_training.weights import Fits, save_weights
from macs_training.windows import sample_windows

FIT_WINDOWS = 96
CALIBRATION_WINDOWS = 32
PARITY_WINDOWS = 48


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
    pools: Sequence[Pool],
    held_out: Sequence[Example],
) -> Manifest:
    """Fit the Laplace head on `pools`, embed them, export, and check parity on `held_out`."""
    log.info("Fitting the Laplace head and exporting.")
    images = [window.grey for window in sample_windows(pools, FIT_WINDOWS)]
    fits = Fits.of(network, images)
    save_weights(folder, network, fits)
    write_arrays(
        folder / EMBEDDINGS, {"embeddings": embed_domain(network_features(network), pools)}
    )
    manifest.halo_px, manifest.stride_px = network.halo_px, network.stride_px
    floats_per_pixel = network.head.in_channels / network.shuffle**2
    manifest.block_px = 2048 if floats_per_pixel <= 2 else 1024 if floats_per_pixel <= 16 else 512
    calibration = images[:: 1 + (len(images) - 1) // CALIBRATION_WINDOWS]
    build_graphs(
        folder, manifest, Fused(network, fits), PRECISIONS, calibration, held_out, open_runner
    )
    return manifest
