"""The commands. Each takes its arguments, their defaults and its help from its API function, and
adds only how they are typed on a command line and how the result is printed."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option, Typer

import macs_deploy as api
from macs_deploy.cli import output
from macs_deploy.cli.options import OPTIONS, TrainDevice, option

ADAPTING = "Adapting to a volume (with the train extra)"
ROUNDS = "Annotation rounds (finetune and simulate need the train extra)"
MODELS = "Models (with the train extra)"
EACH = "Once for all datasets, or once for each."

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def add(
    function: Callable[..., Any],
    show: Callable[[Any, bool], None],
    panel: str | None = None,
    /,
    **own: Any,
) -> None:
    """`own` has the options that this command does not share with others, or means otherwise."""

    def command(json: bool, **arguments: Any) -> None:
        if "cap" in arguments:
            arguments["cap"] = _caps(arguments["cap"] or [])
        show(function(**arguments), json)

    json = inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, default=False)
    parameters = [
        p.replace(kind=p.KEYWORD_ONLY, annotation=(OPTIONS | own)[p.name])
        for p in [*inspect.signature(function).parameters.values(), json]
        if p.kind != p.VAR_POSITIONAL
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in parameters}
    name, summary = function.__name__.removesuffix("_model"), str(function.__doc__).split("\n")[0]
    app.command(name, help=summary, rich_help_panel=panel)(command)


def _caps(items: list[str]) -> dict[str, float]:
    try:
        return {item.rpartition("=")[0]: float(item.rpartition("=")[2]) for item in items}
    except ValueError:
        raise BadParameter("Write --cap NAME=WEIGHT, as in --cap fib25=0.5.") from None


MovedVolume = option(str, "Where the run's volume is now, if it has moved.")
Painted = option(list[str], "A painted label volume, or a WEBKNOSSOS download.")

add(
    api.annotate,
    output.keep_annotating,
    volume=Annotated[str, Argument(help="A volume, a run, or a project to continue.")],
    out=option(Path, "The project folder.", "VOLUME-project, or the run itself"),
    model=option(Path, "The model to begin with.", "the shipped model, or the run's"),
    port=option(int, "Where to listen.", "the project's last port, or any free one"),
    host=option(str, "0.0.0.0 opens it to the network, for those who have the address."),
    patch=option(int, "A patch's side in pixels: a multiple of 32.", "256"),
)
add(
    api.score,
    output.show_run,
    volume=Annotated[
        list[str], Argument(help="One or more volumes, in any format that info reads.")
    ],
    out=option(Path, "The run folder.", "VOLUME-run"),
)
add(
    api.select,
    output.show_run,
    out=option(Path, "The new run folder."),
    k=Annotated[
        int, Option("-k", "--k", help="How many patches.", show_default="score's, or the shards'")
    ],
    patch=option(int, "Must be that of the scores."),
    volume=MovedVolume,
    model=option(Path, "Where the run's model is now, if it has moved."),
)
add(
    api.predict,
    output.show,
    out=option(Path, "OUT.zarr (OME-Zarr) or OUT.tif (BigTIFF)."),
    uncertainty=option(Path, "Also write each pixel's score here."),
    three_axes=Annotated[bool, Option("--three-axes", help="For cubic voxels: from the side too.")],
)
add(
    api.segment,
    output.show,
    out=option(Path, "OUT.zarr (OME-Zarr) or OUT.tif (BigTIFF)."),
    map=option(str, "A membrane map of the volume, such as predict's.", "predicted first"),
    threshold=option(float, "From 0 to 1. Higher joins more: fewer splits, but more merges."),
    two_d=Annotated[bool, Option("--2d", help="The sections are separate images.")],
    voxels=option(str, "auto, thick (sections) or cubic (as from FIB-SEM)."),
)
add(
    api.view,
    output.keep_serving,
    layers=Annotated[list[str], Argument(help="Maps, segments and run folders.")],
    port=option(int, "Where to listen, on this machine only.", "any free port"),
)
add(
    api.evaluate,
    output.show_evaluation,
    dataset=Annotated[Path, Argument(help="A labelled run, or a folder with raw and labels.")],
    model=option(Path, "A model folder.", "the run's, or the shipped model"),
    labels=Painted,
)
add(api.info, output.show, path=Annotated[str, Argument(help="A volume, model or run.")])
add(api.doctor, output.show_doctor)
add(api.demo, output.show_demo, out=option(Path, "The folder to write."))

add(api.adapt, output.show_model, ADAPTING, device=TrainDevice)
add(api.weigh, output.show_model, ADAPTING)
add(
    api.distill,
    output.show_model,
    ADAPTING,
    device=TrainDevice,
    teacher=option(Path, "Any model; usually an ensemble."),
)
add(
    api.import_model,
    output.show_model,
    ADAPTING,
    file=Annotated[Path, Argument(help="ONNX, a bioimage.io package or a MACS U-Net state dict.")],
    trained_on=option(str, "A sample of the network's own tissue; never the target."),
    scaling=option(str, "Its input: auto, unit (0–1), standard, raw, symmetric or imagenet."),
    channel=option(int, "Which of its outputs is the membrane.", "found by trying"),
)

add(
    api.queue,
    output.show_files,
    ROUNDS,
    run=Annotated[Path, Argument(help="A run folder.")],
    tool=Annotated[str, Option("--for", help="webknossos, neuroglancer, napari or fiji.")],
    source=option(str, "Neuroglancer: the volume's address."),
    viewer=option(str, "Neuroglancer: the viewer's address."),
    dataset=option(str, "WEBKNOSSOS: the dataset's id."),
    task_type=option(str, "WEBKNOSSOS: the task type's id."),
    project=option(str, "WEBKNOSSOS: the project's name."),
    experience=option(str, "WEBKNOSSOS: the experience domain."),
)
add(
    api.review,
    output.show_review,
    ROUNDS,
    labels=Painted,
    model=option(Path, "The model that will learn.", "the last run's"),
)
add(
    api.finetune,
    output.show_model,
    ROUNDS,
    labels=Painted,
    volume=MovedVolume,
    device=TrainDevice,
    model=option(Path, "The model to start from.", "the last run's"),
    gamma=option(float, "How strongly weights are held to where they were."),
)
add(
    api.simulate,
    output.show_curves,
    ROUNDS,
    out=option(Path, "The folder to write.", "DATASET-simulation"),
    model=option(Path, "The model to begin the rounds with.", "made by adapt"),
    budget=option(list[float], "The labelled share after a round; repeat for each."),
    k=Annotated[int, Option("-k", "--k", help="Patches per round, in place of budgets.")],
    rounds=option(int, "With -k: how many rounds."),
    strategy=option(list[str], "How patches are chosen; repeat to compare."),
    annotator=option(str, "Who is simulated: exact, brush (thin lines), clicks or careless."),
    seeds=option(int, "How many times to repeat each strategy."),
    steps=option(int, "Training steps of each round."),
    adapt_steps=option(int, "Training steps of adapt, which makes the model to begin with."),
)

add(
    api.train,
    output.show_model,
    MODELS,
    datasets=Annotated[list[Path], Argument(help="Folders with raw and labels, or train and val.")],
    device=TrainDevice,
    batch=option(int, "Crops of 128 px in each step."),
    variety=option(
        float, "The share of crops with generated structures, which help on other tissue."
    ),
    pixel_size=option(list[float], f"In nm. {EACH}"),
    membrane_width=option(list[float], f"Draw membranes this many px wide from neuron ids. {EACH}"),
    terms=option(list[str], f"The data's licence, to record. {EACH}"),
)
add(
    api.export,
    output.show_model,
    MODELS,
    model=Annotated[Path, Argument(help="A model folder.")],
    sample=option(str, "A volume to calibrate int8 on."),
)
