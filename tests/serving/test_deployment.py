"""The Dockerfile and the example jobs, as far as they run without Docker, SLURM or Kubernetes."""

import filecmp
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from helpers import cli, places, score
from macs_core.runs.folder import open_run

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "serving/jobs"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def stage(name):
    """Its instructions, as (word, rest)."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    lines = re.search(rf"^FROM \S+ AS {name}\n(.*?)(^FROM|\Z)", text, re.M | re.S)[1].splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and line[0] != "#"]


@pytest.mark.skipif(not shutil.which("hadolint", path=PATH), reason="hadolint is not installed.")
def test_the_dockerfile_passes_hadolint():
    result = subprocess.run(
        [shutil.which("hadolint", path=PATH), ROOT / "Dockerfile"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.install
def test_the_cpu_images_install_steps_give_a_working_score(stack_file, tmp_path):
    listed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    for name in listed:
        (target := tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, target)
    (install,) = [rest for word, rest in stage("cpu") if word == "RUN" and "pip" in rest]
    here = re.sub(r"(?<=\s)/(opt|src)", r"./\1", install).replace("--no-cache-dir", "--quiet")
    subprocess.run(here, shell=True, check=True, env=os.environ | {"PATH": PATH})

    (entry,) = json.loads(dict(stage("cpu"))["ENTRYPOINT"])
    command = [f"opt/macs/bin/{entry}", "score", stack_file, "--out", "run", "--k=6", "--patch=128"]
    subprocess.run(command, check=True)
    assert len(open_run("run").queue) == 6
    page = next(Path("opt/macs").glob("lib/*/site-packages/macs_deploy/workspace/page"))
    assert not filecmp.dircmp(ROOT / "macs_deploy/workspace/page", page).left_only
    pins = (ROOT / "serving/constraints.txt").read_text().lower().splitlines()
    frozen = subprocess.check_output(["opt/macs/bin/pip", "freeze"], text=True)
    installed = frozen.lower().replace("_", "-").splitlines()
    assert [line for line in installed if line not in pins and "macs-deploy" not in line] == []
    assert "torch" not in frozen


def test_the_slurm_array_gives_the_single_runs_queue(stack_file):
    for task in "12":
        variables = {"PATH": PATH, "SHARDS": "2", "SLURM_ARRAY_TASK_ID": task}
        arguments = ["my shards", stack_file, "-k", "6", "--patch", "128"]
        subprocess.run(
            ["bash", JOBS / "score.slurm", *arguments], check=True, env=os.environ | variables
        )
    cli("select", *Path("my shards").glob("*-shard"), "--out", "round1")
    assert places(open_run("round1")) == places(score(stack_file))


def test_the_kubernetes_jobs_commands_give_a_queue(stack_file):
    scoring, merging = (
        yaml.safe_load((JOBS / name).read_text())["spec"] for name in ("score.yaml", "select.yaml")
    )
    line = " ".join(scoring["template"]["spec"]["containers"][0]["args"])
    line = line.replace("=tensorrt", "=auto").replace("cortex.zarr", stack_file.name)
    shutil.copy(stack_file, ".")
    for index in range(scoring["completions"]):
        cli(*line.replace("$(SHARD)", str(index)).split())
    command = merging["template"]["spec"]["containers"][0]["command"]
    subprocess.run(command, check=True, env=os.environ | {"PATH": PATH})
    assert places(open_run("round1")) == places(score(stack_file, k=50, patch=256))
