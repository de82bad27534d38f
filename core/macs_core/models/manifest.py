"""model.json: what a model is, which pixels it takes, and which of its graphs passed parity."""

import math
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt

from macs_core.errors import require
from macs_core.grid import nearest_power_of_two
from macs_core.records import Versioned

PRECISIONS = ("int8", "float16", "float32")
SYMMETRIC_INT8 = "int8-symmetric"
"""int8 as TensorRT needs it."""
GRAPHS = (*PRECISIONS, SYMMETRIC_INT8)
MAX_RESAMPLING = 16
MAX_ENLARGING = 4
LARGEST_BLOCK_PX = 2048
"""The `block_px` of the default network. Costlier networks have smaller blocks."""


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
    """Its resampling: the ensemble's pixels along one of this member's."""
    foreign: ForeignSpec | None = None


class Manifest(Versioned):
    name: str = ""
    kind: Literal["source", "import", "ensemble", "student"]
    architecture: str
    width: int | None = None
    pixel_size_nm: PositiveFloat | None = None
    pixel_size_range_nm: tuple[PositiveFloat, PositiveFloat] | None = None
    usual_resampling: PositiveFloat | None = None
    """If it was fitted to a volume of unknown pixel size: that volume's pixels along one of its."""
    halo_px: int = 0
    """The context beyond which nothing changes a result."""
    stride_px: PositiveInt = 16
    """The height and width of an input must divide by this."""
    block_px: PositiveInt = 1024
    """The side of the largest block whose activations fit one thread's share of memory."""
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
    """Its hash before each rebuilding of its graphs or, for a shipped model, each new training. By
    these, a run that was scored before then still finds its model."""

    @property
    def cost(self) -> float:
        """Roughly, the time for a pixel as a multiple of the default network's."""
        return (LARGEST_BLOCK_PX / self.block_px) ** 3

    @property
    def is_slow(self) -> bool:
        """So costly that it keeps any device busy, and takes seconds for a window in PyTorch."""
        return self.cost >= 64

    @property
    def is_wide(self) -> bool:
        """A slow single network, such as the paper's U-Net. Half of its small block is halo."""
        return self.is_slow and not self.members and (self.width or 0) <= 64

    def fit_to(self, pixel_size_nm: float | None, resampling: float, zoom: float) -> None:
        """Record that it suits pixels of this size, so resampled, and `zoom` times either way."""
        if pixel_size_nm:
            self.pixel_size_nm = nm = pixel_size_nm * resampling
            self.pixel_size_range_nm = nm / zoom, nm * zoom
        else:
            self.usual_resampling = resampling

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
