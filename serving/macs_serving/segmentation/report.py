"""report.html of `segment`: a few sections with their segments, and how large those are."""

import numpy as np
from PIL import Image

from macs_core.box import Box
from macs_core.preprocessing.intensity import standardise
from macs_core.preprocessing.survey import without_nan
from macs_core.preprocessing.target import Target
from macs_core.volumes import Volume
from macs_serving.outputs.pages import coloured, data_address, render
from macs_serving.segmentation.fragments import Method
from macs_serving.segmentation.layout import DESCRIPTIONS
from macs_serving.segmentation.maps import as_bytes, full_scale
from macs_serving.segmentation.numbering import Census

SECTIONS = 4
SIDE_PX = 512


def segments_report(
    target: Target,
    membranes: Volume,
    segments: Volume,
    census: Census,
    method: Method,
    threshold: float,
) -> bytes:
    extent, full = target.extent, full_scale(membranes, target.extent)
    # The pictures are centred on the largest segment, which cannot lie in padding.
    middle = census.largest[0, 2:5] + census.largest[0, 5:] // 2 if census.count else extent.start
    z, y, x = (
        axis[max(0, min(int(at) - axis.start - SIDE_PX // 2, len(axis) - SIDE_PX)) :][:SIDE_PX]
        for axis, at in zip(extent.axes, middle, strict=True)
    )

    def picture(title: str, box: Box, axis: int, stretch: float = 1) -> dict[str, object]:
        raw, p, ids = (v.read(box).squeeze(axis) for v in (target.volume, membranes, segments))
        grey = standardise(without_nan(raw))
        images = Image.fromarray(grey), Image.fromarray(as_bytes(p, full)), coloured(grey, ids)
        addresses = [data_address(image, "JPEG", quality=85) for image in images]
        return {"title": title, "images": addresses, "ratio": grey.shape[1] / len(grey) / stretch}

    picks = np.unique(np.linspace(0, len(extent.z) - 1, SECTIONS).astype(int)).tolist()
    pictures = [
        picture(f"Section {extent.z[i]}", Box(extent.z, y, x).section(extent.z[i]), 0)
        for i in picks
    ]
    if method != "2d":
        row, sizes = y[len(y) // 2], (target.volume.spacing_nm[0], target.pixel_size_nm)
        stretch = sizes[0] / sizes[1] if sizes[0] and sizes[1] else 1 if method == "cubic" else 5
        side = Box(z[: max(2, round(SIDE_PX / stretch))], range(row, row + 1), x)
        pictures.append(picture(f"From the side, at y = {row}", side, 1, stretch))
    return render(
        "segments.html",
        target=target,
        census=census,
        shares=np.trim_zeros(census.by_size / (census.voxels or 1), "b"),
        how=DESCRIPTIONS[method],
        threshold=threshold,
        pictures=pictures,
    )
