"""TIFF: plain, Big, ImageJ, OME, tiled, compressed and pyramidal."""

import math
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from macs_core.box import Box, ceil_div
from macs_core.errors import require
from macs_core.types import Array, Triple
from macs_core.volumes.tiff_spacing import tiff_spacing
from macs_core.volumes.volume import Volume, by_section, from_chunks, identify_files, read_raw

Plane = Callable[[Box], Array]
"""Reads a box of one image as (y, x, samples)."""


def open_tiff(path: Path, stored: bool) -> Volume:
    with TiffFile(path) as tiff:
        _require_whole(tiff, path)
        stacks = _stacks(tiff, path)
        page = stacks[0].keyframe
        files = {path}
        images = [image for series in stacks for image in _images(series, path, files)]
        notes = [f"{len(stacks)} series are read as one stack."] if len(stacks) > 1 else []
        spacing, kind = tiff_spacing(tiff, page), stacks[0].kind
        shown, note = (_unchanged, []) if stored else _appearance(page)

    planes = [plane for image in images for plane in image]
    channels = len(images[0])
    whole = Box.of((1, page.imagelength, page.imagewidth))
    if channels > 1 and len(images) == 1 and kind == "shaped":
        # tifffile tags any stack of three or four sections as planar colour.
        probe = whole & Box.at((0, page.imagelength // 2, 0), (1, 64, page.imagewidth))
        if not np.array_equal(planes[0](probe), planes[1](probe)):
            notes.append(f"{channels} planes tagged as colour are read as {channels} sections.")
            channels = 1

    def read(z: int, box: Box) -> Array:
        parts = [plane(box) for plane in planes[z * channels : (z + 1) * channels]]
        data = parts[0] if channels == 1 else np.concatenate(parts, axis=-1)
        return shown(data[..., 0] if data.shape[-1] == 1 else data)

    packed = "" if page.compression == 1 else f", {tifffile.COMPRESSION(page.compression).name}"
    return Volume(
        str(path),
        f"TIFF ({kind}{packed})",
        (len(planes) // channels, *whole.shape[1:]),
        shown(np.zeros(1, page.dtype)).dtype,
        (1, 1, 1) if page.is_final else (1, *_segment_shape(page)),
        by_section(read),
        lambda: identify_files(files),
        spacing,
        notes=notes + note,
    )


def _truncated(path: Path) -> str:
    return f"{path} is truncated: it ends before the data that its header promises. Copy it again."


def _require_whole(tiff: TiffFile, path: Path) -> None:
    """tifffile only logs these faults, and goes on with the sections that it has."""
    require(len(tiff.pages), _truncated(path))
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    last = tiff.filehandle.read(tiff.tiff.offsetsize)
    require(last == struct.pack(tiff.tiff.offsetformat, 0), _truncated(path))
    promised = (tiff.imagej_metadata or {}).get("images", 1)
    if promised > len(tiff.pages):
        first = tiff.pages.first
        require(
            first.dataoffsets[0] + promised * first.nbytes <= path.stat().st_size, _truncated(path)
        )


def _stacks(tiff: TiffFile, path: Path) -> list[TiffPageSeries]:
    stacks = [s for s in tiff.series if not s.keyframe.is_reduced] or list(tiff.series)
    require(
        len(stacks) == 1 or not tiff.is_ome,
        f"{path} holds {len(stacks)} separate OME images. Save the one to use by itself.",
    )
    forms = {(s.keyframe.shape, str(s.dtype)) for s in stacks}
    require(
        len(forms) == 1,
        f"{path} holds images of different sizes or types: {sorted(forms)[:3]}. "
        "Save the sections of one stack by themselves.",
    )
    for series in stacks:
        long = {
            a: n for a, n in zip(series.axes, series.shape, strict=True) if a not in "YXS" and n > 1
        }
        require(
            len(long) <= 1 and series.keyframe.imagedepth == 1,
            f"{path} has the axes {series.axes} with lengths {series.shape}, which is more than "
            "one stack of grey sections. Save the channel or time point with the EM by itself.",
        )
    # Pages that differ only in compression or strips land in separate series, out of order.
    if len(stacks) > 1 and stacks[0].kind == "generic":
        pages = [tiff.pages.get(p.index).aspage() for s in stacks for p in s if p is not None]
        return [
            TiffPageSeries([page], parent=tiff, kind="generic")
            for page in sorted(pages, key=lambda p: p.index)
        ]
    return stacks


def _images(series: TiffPageSeries, path: Path, files: set[Path]) -> list[list[Plane]]:
    """For each image, its separately stored colour planes. Adds the files used to `files`."""
    key = series.keyframe
    separate = key.shaped[0]
    count = math.prod(series.shape) // math.prod(key.shape)
    if series.dataoffset is not None and not series.is_multifile:
        require(series.dataoffset + count * key.nbytes <= path.stat().st_size, _truncated(path))
        starts = range(series.dataoffset, series.dataoffset + count * key.nbytes, key.nbytes)
        return [[_raw(path, key, start, i) for i in range(separate)] for start in starts]

    images: list[list[Plane]] = []
    require(len(series) == count, _truncated(path))
    for page in series:
        require(
            page is not None, f"{path} lists section {len(images)}, whose page or file is missing."
        )
        assert page is not None and page.keyframe is not None
        file, key = Path(page.parent.filehandle.path), page.keyframe
        files.add(file)
        offsets, sizes = np.array(page.dataoffsets), np.array(page.databytecounts)
        require((offsets + sizes).max() <= page.parent.filehandle.size, _truncated(file))
        rows, columns = _segment_shape(key)
        segments = separate * ceil_div(key.imagelength, rows) * ceil_div(key.imagewidth, columns)
        whole = len(offsets) >= segments and (not key.is_final or sizes.sum() >= key.nbytes)
        require(whole, f"{file} has less data than its shape of {key.shape} needs. It is damaged.")
        if key.is_final and np.array_equal(offsets[1:], (offsets + sizes)[:-1]):
            images.append([_raw(file, key, int(offsets[0]), i) for i in range(separate)])
        else:
            parts = zip(np.split(offsets, separate), np.split(sizes, separate), strict=True)
            images.append([_segmented(file, key, *part) for part in parts])
    return images


def _raw(path: Path, page: TiffPage, start: int, plane: int) -> Plane:
    dtype = np.dtype(page.dtype).newbyteorder(page.parent.byteorder)
    offset = start + plane * page.nbytes // page.shaped[0]
    return lambda box: read_raw(path, offset, dtype, page.shaped[2:], box)


def _segment_shape(page: TiffPage) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip or page.imagelength, page.imagelength), page.imagewidth


def _segmented(path: Path, page: TiffPage, offsets: Array, sizes: Array) -> Plane:
    """Decodes only the strips or tiles that a box touches."""
    rows, columns = _segment_shape(page)
    across, decode = ceil_div(page.imagewidth, columns), page.decode

    def segment(start: Triple) -> Array:
        index = start[1] // rows * across + start[2] // columns
        with path.open("rb") as file:
            file.seek(offsets[index])
            data = file.read(sizes[index]) or None  # A sparse file leaves blank tiles out.
        pixels, _, shape = decode(
            data, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader
        )
        return np.zeros(shape, page.dtype) if pixels is None else pixels

    fetch = from_chunks((1, rows, columns), segment)
    return lambda box: fetch(box.section(0))[0]


def _appearance(page: TiffPage) -> tuple[Callable[[Array], Array], list[str]]:
    """From stored values to what a viewer shows."""
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        table = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        if (table == table[:, :1]).all():
            table = table[:, 0]
        return lambda data: table[data.astype(np.uint16)], ["Its palette is applied."]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        note = ["It stores white as zero, so its values are inverted."]
        if np.dtype(page.dtype).kind == "u":
            return lambda data: (1 << page.bitspersample) - 1 - data, note
        return lambda data: -data if data.dtype.kind == "f" else ~data, note
    return _unchanged, []


def _unchanged(data: Array) -> Array:
    return data
