"""The arguments and options that several commands share, by their name in the API."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from macs_core.defaults import AUDIT_K, STRATEGY, K


def option(kind: Any, help: str, default: str | bool = True, panel: str | None = None) -> Any:
    """`default` puts into words a default that is worked out when the command runs."""
    return Annotated[kind, Option(help=help, show_default=default, rich_help_panel=panel)]


_K = f"{K}, or {AUDIT_K} for an audit"
_job = partial(option, panel="Volume and runtime")
_many = partial(option, panel="Several GPUs or nodes")

TrainDevice = option(str, "Where to train: auto, cpu, cuda, cuda:N or mps.")

OPTIONS: dict[str, Any] = {
    "volume": Annotated[
        str, Argument(help="TIFF, folder of sections, HDF5, MRC, Zarr, N5 or precomputed.")
    ],
    "dataset": Annotated[
        Path, Argument(help="A folder with raw and labels, or with train, val and test.")
    ],
    "runs": Annotated[list[Path], Argument(help="Run folders.")],
    "model": option(Path, "A model folder.", "the shipped model"),
    "out": option(Path, "The model folder to write."),
    "json": Annotated[
        bool, Option("--json", help="Print one JSON object, and JSON lines on stderr.")
    ],
    "browser": option(bool, "Open the address in a browser."),
    "seed": option(int, "The same seed gives the same result."),
    "split": option(str, "Where to measure: train, val or test."),
    "k": Annotated[int, Option("-k", "--k", help="How many patches to queue.", show_default=_K)],
    "patch": option(int, "A patch's side in pixels: a multiple of 32."),
    "strategy": option(str, "diverse, top, macs (the paper's) or random.", STRATEGY),
    "audit": Annotated[
        bool, Option("--audit", help="Random patches to measure models with, never trained on.")
    ],
    "sample": option(float, "Rank this many megapixels, spread over the volume.", "all of it"),
    "exclude": option(list[Path], "An earlier run whose patches to keep out."),
    "nearby": option(int, "The same spot within this many sections is one patch.", "2, or 100 nm"),
    "encoding": option(
        str,
        "What the labels' values mean: white, black or strokes (for how membranes are drawn), "
        "ids, or each value's role, as in membrane=1+red,other=2.",
        "found from the images",
    ),
    "arch": option(str, "slim, compact, unet, resunet or deeplab."),
    "width": option(int, "Channels of the network's first level.", "the architecture's"),
    "steps": option(int, "Training steps."),
    "source": option(list[Path], "A source model; repeat for more.", "the shipped sources"),
    "method": option(str, "default, macs (the paper's weights) or equal."),
    "cap": option(list[str], "NAME=WEIGHT: the most that a source may get."),
    "labels": option(Path, "A labelled piece of the volume, to report each source's LEEP on."),
    "start": option(str, "A model to start from, scratch, or auto for a network of the teacher."),
    "runtime": _job(
        str, "auto, tensorrt, onnxruntime, openvino or torch. A named one runs or fails."
    ),
    "device": _job(str, "auto, cpu, cuda, cuda:N or mps."),
    "precision": _job(str, "auto, int8, float16 or float32."),
    "roi": _job(str, "Only this region: z0:z1,y0:y1,x0:x1, with exclusive ends."),
    "mask": _job(str, "Only where this volume is not zero; it may be coarser."),
    "pixel_size": _job(float, "In nm.", "from the file, or the scale that suits the model"),
    "membranes": _job(str, "How they look in the images: auto, dark or bright."),
    "threads": _job(int, "Threads that compute; on a cluster, in each worker.", "one per core"),
    "block": _job(int, "A block's side in pixels; smaller needs less memory.", "the model's"),
    "shard": _many(str, "I/N: do one of N parts, as a task of a job array."),
    "cluster": _many(str, "local, auto, or the HOST:PORT of a Ray cluster."),
    "workers": _many(int, "The most workers to start.", "all that fit"),
}
