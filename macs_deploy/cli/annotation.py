"""The commands of an annotation round."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from macs_deploy.cli import options as o
from macs_deploy.cli.output import call, show, show_model, show_review

app = Typer()
PANEL = "Annotation rounds (finetune and simulate need the train extra)"


@app.command(rich_help_panel=PANEL)
def queue(
    run: Annotated[Path, Argument(help="A run folder.")],
    tool: Annotated[str, Option("--for", help="webknossos, neuroglancer, napari or fiji.")],
    source: Annotated[str | None, Option(help="Neuroglancer: the volume's address.")] = None,
    viewer: Annotated[str | None, Option(help="Neuroglancer: the viewer's address.")] = None,
    dataset: Annotated[str | None, Option(help="WEBKNOSSOS: the dataset's id.")] = None,
    task_type: Annotated[str | None, Option(help="WEBKNOSSOS: the task type's id.")] = None,
    project: Annotated[str | None, Option(help="WEBKNOSSOS: the project's name.")] = None,
    experience: Annotated[str | None, Option(help="WEBKNOSSOS: the experience domain.")] = None,
    json: o.Json = False,
) -> None:
    """Write a run's queue in an annotation tool's format."""
    files = list(map(str, call("queue", locals())))
    show({"files": files}, json, "\n".join(files))


@app.command(rich_help_panel=PANEL)
def review(
    runs: o.Runs,
    labels: o.Labels = None,
    encoding: o.Encoding = None,
    model: Annotated[
        Path | None, Option(help="The model that will learn.", show_default="the last run's")
    ] = None,
    json: o.Json = False,
) -> None:
    """Show each correction as it will be learnt, and list every problem."""
    show_review(call("review", locals()), json)


@app.command(rich_help_panel=PANEL)
def finetune(
    runs: o.Runs,
    out: o.OutModel,
    model: Annotated[
        Path | None, Option(help="The model to start from.", show_default="the last run's")
    ] = None,
    labels: o.Labels = None,
    encoding: o.Encoding = None,
    volume: o.MovedVolume = None,
    steps: o.Steps = 700,
    gamma: Annotated[
        float, Option(help="How strongly weights are held to where they were.")
    ] = 1e-4,
    seed: o.Seed = 0,
    device: o.TrainDevice = "auto",
    json: o.Json = False,
) -> None:
    """Learn from the corrections of all rounds so far, and write a new model."""
    show_model(call("finetune", locals()), json)


@app.command(rich_help_panel=PANEL)
def simulate(
    dataset: o.Dataset,
    out: Annotated[
        Path | None, Option(help="The folder to write.", show_default="DATASET-simulation")
    ] = None,
    source: o.Sources = None,
    model: Annotated[
        Path | None, Option(help="The first student.", show_default="made by adapt")
    ] = None,
    budget: Annotated[
        list[float] | None,
        Option(help="The labelled share after a round; repeat for each.", show_default="0.1 to 1"),
    ] = None,
    k: Annotated[
        int | None, Option("-k", "--k", help="Patches per round, in place of budgets.")
    ] = None,
    rounds: Annotated[int, Option(help="With -k: how many.")] = 6,
    patch: o.Patch = 256,
    strategy: Annotated[
        list[str] | None, Option(help="Repeat to compare.", show_default="diverse")
    ] = None,
    seeds: Annotated[int, Option(help="How many times to repeat each strategy.")] = 1,
    split: Annotated[str, Option(help="Where to measure: val or test.")] = "test",
    steps: Annotated[
        int | None, Option(help="Training steps of each round.", show_default="finetune's")
    ] = None,
    adapt_steps: Annotated[
        int | None, Option(help="Of the first student.", show_default="adapt's")
    ] = None,
    pixel_size: o.PixelSize = None,
    json: o.Json = False,
) -> None:
    """Run the whole loop on a labelled dataset, and plot the learning curve."""
    result = call("simulate", locals())
    show(result, json, f"Wrote {result['csv']} and {result['plot']}")
