"""Results depend on the tissue and the model, and on nothing else."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from ome_zarr_models.v04.image import ImageAttrs
from scipy import ndimage

import macs_deploy
from helpers import dice, places, predict, read_zarr, save_store, score, scores_of
from macs_core.box import Box
from macs_core.models.folder import open_model
from macs_core.models.manifest import Manifest
from macs_core.preprocessing.prepared import Prepared
from macs_core.preprocessing.target import Target
from macs_core.preprocessing.view import View
from macs_core.volumes import open_volume
from macs_core.volumes.arrays import array_volume
from macs_deploy import MacsError
from macs_serving.inference import result as inference
from macs_serving.inference.plan import Plan
from macs_serving.inference.runtimes import catalogue, engine
from macs_training.data.windows import as_batch
from macs_training.networks.laplace import entropy
from macs_training.networks.weights import load_weights


@pytest.fixture(scope="module")
def wide(stack):
    """Larger than the sample that sets a section's grey levels."""
    return np.pad(stack[:2], [(0, 0), (0, 800), (0, 760)], mode="symmetric")


def test_scores_and_predictions_are_those_of_the_whole_section_in_pytorch(stack):
    volume = np.ascontiguousarray(stack[:, :320, :448])
    model = open_model()
    view = Target.open(volume).at_scale(1)
    with torch.no_grad():
        logits = torch.cat(
            [
                load_weights(model)[0](as_batch(view.read(view.volume.box.section(z)).grey))[0]
                for z in range(5)
            ]
        )
    options = {"precision": "float32", "block": 128}
    assert np.abs(predict(volume, **options) - 255 * logits.sigmoid().numpy()).max() < 0.51
    for patch in score(volume, patch=256, **options).queue:
        assert patch.entropy == pytest.approx(
            entropy(logits[patch.box.slices]).mean().item(), rel=1e-3
        )
        assert patch.score == pytest.approx(patch.entropy + patch.variance / 2, rel=1e-4)


@pytest.mark.parametrize("pixel_size", [None, 1.5, 24])
@pytest.mark.parametrize("options", [{"block": 128, "threads": 3}, {"block": 200, "threads": 1}])
def test_blocks_and_threads_do_not_show(options, pixel_size, stack):
    whole, blocks = (score(stack, pixel_size=pixel_size, **o) for o in ({}, options))
    np.testing.assert_allclose(scores_of(blocks), scores_of(whole), rtol=1e-4, atol=1e-4)
    assert places(blocks) == places(whole)
    a, b = (predict(stack, pixel_size=pixel_size, **o).astype(int) for o in ({}, options))
    assert np.abs(a - b).max() <= 1


@pytest.mark.parametrize("model", ["general", "cremi-a", "snemi3d"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_batches_do_not_show(model, dtype, stack, monkeypatch):
    """Among the sections are a lost one, one of resin, one with a dim tile, and masked ones."""
    volume = np.concatenate([stack[:, :320, n : n + 320] for n in range(0, 70, 10)]).astype(dtype)
    volume[1], volume[6] = 0, np.random.default_rng(0).normal(150, 8, (320, 320))
    volume[9, :192] //= 8
    mask = np.ones(volume.shape, bool)
    mask[13], mask[14, :100] = False, False
    options, depths = {"model": model, "mask": mask, "pixel_size": 5}, set()
    original = View.prepare
    monkeypatch.setattr(View, "prepare", lambda *a: depths.add(len(a[1])) or original(*a))
    together = score(volume, **options), predict(volume, **options)
    assert 4 in depths
    macs_deploy.predict(volume, "thick.zarr", **options)
    assert (read_zarr("thick.zarr") == together[1]).all()

    monkeypatch.setattr(Plan, "_fitting", lambda *_: 1)
    run = score(volume, **options)
    np.testing.assert_allclose(scores_of(together[0]), scores_of(run), rtol=1e-4, atol=1e-4)
    assert run.coverage == together[0].coverage and places(run) == places(together[0])
    assert np.abs(predict(volume, **options).astype(int) - together[1]).max() <= 1


def plan_for(shape, stack):
    """Of a volume that takes no memory."""
    plan = Plan.of(Target.open(stack), open_model())
    return replace(plan, view=View(replace(plan.volume, shape=shape), plan.view.survey))


@pytest.mark.parametrize("sides", [(512, 512), (4096, 4096), (3000, 5000), (10000, 6500)])
def test_the_blocks_of_a_long_job_all_have_a_shape_that_the_runtime_expects(sides, stack):
    plan = plan_for((1000, *sides), stack)
    block = plan.block_shape(plan.usual_block_sides(catalogue.Choice(device="cpu"), 2), 128)
    reads = [plan.with_halo(box) for box in Box.of((block[0], *sides)).split(block)]
    shapes = {(len(read.z), *(-(-n // 16) * 16 for n in read.shape[1:])) for read in reads}
    assert block[0] == (8 if sides == (512, 512) else 1)
    assert set(inference.usual_batch_shapes(plan, block)) == shapes
    assert not inference.usual_batch_shapes(plan_for((1, 2000, 2000), stack), block)


@pytest.mark.parametrize(
    ("sides", "change", "expected"),
    [
        ((4096, 4096), {}, (4096, 4096)),
        ((5000, 5000), {}, (2048, 6144)),
        ((10000, 10000), {}, (2048, 2048)),
        ((4096, 4096), {"dtype": np.dtype("u2")}, (2048, 4096)),
        ((4096, 4096), {"chunks": (8, 256, 256)}, (2048, 2048)),
    ],
)
def test_blocks_are_joined_only_as_far_as_the_memory_allows(sides, change, expected, stack):
    plan = plan_for((100, *sides), stack)
    plan = replace(plan, view=View(replace(plan.volume, **change), plan.view.survey))
    assert plan.usual_block_sides(catalogue.Choice(device="cpu"), 2) == expected


def test_a_wide_network_gets_large_blocks_only_where_its_threads_share_one():
    wide = open_model().manifest.model_copy(update={"block_px": 512, "width": 64})

    def side(threads, precision):
        return catalogue.block_px(wide, catalogue.Choice("openvino", "cpu", precision), threads)

    assert side(2, "int8") == 2048
    assert side(1, "int8") == side(2, "float32") == 512


def test_threads_that_share_blocks_give_the_same_scores(stack, monkeypatch):
    apart = scores_of(score(stack, threads=2, device="cpu"))
    monkeypatch.setattr(Manifest, "is_wide", True)
    monkeypatch.setattr(engine, "_in_use", {})
    np.testing.assert_allclose(scores_of(score(stack, threads=2, device="cpu")), apart, atol=1e-4)


def test_a_region_gives_the_same_pixels_and_nothing_outside(wide):
    roi = "1:2,70:700,333:1100"
    box = Box.parse(roi, wide.shape)
    expected = np.zeros_like(wide)
    expected[box.slices] = predict(wide)[box.slices]
    assert np.abs(predict(wide, roi=roi).astype(int) - expected).max() <= 1
    macs_deploy.predict(wide, "out.zarr", roi=roi, block=512)
    assert np.abs(read_zarr("out.zarr").astype(int) - expected).max() <= 1
    run = score(wide, roi=roi, k=40)
    assert all(patch.box & box == patch.box for patch in run.queue)
    np.testing.assert_allclose(
        scores_of(run)[0, 1, 2:10, 6:17], scores_of(score(wide))[0, 1, 2:10, 6:17], rtol=1e-4
    )


@pytest.mark.parametrize("step", [1, 4, 7])
def test_a_mask_restricts_a_job(step, stack):
    mask = np.zeros(stack.shape, bool)
    mask[1:4, 56:308, 112:392] = True
    coarse = mask[:, ::step, ::step]
    assert all(mask[p.box.slices].all() for p in score(stack, mask=coarse, k=50).queue)
    np.testing.assert_array_equal(predict(stack, mask=coarse), predict(stack) * mask)


def test_a_mask_of_another_shape_is_refused(stack):
    with pytest.raises(MacsError, match="mask"):
        score(stack, mask=np.ones((5, 100, 50)))


@pytest.mark.parametrize("fill", [0, 255, "resin", "grainy resin"])
def test_padding_lost_sections_and_resin_are_not_queued_and_change_nothing(fill, stack):
    volume = np.empty((7, 600, 700), "u1")
    noise = np.random.default_rng(0).normal(size=volume.shape)
    grainy = ndimage.gaussian_filter(noise, (0, 0.8, 0.8)) * 16
    volume[:] = {"resin": 190 + 10 * noise, "grainy resin": 190 + grainy}.get(fill, fill)
    tissue = np.zeros(volume.shape, bool)
    where = [0, 1, 3, 4, 6], slice(112, 442), slice(144, 604)
    volume[where], tissue[where] = stack, True
    queue = score(volume, k=200).queue
    assert {patch.z for patch in queue} == set(where[0])
    queue += (overlapping := score(volume, k=200, strategy="macs").queue)
    assert len(overlapping) >= 50
    assert min(tissue[p.box.slices].mean() for p in queue) >= (0.99 if fill in (0, 255) else 0.7)
    predicted = predict(volume)
    assert not predicted[[2, 5]].any()
    assert dice(predicted[where] > 127, predict(stack) > 127) > 0.93


def test_blank_blocks_cost_no_inference(stack, monkeypatch):
    volume = np.zeros((5, 1024, 2048), "u1")
    volume[2, :330, :460] = stack[0]
    calls = []
    original = Prepared.graph_inputs
    monkeypatch.setattr(Prepared, "graph_inputs", lambda *a: calls.append(1) or original(*a))
    assert predict(volume, block=512)[2].any()
    assert 1 <= len(calls) <= 2


def test_brightness_that_drifts_between_sections_changes_nothing(stack):
    gain, offset = np.array([[1, 0.6, 1.4, 0.8, 2], [0, 900, -300, 50, 2000]])[..., None, None]
    assert dice(predict(stack * gain + offset) > 127, predict(stack) > 127) > 0.995


def test_hot_pixels_do_not_flatten_a_narrow_range(stack):
    volume = stack.astype("u2") * 4 + 30000
    volume[np.random.default_rng(0).random(volume.shape) < 2e-4] = 65535
    assert dice(predict(volume) > 127, predict(stack) > 127) > 0.97


def test_bright_membranes_are_reported_and_can_be_overridden(stack):
    run = score(255 - stack)
    assert run.record.volumes[0].membranes == "bright"
    assert "are bright" in (run.path / "report.html").read_text()
    assert dice(predict(255 - stack, membranes="dark") > 127, predict(stack) > 127) < 0.5


def test_polarity_is_right_on_real_tissue(real_data):
    for folder in real_data.glob("domains/*/val/raw"):
        volume = open_volume(folder)
        pixels = volume.read(volume.box)
        assert [macs_deploy.info(v)["membranes"] for v in (pixels, 255 - pixels)] == [
            "dark",
            "bright",
        ]


def test_fine_pixels_are_resampled_and_results_keep_their_coordinates(stack):
    fine = stack[:2].repeat(4, 1).repeat(4, 2)
    expected = predict(stack[:2]) > 127
    assert dice(predict(fine, pixel_size=6)[:, 2::4, 2::4] > 127, expected) < 0.9
    assert dice(predict(fine, pixel_size=1.5)[:, 2::4, 2::4] > 127, expected) > 0.95
    run = score(fine, pixel_size=1.5, patch=512)
    assert run.record.volumes[0].resampling == 4
    np.testing.assert_allclose(scores_of(run)[0], scores_of(score(stack[:2]))[0], rtol=1e-3)


@pytest.mark.parametrize("times", [1, 2, 4])
def test_without_a_pixel_size_the_model_chooses_the_scale_and_says_so(times, stack, caplog):
    volume = ndimage.zoom(stack[:2], (1, times, times), order=3)
    with caplog.at_level("INFO", "macs_deploy"):
        assert score(volume).record.volumes[0].resampling == times
    assert (f"binned by {times}" if times > 1 else "as it is") in caplog.text


@pytest.mark.parametrize("lut", ["miniswhite", "palette"])
def test_a_mask_means_its_stored_values(lut, stack):
    mask = np.zeros(stack.shape, "u1")
    mask[..., :200] = 255
    inverting = np.tile(np.arange(256)[::-1] * 257, (3, 1)).astype("u2")
    tifffile.imwrite(
        "m.tif", mask, photometric=lut, colormap=inverting if lut == "palette" else None
    )
    np.testing.assert_array_equal(predict(stack, mask="m.tif"), predict(stack) * (mask > 0))


def test_an_image_smaller_than_a_patch_is_one_patch(stack):
    assert places(score(stack[0, :100, :150], patch=256)) == [(0, 0, 0, 100, 150)]


def test_edges_are_ranked_too(stack):
    run = score(stack[0], k=999, strategy="macs")
    assert max(p.y + p.height for p in run.queue) == 330
    assert max(p.x + p.width for p in run.queue) == 460


def test_each_chunk_is_decoded_about_once(stack):
    volume = np.broadcast_to(
        np.pad(stack[0], [(0, 1718), (0, 1588)], mode="symmetric"), (16, 2048, 2048)
    )
    reads = []

    class Counting:
        shape, dtype = volume.shape, volume.dtype

        def __getitem__(self, index):
            reads.append(
                len(list(Box(*(range(s.start, s.stop) for s in index)).split((16, 64, 64))))
            )
            return volume[index]

    counted = array_volume(Counting(), "counting", "test", str, chunks=(16, 64, 64))
    predict(counted, pixel_size=4, membranes="dark")
    assert (stated := sum(reads)) < 2.1 * 32 * 32  # Reading by section would be 16 times.
    reads.clear()
    predict(counted)
    assert sum(reads) - stated <= 6 * 7 * 7  # Choosing scale and polarity takes six small pieces.


def test_zarr_output_is_valid_ome_zarr_with_a_pyramid(wide):
    save_store("in.zarr", wide, "zarr", [2, 64, 64])
    macs_deploy.predict("in.zarr", "out.zarr", uncertainty="doubt.tif", pixel_size=4, block=512)
    image = ImageAttrs.model_validate(json.loads(Path("out.zarr/.zattrs").read_text())).multiscales[
        0
    ]
    assert [d.coordinateTransformations[0].scale[-1] for d in image.datasets] == [4, 8, 16]
    full = read_zarr("out.zarr")
    assert np.abs(full.astype(int) - predict(wide)).max() <= 1
    assert (
        np.abs(read_zarr("out.zarr", 1) - full.reshape(2, 565, 2, 610, 2).mean((2, 4))).max() <= 0.5
    )
    doubt = tifffile.imread("doubt.tif")
    assert doubt[np.abs(full - 127.5) < 10].min() > 240 > 20 > np.median(doubt[full == 0])
    assert [macs_deploy.info(name)["pixel_size_nm"] for name in ("out.zarr", "doubt.tif")] == [4, 4]
