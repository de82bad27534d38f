"""Every Zarr that zarr-python writes opens."""

import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs
from zarr.codecs import numcodecs as wrapped

from helpers import served
from macs_core.box import Box
from macs_core.volumes import open_volume
from macs_deploy import MacsError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COMPRESSORS = ["Blosc", "BZ2", "GZip", "LZ4", "LZMA", "Zlib", "Zstd"]
CHECKSUMS = ["Adler32", "CRC32", "CRC32C", "Fletcher32", "JenkinsLookup3"]
FILTERS = {
    "Delta": {"dtype": "<u2"},
    "FixedScaleOffset": {"offset": 0, "scale": 1, "dtype": "<u2", "astype": "u1"},
    "AsType": {"encode_dtype": "u1", "decode_dtype": "<u2"},
}


def v2(**options):
    return lambda: {"zarr_format": 2} | options


FORMS = {
    "v2": v2(),
    "v2 plain": v2(compressors=None),
    "v2 in Fortran order": v2(order="F"),
    "v2 nested": v2(chunk_key_encoding={"name": "v2", "separator": "/"}),
    "v2 big-endian": v2(dtype=">u2"),
    "v2 without a fill value": v2(fill_value=None),
    "v2 zstd with a checksum": v2(compressors=numcodecs.Zstd(checksum=True)),
    "v2 shuffled": v2(filters=[numcodecs.Shuffle(2)]),
    "v2 quantised": v2(dtype="f4", filters=[numcodecs.Quantize(2, "f4"), numcodecs.BitRound(12)]),
    **{f"v2 {n}": v2(compressors=getattr(numcodecs, n)()) for n in COMPRESSORS},
    **{f"v2 {n}": v2(filters=[getattr(numcodecs, n)()]) for n in CHECKSUMS},
    **{f"v2 {n}": v2(filters=[getattr(numcodecs, n)(**o)]) for n, o in FILTERS.items()},
    "v3": dict,
    "v3 with v2 keys": lambda: {"chunk_key_encoding": {"name": "v2"}},
    "v3 transposed": lambda: {"filters": [codecs.TransposeCodec(order=(2, 0, 1))]},
    "v3 two codecs": lambda: {"compressors": [codecs.BloscCodec(), codecs.Crc32cCodec()]},
    "v3 sharded": lambda: {"shards": (4, 64, 96), "compressors": codecs.GzipCodec()},
    "v3 sharded lz4": lambda: {"shards": (4, 64, 96), "compressors": wrapped.LZ4()},
    **{
        f"v3 {n}": lambda n=n: {"compressors": getattr(wrapped, n)()}
        for n in COMPRESSORS + CHECKSUMS
    },
    **{f"v3 {n}": lambda n=n: {"filters": [getattr(wrapped, n)(**FILTERS[n])]} for n in FILTERS},
}


def write(form, stack):
    pixels = stack[:, :100, :130].copy()
    pixels[:2, :32, :48] = 0  # zarr-python leaves this chunk out.
    options = {"shape": pixels.shape, "dtype": "u2", "chunks": (2, 32, 48)} | FORMS[form]()
    zarr.create_array("v.zarr", **options)[:] = pixels
    return pixels


def assert_reads(address, pixels):
    volume = open_volume(address)
    for box in volume.box, Box.at((1, 30, 47), (3, 40, 50)):
        np.testing.assert_array_equal(volume.read(box), pixels[box.slices])


@pytest.mark.parametrize("form", FORMS)
def test_on_disk(form, stack):
    assert_reads("v.zarr", write(form, stack))


@pytest.mark.parametrize("form", ["v2", "v2 LZ4", "v3 sharded lz4"])
def test_in_a_zip_and_on_a_server(form, stack):
    pixels = write(form, stack)
    assert_reads(shutil.make_archive("v.zarr", "zip", "v.zarr"), pixels)
    if "sharded" not in form:  # Shards need a server that takes ranges of bytes.
        with served() as address:
            assert_reads(f"{address}/v.zarr", pixels)


def test_a_pickled_array_is_never_loaded(stack):
    zarr.create_array("v.zarr", data=stack, zarr_format=2, compressors=numcodecs.Pickle())
    with pytest.raises(MacsError, match="would run code"):
        open_volume("v.zarr")
