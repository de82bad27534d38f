"""Each way of saving a volume gives the clean file's queue, or an error that names the cause."""

import gzip
import json
import os
import struct
from pathlib import Path

import h5py
import imagecodecs
import mrcfile
import numpy as np
import pytest
import tifffile
from PIL import Image

import macs_deploy
from helpers import (
    dice,
    places,
    predict,
    save_precomputed,
    save_sections,
    save_store,
    score,
    scores_of,
    served,
)
from macs_core.box import Box
from macs_core.volumes import open_volume, pixel_size_nm
from macs_deploy import MacsError

GREY = {"photometric": "minisblack"}


def tiff(array, name="v.tif", **options):
    tifffile.imwrite(name, array, **options)
    return Path(name)


def appended(v, **options):
    for section in v:
        tifffile.imwrite("v.tif", section, append=True, **options)
    return "v.tif"


def mixed_compression(v):
    for z, section in enumerate(v):
        tifffile.imwrite(
            "v.tif", section, append=True, metadata=None, compression=[None, "zlib"][z % 2]
        )
    return "v.tif"


def pyramid(v):
    with tifffile.TiffWriter("v.ome.tif") as writer:
        writer.write(v, subifds=1, tile=(128, 128), metadata={"axes": "ZYX"}, **GREY)
        writer.write(v[:, ::2, ::2], subfiletype=1, tile=(128, 128), **GREY)
    return "v.ome.tif"


ORDER = np.random.default_rng(0).permutation(256).astype("u1")


def palette(v):
    colours = np.tile(np.argsort(ORDER) * 257, (3, 1)).astype("u2")
    return tiff(ORDER[v], photometric="palette", colormap=colours)


def palette_pngs(v):
    Path("v").mkdir()
    for z, section in enumerate(v):
        image = Image.fromarray(ORDER[section])
        image.putpalette(np.argsort(ORDER).repeat(3).tolist())
        image.save(f"v/{z}.png")
    return "v"


def deep_colour_pngs(v):
    Path("v").mkdir()
    for z, section in enumerate(rgb(v.astype("u2") + 30000)):
        Path(f"v/{z}.png").write_bytes(imagecodecs.png_encode(section))
    return "v"


def littered_folder(v):
    folder = save_sections(Path("v"), v, first=8)
    for name in ("Thumbs.db", "._8.png", ".DS_Store", "notes.txt"):
        (folder / name).write_bytes(b"\0\5\26\7")
    Image.new("L", (9, 9)).save(folder / "overview.png")
    return folder


def hdf5(array, inside="", **options):
    with h5py.File("v.h5", "w") as file:
        file.create_dataset("volumes/raw", data=array, **options)
        file["volumes/labels/neuron_ids"] = np.zeros(array.shape, "u8")
    return "v.h5" + inside


def mrc(array):
    mrcfile.write("v.mrc", array)
    return "v.mrc"


def ome_zarr(v, version=2, inside="", nm=4):
    driver = "zarr" if version == 2 else "zarr3"
    datasets = []
    for level in range(2):
        save_store(f"v.zarr/s{level}", v[None, None, :, :: 1 << level, :: 1 << level], driver)
        scale = [1, 1, 0.04, nm / 1000 * 2**level, nm / 1000 * 2**level]
        datasets.append(
            {"path": f"s{level}", "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        )
    axes = [{"name": "t"}, {"name": "c"}] + [{"name": a, "unit": "micrometer"} for a in "zyx"]
    attributes = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    if version == 2:
        Path("v.zarr/.zattrs").write_text(json.dumps(attributes))
    else:
        group = {"zarr_format": 3, "node_type": "group", "attributes": {"ome": attributes}}
        Path("v.zarr/zarr.json").write_text(json.dumps(group))
    return "v.zarr" + inside


def n5_group(v):
    save_store("v.n5/raw/s0", v.T, "n5")
    save_store("v.n5/raw/s1", v.T[::2, ::2], "n5")
    save_store("v.n5/labels", v.T, "n5")
    Path("v.n5/attributes.json").write_text('{"n5": "2.0.0"}')
    return "v.n5"


def virtual(v):
    layout = h5py.VirtualLayout(v.shape, v.dtype)
    for z, section in enumerate(v):
        with h5py.File(f"s{z}.h5", "w") as file:
            file["data"] = section
        layout[z] = h5py.VirtualSource(f"s{z}.h5", "data", shape=section.shape)
    with h5py.File("v.h5", "w") as file:
        file.create_virtual_dataset("raw", layout)
    return "v.h5"


def linked(v):
    hdf5(v)
    with h5py.File("links.h5", "w") as file:
        file["em"] = h5py.ExternalLink("v.h5", "/volumes/raw")
    return "links.h5"


def substacks(v):
    Path("v").mkdir()
    tiff(v[:2], "v/part-1.tif", **GREY), tiff(v[2:], "v/part-2.tif", **GREY)
    return "v"


def named_with_depths(v):
    Path("v").mkdir()
    for z, section in enumerate(v):
        tiff(section, f"v/slice_{z:05d}_z={z * 0.008:.4f}um.tif")
    return "v"


def unstamped_mrc(v):
    with mrcfile.new("v.mrc", v.astype("i2")) as file:
        file.header.machst = 0
    return "v.mrc"


def gzipped_precomputed(v):
    for chunk in list(Path(save_precomputed(v)).glob("*/*")):
        Path(f"{chunk}.gz").write_bytes(gzip.compress(chunk.read_bytes()))
        chunk.unlink()
    return "v"


class OnlySlices:
    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, index):
        return self._array[index]


def rgb(v, channels=3):
    return np.stack([v, v, v, np.full_like(v, 255)][:channels], -1)


LOSSLESS = {
    "imagej-over-4gb": lambda v: tiff(v, imagej=True, truncate=True, byteorder=">"),
    "imagej-as-channels": lambda v: tiff(v, imagej=True),
    "appended": appended,
    "appended-bare": lambda v: appended(v, metadata=None),
    "mixed-compression": mixed_compression,
    "no-axes": lambda v: tiff(v, metadata=None),
    "rgb": lambda v: tiff(rgb(v), photometric="rgb"),
    "rgba": lambda v: tiff(rgb(v, 4), photometric="rgb", compression="lzw"),
    "rgb-planar": lambda v: tiff(np.stack([v] * 3, 1), photometric="rgb", planarconfig="separate"),
    "palette": palette,
    "zlib-predictor": lambda v: tiff(v, compression="zlib", predictor=True, rowsperstrip=37),
    "tiled-bigtiff": lambda v: tiff(v, tile=(64, 96), bigtiff=True, compression="zstd"),
    "tiled-raw": lambda v: tiff(v, tile=(64, 96)),
    "ome": lambda v: tiff(v, "v.ome.tif", metadata={"axes": "ZYX"}),
    "pyramid": pyramid,
    "miniswhite": lambda v: tiff(255 - v, photometric="miniswhite"),
    "bright-membranes": lambda v: tiff(255 - v),
    "narrow-16-bit": lambda v: tiff(v.astype("u2") * 15 + 30000, byteorder=">"),
    "signed": lambda v: tiff(v.astype("i2") - 300),
    "float": lambda v: tiff(v.astype("f4") / 255),
    "tiny-floats": lambda v: tiff(v.astype("f8") * 1e-30),
    "half-floats": lambda v: tiff(v.astype("f2")),
    "huge-offset": lambda v: tiff(v.astype("i4") + 2**30),
    "folder": littered_folder,
    "folder-with-a-step": lambda v: save_sections(Path("v"), v, "run2_z{:03}.tif", step=3),
    "folder-16-bit": lambda v: save_sections(Path("v"), v.astype("u2") * 15 + 30000),
    "folder-rgba": lambda v: save_sections(Path("v"), rgb(v, 4)),
    "folder-16-bit-rgb": deep_colour_pngs,
    "hdf5-deep-gzip": lambda v: hdf5(v.astype(">u2"), chunks=(4, 128, 128), compression=1),
    "hdf5-shuffled": lambda v: hdf5(v, chunks=(4, 128, 128), compression=1, shuffle=True),
    "precomputed-isotropic": lambda v: save_precomputed(v, resolution=(8, 8, 8)),
    "folder-palette": palette_pngs,
    "hdf5-beside-labels": hdf5,
    "hdf5-named": lambda v: hdf5(v, "/volumes/raw", chunks=(4, 64, 64), compression="gzip"),
    "hdf5-tczyx": lambda v: hdf5(v[None, None]),
    "hdf5-zyxc": lambda v: hdf5(v[..., None]),
    "n5": lambda v: save_store("v.n5", v.T, "n5", [64, 64, 4]),
    "n5-group": n5_group,
    "precomputed": save_precomputed,
    "zarr2": lambda v: save_store("v.zarr", v, "zarr", [64, 64, 64]),
    "zarr3": lambda v: save_store("v.zarr", v, chunks=[2, 128, 128]),
    "zarr3-xyz": lambda v: save_store("v.zarr", v.T, metadata={"dimension_names": list("xyz")}),
    "ome-zarr-0.4": ome_zarr,
    "ome-zarr-0.5": lambda v: ome_zarr(v, 3),
    "mrc-unsigned-bytes": lambda v: mrc(v.view("i1")),
    "mrc-signed-bytes": lambda v: mrc((v.astype("i2") - 128).astype("i1")),
    "mrc-float": lambda v: mrc(v.astype("f4")),
    "mrc-unstamped": unstamped_mrc,
    "hdf5-virtual": virtual,
    "hdf5-linked": linked,
    "folder-of-substacks": substacks,
    "folder-with-depths": named_with_depths,
    "precomputed-gzipped": gzipped_precomputed,
    "latin-1-name": lambda v: tiff(v, os.fsdecode(b"5\xb5m.tif")),
    "array": lambda v: v,
    "array-like": OnlySlices,
}


@pytest.fixture(scope="module")
def clean(stack_file, tmp_path_factory):
    return macs_deploy.score(stack_file, out=tmp_path_factory.mktemp("clean"), k=6, patch=128)


@pytest.mark.parametrize("form", LOSSLESS)
def test_lossless_forms_give_the_clean_queue(form, stack, clean):
    run = score(LOSSLESS[form](stack))
    assert places(run) == places(clean)
    np.testing.assert_allclose(scores_of(run)[0], scores_of(clean)[0], rtol=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("sections", [1, 3, 4])
def test_a_few_sections_are_not_colours(stack, sections):
    options = {"photometric": "rgb", "planarconfig": "separate"} if sections > 1 else {}
    volume = open_volume(tiff(stack[:sections].squeeze(), **options))
    np.testing.assert_array_equal(volume.read(volume.box), stack[:sections])


@pytest.mark.parametrize("form", ["zarr2", "hdf5-deep-gzip", "tiled-bigtiff", "n5"])
def test_a_large_read_is_put_together_from_bands(form, stack, monkeypatch):
    monkeypatch.setattr("macs_core.volumes.volume.BAND_BYTES", 1)
    box = Box.at((1, 30, 70), (4, 290, 333))
    np.testing.assert_array_equal(open_volume(LOSSLESS[form](stack)).read(box), stack[box.slices])


def test_miniswhite_reads_as_a_viewer_shows_it(stack):
    volume = open_volume(LOSSLESS["miniswhite"](stack))
    np.testing.assert_array_equal(volume.read(volume.box), stack)


def test_jpeg_compressed_tiff_is_close(stack):
    volume = open_volume(tiff(stack, compression="jpeg", tile=(128, 128)))
    assert np.abs(volume.read(volume.box).astype(int) - stack).mean() < 4


def test_precomputed_keeps_its_offset_and_reads_absent_chunks_as_blank(stack):
    save_precomputed(stack)
    next(Path("v").glob("*/100-164_20-84_7-11")).unlink()
    volume = open_volume("precomputed://v")
    assert volume.offset == (7, 20, 100)
    assert not volume.read(Box.of((4, 64, 64))).any()
    np.testing.assert_array_equal(volume.read(volume.box)[4], stack[4])


@pytest.mark.parametrize("absent", [404, 403])
@pytest.mark.parametrize(
    "form", ["ome-zarr-0.4", "zarr3", "n5", "precomputed", "precomputed-gzipped"]
)
def test_stores_open_over_http(form, absent, stack, clean):
    path = LOSSLESS[form](stack)
    with served(absent) as address:
        run = score(f"{address}/{path}")
        with pytest.raises(MacsError, match="is no array" if absent == 404 else "denies access"):
            open_volume(f"{address}/absent")
    assert places(run) == places(clean)


def test_a_chunk_that_a_bucket_forbids_because_it_is_absent_is_blank(stack):
    Path(save_store("v.zarr", stack, "zarr", [1, 128, 128]), "2.1.1").unlink()
    expected = stack.copy()
    expected[2, 128:256, 128:256] = 0
    with served(403) as address:
        volume = open_volume(f"{address}/v.zarr")
        np.testing.assert_array_equal(volume.read(volume.box), expected)


def test_a_linked_dataset_is_recorded_under_a_name_that_opens_it(stack):
    assert score(linked(stack)).record.volume == str(Path("links.h5/em").resolve())


def test_nan_is_padding(stack):
    padded = np.pad(stack.astype("f4"), ((0, 0), (0, 0), (0, 116)), constant_values=np.nan)
    padded[3, 20, 30] = np.inf
    found = predict(padded)
    assert not found[..., 480:].any()
    assert dice(found[..., :460] > 127, predict(stack) > 127) > 0.97


def n5_level(v, level, own, group):
    save_store(f"v.n5/{level}", v.T, "n5", metadata=own)
    Path("v.n5/attributes.json").write_text(json.dumps(group))
    return f"v.n5/{level}"


def with_tag(v, code, text):
    return tiff(v[0], metadata=None, extratags=[(code, "s", 0, text, True)])


FINEST = {"pixelResolution": {"dimensions": [2, 2, 50], "unit": "nm"}}
COSEM = {"transform": {"axes": list("zyx"), "scale": [6, 5, 5], "units": ["nm"] * 3}}
ZEISS = b"0\r\nAP_PIXEL_SIZE\r\nPixel Size = 20 nm\r\n"
ZEISS += b"AP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 5 nm\r\n"


def test_imagej_may_have_another_unit_for_z(stack):
    metadata = {"unit": "nm", "zunit": "um", "spacing": 0.04, "axes": "ZYX"}
    path = tiff(stack, imagej=True, resolution=(0.25, 0.25), metadata=metadata)
    assert open_volume(path).spacing_nm == (40, 4, 4)


def cremi_style(v):
    with h5py.File("v.h5", "w") as file:
        file.create_dataset("raw", data=v).attrs["resolution"] = [40.0, 5.0, 5.0]
    return "v.h5"


@pytest.mark.parametrize(
    ("save", "expected"),
    [
        (lambda v: tiff(v, imagej=True, resolution=(200, 200), metadata={"unit": "micron"}), 5),
        (lambda v: tiff(v, resolution=(2e6, 2e6), resolutionunit="centimeter"), 5),
        (lambda v: tiff(v, "v.ome.tif", metadata={"axes": "ZYX", "PhysicalSizeX": 0.005}), 5),
        (lambda v: tiff(v, resolution=(72, 72), resolutionunit="inch"), None),
        (lambda v: ome_zarr(v, nm=5), 5),
        (lambda v: ome_zarr(v, 3, "/s1", nm=5), 10),
        (lambda v: save_precomputed(v, resolution=(5, 5, 30)), 5),
        (lambda v: save_precomputed(v, resolution=(1, 1, 1)), None),
        (lambda v: save_store("v.n5", v.T, "n5", metadata={"resolution": [5, 5, 40]}), 5),
        (lambda v: mrcfile.write("v.mrc", v.astype("i2"), voxel_size=50) or "v.mrc", 5),
        (cremi_style, 5),
        (lambda v: n5_level(v, "s2", FINEST | {"downsamplingFactors": [4, 4, 1]}, {}), 8),
        (lambda v: n5_level(v, "s1", {}, FINEST | {"scales": [[1, 1, 1], [2, 2, 1]]}), 4),
        (lambda v: n5_level(v, "s0", {}, {"resolution": [5, 5, 40]}), 5),
        (lambda v: n5_level(v, "s0", COSEM, {}), 5),
        (lambda v: with_tag(v, 34682, b"[Scan]\r\nPixelWidth=5e-009\r\nPixelHeight=5e-009\r\n"), 5),
        (lambda v: with_tag(v, 34118, ZEISS), 5),
        (lambda v: with_tag(v, 51023, b"<Fibics><Scan><Ux>0.005</Ux></Scan></Fibics>"), 5),
    ],
)
def test_pixel_size_comes_from_metadata(save, expected, stack):
    assert pixel_size_nm(open_volume(save(stack))) == expected


def cut(path, share=0.5):
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[: int(len(data) * share)])
    return path


def scramble(path, name=None):
    data = bytearray(Path(path).read_bytes())
    middle = len(data) // 2
    data[middle : middle + 400] = bytes(400)
    Path(path).write_bytes(data)
    return name or path


def absurd_tiff(v):
    with tifffile.TiffFile(tiff(v[0], metadata=None), mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(2_000_000_000, dtype="I")
    return "v.tif"


def absurd_mrc(v):
    with Path(mrc(v.astype("i2"))).open("r+b") as file:
        file.write(struct.pack("<3i", 10**9, 10**9, 10**9))
    return "v.mrc"


def absurd_zarr(v):
    header = Path(save_store("v.zarr", v, "zarr"), ".zarray")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"shape": [10**9] * 3}))
    return "v.zarr"


def with_a_copy(v):
    Path("v").mkdir()
    for name, section in zip(["a", "b", "c", "c (1)"], v, strict=False):
        Image.fromarray(section).save(f"v/{name}.png")
    return "v"


def without_a_virtual_source(v):
    virtual(v)
    Path("s2.h5").unlink()
    return "v.h5"


def with_gap(v):
    (save_sections(Path("v"), v) / "3.png").unlink()
    return "v"


def two_volumes(v):
    with h5py.File("v.h5", "w") as file:
        file["raw"] = file["aligned"] = v
    return "v.h5"


def tiles(v):
    save_sections(Path("v"), v, "z{}_tile1.png")
    return save_sections(Path("v"), v, "z{}_tile2.png")


def junk(name, content=b"this is not an image"):
    Path(name).write_bytes(content)
    return name


BROKEN = {
    "missing": (lambda v: "absent.tif", "does not exist"),
    "empty-file": (lambda v: junk("v.tif", b""), "empty"),
    "empty-folder": (lambda v: Path("v").mkdir() or "v", "no images"),
    "not-a-tiff": (lambda v: junk("v.tif"), "not a TIFF"),
    "not-hdf5": (lambda v: junk("v.h5"), "Cannot read"),
    "unknown-kind": (lambda v: junk("v.docx"), "not a kind of file"),
    "half-imagej": (lambda v: cut(tiff(v, imagej=True, truncate=True)), "truncated"),
    "half-shaped": (lambda v: cut(tiff(v, truncate=True)), "truncated"),
    "half-tiff": (lambda v: cut(tiff(v)), "truncated"),
    "half-appended": (lambda v: cut(appended(v, metadata=None)), "truncated"),
    "last-strip-short": (lambda v: cut(tiff(v, compression="zlib"), 0.99), "truncated"),
    "half-hdf5": (lambda v: cut(hdf5(v)), "truncated"),
    "half-mrc": (lambda v: cut(mrc(v.astype("i2"))), "truncated"),
    "half-png": (lambda v: cut(save_sections(Path("v"), v) / "2.png").parent, "2.png.*truncated"),
    "corrupt-strip": (lambda v: scramble(tiff(v, compression="zlib")), "Cannot read"),
    "corrupt-chunk": (
        lambda v: cut(Path(save_store("v.zarr", v, "zarr"), "0.0.0")).parent,
        "Cannot read",
    ),
    "absurd-tiff": (absurd_tiff, "damaged|truncated"),
    "absurd-mrc": (absurd_mrc, "damaged"),
    "absurd-zarr": (absurd_zarr, "limit"),
    "all-nan": (lambda v: tiff(v * np.float32("nan")), "no tissue"),
    "a-second-copy": (with_a_copy, r"c \(1\).png is named like a copy"),
    "lost-virtual-source": (without_a_virtual_source, "s2.h5, which is missing"),
    "colour": (lambda v: tiff(np.stack([v, v, 255 - v], -1)), "colour"),
    "two-channels": (lambda v: tiff(np.stack([v, v // 2], 1), imagej=True), "more than one stack"),
    "complex": (lambda v: v.astype("c8"), "not grey levels"),
    "one-axis": (lambda v: v.ravel(), "no images"),
    "gap": (with_gap, "gap between 2.png and 4.png"),
    "tiles": (tiles, "tiles"),
    "unequal-sections": (lambda v: save_sections(Path("v"), [v[0], v[1, :99]]), "must be alike"),
    "two-volumes": (two_volumes, "2 volumes: aligned, raw"),
    "wrong-dataset": (lambda v: hdf5(v, "/rav"), "It holds.*volumes/raw"),
    "blank": (np.zeros_like, "no tissue"),
    "noise": (lambda v: np.random.default_rng(0).normal(size=v.shape), "no tissue"),
    "oblong-pixels": (lambda v: save_precomputed(v, resolution=(4, 40, 4)), "not square"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_bad_input_names_the_cause_and_leaves_nothing(fault, stack):
    make, message = BROKEN[fault]
    volume = make(stack)
    with pytest.raises(MacsError, match=message):
        macs_deploy.score(volume, out="run")
    assert not list(Path().glob("run*"))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("isbi-stack.tif", (15, 512, 512), "uint8"),
        ("cremi-labels-int32.tif", (1, 256, 256), "int32"),
        ("ilastik-channel-axis.h5", (50, 60, 55), "uint8"),
        ("EMD-3197.map", (20, 20, 20), "float32"),
    ],
)
def test_files_written_by_other_tools(name, shape, dtype, real_data):
    path = real_data / "files" / name
    facts = macs_deploy.info(path)
    assert (facts["shape"], facts["dtype"]) == (shape, dtype)
    read = {".tif": tifffile.imread, ".map": mrcfile.read, ".h5": lambda p: h5py.File(p)["data"][:]}
    volume = open_volume(path)
    np.testing.assert_array_equal(volume.read(volume.box), read[path.suffix](path).reshape(shape))
