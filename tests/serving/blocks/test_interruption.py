"""Stopped jobs continue, and nothing that exists is ever replaced."""

import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile

import macs_deploy
from helpers import cli, places, predict, read_zarr, score, scores_of
from macs_core.staging import staged
from macs_deploy import MacsError
from macs_serving.inference import task as inference


class Stopped(Exception):
    pass


@pytest.fixture
def done(monkeypatch):
    """Records each block, saves after every one, and stops the job at `done.limit`."""

    class Done(list):
        limit = None

    seen, original = Done(), inference.infer

    def infer(plan, runner, box, raw):
        if seen.limit and len(seen) >= seen.limit:
            raise Stopped
        seen.append(box)
        return original(plan, runner, box, raw)

    monkeypatch.setattr(inference, "infer", infer)
    monkeypatch.setattr("macs_serving.blocks.engine.SAVE_SECONDS", 0)
    return seen


def stop(done, job):
    done.limit = 12
    with pytest.raises(Stopped):
        job()
    done.limit = None
    done.clear()


SMALL = {"block": 256, "threads": 1}  # 20 done


@pytest.mark.parametrize("again", [{}, {"k": 3}, {"block": None, "threads": 2}])
def test_score_continues(again, done, stack_file):
    stop(done, lambda: score(stack_file, out="run", **SMALL))
    assert not Path("run").exists()
    run = score(stack_file, out="run", **SMALL | again)
    assert len(done) == 8
    np.testing.assert_allclose(scores_of(run), scores_of(score(stack_file)), rtol=1e-4, atol=1e-4)
    assert run.coverage == score(stack_file).coverage
    assert not list(Path().glob("*partial*"))


@pytest.mark.parametrize(("out", "read"), [("out.zarr", read_zarr), ("out.tif", tifffile.imread)])
def test_predict_continues(out, read, done, stack_file):
    stop(done, lambda: macs_deploy.predict(stack_file, out, **SMALL))
    macs_deploy.predict(stack_file, out, **SMALL)
    assert len(done) == 8
    np.testing.assert_array_equal(read(out), predict(stack_file, **SMALL))


@pytest.mark.parametrize("change", ["model", "volume", "precision", "smaller blocks"])
def test_work_is_not_reused_for_another_job(change, done, stack, stack_file):
    shutil.copy(stack_file, "v.tif")
    stop(done, lambda: macs_deploy.predict("v.tif", "out.zarr", **SMALL))
    if change == "volume":
        tifffile.imwrite("v.tif", stack[::-1], photometric="minisblack")
    other = {
        "model": {"model": "fib25"},
        "precision": {"precision": "float32"},
        "smaller blocks": {"block": 128},
    }
    options = SMALL | other.get(change, {})
    macs_deploy.predict("v.tif", "out.zarr", **options)
    assert len(done) >= 20
    np.testing.assert_array_equal(read_zarr("out.zarr"), predict("v.tif", **options))


@pytest.mark.parametrize("command", ["score", "predict"])
def test_kill_9_at_random_moments(command, stack):
    tifffile.imwrite("v.tif", np.tile(stack, (4, 3, 2)), photometric="minisblack")
    code = "import macs_serving.blocks.engine as p; p.SAVE_SECONDS = 0.02\n"
    code += "import macs_deploy.__main__"
    arguments = [command, "v.tif", "--block", "256", "--out", "out.zarr"]
    rng = random.Random(0)
    for _ in range(4):
        with subprocess.Popen(
            [sys.executable, "-c", code, *arguments], stderr=subprocess.PIPE
        ) as job:
            job.stderr.readline()  # It has chosen a runtime, and is about to start.
            time.sleep(rng.uniform(0, 0.5))
            job.kill()
    cli(*arguments)
    cli(*arguments[:-1], "unbroken.zarr")
    if command == "predict":
        np.testing.assert_array_equal(read_zarr("out.zarr"), read_zarr("unbroken.zarr"))
    else:
        assert Path("out.zarr/queue.csv").read_text() == Path("unbroken.zarr/queue.csv").read_text()


def test_a_finished_run_is_never_replaced(stack_file, done):
    run = score(stack_file, out="run")
    Path("run/labels/0001.tif").write_text("hours of work")
    done.clear()
    assert places(score(stack_file, out="run")) == places(run)
    assert not done
    with pytest.raises(MacsError, match="already exists"):
        score(stack_file, out="run", k=2)
    assert Path("run/labels/0001.tif").read_text() == "hours of work"


def test_default_names_step_aside(stack_file):
    names = [macs_deploy.score(stack_file, k=k).path.name for k in (1, 2, 1)]
    assert names == ["stack-run", "stack-run-2", "stack-run"]


def test_input_and_other_files_are_never_overwritten(stack_file):
    shutil.copy(stack_file, "v.tif")
    shutil.copy(stack_file, "labels.tif")
    for out, message in {"v.tif": "the input", "labels.tif": "already exists"}.items():
        with pytest.raises(MacsError, match=message):
            macs_deploy.predict("v.tif", out)
        assert Path(out).read_bytes() == stack_file.read_bytes()


@pytest.mark.parametrize("key", ["0" * 16, "1" * 16])
def test_two_jobs_cannot_write_one_output(key):
    with staged(Path("out"), "0" * 16) as stage:
        stage.path.write_text("first")
        with pytest.raises(MacsError, match="Another job"), staged(Path("out"), key):
            pass
    assert Path("out").read_text() == "first"


def test_an_unwritable_output_is_named(stack_file):
    Path("file").touch()
    assert "Cannot write" in cli("score", stack_file, "--out", "file/run", expect=2).stderr


@pytest.mark.parametrize(
    "arguments", [("score", "run"), ("predict", "o.zarr"), ("predict", "o.tif")]
)
def test_a_disk_that_takes_no_more_is_an_error_and_the_job_can_be_finished(arguments, stack_file):
    resource = pytest.importorskip("resource")
    command, out = arguments

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert (
        "Cannot write" in cli(command, stack_file, "--out", out, expect=2, preexec_fn=limit).stderr
    )
    assert not Path(out).exists()
    cli(command, stack_file, "--out", out)
    assert Path(out).exists()
