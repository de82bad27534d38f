"""The commands that fit a model to a new volume. They need the `train` extra."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from macs_deploy.cli import options as o
from macs_deploy.cli.output import call, show_model

app = Typer()
PANEL = "Adapting to a volume (with the train extra)"


def _caps(items: list[str] | None) -> dict[str, float]:
    try:
        return {item.rpartition("=")[0]: float(item.rpartition("=")[2]) for item in items or []}
    except ValueError:
        raise BadParameter("Write --cap NAME=WEIGHT, as in --cap fib25=0.5.") from None


@app.command(rich_help_panel=PANEL)
def adapt(
    volume: o.Volume,
    out: o.OutModel,
    source: o.Sources = None,
    method: o.Method = "default",
    cap: o.Cap = None,
    labels: o.TargetLabels = None,
    arch: o.Arch = "compact",
    width: o.Width = None,
    steps: o.Steps = 2000,
    start: o.Start = "auto",
    seed: o.Seed = 0,
    device: o.TrainDevice = "auto",
    runtime: o.Runtime = "auto",
    precision: o.Precision = "auto",
    roi: o.Roi = None,
    mask: o.Mask = None,
    pixel_size: o.PixelSize = None,
    membranes: o.Membranes = "auto",
    json: o.Json = False,
) -> None:
    """Make a model for a volume that has no labels: weigh, then distill."""
    show_model(call("adapt", locals() | {"cap": _caps(cap)}), json)


@app.command(rich_help_panel=PANEL)
def weigh(
    volume: o.Volume,
    out: o.OutModel,
    source: o.Sources = None,
    method: o.Method = "default",
    cap: o.Cap = None,
    labels: o.TargetLabels = None,
    seed: o.Seed = 0,
    roi: o.Roi = None,
    mask: o.Mask = None,
    pixel_size: o.PixelSize = None,
    membranes: o.Membranes = "auto",
    json: o.Json = False,
) -> None:
    """Weigh source models by their likeness to a volume, and write their ensemble."""
    show_model(call("weigh", locals() | {"cap": _caps(cap)}), json)


@app.command(rich_help_panel=PANEL)
def distill(
    volume: o.Volume,
    teacher: Annotated[Path, Option(help="Any model; usually an ensemble.")],
    out: o.OutModel,
    arch: o.Arch = "compact",
    width: o.Width = None,
    steps: o.Steps = 2000,
    start: o.Start = "auto",
    seed: o.Seed = 0,
    device: o.TrainDevice = "auto",
    runtime: o.Runtime = "auto",
    precision: o.Precision = "auto",
    roi: o.Roi = None,
    mask: o.Mask = None,
    pixel_size: o.PixelSize = None,
    membranes: o.Membranes = "auto",
    json: o.Json = False,
) -> None:
    """Train a fast student on a teacher's pseudo-labels for a volume."""
    show_model(call("distill", locals()), json)


@app.command("import", rich_help_panel=PANEL)
def import_model(
    file: Annotated[
        Path, Argument(help="An ONNX file, a bioimage.io package or a MACS U-Net state dict.")
    ],
    trained_on: Annotated[
        str, Option(help="A sample of the network's own tissue; never the target.")
    ],
    out: o.OutModel,
    scaling: Annotated[
        str, Option(help="Its input: auto, unit (0–1), standard, raw, symmetric or imagenet.")
    ] = "auto",
    channel: Annotated[
        int | None, Option(help="Its membrane output.", show_default="found")
    ] = None,
    pixel_size: o.PixelSize = None,
    membranes: o.Membranes = "auto",
    json: o.Json = False,
) -> None:
    """Make a source model of someone else's network."""
    show_model(call("import_model", locals()), json)
