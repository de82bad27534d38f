"""`import`: make a source of someone else's network."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from macs_deploy.api.models import write_ensemble, write_model, write_network
from macs_deploy.api.target import Target
from macs_deploy.api.train import ZOOM
from macs_deploy.core.errors import require, require_choice
from macs_deploy.core.feed import Feed
from macs_deploy.core.model import (
    EMBEDDINGS,
    Manifest,
    MemberSpec,
    Model,
    PathLike,
    TrainingData,
    open_model,
    write_arrays,
)
from macs_deploy.core.sampling import sample_tissue
from macs_deploy.core.staging import Stage, job_key
from macs_deploy.core.types import Bytes
from macs_deploy.core.volumes import VolumeLike
from macs_deploy.core.volumes.volume import identify_files
from macs_export.foreign import Foreign
from macs_export.importing import bioimageio, conventions, inputs, onnx_file, state_dict
from macs_serving.runtimes.engine import open_runner
from macs_training.embeddings import embed
from macs_training.members import Member
from macs_training.weights import load_weights

WINDOWS = 64
PROBE_WINDOWS = 3


def import_model(
    file: PathLike,
    *,
    trained_on: VolumeLike,
    out: PathLike,
    scaling: str = "auto",
    channel: int | None = None,
    pixel_size: float | None = None,
    membranes: str = "auto",
) -> Model:
    """Import an ONNX file, a bioimage.io package with ONNX weights, or a MACS U-Net state dict.

    `trained_on` is a sample of the network's own tissue, stored as it was for training; never
    the target. `scaling` is how the network wants its input, and `channel` its membrane output.
    """
    path = Path(file).resolve()
    require(path.exists(), f"{path} does not exist.")
    require_choice("--scaling", scaling, ("auto", *inputs.SCALINGS))
    is_state = path.suffix.lower() in state_dict.SUFFIXES
    require(
        is_state or bioimageio.is_package(path) or path.suffix.lower() == ".onnx",
        f"{path} is not .onnx, a bioimage.io package or a state dict (.pt, .pth, .safetensors).",
    )
    own = Target(trained_on, pixel_size=pixel_size, membranes=membranes)
    volume, size = own.volume, own.pixel_size_nm

    def make(stage: Stage) -> Manifest:
        feed = own.feed(1.0)
        tissue = sample_tissue(feed, WINDOWS, 256)
        data = TrainingData(name=Path(volume.name).name, pixels=volume.box.size, pixel_size_nm=size)
        manifest = Manifest(
            name=Path(out).resolve().name, kind="import", architecture="onnx", training_data=[data]
        )
        if is_state:
            name = "unit" if scaling == "auto" else scaling
            state = state_dict.read_state_dict(path)
            scale = inputs.scaling(
                name, feed.survey.levels, volume.dtype, state[state_dict.FIRST].shape[1]
            )
            network = state_dict.to_network(state, scale, channel, path)
            manifest.architecture, manifest.width = "unet", network.head.in_channels
            manifest.training = {"file": path.name, "scaling": name}
            write_network(stage.path, manifest, network, tissue)
        else:
            with tempfile.TemporaryDirectory(dir=stage.path.parent) as scratch:
                _import_graph(
                    path, Path(scratch), stage.path, manifest, feed, tissue, scaling, channel
                )
        if nm := data.pixel_size_nm:
            manifest.pixel_size_nm, manifest.pixel_size_range_nm = nm, (nm / ZOOM, nm * ZOOM)
        return manifest

    files = [path]
    if path.is_dir():
        files = sorted(path.rglob("*"))
    elif path.suffix.lower() in (".yaml", ".yml"):
        files += bioimageio.weight_files(path)
    elif path.suffix.lower() == ".onnx":
        files += onnx_file.external_files(path)
    key = job_key(identify_files(files), volume.identity, scaling, channel, size, membranes)
    return write_model(out, key, make, own.inputs)


def _import_graph(
    path: Path,
    scratch: Path,
    folder: Path,
    manifest: Manifest,
    feed: Feed,
    tissue: Sequence[Bytes],
    scaling: str,
    channel: int | None,
) -> None:
    package = bioimageio.read_package(path, scratch) if bioimageio.is_package(path) else None
    graph = onnx_file.standardise(
        package.graph if package else path, scratch / "standard.onnx", open_runner
    )
    own, probes = feed.survey.levels, tissue[:PROBE_WINDOWS]
    names = inputs.SCALINGS if scaling == "auto" else [scaling]
    scalings = {
        name: inputs.scaling(name, own, feed.volume.dtype, graph.channels) for name in names
    }
    if package:
        data = manifest.training_data[0]
        data.terms, data.pixel_size_nm = (
            package.licence,
            data.pixel_size_nm or package.pixel_size_nm,
        )
        if scaling == "auto":
            greys = np.concatenate([grey.ravel() for grey in tissue[:16]])
            scale = bioimageio.apply_preprocessing(
                package.preprocessing, inputs.Affine.to_raw(own), greys
            )
            scalings = {"the package's": scale}

    shipped = open_model()
    guide = Member(
        load_weights(shipped)[0],
        shipped.manifest.resampling(manifest.training_data[0].pixel_size_nm),
    )
    sigmoid = bool(package and package.ends_in_sigmoid)
    spec, name = conventions.describe(
        graph, scalings, channel, sigmoid, probes, lambda g: guide.predict(g) > 0.5, open_runner
    )
    source = Foreign(graph.path, spec, open_runner)
    write_arrays(folder / EMBEDDINGS, {"embeddings": embed(source, tissue)})
    manifest.members = [MemberSpec(name=manifest.name, architecture="onnx", weight=1)]
    manifest.training = {
        "file": path.name,
        "scaling": name,
        "output": "probabilities" if spec.activation == "none" else "logits",
        "channel": spec.channel,
        "inverted": spec.inverted,
    }
    write_ensemble(folder, manifest, [Member(source)], tissue)
