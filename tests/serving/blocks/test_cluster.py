"""Real Ray clusters on this machine."""

import ipaddress
import json
import os
import pickle
import socket
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import tifffile

import macs_deploy
from helpers import cli, predict, read_zarr, save_store, score, scores_of
from macs_core.models.folder import open_model
from macs_core.preprocessing.target import Target
from macs_core.threads import usable_cores
from macs_deploy import MacsError
from macs_serving.blocks.cluster import worker
from macs_serving.blocks.cluster.connection import connected
from macs_serving.inference.plan import Plan
from macs_serving.outputs import maps
from macs_serving.scoring.store import ScoreSink

SMALL = {"block": 128}


@pytest.fixture(scope="module")
def volume(stack, tmp_path_factory):
    path = tmp_path_factory.mktemp("volume") / "v.tif"
    tifffile.imwrite(path, np.tile(stack, (2, 1, 1)), photometric="minisblack")
    return path


def of_each_process(question):
    """This process and its descendants, less those that end in the meantime."""
    answers = {}
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            answers[process] = question(process)
    return answers


def command_lines():
    return of_each_process(lambda process: " ".join(process.cmdline()))


def kill_a_worker_at_tile(number, sink, monkeypatch):
    put, tiles, killed = sink.put, iter(range(10**6)), []

    def put_and_kill(*arguments):
        if next(tiles) == number:
            victim = next(p for p, line in command_lines().items() if "ray::Worker" in line)
            victim.kill()
            killed.append(victim)
        put(*arguments)

    monkeypatch.setattr(sink, "put", put_and_kill)
    return killed


class TestOnOneCluster:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def cluster(cls):
        with connected("local"):
            yield

    def test_a_batch_gives_the_single_process_queue_though_a_worker_dies(
        self, volume, stack_file, monkeypatch, caplog
    ):
        single = score([volume, stack_file], **SMALL)
        killed = kill_a_worker_at_tile(10, ScoreSink, monkeypatch)
        run = score([volume, stack_file], cluster="auto", **SMALL)
        assert killed and "again" in caplog.text
        assert run.queue == single.queue
        np.testing.assert_array_equal(scores_of(run), scores_of(single))

    def test_a_prediction_is_the_same_though_the_only_worker_dies(self, volume, monkeypatch):
        tifffile.imwrite("mask.tif", np.tri(33, 46, dtype="u1"))
        options = SMALL | {"mask": "mask.tif", "roi": "1:,10:,:400"}
        single = predict(volume, **options)
        killed = kill_a_worker_at_tile(5, maps.ZarrSink, monkeypatch)
        macs_deploy.predict(volume, "out.zarr", cluster="auto", workers=1, **options)
        assert killed
        np.testing.assert_array_equal(read_zarr("out.zarr"), single)

    def test_a_volume_that_cannot_be_read_does_not_stop_the_batch(self, stack, stack_file):
        save_store("damaged.zarr", np.tile(stack, (8, 1, 1)), "zarr", [1, 64, 64])
        Path("damaged.zarr/2.0.0").write_text("no chunk")
        run = score(["damaged.zarr", stack, stack_file], cluster="auto", workers=1)
        assert [v.name for v in run.record.volumes] == [str(stack_file)]
        assert "damaged.zarr/2.0.0" in run.record.failed[str(Path("damaged.zarr").resolve())]
        assert "not arrays" in run.record.failed["<array 2>"]

    def test_another_program_joins_it_by_its_address(self, stack_file):
        address = ray.get_runtime_context().gcs_address
        result = cli(
            "predict",
            stack_file,
            "--out",
            "out.zarr",
            "--cluster",
            address,
            "--device",
            "cpu",
            "--json",
        )
        assert json.loads(result.stdout)["device"] == "cpu"
        np.testing.assert_array_equal(read_zarr("out.zarr"), predict(stack_file, device="cpu"))

    def test_a_runtime_that_no_worker_has_is_an_error(self, stack_file):
        with pytest.raises(MacsError, match=r"No worker can start.*not float16"):
            score(stack_file, cluster="auto", runtime="openvino", precision="float16")

    def test_it_listens_on_the_loopback_address_alone_and_runs_no_api_server(self):
        sockets = [
            c for some in of_each_process(psutil.Process.net_connections).values() for c in some
        ]
        assert sum(c.status == "LISTEN" for c in sockets) >= 3
        for connection in sockets:
            address = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
            assert address.is_loopback
        assert not any("dashboard.py" in line for line in command_lines().values())


def test_a_local_cluster_from_the_command_line_leaves_nothing_behind(stack_file, tmp_path):
    (tmp_path / "home").mkdir()
    environment = os.environ | {"HOME": str(tmp_path / "home")}
    result = cli("score", stack_file, "--cluster", "local", "--out", "run", env=environment)
    assert f"Workers: {usable_cores()}" in result.stderr
    cli("score", stack_file, "--out", "single")
    assert Path("run/queue.csv").read_text() == Path("single/queue.csv").read_text()
    assert not list((tmp_path / "home").iterdir())


def test_a_worker_that_sees_another_file_refuses(stack):
    tifffile.imwrite("v.tif", stack, photometric="minisblack")
    job = pickle.dumps(Plan.of(Target.open("v.tif"), open_model()))
    tifffile.imwrite("v.tif", stack[::-1], photometric="minisblack")
    assert "same files" in str(worker.Worker(1, has_gpu=True).start(job, 0))


def test_a_cluster_that_is_not_there_is_named_at_once(stack_file):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(MacsError, match="Cannot use the Ray cluster"):
            score(stack_file, cluster=f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(MacsError, match="HOST:PORT"):
        score(stack_file, cluster="nonsense")
    assert not list(Path().glob("*/*"))
