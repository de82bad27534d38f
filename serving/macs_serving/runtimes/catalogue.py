"""The runtimes, the devices that they run on, and the order in which `auto` tries them."""

import ctypes
import re
import sys
from dataclasses import dataclass
from functools import cache

from macs_deploy.core.errors import require, require_choice
from macs_deploy.core.model import SYMMETRIC_INT8, Manifest

LONG_JOB_PX = 2 * 10**9
"""For the default network. A costlier one repays a slow start sooner."""
LARGE_BLOCK_PX = 2048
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

    def graph(self, precision: str) -> str:
        return SYMMETRIC_INT8 if (self.runtime, precision) == ("tensorrt", "int8") else precision


BACKENDS = (
    Backend("tensorrt", "cuda", ("float16", "float32", "int8"), "tensorrt"),
    Backend("torch", "cuda", ("float16", "float32"), "torch", LONG_JOB_PX),
    Backend("onnxruntime", "cuda", ("float16", "float32"), "onnxruntime", LONG_JOB_PX),
    Backend("openvino", "cpu", ("int8", "float32")),
    Backend("onnxruntime", "cpu", ("int8", "float32"), "onnxruntime"),
    Backend("torch", "cpu", ("float32", "float16"), "torch", float("inf")),
    Backend("torch", "mps", ("float16", "float32"), "torch", float("inf")),
)
"""A fixed order, unlike a race, lets a repeated run repeat."""
RUNTIMES = tuple(dict.fromkeys(backend.runtime for backend in BACKENDS))


@cache
def gpu_count() -> int:
    """Asks the driver itself, so that the answer needs none of the optional libraries."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def is_wide(form: Manifest) -> bool:
    """Like the paper's U-Net: a thread's share of memory holds a block that is half halo."""
    return form.block_px <= 512 and not form.members and (form.width or 0) <= 64


def shares_blocks(form: Manifest, runtime: str, precision: str, threads: int) -> bool:
    """Do all threads work on one large block, and not each on a small one?"""
    return is_wide(form) and (runtime, precision) == ("openvino", "int8") and threads > 1


def gpu_block_px(form: Manifest) -> int:
    """A GPU has the memory for larger blocks, which waste less on halos and on Python."""
    return LARGE_BLOCK_PX if is_wide(form) else 2 * form.block_px


def cost(form: Manifest) -> float:
    """Roughly, of a pixel beside the default network's: wider networks have smaller blocks."""
    return (LARGE_BLOCK_PX / form.block_px) ** 3


def check_names(runtime: str, device: str) -> list[Backend]:
    """The backends that fit these options, on whatever machine."""
    require_choice("--runtime", runtime, ("auto", *RUNTIMES))
    require(
        re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device),
        f"--device is {device!r}, but must be one of: auto, cpu, cuda, cuda:N, mps.",
    )
    named = [b for b in BACKENDS if runtime in ("auto", b.runtime)]
    fitting = [b for b in named if device.split(":")[0] in ("auto", b.device)]
    require(
        fitting,
        f"--runtime {runtime} runs on {' or '.join(b.device for b in named)}, not {device}.",
    )
    return fitting


def candidates(runtime: str, device: str, volume_px: float) -> list[Backend]:
    """The backends to try on this machine, in order."""
    fitting = check_names(runtime, device)
    if runtime == "auto" and device in ("auto", "cpu"):
        fitting = [b for b in fitting if volume_px >= b.auto_from_px]
    if any(b.device == "cuda" for b in fitting) and gpu_index(device) >= gpu_count():
        require(not gpu_count(), f"There is no {device}: the last GPU is cuda:{gpu_count() - 1}.")
        fitting = [b for b in fitting if b.device != "cuda"]
        require(fitting, NO_GPU)
    # A named runtime never falls back, not even to another device.
    return fitting if runtime == "auto" else fitting[:1]
