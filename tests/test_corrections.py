"""Whatever an annotator saves, unpainted is never read as "not membrane"."""

import shutil

import numpy as np
import pytest
import tifffile
from macs_deploy.api.corrections import gather
from macs_training.corrections import decode_correction
from PIL import Image

from helpers import score
from macs_deploy import MacsError
from macs_deploy.core.intensity import Levels, normalise


@pytest.fixture
def truth(tissue):
    return tissue[1][0, :256, :256] == 0


def decode(values, truth, on_canvas=False):
    return decode_correction(np.asarray(values), np.roll(truth, 2, 0), "x", on_canvas=on_canvas)


@pytest.mark.parametrize("on_canvas", [False, True])
@pytest.mark.parametrize(
    "encode", [lambda m: m * 255, lambda m: ~m * 255, lambda m: m * 1, lambda m: 2 - m]
)
def test_a_finished_patch(encode, on_canvas, truth):
    np.testing.assert_array_equal(decode(encode(truth), truth, on_canvas), truth * 255)


@pytest.mark.parametrize(
    ("paint", "blank", "on_canvas"),
    [
        (lambda m: m * 255, 128, False),
        (lambda m: 2 - m, 0, True),
        (lambda m: m * 1, 0, False),
        (lambda m: m * 255, 0, True),
    ],
)
def test_a_half_painted_patch(paint, blank, on_canvas, truth):
    values = paint(truth)
    values[128:] = blank
    label = decode(values, truth, on_canvas)
    np.testing.assert_array_equal(label[:128] == 255, truth[:128])
    assert (label[:100] == 0).mean() > 0.3
    assert (label[128:] == 128).all()


def test_painted_neurons(tissue, truth):
    ids = tissue[1][0, :256, :256].copy()
    ids[128:] = 0
    label = decode(ids, truth)
    assert (label[129:] == 128).all()
    assert ((label[:110] == 255) == truth[:110]).mean() > 0.95


def test_nothing_painted_and_an_image_saved_by_mistake(stack, truth):
    assert (decode(0 * truth, truth) == 128).all()
    with pytest.raises(MacsError, match="an image and not a mask"):
        decode(stack[0, :256, :256], truth)


def test_labels_are_gathered_from_files_and_volumes_but_not_for_rejected_patches(tissue):
    volume, ids = tissue
    run, canvas = score(volume, k=5), np.zeros(volume.shape, "u1")
    masks = [ids[patch.box.slices][0] == 0 for patch in run.queue]
    Image.fromarray(masks[0]).save(run.path / "labels/0001.png")
    for i in (1, 2):
        canvas[run.queue[i].box.slices] = 2 - masks[i]
    shutil.move(run.path / "patches/0003.tif", run.path / "rejected")
    corrections = gather([run], [canvas])
    assert [c.patch.rank for c in corrections] == [1, 2]
    for correction, mask in zip(corrections, masks, strict=False):
        example = correction.example(1)
        np.testing.assert_array_equal(example.target[example.judged > 0], 255 * mask.ravel())
        seen = normalise(volume[correction.patch.box.slices][0], Levels(*correction.patch.levels))
        np.testing.assert_array_equal(example.grey[example.judged > 0], seen.ravel())
    height, width = masks[0].shape
    assert corrections[0].example(2).grey.shape == (height // 2 + 64, width // 2 + 64)


@pytest.mark.parametrize(
    ("name", "side", "message"),
    [
        ("0001.tif", 100, r"0001\.tif has the shape"),
        ("0099.tif", 128, r"0099\.tif belongs to no patch"),
        ("0001 copy.tif", 128, "belongs to no patch"),
    ],
)
def test_a_stray_label_is_named(name, side, message, stack):
    run = score(stack)
    tifffile.imwrite(run.path / "labels" / name, np.eye(side, dtype="u1"))
    with pytest.raises(MacsError, match=message):
        gather([run], [])
