import csv
import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import tifffile
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import macs_deploy
from helpers import cli, predict


def test_score_writes_a_complete_run(stack, stack_file):
    summary = json.loads(cli("score", stack_file, "-k", 4, "--patch", 128, "--json").stdout)
    run = Path(summary["run"])
    assert (summary["runtime"], summary["device"], summary["patches"]) == ("openvino", "cpu", 4)
    assert json.loads((run / "run.json").read_text())["format_version"] == 1
    assert [list((run / name).iterdir()) for name in ("labels", "rejected")] == [[], []]
    lines = (run / "queue.csv").read_text().splitlines()
    assert lines[0] == "rank,z,y,x,height,width,score,entropy,variance,volume"
    rows = list(csv.DictReader(lines))
    assert [row["rank"] for row in rows] == list("1234")
    assert rows == sorted(rows, key=lambda row: -float(row["score"]))
    membranes = predict(stack) > 127
    for row in rows:
        z, y, x, height, width = (int(row[name]) for name in ("z", "y", "x", "height", "width"))
        box, name = np.s_[z, y : y + height, x : x + width], f"{int(row['rank']):04d}.tif"
        np.testing.assert_array_equal(tifffile.imread(run / "patches" / name), stack[box])
        np.testing.assert_array_equal(
            tifffile.imread(run / "context" / name)[1, 64:-64, 64:-64], stack[box]
        )
        assert (tifffile.imread(run / "proposals" / name) != 255 * membranes[box]).mean() < 1e-4
    report = (run / "report.html").read_text()
    assert report.count('id="patch-') == 4
    assert "://" not in report
    assert json.loads(cli("info", run, "--json").stdout)["patches"] == 4


def test_a_repeated_run_gives_the_same_queue(stack_file):
    for out in "ab":
        cli("score", stack_file, "--out", out, "--patch", 64)
    assert Path("a/queue.csv").read_text() == Path("b/queue.csv").read_text()


def test_demo_runs_twice():
    assert "Queued 10 patches" in cli("demo").stdout
    assert "already the result" in cli("demo").stderr


def test_file_names_stay_text(stack_file):
    name = '=1+1,"<script>é[bold].tif'
    shutil.copy(stack_file, name)
    run = macs_deploy.score(name, out="run", k=1)
    assert "<script>" not in (run.path / "report.html").read_text()
    (row,) = csv.DictReader((run.path / "queue.csv").read_text("utf-8").splitlines())
    assert row["volume"] == str(Path(name).resolve())
    assert name in cli("info", name).stdout


@pytest.mark.parametrize(
    "option",
    [
        ("-k", 0),
        ("--patch", 100),
        ("--strategy", "best"),
        ("--runtime", "magic"),
        ("--precision", "int4"),
        ("--device", "tpu"),
        ("--roi", "0:99,:,:"),
        ("--pixel-size", -4),
        ("--pixel-size", 4000),
        ("--membranes", "pink"),
        ("--threads", 0),
    ],
)
def test_a_mistake_exits_2_and_names_the_option(option, stack_file):
    assert option[0] in cli("score", stack_file, *option, expect=2).stderr
    assert not list(Path().iterdir())


def python(code, **more):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **more)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_help_loads_nothing_heavy():
    loaded = python("import sys, macs_deploy.cli; print(*sys.modules)").split()
    assert not {"numpy", "pydantic", "openvino", "torch"} & set(loaded)


def python_with_only(extra, code):
    """As if nothing were installed but what pip brings for the package and this extra."""
    wanted, waiting = set(), [("macs-deploy", extra)]
    while waiting:
        if (entry := waiting.pop()) not in wanted:
            wanted.add(entry)
            for need in map(Requirement, metadata.requires(entry[0]) or []):
                if not need.marker or need.marker.evaluate({"extra": entry[1]}):
                    waiting += [(canonicalize_name(need.name), e) for e in ("", *need.extras)]
    absent = [
        module
        for module, packages in metadata.packages_distributions().items()
        if not any((canonicalize_name(name), "") in wanted for name in packages)
        and not module.startswith("macs_")
    ]
    return python(f"import sys; sys.modules.update(dict.fromkeys({absent}))\n{code}")


def test_scoring_needs_no_extra_and_training_says_what_it_needs(stack_file, dataset):
    code = f"""
import macs_deploy
macs_deploy.score({str(stack_file)!r})
macs_deploy.predict({str(stack_file)!r}, "out.zarr")
macs_deploy.segment({str(stack_file)!r}, "ids.zarr", map="out.zarr")
macs_deploy.view({str(stack_file)!r}, "ids.zarr", browser=False)
macs_deploy.evaluate({str(dataset)!r})
try:
    macs_deploy.train("data", out="m")
except macs_deploy.MacsError as error:
    print(error)
"""
    assert "pip install '.[train]'" in python_with_only("", code)


def test_the_torch_runtime_needs_only_its_own_extra(stack_file):
    code = f"""
import macs_deploy
print(macs_deploy.score({str(stack_file)!r}, runtime="torch", device="cpu", k=1).record.runtime)
"""
    assert python_with_only("torch", code).strip() == "torch"


def test_the_train_extra_is_enough_to_adapt_and_fine_tune(dataset):
    code = f"""
import macs_deploy
options = dict(source=["general", "fib25"], k=2, rounds=1, patch=128, steps=2, adapt_steps=2)
print(len(macs_deploy.simulate({str(dataset)!r}, **options)["rounds"]))
"""
    assert python_with_only("train", code).strip() == "2"


def test_no_command_uses_the_network_or_leaves_an_id(stack_file, dataset, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home)}  # Without CI, in particular.
    # The hook stops any attempt before it leaves the process, and notes it.
    python(
        f"""
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        open("attempts", "a").write(event)
        raise OSError("no network")
sys.addaudithook(watch)
import macs_deploy
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
for runtime in ("openvino", "onnxruntime"):
    macs_deploy.score({str(stack_file)!r}, runtime=runtime, k=1)
model = macs_deploy.train({str(dataset)!r}, out="m", steps=2, width=4)
macs_deploy.evaluate({str(dataset)!r}, model=model)
""",
        env=environment,
    )
    assert not Path("attempts").exists()
    assert not list(home.rglob("*"))
