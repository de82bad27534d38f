"""What the benchmarks share: the real data, large volumes made from it, and timed commands."""

import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from macs_core.threads import gpu_count, ordered_map, usable_cores

PIXEL_NM = {"cremi-a": 4, "snemi3d": 6, "fib25": 10, "isbi2012": 4, "vnc": 4.6}
COMMAND = [sys.executable, "-m", "macs_deploy"]


def data() -> Path:
    if "MACS_DATA" not in os.environ:
        sys.exit("Set MACS_DATA to the folder that holds domains/ (see docs/benchmarks.md).")
    return Path(os.environ["MACS_DATA"]).resolve()


def domain(name: str) -> Path:
    return data() / "domains" / name


def work_folder(parser) -> None:
    parser.add_argument(
        "--work", type=Path, required=True, help="keeps models and finished results"
    )
    parser.add_argument("--domains", nargs="*", default=list(PIXEL_NM), choices=list(PIXEL_NM))


def remembered(path: Path, compute):
    """So that a long benchmark can be stopped, or split over processes by domain."""
    if not path.exists():
        result = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(result)
    return json.loads(path.read_text())


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = info.partition("model name\t: ")[2].partition("\n")[0] or platform.processor()
    flags = [flag for flag in ("avx2", "avx512_vnni", "avx512_bf16") if flag in info]
    gpu = ""
    if gpu_count():
        import torch

        gpu = f"; {torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    return f"{usable_cores()} cores of {name} ({', '.join(flags)}){gpu}"


def real_sections(count: int, side: int = 4096):
    """Mosaics of vnc's 1024² sections, each turned and mirrored at random: tissue throughout."""
    images = [np.array(Image.open(path)) for path in sorted(domain("vnc").glob("*/raw/*.png"))]
    rng, across = np.random.default_rng(0), -(-side // 1024)

    def piece():
        return np.rot90(images[rng.integers(len(images))], rng.integers(4))[:: rng.choice([1, -1])]

    for _ in range(count):
        if across == 1:
            top, left = rng.integers(1024 - side + 1, size=2)
            yield piece()[top : top + side, left : left + side]
        else:
            yield np.block([[piece() for _ in range(across)] for _ in range(across)])[:side, :side]


def write_stack(path: Path, sections, count: int, side: int = 4096) -> None:
    form = {"shape": (count, side, side), "dtype": "u1", "photometric": "minisblack"}
    start, _ = tifffile.imwrite(path, bigtiff=True, returnoffset=True, **form)
    with path.open("r+b") as file:

        def write(numbered) -> None:
            z, section = numbered
            os.pwrite(file.fileno(), np.ascontiguousarray(section), start + z * side**2)

        list(ordered_map(write, enumerate(sections), usable_cores()))
        os.fsync(file.fileno())  # Or the kernel writes it out while a job is being timed.


def linked_sections(folder: Path, images, count: int) -> Path:
    """Many names for a few files, which so take no room and stay in the page cache."""
    folder.mkdir()
    for z in range(count):
        if z < len(images):
            tifffile.imwrite(folder / f"{z:05d}.tif", images[z])
        else:
            os.link(folder / f"{z % len(images):05d}.tif", folder / f"{z:05d}.tif")
    return folder


def write_dataset(folder: Path, images, masks) -> None:
    for name, stack in ("raw", images), ("membranes", masks):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for z, section in enumerate(stack):
            Image.fromarray(section).save(folder / name / f"{z:03d}.png")


def timed(*arguments, command=COMMAND, limit_s=86400) -> tuple[float, float]:
    """Seconds and peak memory in MB of a whole command. If it fails, raises a RuntimeError."""
    # A fresh small parent: Linux carries a process's peak memory over to the program it starts.
    measure = (
        "import json, resource, subprocess, sys, time; start = time.perf_counter();"
        f"done = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, timeout={limit_s});"
        "peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000;"
        "print(json.dumps([time.perf_counter() - start, peak])); sys.exit(done.returncode)"
    )
    line = [sys.executable, "-c", measure, *command, *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return tuple(json.loads(result.stdout))


def seconds(function, *arguments, **options) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def row(*cells) -> None:
    """One line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
