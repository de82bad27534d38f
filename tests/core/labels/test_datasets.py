"""Labelled data as users have it."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from helpers import dice, save_dataset, save_sections
from macs_core.labels.datasets import load_dataset, load_train_and_val
from macs_core.labels.encoding import membranes_from_ids
from macs_deploy import MacsError

ENCODINGS = {
    "0/255": lambda m: m * np.uint8(255),
    "black membranes": lambda m: ~m * np.uint8(255),
    "0/1": lambda m: m.astype("u1"),
    "1/0": lambda m: (~m).astype("u1"),
    "1/2": lambda m: m.astype("u1") + 1,
    "boolean": lambda m: m,
    "16 bits": lambda m: m * np.uint16(65535),
    "grey as rgb": lambda m: m[..., None] * np.full(3, 255, "u1"),
    "red on black": lambda m: m[..., None] * np.array([255, 0, 0], "u1"),
}


def loaded(path="d", **options):
    return np.stack([section.label for section in load_dataset(path, "test", **options).sections])


@pytest.fixture
def masks(tissue):
    return tissue[1] == 0


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("form", ["folders", "stacks"])
def test_masks_of_any_encoding_and_polarity(encoding, form, stack, masks):
    encoded = ENCODINGS[encoding](masks)
    if form == "folders":
        save_dataset(Path("d"), stack, encoded, "labels")
    else:
        Path("d").mkdir()
        tifffile.imwrite("d/raw.tif", stack)
        tifffile.imwrite("d/labels.tif", encoded)
    np.testing.assert_array_equal(loaded(), masks * 255)


def test_bright_membranes_in_the_images(stack, masks):
    save_dataset(Path("d"), 255 - stack, masks)
    np.testing.assert_array_equal(loaded(), masks * 255)


def test_a_mask_with_soft_edges_is_not_taken_for_ids(stack, masks):
    soft = ndimage.gaussian_filter(masks * 255.0, (0, 0.7, 0.7)).round().astype("u1")
    save_dataset(Path("d"), stack, soft)
    assert dice(loaded() > 0, masks) > 0.97


def test_partly_painted_labels_stay_unjudged(stack, masks):
    labels = masks * np.uint8(255)
    labels[:, 100:] = 128
    save_dataset(Path("d"), stack, labels)
    np.testing.assert_array_equal(loaded(), labels)


@pytest.mark.parametrize(("dtype", "base"), [("u2", 0), ("i4", 10**9), ("u8", 2**63)])
def test_neuron_ids(dtype, base, tissue, masks):
    volume, ids = tissue
    touching = np.stack(
        [s[tuple(ndimage.distance_transform_edt(s == 0, None, False, True))] for s in ids]
    )
    Path("d").mkdir()
    for name, array in {
        "raw": volume,
        "labels": touching.astype(dtype) + np.array(base, dtype),
    }.items():
        with h5py.File(f"d/{name}.h5", "w") as file:
            file["data"] = array
    assert dice(loaded(pixel_size=4) > 0, masks) > 0.85


def test_a_dark_thin_cell_among_neuron_ids_is_not_the_membrane(tissue, masks):
    """Glia can look just like membranes."""
    volume, ids = tissue
    touching = np.stack(
        [s[tuple(ndimage.distance_transform_edt(s == 0, None, False, True))] for s in ids]
    )
    touching[:, :170][masks[:, :170]] = 9999
    save_dataset(Path("d"), volume, touching.astype("u2"), "labels")
    assert dice(loaded(pixel_size=4)[:, 170:] > 0, masks[:, 170:]) > 0.85


def test_one_value_among_neuron_ids_may_be_the_membrane(tissue, masks):
    save_dataset(Path("d"), tissue[0], np.where(masks, 9999, tissue[1]).astype("u2"), "labels")
    np.testing.assert_array_equal(loaded(), masks * 255)


def test_the_band_between_ids_has_the_width_asked_for():
    ids = np.repeat([[5] * 10 + [9] * 10], 4, axis=0)
    assert np.flatnonzero(membranes_from_ids(ids, 6)[0]).tolist() == list(range(7, 13))


def test_images_pair_by_number_and_may_differ_in_size(stack, masks):
    save_sections(Path("d/images"), [stack[0], stack[1, :200]], "em_{:03}.tif", first=9)
    save_sections(Path("d/masks"), [masks[0], masks[1, :200]], "mask{}.png", first=9)
    np.testing.assert_array_equal(load_dataset("d", "test").sections[1].label, masks[1, :200] * 255)


@pytest.mark.parametrize("count", [1, 5])
def test_without_splits_the_end_is_held_out(count, stack, masks):
    save_dataset(Path("d"), stack[:count], masks[:count])
    train, val = load_train_and_val("d", None, "auto", None)
    together = np.concatenate([section.label for section in train.sections + val])
    assert len(val) == 1
    np.testing.assert_array_equal(together, np.concatenate(masks[:count]) * 255)


def test_faults_are_named(stack, masks):
    save_dataset(Path("d"), stack, masks)
    Image.fromarray(masks[1, :50]).save("d/membranes/2.png")
    with pytest.raises(MacsError, match=r"2\.png has the shape"):
        loaded()
    Path("d/membranes/2.png").unlink()
    with pytest.raises(MacsError, match=r"2\.png has no partner"):
        loaded()
    with pytest.raises(MacsError, match="nothing is marked"):
        loaded(save_dataset(Path("blank"), stack, masks * False))
    with pytest.raises(MacsError, match="unclear which value"):
        loaded(save_dataset(Path("odd"), 255 - stack, masks), membranes="dark")
