"""`segment` as a whole."""

import csv
import json
import random
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
from ome_zarr_models.v04.image import ImageAttrs
from scipy import ndimage

import macs_deploy
from helpers import COMMAND, cli, fresh, predict, read_zarr
from macs_core.phantom import phantom
from macs_deploy import MacsError
from macs_serving.segmentation import cutting, layout
from macs_serving.segmentation.metrics import Contingency, measure_3d


@pytest.fixture(scope="module")
def neurons():
    """An image, its ids and a true map, over more than one block each way."""
    raw, ids = phantom((20, 300, 330), seed=3)
    return raw, ids, ndimage.gaussian_filter(255.0 * (ids == 0), (0, 1, 1)).astype("u1")


@pytest.fixture
def files(neurons):
    for name, values in zip(("v.tif", "ids.tif", "map.tif"), neurons, strict=True):
        tifffile.imwrite(name, values, photometric="minisblack")


def segment(volume, **options):
    out = fresh("ids.tif")
    facts = macs_deploy.segment(volume, out, **options)
    return tifffile.imread(out).reshape(facts["shape"])


def vi(found, ids):
    return measure_3d(found, ids)["vi_3d"]


def cubes(side):
    """Cubic voxels, with walls across every axis."""
    places = np.indices((side,) * 3).clip(4, 127)
    # Like bricks, so that three cells meet along an edge, as in tissue, and never four.
    places[1] += 16 * (places[2] // 32 % 2)
    places[0] += 16 * (places[2] // 32 % 2) + 8 * (places[1] // 32 % 2)
    ids, walls = 1 + np.tensordot([20, 4, 1], places // 32, 1), (places % 32 < 4).any(0)
    raw = ndimage.gaussian_filter(170.0 - 110 * walls, 1) + np.random.default_rng(0).normal(
        0, 8, ids.shape
    )
    return raw.astype("u1"), ids * ~walls, walls * np.uint8(255)


def test_from_an_image_to_neurons_with_all_their_details(neurons, files):
    result = cli("segment", "v.tif", "--out", "n.zarr", "--json")
    facts, found = json.loads(result.stdout), read_zarr("n.zarr")
    assert facts["method"] == "thick" and "--voxels" in result.stderr
    errors = measure_3d(found, neurons[1])
    assert errors["vi_3d"] < 0.9 and errors["vi_3d_merges"] < 0.5
    attributes = json.loads(Path("n.zarr/.zattrs").read_text())
    assert ImageAttrs.model_validate(attributes) and "image-label" in attributes

    rows = [
        list(map(int, row.values()))
        for row in csv.DictReader(Path(facts["table"]).read_text().splitlines())
    ]
    assert [row[0] for row in rows] == list(range(1, facts["count"] + 1))
    for (id, voxels, *box), place in zip(rows, ndimage.find_objects(found), strict=True):
        assert voxels == (found[place] == id).sum()
        assert box == [p.start for p in place] + [p.stop - p.start for p in place]

    (graph,) = map(np.load, Path("n.zarr-details/graph").iterdir())
    index = np.searchsorted(graph["fragments"], read_zarr(facts["fragments"]))
    np.testing.assert_array_equal(graph["segments"][index], found)
    ends = graph["segments"][np.searchsorted(graph["fragments"], graph["edges"])]
    joined = ends[:, 0] == ends[:, 1]
    assert graph["scores"][joined].mean() + 0.2 < graph["scores"][~joined].mean()
    report = Path(facts["report"]).read_text()
    assert report.count("<img") == 15 and "://" not in report
    assert "already the result" in cli("segment", "v.tif", "--out", "n.zarr").stderr


def test_the_pyramid_holds_ids_and_never_their_means(neurons):
    raw, _, membranes = (np.tile(values[:2], (1, 2, 2)) for values in neurons)
    macs_deploy.segment(raw, "n.zarr", map=membranes)
    np.testing.assert_array_equal(read_zarr("n.zarr", 1), read_zarr("n.zarr")[:, ::2, ::2])


def test_another_threshold_costs_no_new_map_or_watershed(files, monkeypatch):
    first = macs_deploy.segment("v.tif", "a.tif")
    monkeypatch.setattr(cutting, "cut", None)
    second = macs_deploy.segment("v.tif", "b.zarr", threshold=0.05)
    assert (second["map"], second["fragments"]) == (first["map"], first["fragments"])
    assert second["count"] > first["count"]
    with pytest.raises(MacsError, match="already exists"):
        macs_deploy.segment("v.tif", "a.tif", threshold=0.05)


@pytest.mark.parametrize("voxels", ["thick", "cubic"])
def test_blocks_and_regions_leave_no_seams(voxels, neurons, monkeypatch):
    raw, ids, membranes = neurons
    whole = segment(raw, map=membranes, voxels=voxels)
    blocks = segment(raw, map=membranes, voxels=voxels, block=256)
    monkeypatch.setattr(layout.Layout, "region", (64 if voxels == "cubic" else 16, 256, 256))
    facts = macs_deploy.segment(raw, "regions.tif", map=membranes, voxels=voxels, block=256)
    regions = tifffile.imread("regions.tif")
    for found in blocks, regions:
        assert abs(vi(found, ids) - vi(whole, ids)) < 0.02
        for axis, face in (0, 16), (1, 256), (2, 256):
            cut, natural = (
                np.diff(v.take([face - 1, face], axis), axis=axis) != 0 for v in (found, whole)
            )
            assert cut.mean() < natural.mean() + 0.02
    table = np.loadtxt(facts["table"], int, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(table[:, :2].T, np.unique(regions, return_counts=True))
    assert table[:, 2:5].tolist() == [
        [p.start for p in box] for box in ndimage.find_objects(regions)
    ]


@pytest.mark.parametrize("given", [(), ("--map", "map.tif")])
def test_threads_shards_ray_and_kills_do_not_change_the_result(given, files):
    job = ["segment", "v.tif", "--block", "256", *given]

    def result(folder, *more):
        cli(*job, "--out", f"{folder}/n.zarr", *more)
        return read_zarr(f"{folder}/n.zarr") if Path(folder, "n.zarr").exists() else None

    expected = result("plain", "--threads", 1)
    assert result("shards", "--shard", "2/2") is None
    np.testing.assert_array_equal(result("shards", "--shard", "1/2"), expected)
    if given:
        np.testing.assert_array_equal(result("ray", "--cluster", "local"), expected)
    rng = random.Random(0)
    for pattern in "*/fragments*/*/graph/*.npz", "*partial*/joined/*.npz", "*partial*/output.zarr":
        with subprocess.Popen([*COMMAND, *job, "--out", "killed/n.zarr"]) as process:
            while process.poll() is None and not list(Path("killed").glob(pattern)):
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.01))
            process.kill()
    np.testing.assert_array_equal(result("killed"), expected)


@pytest.mark.parametrize("voxels", ["thick", "cubic"])
@pytest.mark.parametrize("lost", [[7], [15, 16]])
def test_lost_sections_and_padding_cut_no_neuron_and_join_none(lost, voxels, neurons):
    raw, ids, membranes = (np.pad(v, [(0, 0), (0, 0), (75, 0)]) for v in neurons)
    raw[lost] = ids[lost] = membranes[lost] = 0
    found = segment(raw, map=membranes, voxels=voxels)
    assert not found[lost].any() and not found[..., :75].any() and found[ids > 0].all()
    assert vi(found, ids) < vi(segment(neurons[0], map=neurons[2], voxels=voxels), neurons[1]) + 0.3
    before, after = found[lost[0] - 1], found[lost[-1] + 1]
    same = (ids[lost[0] - 1] == ids[lost[-1] + 1]) & (ids[lost[0] - 1] > 0)
    assert (before == after)[same].mean() > 0.8


def test_a_region_and_a_mask_restrict_it(neurons):
    raw, ids, membranes = neurons
    mask, wanted = np.ones(raw.shape, bool), np.zeros(raw.shape, bool)
    mask[:, :100], wanted[3:19, 100:290, 7:] = False, True
    found = segment(raw, map=membranes, roi="3:19,50:290,7:", mask=mask, block=256)
    np.testing.assert_array_equal(found > 0, wanted)
    assert vi(found, ids * wanted) < 0.8


def test_cubic_voxels_are_recognised_and_seen_from_the_side():
    raw, ids, _ = cubes(129)
    facts = macs_deploy.segment(raw, "n.tif", pixel_size=8)
    assert facts["method"] == "cubic" and vi(tifffile.imread("n.tif"), ids) < 0.1
    flat_wall = np.s_[33:35, 10:26, 10:26]
    assert (
        read_zarr(facts["map"])[flat_wall].mean()
        > predict(raw, pixel_size=8)[flat_wall].mean() + 60
    )


@pytest.mark.parametrize("voxels", ["thick", "cubic"])
def test_a_perfect_map_gives_the_true_neurons(voxels):
    raw, ids, walls = cubes(100)  # A wall lies along each face between blocks.
    assert vi(segment(raw, map=walls, voxels=voxels, pixel_size=8), ids) < 0.02


def test_a_stated_thickness_decides_unless_the_images_contradict_it(neurons):
    def method(raw, section_nm):
        metadata, out = {"axes": "ZYX", "unit": "nm", "spacing": section_nm}, fresh("n.tif")
        tifffile.imwrite("v.tif", raw, imagej=True, resolution=(1 / 8, 1 / 8), metadata=metadata)
        return macs_deploy.segment("v.tif", out, map=255 - raw)["method"]

    assert [method(cubes(96)[0], nm) for nm in (8, 40)] == ["cubic", "thick"]
    assert method(neurons[0][::3], 8) == "thick"


def test_separate_images_share_no_id(neurons):
    raw, ids, membranes = (values[:3] for values in neurons)
    found = segment(raw, map=membranes, two_d=True)
    assert sum(len(np.unique(image)) for image in found) == len(np.unique(found))
    assert sum(Contingency.of(ndimage.label(ids[1])[0], found[1]).vi()) < 0.1
    unrelated = np.stack([phantom((1, 256, 256), seed)[0][0] for seed in range(4)])
    assert macs_deploy.segment(unrelated, "n.tif")["method"] == "2d"


def test_fine_pixels_and_any_scale_of_map_give_the_same_neurons(neurons):
    raw, ids, membranes = (values[:6, :200, :200] for values in neurons)
    plain = segment(raw, map=membranes, voxels="thick")
    for scaled in membranes / np.float32(255), membranes.astype("u2") * 257:
        np.testing.assert_array_equal(segment(raw, map=scaled, voxels="thick"), plain)
    fine, fine_map = (ndimage.zoom(v, (1, 4, 4), order=1) for v in (raw, membranes))
    found = segment(fine, map=fine_map, voxels="thick", pixel_size=1.5)
    assert vi(found[:, 2::4, 2::4], ids) < vi(plain, ids) + 0.1


@pytest.mark.parametrize("shape", [(1, 300, 330), (1, 5, 7), (2, 1, 40), (17, 257, 257)])
def test_tiny_and_odd_shapes(shape, neurons):
    raw, _, membranes = (values[tuple(map(slice, shape))] for values in neurons)
    for voxels in "thick", "cubic":
        assert segment(raw, map=membranes * 0, voxels=voxels, block=256).all()


def test_all_membrane_and_blank_inputs_have_no_segments(neurons):
    raw = neurons[0][:3]
    for number, (volume, value) in enumerate([(raw, 255), (0 * raw, 0)]):
        facts = macs_deploy.segment(volume, f"{number}.zarr", map=np.full_like(raw, value))
        assert facts["count"] == 0 and not read_zarr(f"{number}.zarr").any()
        assert "No cell was found" in Path(facts["report"]).read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda raw, p: {"map": p[:, 1:]}, "has the shape"),
        (lambda raw, p: {"map": 255 - p}, "invert it"),
        (lambda raw, p: {"map": raw}, "invert it"),
        (lambda raw, p: {"map": p - 100.0}, "no probabilities"),
        (lambda raw, p: {"volume": 0 * raw}, "no tissue"),
        (lambda raw, p: {"threshold": 1}, "--threshold"),
        (lambda raw, p: {"voxels": "round"}, "--voxels"),
        (lambda raw, p: {"out": "n.png"}, "must end in"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(change, message, neurons):
    raw, membranes = neurons[0][:3], neurons[2][:3]
    with pytest.raises(MacsError, match=message):
        macs_deploy.segment(**{"volume": raw, "out": "n.zarr"} | change(raw, membranes))
    assert not list(Path().iterdir())


def test_evaluate_measures_3d_only_where_ids_run_through_the_sections(neurons):
    raw, ids = neurons[0][:6], neurons[1][:6]
    apart = np.stack([ndimage.label(section)[0] for section in ids])
    apart = np.where(apart > 0, apart + 200 * np.arange(6)[:, None, None], 0)
    for name, labels in ("stack", ids), ("images", apart):
        Path(name).mkdir()
        tifffile.imwrite(f"{name}/raw.tif", raw, photometric="minisblack")
        tifffile.imwrite(f"{name}/labels.tif", labels.astype("u4"), photometric="minisblack")
    result = macs_deploy.evaluate("stack")
    assert result["vi_3d"] == pytest.approx(vi(segment(raw), ids))
    assert result["vi_segments"] == pytest.approx(result["vi_splits"] + result["vi_merges"])
    assert "vi_3d" not in macs_deploy.evaluate("images")
