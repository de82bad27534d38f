import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import macs_deploy
from helpers import COMMAND, cli, places, read_zarr, score, scores_of
from macs_core.box import Box
from macs_deploy import MacsError
from macs_serving.blocks.shards import Shard
from macs_serving.inference import task as inference

triples = st.tuples(*[st.integers(1, 12)] * 3)


@given(triples, triples, triples, st.integers(1, 9))
def test_shares_cover_a_region_once_and_never_cut_a_unit(start, shape, unit, count):
    extent, owners = Box.at(start, shape), np.zeros((24, 24, 24), int)
    for number in range(1, count + 1):
        share = Shard(number, count).share(extent, unit)
        if share.size:
            assert not owners[share.slices].any()
            owners[share.slices] = number
    assert np.count_nonzero(owners) == extent.size and owners[extent.slices].all()
    assert all(len(np.unique(owners[part.slices])) == 1 for part in extent.split(unit))


@pytest.mark.parametrize("text", ["", "3", "4/3", "1/0", "-1/2", "a/b", "1/2/3", "1/99999"])
def test_a_wrong_shard_is_named(text, stack):
    with pytest.raises(MacsError, match="--shard"):
        score(stack, shard=text)


@pytest.mark.parametrize(("numbers", "roi"), [((0, 1, 2), None), ((2, 3, 1), "1:2,40:,70:")])
def test_shards_merge_into_the_single_runs_queue(numbers, roi, stack_file, monkeypatch):
    monkeypatch.setattr("macs_serving.scoring.scoring.SHARD_UNIT_PX", 128)
    earlier = score(stack_file, seed=9)
    options = {"roi": roi, "exclude": earlier, "k": 3, "seed": 2}
    runs = [score(stack_file, shard=f"{n}/3", block=128 << n, **options) for n in numbers]
    merged, single = macs_deploy.select(runs, out="merged"), score(stack_file, **options)
    assert places(merged) == places(single)
    np.testing.assert_allclose(scores_of(merged), scores_of(single), rtol=1e-4, atol=1e-4)
    assert sum(run.record.timings["scored_mpx"] for run in runs) == pytest.approx(
        single.record.timings["scored_mpx"], abs=0.003
    )
    assert macs_deploy.queue(merged, "fiji")
    assert len(macs_deploy.select(runs, out="shorter", k=2).queue) == 2


def test_blank_and_empty_shards_are_no_error(stack):
    tifffile.imwrite("v.tif", np.stack([0 * stack[0], stack[1]]))
    runs = [score("v.tif", shard=f"{n}/4") for n in range(4)]
    assert places(macs_deploy.select(runs, out="merged")) == places(score("v.tif"))


def test_a_missing_or_foreign_shard_is_refused(stack_file):
    for number in 1, 3:
        assert "select" in cli("score", stack_file, "--shard", f"{number}/3").stdout
    runs = sorted(Path().glob("stack-shard-*"))
    assert "missing: 2/3" in cli("select", *runs, runs[0], "--out", "merged", expect=2).stderr
    others = {
        "one job": [{"shard": "2/4"}, {"shard": "2/3", "roi": ":,:300,:"}],
        "same --precision": [{"shard": "2/3", "precision": "float32"}],
        "share a volume": [{}],
    }
    for message, options in ((m, o) for m, some in others.items() for o in some):
        with pytest.raises(MacsError, match=message):
            macs_deploy.select([*runs, score(stack_file, patch=256, **options)], out="merged")
    assert not Path("merged").exists()
    with pytest.raises(MacsError, match="Merge the shards"):
        macs_deploy.queue(runs[0], "fiji")


def test_a_batch_loses_only_the_volume_that_failed_in_a_shard(stack_file, stack):
    tifffile.imwrite("b.tif", stack[::-1], photometric="minisblack")
    first = score([stack_file, "b.tif"], shard="1/2")
    shutil.move("b.tif", "away.tif")
    second = score([stack_file, Path("b.tif").resolve()], shard="2/2")
    merged = cli("select", first.path, second.path, "--out", "merged", "--json", expect=3)
    assert list(json.loads(merged.stdout)["failed"]) == [str(Path("b.tif").resolve())]

    shutil.move("away.tif", "b.tif")
    whole = macs_deploy.select(first, second, score("b.tif", shard="2/2"), out="whole")
    assert not whole.record.failed
    assert whole.queue == score([stack_file, "b.tif"]).queue
    assert macs_deploy.select(score("b.tif"), second, first, out="same").queue == whole.queue


def test_a_batch_reports_to_a_scheduler_in_json(stack_file):
    Path("broken.tif").write_bytes(b"II*\0")
    result = cli("score", "broken.tif", stack_file, "--out", "run", "--json", expect=3)
    events = {event["event"]: event for event in map(json.loads, result.stderr.splitlines())}
    assert events["volume_failed"]["volume"].endswith("broken.tif")
    last = events["progress"]
    assert (last["volume"], last["done"], last["left_s"]) == (str(stack_file), last["total"], 0)
    assert json.loads(result.stdout)["patches"]
    failure = cli("score", "broken.tif", "--json", expect=2)
    assert json.loads(failure.stderr)["event"] == "error" and "error" in json.loads(failure.stdout)


def test_shards_at_the_same_time_write_the_single_jobs_prediction(stack):
    tifffile.imwrite("v.tif", np.tile(stack[0], (3, 2)))
    arguments = ["predict", "v.tif", "--out", "p.zarr", "--uncertainty", "u.zarr", "--block", "256"]
    jobs = [subprocess.Popen([*COMMAND, *arguments, "--shard", f"{n}/3"]) for n in range(3)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    macs_deploy.predict("v.tif", "single-p.zarr", uncertainty="single-u.zarr", block=256)
    for name, level in ("p.zarr", 0), ("p.zarr", 1), ("u.zarr", 0):
        np.testing.assert_array_equal(read_zarr(name, level), read_zarr(f"single-{name}", level))
    assert not list(Path().glob("*partial*"))


def test_a_prediction_appears_with_its_last_shard_in_the_first_ones_precision(
    gpu, stack_file, monkeypatch
):
    with monkeypatch.context() as node_without_gpu:
        node_without_gpu.setattr("macs_serving.inference.runtimes.catalogue.gpu_count", lambda: 0)
        first = macs_deploy.predict(stack_file, "p.zarr", shard="1/2", block=256)
    with monkeypatch.context() as failing, pytest.raises(TypeError):
        failing.setattr(inference, "infer", None)
        macs_deploy.predict(stack_file, "p.zarr", shard="2/2")
    assert not first["complete"] and not Path("p.zarr").exists()
    last = macs_deploy.predict(stack_file, "p.zarr", shard="2/2")
    assert last["complete"] and (last["runtime"], last["precision"]) == ("openvino", "int8")
    macs_deploy.predict(stack_file, "single.zarr", device="cpu", block=256)
    np.testing.assert_array_equal(read_zarr("p.zarr"), read_zarr("single.zarr"))


def test_shards_do_not_share_a_tiff(stack_file):
    with pytest.raises(MacsError, match=r"write to \.zarr"):
        macs_deploy.predict(stack_file, "p.tif", shard="1/2")
