"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _job(help: str, **more: Any) -> Any:
    return Option(help=help, rich_help_panel="Volume and runtime", **more)


def _many(help: str, **more: Any) -> Any:
    return Option(help=help, rich_help_panel="Several GPUs or nodes", **more)


Volume = Annotated[
    str, Argument(help="TIFF, folder of sections, HDF5, MRC, Zarr, N5 or precomputed.")
]
Dataset = Annotated[
    Path, Argument(help="A folder with raw and labels, or with train, val and test.")
]
Runs = Annotated[list[Path], Argument(help="Run folders.")]
Model = Annotated[Path | None, Option(help="A model folder.", show_default="the shipped model")]
OutModel = Annotated[Path, Option(help="The model folder to write.")]
Json = Annotated[
    bool, Option("--json", help="Print one JSON object on stdout, and JSON lines on stderr.")
]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]

K = Annotated[int | None, Option("-k", "--k", help="How many patches to queue.")]
Patch = Annotated[int, Option(help="A patch's side in pixels: a multiple of 32.")]
Strategy = Annotated[str | None, Option(help="diverse, top, macs (the paper's) or random.")]
Exclude = Annotated[list[Path] | None, Option(help="An earlier run whose patches to keep out.")]
Nearby = Annotated[
    int | None,
    Option(
        help="The same spot within this many sections is the same patch.",
        show_default="2, or 100 nm",
    ),
]
MovedVolume = Annotated[str | None, Option(help="Where the run's volume is now, if it has moved.")]
Labels = Annotated[
    list[str] | None, Option(help="A painted label volume, or a WEBKNOSSOS download.")
]
Encoding = Annotated[
    str | None,
    Option(
        help="What the labels' values mean: white, black or strokes (for how membranes are drawn), "
        "ids, or each value's role, as in membrane=1+red,other=2.",
        show_default="found from the images",
    ),
]

Arch = Annotated[str, Option(help="compact, unet, resunet or deeplab.")]
Width = Annotated[
    int | None, Option(help="Channels of the first level.", show_default="the architecture's")
]
Steps = Annotated[int, Option(help="Training steps.")]
TrainDevice = Annotated[str, Option(help="Where to train: auto, cpu, cuda, cuda:N or mps.")]

Runtime = Annotated[
    str, _job("auto, tensorrt, onnxruntime, openvino or torch. One named here runs or fails.")
]
Device = Annotated[str, _job("auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[str, _job("auto, int8, float16 or float32.")]
Roi = Annotated[str | None, _job("Only this region: z0:z1,y0:y1,x0:x1, with exclusive ends.")]
Mask = Annotated[str | None, _job("Only where this volume is not zero; it may be coarser.")]
PixelSize = Annotated[
    float | None, _job("In nm.", show_default="from the file, or the scale that suits the model")
]
Membranes = Annotated[str, _job("auto, dark or bright.")]
Threads = Annotated[
    int | None, _job("Threads that compute, in each worker.", show_default="one per core")
]
Block = Annotated[
    int | None,
    _job("A block's side in pixels; smaller needs less memory.", show_default="the model's"),
]

Shard = Annotated[str | None, _many("I/N: do one of N parts, as a task of a job array.")]
Cluster = Annotated[str | None, _many("local, auto, or the HOST:PORT of a Ray cluster.")]
Workers = Annotated[int | None, _many("The most workers to start.", show_default="all that fit")]

Sources = Annotated[
    list[Path] | None,
    Option(help="A source model; repeat for more.", show_default="the shipped sources"),
]
Method = Annotated[str, Option(help="default, macs (the paper's weights) or equal.")]
Cap = Annotated[list[str] | None, Option(help="NAME=WEIGHT: the most that a source may get.")]
TargetLabels = Annotated[
    Path | None, Option(help="A labelled piece of the volume, to report LEEP.")
]
Start = Annotated[
    str, Option(help="A model to start from, scratch, or auto: from within the teacher.")
]
