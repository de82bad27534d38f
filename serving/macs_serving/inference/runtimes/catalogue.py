"""The runtimes, the devices that they run on, and the order in which `auto` tries them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from macs_core.defaults import AUTO
from macs_core.errors import require, require_choice
from macs_core.models.folder import Model
from macs_core.models.manifest import LARGEST_BLOCK_PX, PRECISIONS, SYMMETRIC_INT8, Manifest
from macs_core.threads import gpu_count

LONG_JOB_PX = 2 * 10**9
"""Importing PyTorch took ten seconds on a GPU node, in which its cores pass about this much with
the default network. A costlier network repays a slow start sooner."""
NO_GPU = (
    "No NVIDIA GPU is visible. Check that nvidia-smi lists one and that CUDA_VISIBLE_DEVICES does "
    "not hide it; in Docker, pass --gpus all. To use the CPU, leave out --runtime and --device."
)


@dataclass(frozen=True)
class Backend:
    runtime: str
    device: str
    precisions: tuple[str, ...]
    """In the order of preference."""
    extra: str = ""
    """The extra that installs it."""
    auto_from_px: float = 0
    """`auto` leaves smaller volumes to others, which finish them before this one has started."""
    batches: bool = True
    """It takes several images at once. A TensorRT engine is built for one, of any size."""

    def graph(self, precision: str) -> str:
        return SYMMETRIC_INT8 if (self.runtime, precision) == ("tensorrt", "int8") else precision


BACKENDS = (
    Backend("tensorrt", "cuda", ("float16", "float32", "int8"), "tensorrt", batches=False),
    Backend("torch", "cuda", ("float16", "float32"), "torch", LONG_JOB_PX),
    Backend("onnxruntime", "cuda", ("float16", "float32"), "onnxruntime", LONG_JOB_PX),
    Backend("openvino", "cpu", ("int8", "float32")),
    Backend("onnxruntime", "cpu", ("int8", "float32"), "onnxruntime"),
    Backend("torch", "cpu", ("float32", "float16"), "torch", float("inf")),
    Backend("torch", "mps", ("float16", "float32"), "torch", float("inf")),
)
"""`auto` tries them in this order. Timing them instead could choose differently from run to run."""
RUNTIMES = tuple(dict.fromkeys(backend.runtime for backend in BACKENDS))


def gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


@dataclass(frozen=True)
class Choice:
    """What a user asks for or, with no "auto" left, what runs."""

    runtime: str = AUTO
    device: str = AUTO
    precision: str = AUTO

    def __post_init__(self) -> None:
        require_choice("--runtime", self.runtime, (AUTO, *RUNTIMES))
        require_choice("--precision", self.precision, (AUTO, *PRECISIONS))
        require(
            re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", self.device),
            f"--device is {self.device!r}, but must be one of: auto, cpu, cuda, cuda:N, mps.",
        )
        devices = " or ".join(b.device for b in BACKENDS if b.runtime == self.runtime)
        require(self.backends(), f"--runtime {self.runtime} runs on {devices}, not {self.device}.")

    def __str__(self) -> str:
        return f"{self.runtime} {self.precision} on {self.device}"

    def on_any_gpu(self) -> Self:
        """Which of a machine's GPUs runs a job does not show in its result."""
        return replace(self, device=self.device.split(":")[0])

    def backends(self) -> list[Backend]:
        """Those that fit, on whatever machine."""
        device = self.device.split(":")[0]
        return [
            b for b in BACKENDS if self.runtime in (AUTO, b.runtime) and device in (AUTO, b.device)
        ]

    def candidates(self, volume_px: float) -> list[Backend]:
        """The backends to try on this machine, in order."""
        fitting, gpus = self.backends(), gpu_count()
        if self.runtime == AUTO and self.device in (AUTO, "cpu"):
            fitting = [b for b in fitting if volume_px >= b.auto_from_px]
        if any(b.device == "cuda" for b in fitting) and gpu_index(self.device) >= gpus:
            require(not gpus, f"There is no {self.device}: the last GPU is cuda:{gpus - 1}.")
            fitting = [b for b in fitting if b.device != "cuda"]
            require(fitting, NO_GPU)
        # A named runtime never falls back, not even to another device.
        return fitting if self.runtime == AUTO else fitting[:1]


@dataclass(frozen=True)
class Request:
    """What every runtime's `Runner` is made from. No "auto" is left in `choice`."""

    model: Model
    outputs: Sequence[str]
    choice: Choice
    threads: int

    @property
    def graph(self) -> Path:
        return self.model.graph(self.choice.backends()[0].graph(self.choice.precision))


def shares_blocks(manifest: Manifest, choice: Choice, threads: int) -> bool:
    """Do all threads work on one large block? For a wide network that wastes less on halos."""
    return (
        manifest.is_wide
        and (choice.runtime, choice.precision) == ("openvino", "int8")
        and threads > 1
    )


def block_px(manifest: Manifest, choice: Choice, threads: int) -> int:
    """The side of a block in model pixels. A GPU has the memory for larger ones."""
    if choice.device.startswith("cuda"):
        return LARGEST_BLOCK_PX if manifest.is_wide else 2 * manifest.block_px
    return LARGEST_BLOCK_PX if shares_blocks(manifest, choice, threads) else manifest.block_px
