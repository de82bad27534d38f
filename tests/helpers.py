import http.server
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorstore as ts
import tifffile
from PIL import Image

import macs_deploy
from macs_core.models.folder import open_model
from macs_core.models.graph import GAIN, OFFSET
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.scoring.store import open_scores

COMMAND = [sys.executable, "-m", "macs_deploy"]


def cli(*arguments, expect=0, **more):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **more
    )
    assert result.returncode == expect, result.stderr
    assert "Traceback" not in result.stderr
    return result


def fresh(name):
    return Path(tempfile.mkdtemp(dir=".")).resolve() / name


def score(volume, **options):
    return macs_deploy.score(volume, **{"out": fresh("run"), "k": 6, "patch": 128} | options)


def predict(volume, **options):
    out = fresh("out.tif")
    macs_deploy.predict(volume, out, **options)
    image = tifffile.imread(out)
    return image.reshape(-1, *image.shape[-2:])


def places(run):
    return [(p.z, p.y, p.x, p.height, p.width) for p in run.queue]


def scores_of(run):
    return open_scores(run.path / "scores.zarr").read().result()


def save_sections(folder, volume, names="{}.png", first=1, step=1):
    folder.mkdir(parents=True, exist_ok=True)
    for z, section in enumerate(volume):
        Image.fromarray(section).save(folder / names.format(first + z * step))
    return folder


def save_dataset(folder, volume, masks, labels="membranes"):
    save_sections(folder / "raw", volume)
    save_sections(folder / labels, masks)
    return folder


def save_store(path, array, driver="zarr3", chunks=None, **spec):
    store = ts.open(
        {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}, **spec},
        create=True,
        dtype=array.dtype,
        shape=None if driver == "neuroglancer_precomputed" else array.shape,
        chunk_layout=ts.ChunkLayout(chunk_shape=chunks),
    ).result()
    store.write(array).result()
    return path


def save_precomputed(v, path="v", resolution=(4, 4, 40)):
    scale = {
        "size": v.shape[::-1],
        "voxel_offset": [100, 20, 7],
        "resolution": resolution,
        "encoding": "raw",
    }
    more = {"scale_metadata": scale, "multiscale_metadata": {"num_channels": 1}}
    return save_store(path, v.T[..., None], "neuroglancer_precomputed", [64, 64, 4, 1], **more)


@contextmanager
def served(absent=404):
    """The current folder, over HTTP on the loopback address. `absent` answers for a lost file."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_error(self, code, *_):
            super().send_error(absent if code == 404 else code)

        def end_headers(self):
            self.send_header("Access-Control-Allow-Origin", "*")
            super().end_headers()

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def read_zarr(path, level=0):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{path}/{level}"}}
    return ts.open(spec).result().read().result()


def dice(a, b):
    return 2 * np.sum(a & b) / (a.sum() + b.sum())


def runner_of(runtime, graph, outputs):
    """A runtime's runner on the CPU, for a graph that need not be one that it would choose."""
    choice = Choice(runtime.__name__.split(".")[-1], "cpu", "float32")
    request = SimpleNamespace(
        model=open_model(), graph=graph, outputs=outputs, choice=choice, threads=1
    )
    runner, ones = runtime.Runner(request), np.ones((1, 1, 1, 1), "f4")
    return lambda inputs: runner({GAIN: ones, OFFSET: 0 * ones} | inputs)
