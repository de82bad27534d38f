"""For speed.py: every command through both interfaces."""

import json
import shutil
import statistics
import sys

import torch

from common import domain, header, row, timed
from macs_core.models.folder import open_model
from macs_training.networks.weights import load_weights

STEPS = 50
"""For the commands that train: few, so that what else they spend time on shows."""
PYTHON = [
    sys.executable,
    "-c",
    "import json, sys, macs_deploy; name, first, options = json.loads(sys.argv[1]);"
    "getattr(macs_deploy, name)(*first, **options)",
]


def through_cli(name, first, options):
    flags = {"tool": "for", "trained_on": "trained-on"}
    words = [word for k, value in options.items() for word in (f"--{flags.get(k, k)}", value)]
    return timed(name.removesuffix("_model"), *first, *words)


def through_python(name, first, options):
    return timed(json.dumps([name, first, options], default=str), command=PYTHON)


def jobs(out, volume, dataset, graph):
    """In an order in which each finds what it needs."""
    run, steps = out / "run", {"steps": STEPS}
    yield "doctor", [], {}
    yield "demo", [], {"out": out / "demo"}
    yield "info", [volume], {}
    yield "score", [volume], {"out": run}
    yield "select", [run], {"out": out / "again", "seed": 1}
    yield "queue", [run], {"tool": "webknossos"}
    yield "predict", [volume], {"out": out / "map.zarr"}
    yield "segment", [volume], {"out": out / "ids.zarr", "map": out / "map.zarr"}
    yield "import_model", [graph], {"out": out / "import", "trained_on": volume}
    yield "weigh", [volume], {"out": out / "ensemble"}
    yield "distill", [volume], {"out": out / "student", "teacher": out / "ensemble", **steps}
    yield "adapt", [volume], {"out": out / "adapted", **steps}
    yield "export", [out / "student"], {"sample": volume}
    for proposal in sorted((run / "proposals").iterdir())[:8]:  # Stand-ins, only to be timed.
        shutil.copy(proposal, run / "labels")
    yield "review", [run], {}
    yield "finetune", [run], {"out": out / "tuned", **steps}
    yield "train", [dataset], {"out": out / "source", **steps}
    yield "evaluate", [dataset], {}
    one_round = {"model": "general", "k": 8, "rounds": 1, "patch": 128, **steps}
    yield "simulate", [dataset], {"out": out / "simulation", **one_round}


def every_command(folder, small, large) -> None:
    graph, example = folder / "foreign.onnx", (torch.zeros(1, 1, 64, 64),)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {2: "height", 3: "width"}}}
    torch.onnx.export(load_weights(open_model())[0], example, graph, dynamo=False, **axes)
    table = {}
    inputs = {"small": (small, domain("isbi2012")), "large": (large, domain("snemi3d"))}
    for size, (volume, dataset) in inputs.items():
        for interface in through_cli, through_python:
            (out := folder / f"{size}-{interface.__name__}").mkdir()
            for job in jobs(out, volume, dataset, graph):
                cell = (
                    "{:.1f}, {:.0f}".format(*interface(*job)) if job[1] or size == "small" else ""
                )
                table.setdefault(job[0].removesuffix("_model"), []).append(cell)
            shutil.rmtree(out)
    header("s, peak MB", "Small, CLI", "Small, Python", "Large, CLI", "Large, Python")
    for name, cells in table.items():
        row(f"`{name}`", *cells)
    print(f"\n--help: {statistics.median(timed('--help')[0] for _ in range(7)):.2f} s")
