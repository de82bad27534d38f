"""`view`, through its own server and, where there is one, a real browser."""

import io
import json
import shutil
import subprocess
import zlib
from urllib.parse import urlsplit
from urllib.request import urlopen

import h5py
import neuroglancer
import numpy as np
import pytest
import tifffile
from PIL import Image

import macs_deploy
from helpers import COMMAND, score
from macs_deploy import MacsError


@pytest.fixture(autouse=True)
def stopped_afterwards():
    yield
    neuroglancer.stop()


def served(viewer, layer):
    """The layer's kind, and its pixels as the browser gets them."""
    layer, host = viewer.state.layers[layer], urlsplit(viewer.get_viewer_url()).netloc
    token = str(layer.source[0].url).rpartition("/")[2]
    shape = json.load(urlopen(f"http://{host}/neuroglancer/info/{token}"))["shape"]
    address = f"http://{host}/neuroglancer/npz/{token}/1,1,1/0,0,0/{','.join(map(str, shape))}"
    values = np.load(io.BytesIO(zlib.decompress(urlopen(address).read())))
    return layer.type, values.T.reshape(shape[::-1]) if values.shape == tuple(shape) else values


def test_each_layer_is_served_as_what_it_is(tissue, stack_file):
    stack, ids = tissue
    with h5py.File("ids.h5", "w") as file:
        file["ids"] = ids.astype("i8")
    macs_deploy.predict(stack_file, "map.zarr")
    run = score(stack_file, out="run")
    viewer = macs_deploy.view(stack_file, "map.zarr", "ids.h5", "run", 255 - stack, browser=False)
    assert viewer.get_viewer_url().startswith("http://127.0.0.1:")
    np.testing.assert_equal(served(viewer, "stack.tif"), ("image", stack))
    np.testing.assert_equal(served(viewer, "ids"), ("segmentation", ids))
    layers = viewer.state.layers
    assert "probability" in layers["map.zarr"].shader and "probability" not in str(
        layers["<array>"].shader
    )
    corners = [box.point_a.tolist()[::-1] for box in layers["run"].annotations]
    assert corners == [list(patch.box.start) for patch in run.queue]


def test_a_huge_volume_opens_without_being_read(stack):
    class Endless:
        shape, dtype, read = (10_000, 10**5, 10**5), stack.dtype, 0

        def __getitem__(self, index):
            z, y, x = (
                np.arange(s.start, s.stop) % n for s, n in zip(index, stack.shape, strict=True)
            )
            Endless.read += len(z) * len(y) * len(x)
            return stack[np.ix_(z, y, x)]

    macs_deploy.view(Endless(), browser=False)
    assert 0 < Endless.read < 10**7


def test_a_layer_of_another_volume_is_refused(stack):
    with pytest.raises(MacsError, match="has the shape"):
        macs_deploy.view(stack, stack[:, 1:], browser=False)
    with pytest.raises(MacsError, match="is not a run of"):
        macs_deploy.view(stack[:2], score(stack), browser=False)


@pytest.mark.tools
def test_chromium_shows_the_layers_in_register_and_contacts_nobody(stack):
    from playwright.sync_api import sync_playwright

    raw = stack.copy()
    raw[:, 100:140, 200:260] = 255  # Each layer marks this box, in a colour of its own.
    box = raw == 255
    for name, values in {"v": raw, "map": box * np.uint8(255), "ids": box * np.uint32(7)}.items():
        tifffile.imwrite(f"{name}.tif", values, photometric="minisblack")
    marked = []
    for layers in [], ["map.tif"], ["ids.tif"]:
        command = [*COMMAND, "view", "v.tif", *layers, "--no-browser", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server, sync_playwright() as tool:
            try:
                address, asked = json.loads(server.stdout.readline())["address"], []
                flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
                page = tool.chromium.launch(
                    executable_path=shutil.which("chromium"), args=flags
                ).new_page()
                page.on("request", lambda request: asked.append(request.url))  # noqa: B023
                page.goto(address)
                page.wait_for_function(
                    "window.viewer?.layerManager.managedLayers.length && viewer.isReady()"
                )
                page.wait_for_timeout(1500)
                picture = np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))[
                    150:600, 300:900
                ]
            finally:
                server.kill()
        assert {urlsplit(url).netloc for url in asked} <= {urlsplit(address).netloc, ""}
        marked.append(np.ptp(picture, axis=2) > 30 if layers else picture.min(2) > 250)
    for overlay in marked[1:]:
        assert overlay.sum() > 5000 and (overlay & marked[0]).sum() > 0.95 * overlay.sum()


@pytest.mark.tools
def test_napari_opens_segments_as_labels(stack):
    from napari.layers import Labels
    from napari_builtins.io import magic_imread

    for out in "n.zarr", "n.tif":
        facts = macs_deploy.segment(np.tile(stack[:2], (1, 2, 2)), out)
        layer = Labels(magic_imread(out))
        finest = layer.data[0] if layer.multiscale else layer.data
        assert np.asarray(finest).max() == facts["count"]
