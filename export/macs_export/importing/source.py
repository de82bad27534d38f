"""`import`: makes a source model of someone else's network."""

import tempfile
from pathlib import Path

import numpy as np

from macs_core.defaults import AUTO
from macs_core.errors import require, require_choice
from macs_core.models.folder import EMBEDDINGS, open_model, write_arrays
from macs_core.models.manifest import Manifest, MemberSpec, TrainingData
from macs_core.preprocessing.intensity import Levels
from macs_core.preprocessing.sampling import sample_tissue
from macs_core.preprocessing.target import Target
from macs_core.staging import job_key
from macs_core.types import Bytes, PathLike
from macs_core.volumes.volume import identify_files
from macs_export.foreign import Foreign
from macs_export.importing import bioimageio, conventions, inputs, onnx_file, state_dict
from macs_export.writing import write_ensemble, write_network
from macs_training.networks.embeddings import embed
from macs_training.networks.members import Member, Weighed
from macs_training.networks.weights import Trained, load_weights
from macs_training.source import SOURCE_ZOOM

WINDOWS = 64
PROBE_WINDOWS = 3


class Import:
    def __init__(self, file: PathLike, own: Target, scaling: str, channel: int | None) -> None:
        """`own` is a sample of the tissue that the network was trained on."""
        self._path = path = Path(file).resolve()
        require(path.exists(), f"{path} does not exist.")
        require_choice("--scaling", scaling, (AUTO, *inputs.SCALINGS))
        suffix, files = path.suffix.lower(), [path]
        require(
            suffix in (*state_dict.SUFFIXES, ".onnx") or bioimageio.is_package(path),
            f"{path} is not .onnx, a bioimage.io package or a state dict (.pt, .safetensors).",
        )
        if path.is_dir():
            files = sorted(path.rglob("*"))
        elif suffix in (".yaml", ".yml"):
            files += bioimageio.weight_files(path)
        elif suffix == ".onnx":
            files += onnx_file.external_files(path)
        self._own, self._scaling, self._channel = own, scaling, channel
        self.key = job_key(identify_files(files), own.key, scaling, channel)

    def run(self, folder: Path, name: str) -> Manifest:
        volume, size = self._own.volume, self._own.pixel_size_nm
        view = self._own.at_scale(1)
        tissue, levels = sample_tissue(view, WINDOWS, 256, 0, volume.box, None), view.survey.levels
        data = TrainingData(name=Path(volume.name).name, pixels=volume.box.size, pixel_size_nm=size)
        manifest = Manifest(name=name, kind="import", architecture="onnx", training_data=[data])
        if self._path.suffix.lower() in state_dict.SUFFIXES:
            self._write_unet(folder, manifest, levels, tissue)
        else:
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                self._write_graph(folder, manifest, levels, tissue, Path(scratch))
        if data.pixel_size_nm:
            manifest.fit_to(data.pixel_size_nm, 1, SOURCE_ZOOM)
        return manifest

    def _write_unet(
        self, folder: Path, manifest: Manifest, levels: Levels, tissue: list[Bytes]
    ) -> None:
        name = "unit" if self._scaling == AUTO else self._scaling
        state = state_dict.read_state_dict(self._path)
        scale = inputs.scaling(
            name, levels, self._own.volume.dtype, state[state_dict.FIRST].shape[1]
        )
        network = state_dict.to_network(state, scale, self._channel, self._path)
        manifest.architecture, manifest.width = "unet", network.head.in_channels
        manifest.training = {"file": self._path.name, "scaling": name}
        write_network(folder, Trained(manifest, network, tissue))

    def _write_graph(
        self, folder: Path, manifest: Manifest, levels: Levels, tissue: list[Bytes], scratch: Path
    ) -> None:
        path, data, dtype = self._path, manifest.training_data[0], self._own.volume.dtype
        package = bioimageio.read_package(path, scratch) if bioimageio.is_package(path) else None
        graph = onnx_file.standardise(package.graph if package else path, scratch / "standard.onnx")
        names = inputs.SCALINGS if self._scaling == AUTO else [self._scaling]
        scalings = {name: inputs.scaling(name, levels, dtype, graph.channels) for name in names}
        if package:
            data.terms = package.licence
            data.pixel_size_nm = data.pixel_size_nm or package.pixel_size_nm
            if self._scaling == AUTO:
                raw, greys = inputs.Affine.to_raw(levels), np.concatenate(tissue[:16], axis=None)
                scale = bioimageio.apply_preprocessing(package.preprocessing, raw, greys)
                scalings = {"the package's": scale}

        shipped, sigmoid = open_model(), bool(package and package.ends_in_sigmoid)
        guide = Member(load_weights(shipped)[0], shipped.manifest.resampling(data.pixel_size_nm))
        spec, name = conventions.describe(
            graph,
            scalings,
            self._channel,
            sigmoid,
            tissue[:PROBE_WINDOWS],
            lambda g: guide.predict(g) > 0.5,
        )
        source = Foreign(graph.path, spec)
        write_arrays(folder / EMBEDDINGS, {"embeddings": embed(source, tissue)})
        manifest.members = [MemberSpec(name=manifest.name, architecture="onnx", weight=1)]
        manifest.training = {
            "file": path.name,
            "scaling": name,
            "output": "probabilities" if spec.activation == "none" else "logits",
            "channel": spec.channel,
            "inverted": spec.inverted,
        }
        write_ensemble(folder, Weighed(manifest, [Member(source)], tissue))
