"""napari's points and shapes, and Fiji's ROI set. Both count the file's own pixels."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from macs_core.errors import require
from macs_core.runs.record import Patch, VolumeRecord

FIJI_MAX_PX = 60_535


def write_napari(folder: Path, volume: VolumeRecord, patches: Sequence[Patch]) -> None:
    axes = ["axis-0", "axis-1", "axis-2"]
    points, shapes = [], []
    for index, p in enumerate(patches):
        # napari puts whole numbers at the centres of pixels.
        top, left = p.y - 0.5, p.x - 0.5
        bottom, right = top + p.height, left + p.width
        points.append([index, p.z, (top + bottom) / 2, (left + right) / 2, p.rank, p.score])
        corners = (top, left), (top, right), (bottom, right), (bottom, left)
        shapes += [[index, "rectangle", n, p.z, *corner] for n, corner in enumerate(corners)]
    _write_csv(folder / "points.csv", ["index", *axes, "rank", "score"], points)
    _write_csv(folder / "shapes.csv", ["index", "shape-type", "vertex-index", *axes], shapes)


def _write_csv(path: Path, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_fiji(folder: Path, volume: VolumeRecord, patches: Sequence[Patch]) -> None:
    import roifile

    require(
        max(max(p.y + p.height, p.x + p.width) for p in patches) <= FIJI_MAX_PX,
        f"Fiji's ROIs end at {FIJI_MAX_PX:,} px. Open the run's patches and proposals instead.",
    )
    rois = [
        roifile.ImagejRoi(
            roitype=roifile.ROI_TYPE.RECT,
            name=p.stem,
            top=p.y,
            left=p.x,
            bottom=p.y + p.height,
            right=p.x + p.width,
            position=p.z + 1,
        )
        for p in patches
    ]
    roifile.roiwrite(folder / "RoiSet.zip", rois, mode="w")
