"""The commands that work on a volume. None of them needs PyTorch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from macs_deploy.cli import options as o
from macs_deploy.cli.output import call, show, show_doctor, show_run

app = Typer()


@app.command()
def score(
    volume: Annotated[
        list[str], Argument(help="One or more volumes, in any format that info reads.")
    ],
    model: o.Model = None,
    out: Annotated[Path | None, Option(help="The run folder.", show_default="VOLUME-run")] = None,
    k: o.K = 50,
    patch: o.Patch = 256,
    strategy: o.Strategy = "diverse",
    exclude: o.Exclude = None,
    nearby: o.Nearby = None,
    seed: o.Seed = 0,
    runtime: o.Runtime = "auto",
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    roi: o.Roi = None,
    mask: o.Mask = None,
    pixel_size: o.PixelSize = None,
    membranes: o.Membranes = "auto",
    threads: o.Threads = None,
    block: o.Block = None,
    shard: o.Shard = None,
    cluster: o.Cluster = None,
    workers: o.Workers = None,
    json: o.Json = False,
) -> None:
    """Rank a volume's patches, and queue those most worth annotating."""
    show_run(call("score", locals()), json)


@app.command()
def select(
    runs: o.Runs,
    out: Annotated[Path, Option(help="The new run folder.")],
    k: o.K = None,
    patch: Annotated[int | None, Option(help="Must be that of the scores.")] = None,
    strategy: o.Strategy = None,
    exclude: o.Exclude = None,
    nearby: o.Nearby = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same queue.")] = None,
    volume: o.MovedVolume = None,
    model: Annotated[
        Path | None, Option(help="Where the run's model is now, if it has moved.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Make a new queue from stored scores; merge shards, or the runs of several volumes.

    The defaults are score's or, for shards, what the shards were given.
    """
    show_run(call("select", locals()), json)


@app.command()
def predict(
    volume: o.Volume,
    out: Annotated[Path, Option(help="OUT.zarr (OME-Zarr) or OUT.tif (BigTIFF).")],
    model: o.Model = None,
    uncertainty: Annotated[Path | None, Option(help="Also write each pixel's score here.")] = None,
    runtime: o.Runtime = "auto",
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    roi: o.Roi = None,
    mask: o.Mask = None,
    pixel_size: o.PixelSize = None,
    membranes: o.Membranes = "auto",
    threads: o.Threads = None,
    block: o.Block = None,
    shard: o.Shard = None,
    cluster: o.Cluster = None,
    workers: o.Workers = None,
    json: o.Json = False,
) -> None:
    """Write membrane probability (0–255) in the volume's shape."""
    show(call("predict", locals()), json)


@app.command()
def info(
    path: Annotated[str, Argument(help="A volume, model or run.")], json: o.Json = False
) -> None:
    """Show what a volume, model or run holds, and how it is understood."""
    show(call("info", locals()), json)


@app.command()
def doctor(model: o.Model = None, json: o.Json = False) -> None:
    """Show which runtimes work here and, for the others, what to do."""
    show_doctor(call("doctor", locals()), json)


@app.command()
def demo(
    out: Annotated[Path, Option(help="The folder to write.")] = Path("macs-demo"),
    json: o.Json = False,
) -> None:
    """Generate an EM-like volume and score it."""
    show_run(call("demo", locals()), json)
