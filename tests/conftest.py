import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tifffile
from hypothesis import settings

import macs_deploy
from helpers import save_dataset
from macs_core.phantom import phantom
from macs_core.threads import usable_cores
from macs_serving.inference.runtimes import catalogue, engine

# Two test processes run side by side, and PyTorch's threads spin when they must share cores.
os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // 2)))

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tissue():
    """A volume whose three sides differ and divide by nothing convenient, and its neuron ids."""
    return phantom((5, 330, 460), seed=1)


@pytest.fixture(scope="session")
def stack(tissue):
    return tissue[0]


@pytest.fixture(scope="session")
def stack_file(stack, tmp_path_factory):
    path = tmp_path_factory.mktemp("stack") / "stack.tif"
    tifffile.imwrite(path, stack, photometric="minisblack")
    return path


@pytest.fixture(scope="session")
def dataset(tissue, tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "phantom"
    volume, ids = tissue
    for split, part in {"train": slice(3), "val": slice(3, 4), "test": slice(4, 5)}.items():
        save_dataset(root / split, volume[part], (ids[part] == 0).astype("u1") * 255)
    return root


@pytest.fixture(scope="session")
def trained(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "model"
    return macs_deploy.train(dataset, out=out, steps=250, batch=4, width=16, pixel_size=4)


@pytest.fixture(scope="session")
def real_data():
    if "MACS_DATA" not in os.environ:
        pytest.skip("MACS_DATA does not point at real EM")
    return Path(os.environ["MACS_DATA"])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MACS_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def gpu(monkeypatch):
    """A machine with one simulated GPU and TensorRT."""
    pytest.importorskip("cuda.bindings")
    from macs_serving.inference.runtimes import cuda
    from simulated_gpu import Driver, simulated_tensorrt

    driver = Driver()
    trt = simulated_tensorrt(driver)
    monkeypatch.setattr(cuda, "driver", driver)
    monkeypatch.setattr(catalogue, "gpu_count", lambda: 1)
    monkeypatch.setattr("macs_serving.inference.task.gpu_count", lambda: 1)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    yield SimpleNamespace(driver=driver, trt=trt, state=trt._state)
    sys.modules.pop("macs_serving.inference.runtimes.tensorrt", None)
    engine._in_use.clear()
