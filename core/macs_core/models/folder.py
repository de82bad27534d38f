"""The model folder: its manifest, and the files that the manifest vouches for."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

from macs_core.errors import SAME_FILES, explained, require
from macs_core.models.manifest import Manifest
from macs_core.progress import log
from macs_core.records import read_versioned, write_record
from macs_core.staging import Stage, staged
from macs_core.types import Array, PathLike
from macs_core.volumes import Volume

SHIPPED = Path(__file__).resolve().with_name("shipped")
DEFAULT_MODEL = "general"
SHIPPED_SOURCES = (DEFAULT_MODEL, "cremi-a", "snemi3d", "fib25")
MANIFEST = "model.json"
WEIGHTS = "weights.safetensors"
SELF_TEST = "self-test.safetensors"
EMBEDDINGS = "embeddings.safetensors"


@dataclass(frozen=True)
class Model:
    path: Path
    manifest: Manifest

    @property
    def hash(self) -> str:
        """Of its weights and graphs. A run knows its model by this."""
        return _digest(json.dumps(self.manifest.files, sort_keys=True).encode())

    @property
    def identity(self) -> str:
        """Of all that decides its results, which includes the manifest's pixel sizes and halo."""
        return _digest(json.dumps(self.manifest.model_dump(), sort_keys=True).encode())

    @property
    def reference(self) -> str:
        """What opens it again, on any machine: its path or, for a shipped model, its name."""
        return self.path.name if self.path.parent == SHIPPED else str(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens it for itself, and checks that it finds the same model."""
        return _reopen, (self.reference, self.identity)

    def is_or_was(self, hash: str) -> bool:
        return hash in (self.hash, *self.manifest.earlier_hashes)

    def file(self, name: str) -> Path:
        """The path of one of the model's files, after checking that it is intact."""
        require(name in self.manifest.files, f"The model {self.path} has no {name}.")
        with explained(f"The model {self.path} is damaged"):
            intact = _digest((self.path / name).read_bytes()) == self.manifest.files[name]
        require(intact, f"The model {self.path} is damaged: {name} has changed. Copy it again.")
        return self.path / name

    def graph(self, precision: str) -> Path:
        return self.file(f"{precision}.onnx")

    def arrays(self, name: str) -> dict[str, Array]:
        return safetensors.numpy.load_file(self.file(name))


ModelLike = PathLike | Model


def open_reference(reference: str) -> Model:
    return open_model(SHIPPED / reference)  # An absolute path replaces SHIPPED.


def _reopen(reference: str, identity: str) -> Model:
    model = open_reference(reference)
    require(model.identity == identity, f"A worker sees another model at {reference}. {SAME_FILES}")
    return model


def is_model(path: Path) -> bool:
    return (path / MANIFEST).is_file() or (
        not path.exists() and (SHIPPED / path / MANIFEST).is_file()
    )


def open_model(model: ModelLike | None = None) -> Model:
    """A model folder, or the name of a shipped one."""
    if isinstance(model, Model):
        return model
    path = SHIPPED / DEFAULT_MODEL if model is None else Path(model)
    if not (path / MANIFEST).exists() and (SHIPPED / path / MANIFEST).exists():
        path = SHIPPED / path
    require((path / MANIFEST).is_file(), f"{path} is not a model folder: it has no {MANIFEST}.")
    return Model(path.resolve(), read_versioned(Manifest, path / MANIFEST))


def write_arrays(path: Path, arrays: dict[str, Array]) -> None:
    path.write_bytes(safetensors.numpy.save({k: v.copy(order="C") for k, v in arrays.items()}))


def seal(folder: Path, manifest: Manifest) -> Model:
    """Write the manifest, with the digest of every graph and array file in the folder."""
    paths = sorted(p for p in folder.iterdir() if p.suffix in (".onnx", ".safetensors"))
    files = {path.name: _digest(path.read_bytes()) for path in paths}
    if manifest.files and manifest.files != files:
        manifest.earlier_hashes.append(Model(folder, manifest).hash)
    manifest.files = files
    write_record(folder / MANIFEST, manifest)
    return Model(folder, manifest)


def write_model(
    out: PathLike, key: str, make: Callable[[Stage], Manifest], inputs: Sequence[Volume] = ()
) -> Model:
    """`make` fills the stage's folder. If this very job has finished before, nothing is done."""
    out = Path(out).resolve()
    if is_model(out) and (model := open_model(out)).manifest.job == key:
        log.info("%s is already the result of this job.", out)
        return model
    with staged(out, key, inputs) as stage:
        stage.path.mkdir(exist_ok=True)
        seal(stage.path, make(stage).model_copy(update={"name": out.name, "job": key}))
    return open_model(out)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
