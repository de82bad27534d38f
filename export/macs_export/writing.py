"""Fills a model's folder: its weights, what is fitted on top of them, and its graphs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from macs_core.defaults import AUTO
from macs_core.errors import require
from macs_core.models.folder import EMBEDDINGS, SELF_TEST, Model, seal, write_arrays
from macs_core.models.manifest import GRAPHS, PRECISIONS, Manifest
from macs_core.phantom import phantom
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.types import Bytes
from macs_export.build import build_graphs
from macs_export.ensemble import load_module, save_ensemble
from macs_export.fused import Fused
from macs_training.data.windows import PARITY_WINDOWS
from macs_training.networks.embeddings import embed
from macs_training.networks.members import Weighed
from macs_training.networks.weights import Fits, Trained, save_weights

CALIBRATION_WINDOWS = 32
ENSEMBLE_WINDOWS = 16
"""An ensemble is several times as slow as a network, so it is checked on fewer windows."""


def write_network(folder: Path, trained: Trained) -> Manifest:
    """Without checks of its own, some of its images serve, and int8 is calibrated on the others."""
    log.info("Fitting the Laplace head and exporting.")
    manifest, network, images, checks = trained
    manifest.halo_px, manifest.stride_px = network.halo_px, network.stride_px
    manifest.block_px, calibration = network.block_px, images
    if not checks:
        calibration, checks = held_apart(images, PARITY_WINDOWS)
    if manifest.is_slow:
        images, calibration = (some[:: 1 + len(some) // 12] for some in (images, calibration))
        checks = checks[:: 1 + len(checks) // 8]
    fits = Fits.of(network, images)
    save_weights(folder, network, fits)
    write_arrays(folder / EMBEDDINGS, {"embeddings": embed(network, images)})
    calibration = calibration[:: 1 + (len(calibration) - 1) // CALIBRATION_WINDOWS]
    build_graphs(folder, manifest, Fused(network, fits), PRECISIONS, calibration, checks)
    return manifest


def write_ensemble(folder: Path, weighed: Weighed) -> Manifest:
    log.info("Fusing and exporting.")
    manifest, members, tissue = weighed
    module = save_ensemble(folder, manifest, members)
    calibration, checks = held_apart(tissue[: 2 * ENSEMBLE_WINDOWS], ENSEMBLE_WINDOWS)
    build_graphs(folder, manifest, module, _offered(manifest), calibration, checks)
    return manifest


def rebuild_graphs(model: Model, folder: Path, precision: str, sample: Target | None) -> None:
    """Into a copy of the model. Without a sample only float32 is rebuilt, on generated tissue."""
    manifest = model.manifest.model_copy(deep=True)
    wanted = precision if sample else "float32"
    precisions = [name for name in _offered(manifest) if wanted in (AUTO, name)]
    target, resampling = sample or Target.open(phantom((2, 256, 256))[0], membranes="dark"), 1.0
    if (
        sample
    ):  # The model's graphs may be the reason for this export, so it is not asked for a scale.
        known = target.pixel_size_nm or manifest.usual_resampling
        resampling = (
            manifest.resampling(target.pixel_size_nm) if known else target.usual_view.resampling
        )
    greys = target.sample(resampling, CALIBRATION_WINDOWS + PARITY_WINDOWS, 256)
    calibration, checks = held_apart(greys, PARITY_WINDOWS)
    graphs = [f"{name}.onnx" for name in GRAPHS if name.startswith(("float32", *precisions))]
    for name in manifest.files.keys() - {SELF_TEST, *graphs}:
        model.file(name)  # Sealing must not vouch for a damaged file.
    shutil.copytree(model.path, folder, dirs_exist_ok=True)
    build_graphs(
        folder, manifest, load_module(model), precisions, calibration[:CALIBRATION_WINDOWS], checks
    )
    require(
        precision in (AUTO, *manifest.parity), f"{precision} failed parity; nothing was changed."
    )
    seal(folder, manifest)


def held_apart(windows: Sequence[Bytes], most: int) -> tuple[Sequence[Bytes], Sequence[Bytes]]:
    """Windows to calibrate int8 on, and at `most` so many others to check it on fairly."""
    if len(windows) == 1:
        windows = np.array_split(windows[0], 2)
    checked = range(1, len(windows), 2)[:most]
    return [w for i, w in enumerate(windows) if i not in checked], [windows[i] for i in checked]


def _offered(manifest: Manifest) -> Sequence[str]:
    """A foreign graph's last layer, which must stay in float32, cannot be told from the rest."""
    return ["float32"] if any(member.foreign for member in manifest.members) else PRECISIONS
