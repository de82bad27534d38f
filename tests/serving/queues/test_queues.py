"""Queues in annotation tools' formats. Tests marked `tools` use each tool's own library."""

import io
import json
import shutil
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import roifile
import tifffile
from PIL import Image

import macs_deploy
from helpers import predict, save_precomputed, save_store, served
from macs_deploy import MacsError

OFFSET = np.array([100, 20, 7])  # x, y, z


@pytest.fixture
def run(stack):
    save_precomputed(stack)
    return macs_deploy.score("v", out="run", k=4, patch=128, roi="1:5,64:,128:")


def corners(run):
    return [(OFFSET + p.box.start[::-1]).tolist() for p in run.queue]


def sizes(run):
    return [[p.width, p.height, 1] for p in run.queue]


def test_bulk_tasks(run):
    macs_deploy.queue(run, "webknossos", dataset="abc", project="round 1")
    rows = [line.split(",") for line in Path("run/webknossos/tasks.csv").read_text().splitlines()]
    assert {(len(row), row[0], row[-1]) for row in rows} == {(18, "abc", "round 1")}
    position, corner, size = (np.array([row[i : i + 3] for row in rows], int) for i in (4, 11, 14))
    assert (corner.tolist(), size.tolist()) == (corners(run), sizes(run))
    assert ((corner <= position) & (position < corner + size)).all()
    for text in ("a,b", "=1+1"):
        with pytest.raises(MacsError, match="not quoted"):
            macs_deploy.queue(run, "webknossos", project=text)


def test_the_link_holds_the_state(run):
    link, state = macs_deploy.queue(run, "neuroglancer", source="http://localhost:9/v")
    state = json.loads(state.read_text())
    assert json.loads(unquote(link.read_text().split("#!")[1])) == state
    assert state["layers"][0]["source"] == "precomputed://http://localhost:9/v"
    assert [box["pointA"] for box in state["layers"][1]["annotations"]] == corners(run)


def test_fiji_rois_frame_the_patches(run, stack):
    (path,) = macs_deploy.queue(run, "fiji")
    rois = roifile.roiread(path)
    assert len(rois) == 4
    for roi in rois:
        framed = stack[roi.position - 1, roi.top : roi.bottom, roi.left : roi.right]
        np.testing.assert_array_equal(framed, tifffile.imread(f"run/patches/{roi.name}.tif"))


def test_writing_again_drops_rejected_patches_and_keeps_what_the_user_saved(run):
    macs_deploy.queue(run, "napari")
    Path("run/napari/painted.tif").write_text("mine")
    Path("run/napari/shapes.csv").write_text("edited")
    shutil.move("run/patches/0002.tif", "run/rejected")
    with Path("run/napari/open.tif").open("w") as being_saved:
        folder = Path("run/napari").stat().st_ino
        macs_deploy.queue(run, "napari")
        being_saved.write("later")
    assert Path("run/napari").stat().st_ino == folder
    assert Path("run/napari/open.tif").read_text() == "later"
    assert len(Path("run/napari/points.csv").read_text().splitlines()) == 1 + 3
    assert {"mine", "edited"} <= {path.read_text() for path in Path("run/napari").iterdir()}


@pytest.mark.tools
def test_napari_reads_points_and_shapes(run):
    from napari_builtins.io import csv_to_layer_data

    points, shapes = (csv_to_layer_data(str(path)) for path in macs_deploy.queue(run, "napari"))
    assert (points[2], shapes[2]) == ("points", "shapes")
    assert list(points[1]["properties"]["rank"]) == [1, 2, 3, 4]
    for p, point, shape in zip(run.queue, points[0], shapes[0], strict=True):
        assert shape.min(0).tolist() == [p.z, p.y - 0.5, p.x - 0.5]
        assert np.ptp(shape, axis=0).tolist() == [0, p.height, p.width]
        assert point.tolist() == shape.mean(0).tolist()


@pytest.mark.tools
def test_napari_opens_a_prediction(stack):
    from napari_builtins.io import magic_imread

    macs_deploy.predict(wide := np.tile(stack, (1, 1, 2)), "out.zarr")
    levels = magic_imread("out.zarr")
    assert [level.shape for level in levels] == [wide.shape, (5, 165, 460)]
    np.testing.assert_array_equal(levels[0], predict(wide))


@pytest.mark.tools
def test_webknossos_reads_the_boxes_and_we_read_its_download(run, tissue):
    import webknossos as wk

    from macs_core.runs.gathering import gather

    annotation = wk.Annotation.load(macs_deploy.queue(run, "webknossos")[0])
    boxes = annotation.user_bounding_boxes
    assert [list(box.topleft) for box in boxes] == corners(run)
    assert [list(box.size) for box in boxes] == sizes(run)
    assert annotation.voxel_size == (4, 4, 40)

    mask = tissue[1][run.queue[1].box.slices][0, :60] == 0
    with annotation.add_volume_layer("paint", dtype=np.uint32).edit() as layer:
        painted = (2 - mask).astype("u4").T[..., None]
        layer.add_mag(1).write(
            painted, absolute_offset=boxes[1].topleft, allow_resize=True, allow_unaligned=True
        )
    annotation.save("download.zip")
    (correction,) = gather([run], ["download.zip"]).corrections
    assert correction.origin.rank == 2
    np.testing.assert_array_equal(correction.label[:60], mask * 255)
    assert (correction.label[60:] == 128).all()


@pytest.mark.tools
@pytest.mark.parametrize("form", ["precomputed", "zarr", "n5", "prediction"])
def test_neuroglancer_shows_a_box_on_the_right_patch(form, stack):
    import neuroglancer
    from playwright.sync_api import sync_playwright

    if form == "precomputed":
        save_precomputed(stack)
    elif form == "prediction":
        macs_deploy.predict(save_precomputed(stack, "in"), "v.zarr")
        Path("v.zarr").rename("v")
    else:
        save_store("v", stack.T if form == "n5" else stack, form)
    run = macs_deploy.score("v", out="run", k=1, patch=128, roi="1:5,64:320,128:448")
    neuroglancer.set_server_bind_address("127.0.0.1")
    viewer = neuroglancer.Viewer()
    with served() as address, sync_playwright() as playwright:
        _, state = macs_deploy.queue(run, "neuroglancer", source=f"{address}/v")
        viewer.set_state(json.loads(state.read_text()))
        flags = ["--enable-unsafe-swiftshader", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page()
        page.goto(viewer.get_viewer_url())
        page.wait_for_function("window.viewer?.layerManager.managedLayers[1] && viewer.isReady()")
        page.wait_for_timeout(2000)
        screen = page.locator(".neuroglancer-rendered-data-panel").screenshot(path="screen.png")

    pixels = np.array(Image.open(io.BytesIO(screen)).convert("RGB")).astype(int)
    rows, columns = np.nonzero(pixels[40:, :, 0] - pixels[40:, :, 2] > 100)  # The box is yellow.
    top, left = ((axis.min() + axis.max() + 1) // 2 - 200 for axis in (rows, columns))
    assert abs(np.ptp(rows) - 400) < 5
    inside = pixels[40:][top : top + 400, left : left + 400, 2].astype("u1")
    shown = np.array(Image.fromarray(inside).resize((128, 128)))[2:-2, 2:-2]
    patch = tifffile.imread("run/patches/0001.tif")[2:-2, 2:-2]
    assert np.corrcoef(shown.ravel(), patch.ravel())[0, 1] > 0.95
