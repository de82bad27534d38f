"""Helper processes, which a job hires when it has a GPU or many cores."""

import gc
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
import tifffile

from helpers import predict, save_store, score, scores_of
from macs_deploy import MacsError
from macs_serving.blocks import channel, helpers
from macs_serving.scoring.store import ScoreSink

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="Only Linux has helpers.")
JOB = {"block": 128, "threads": 2, "device": "cpu"}


@pytest.fixture
def hiring(monkeypatch):
    def hire():
        monkeypatch.setattr(helpers, "LEAST_PX", 0)
        monkeypatch.setattr("macs_serving.blocks.task.MANY_THREADS", 2)
        monkeypatch.setattr("macs_serving.inference.task.GPU_THREADS", (2, 16))

        return batches

    batches, do = [], helpers._Helper.do
    monkeypatch.setattr(helpers._Helper, "do", lambda *a: batches.append(a[2]) or do(*a))
    yield hire
    gc.collect()


def running():
    children = psutil.Process().children()
    return [p for p in children if p.status() != "zombie" and helpers.__name__ in p.cmdline()]


def before_each_put(monkeypatch, action):
    put = ScoreSink.put
    monkeypatch.setattr(ScoreSink, "put", lambda *a: (action(), put(*a)))


def test_a_channel_carries_arrays_whether_or_not_they_fit_its_memory(monkeypatch):
    monkeypatch.setattr(channel, "AREA_BYTES", 4096)
    ours, theirs = (channel.Channel(*end) for end in channel.open_ends())
    rng = np.random.default_rng(0)
    arrays = [rng.random(n).astype(t) for n, t in [(3, "f2"), (0, "f4"), (900, "f8"), (500, "f4")]]
    arrays += [rng.random((4, 5)).T, rng.random((4, 6))[:, ::2]]
    for sender, receiver in (ours, theirs), (theirs, ours):
        sender.send(("text", arrays))
        np.testing.assert_equal(receiver.receive(), ("text", arrays))


def test_helpers_give_what_threads_give_and_end_with_the_job(hiring, stack_file, monkeypatch):
    mask = np.zeros((5, 330, 460), "u1")
    mask[1:, 40:] = 1
    tifffile.imwrite("mask.tif", mask, photometric="minisblack")
    job = JOB | {"mask": "mask.tif"}
    plain, image, seen = score(stack_file, **job), predict(stack_file, **job), set()
    batches = hiring()
    np.testing.assert_array_equal(predict(stack_file, **job), image)
    assert sum(block.write.size for batch in batches for block in batch) == mask.size
    before_each_put(monkeypatch, lambda: seen.update(running()))
    helped = score(stack_file, **job)
    np.testing.assert_array_equal(scores_of(helped), scores_of(plain))
    assert helped.queue == plain.queue
    assert len(seen) == 2 and not running()


def test_helpers_feed_a_gpu(hiring, gpu, stack_file):
    plain = score(stack_file, threads=2)
    batches = hiring()
    helped = score(stack_file, threads=2)
    assert batches and helped.record.runtime == "tensorrt"
    np.testing.assert_array_equal(scores_of(helped), scores_of(plain))


def test_an_array_is_left_to_threads(hiring, stack, monkeypatch):
    hiring()
    monkeypatch.setattr(helpers, "_Helper", None)
    assert score(stack, **JOB).queue


def test_a_helper_that_dies_stops_the_job_and_it_can_go_on(hiring, stack_file, monkeypatch):
    plain = score(stack_file, **JOB)
    hiring()
    with monkeypatch.context() as patch:
        before_each_put(patch, lambda: [process.kill() for process in running()])
        with pytest.raises(MacsError, match="helper process has died"):
            score(stack_file, out="run", **JOB)
    assert score(stack_file, out="run", **JOB).queue == plain.queue


def test_a_fault_in_one_volume_of_a_batch_leaves_the_helpers_fit_for_the_next(
    hiring, stack, stack_file
):
    save_store("damaged.zarr", np.tile(stack, (8, 1, 1)), "zarr", [1, 64, 64])
    Path("damaged.zarr/2.0.0").write_text("no chunk")
    plain = score(stack_file, **JOB)
    batches = hiring()
    run = score(["damaged.zarr", stack_file], **JOB)
    assert batches
    (reason,) = run.record.failed.values()
    assert "damaged.zarr at 2:3" in reason
    assert run.queue == plain.queue


def test_a_helper_that_dies_never_seals_a_batch(hiring, stack, stack_file, monkeypatch):
    tifffile.imwrite("other.tif", stack[:2], photometric="minisblack")
    hiring()
    with monkeypatch.context() as patch:
        before_each_put(patch, lambda: [process.kill() for process in running()])
        with pytest.raises(MacsError, match="helper process has died"):
            score(["other.tif", stack_file], out="run", **JOB)
    assert not Path("run").exists()
    assert not score(["other.tif", stack_file], out="run", **JOB).record.failed
