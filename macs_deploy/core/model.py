"""The model folder: its manifest, and the files that the manifest vouches for."""

import hashlib
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import safetensors.numpy
from pydantic import BaseModel, PositiveFloat, PositiveInt

from macs_deploy.core.errors import explained, require
from macs_deploy.core.grid import nearest_power_of_two
from macs_deploy.core.types import Array

SHIPPED = Path(__file__).parents[1] / "models"
DEFAULT_MODEL = "general"
SHIPPED_SOURCES = (DEFAULT_MODEL, "cremi-a", "snemi3d", "fib25")
PRECISIONS = ("int8", "float16", "float32")
SYMMETRIC_INT8 = "int8-symmetric"
"""int8 as TensorRT needs it."""
GRAPHS = (*PRECISIONS, SYMMETRIC_INT8)
MAX_RESAMPLING = 16
MAX_ENLARGING = 4

MANIFEST = "model.json"
WEIGHTS = "weights.safetensors"
SELF_TEST = "self-test.safetensors"
EMBEDDINGS = "embeddings.safetensors"

PathLike = str | os.PathLike[str]


class Versioned(BaseModel):
    format_version: int = 1


V = TypeVar("V", bound=Versioned)


def read_versioned(kind: type[V], path: Path) -> V:
    with explained(f"{path} is damaged"):
        fields = json.loads(path.read_bytes())
        require(
            fields["format_version"] <= kind.model_fields["format_version"].default,
            f"{path} was written by a newer macs-deploy. Upgrade to read it.",
        )
        return kind.model_validate(fields)


def write_record(path: Path, record: BaseModel) -> None:
    # Not pydantic's own writer, which refuses file names that are not valid UTF-8.
    path.write_text(json.dumps(record.model_dump(), indent=2) + "\n")


class Parity(BaseModel):
    """One precision's graph against PyTorch float32."""

    tolerance: float
    """The largest `disagreement` that a runtime may show in a spot check."""
    spearman: float
    dice_difference: float
    patches: int
    self_test_error: float = 0.0
    """What rounding to int8 itself does to the self-test, on a sound runtime."""

    @property
    def self_test_tolerance(self) -> float:
        return self.tolerance + self.self_test_error


class TrainingData(BaseModel):
    name: str
    pixels: int
    pixel_size_nm: float | None = None
    terms: str | None = None


class ForeignSpec(BaseModel):
    """How to feed an imported ONNX graph, and how to read its answer."""

    gain: list[float]
    offset: list[float]
    """For each input channel: x = gain × grey + offset."""
    clip: tuple[float, float] | None = None
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    """Left, right, top and bottom, from a tile to the graph's fixed size."""
    activation: str
    """What makes a probability of its output: sigmoid, softmax or none."""
    channel: int
    inverted: bool
    halo_px: int = 0
    stride_px: int = 16
    tile_px: tuple[int, int] | None = None


class MemberSpec(BaseModel):
    name: str
    architecture: str
    width: int | None = None
    weight: float
    factor: float = 1.0
    """The ensemble's pixels along one of this member's."""
    foreign: ForeignSpec | None = None

    @classmethod
    def of(cls, name: str, source: "Model", weight: float) -> Self:
        form = source.manifest
        return cls(name=name, architecture=form.architecture, width=form.width, weight=weight)


class Manifest(Versioned):
    name: str
    kind: Literal["source", "import", "ensemble", "student"]
    architecture: str
    width: int | None = None
    pixel_size_nm: PositiveFloat | None = None
    pixel_size_range_nm: tuple[PositiveFloat, PositiveFloat] | None = None
    usual_resampling: PositiveFloat | None = None
    """If it was fitted to a volume of unknown pixel size: that volume's pixels along one of its."""
    halo_px: int = 0
    stride_px: PositiveInt = 16
    block_px: PositiveInt = 1024
    tile_px: tuple[int, int] | None = None
    """The graph's one input size, if it has a fixed one or pools globally."""
    outputs: list[str] = []
    """The graph's outputs. Without `variance`, the model scores by entropy."""
    parents: list[str] = []
    weights: dict[str, float] = {}
    members: list[MemberSpec] = []
    training_data: list[TrainingData] = []
    training: dict[str, Any] = {}
    parity: dict[str, Parity] = {}
    """The graphs on offer."""
    refused: dict[str, Parity] = {}
    """The graphs that failed the parity check."""
    job: str = ""
    files: dict[str, str] = {}
    """Name → SHA-256."""
    earlier_hashes: list[str] = []
    """The model's hash before each rebuilding of its graphs. The weights were the same."""

    def resampling(self, pixel_size_nm: float | None) -> float:
        """How many of a volume's pixels to take as one, for it to fall in the model's range."""
        if not (pixel_size_nm and self.pixel_size_nm and self.pixel_size_range_nm):
            return self.usual_resampling or 1.0
        low, high = self.pixel_size_range_nm
        ratio = nearest_power_of_two(self.pixel_size_nm / pixel_size_nm)
        require(
            low <= pixel_size_nm <= high or 1 / MAX_ENLARGING <= ratio <= MAX_RESAMPLING,
            f"Pixels of {pixel_size_nm:g} nm are too far from the {low:.3g}–{high:.3g} nm that "
            f"{self.name} was trained for. If that size is wrong, give --pixel-size.",
        )
        return self.nearest_resampling(pixel_size_nm)

    def nearest_resampling(self, pixel_size_nm: float) -> float:
        """The same, whether or not that much resampling is allowed."""
        low, high = self.pixel_size_range_nm or (0, math.inf)
        if not self.pixel_size_nm or low <= pixel_size_nm <= high:
            return 1.0
        return nearest_power_of_two(self.pixel_size_nm / pixel_size_nm)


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


def open_model(model: "PathLike | Model | None" = None) -> Model:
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


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
