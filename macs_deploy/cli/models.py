"""The commands that make and measure models. They need the `train` extra."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from macs_deploy.cli import options as o
from macs_deploy.cli.output import call, show, show_model

app = Typer()
PANEL = "Models (with the train extra)"
EACH = "Once for all datasets, or once for each."


@app.command(rich_help_panel=PANEL)
def train(
    datasets: Annotated[
        list[Path], Argument(help="Folders with raw and labels, or with train and val.")
    ],
    out: o.OutModel,
    arch: o.Arch = "compact",
    width: o.Width = None,
    steps: o.Steps = 4000,
    batch: Annotated[int, Option(help="Crops of 128 px in each step.")] = 8,
    seed: o.Seed = 0,
    pixel_size: Annotated[list[float] | None, Option(help=f"In nm. {EACH}")] = None,
    membrane_width: Annotated[
        list[float] | None, Option(help=f"Draw membranes this many px wide from neuron ids. {EACH}")
    ] = None,
    terms: Annotated[
        list[str] | None, Option(help=f"The data's licence, to record. {EACH}")
    ] = None,
    membranes: o.Membranes = "auto",
    device: o.TrainDevice = "auto",
    json: o.Json = False,
) -> None:
    """Fit a source model on labelled data. Run it again to continue after an interruption."""
    show_model(call("train", locals()), json)


@app.command(rich_help_panel=PANEL)
def export(
    model: Annotated[Path, Argument(help="A model folder.")],
    precision: o.Precision = "auto",
    sample: Annotated[str | None, Option(help="A volume to calibrate int8 on.")] = None,
    pixel_size: o.PixelSize = None,
    membranes: o.Membranes = "auto",
    json: o.Json = False,
) -> None:
    """Rebuild a model's graphs. Every command that writes a model has already done so."""
    show_model(call("export", locals()), json)


@app.command(rich_help_panel=PANEL)
def evaluate(
    dataset: o.Dataset,
    model: o.Model = None,
    split: Annotated[str, Option(help="train, val or test.")] = "test",
    pixel_size: o.PixelSize = None,
    membranes: o.Membranes = "auto",
    runtime: o.Runtime = "auto",
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    json: o.Json = False,
) -> None:
    """Measure Dice, IoU, precision, recall and variation of information."""
    show(call("evaluate", locals()), json)
