"""Gathers the labels of a set of runs, from wherever annotators left them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from macs_deploy.core.box import Box
from macs_deploy.core.errors import require
from macs_deploy.core.grid import shrink
from macs_deploy.core.intensity import Levels, normalise
from macs_deploy.core.progress import log
from macs_deploy.core.types import NOT_JUDGED, Array, Bytes
from macs_deploy.core.volumes import VolumeLike, open_volume
from macs_deploy.core.volumes.images import IMAGE_SUFFIXES
from macs_serving.crops import MARGIN_PX
from macs_serving.queues import webknossos
from macs_serving.run import Patch, Run, VolumeRecord, rank_of
from macs_training.corrections import decode_correction
from macs_training.crops import Example

KEPT_MARGIN_PX = 32
"""Of a patch's context, in model pixels: enough for the network, little enough to crop around."""

Canvas = Callable[[VolumeRecord, Box], Array]


@dataclass(frozen=True)
class Correction:
    run: Run
    patch: Patch
    label: Bytes

    def example(self, factor: float) -> Example:
        """With some context, at the model's pixel size."""
        margin = min(MARGIN_PX, int(KEPT_MARGIN_PX * factor))
        grey = context_grey(self.run, self.patch, factor, margin)
        whole = Example.labelled(grey, np.pad(self.label, margin, constant_values=NOT_JUDGED))
        judged = shrink(whole.judged, factor) == 255
        return Example(grey, shrink(whole.target & whole.judged, factor), judged * np.uint8(255))


def context_grey(run: Run, patch: Patch, factor: float, margin_px: int = MARGIN_PX) -> Bytes:
    context = open_volume(run.path / "context" / f"{patch.stem}.tif")
    raw = context.read(context.box.section(1).grow(margin_px - MARGIN_PX))[0]
    return normalise(shrink(raw.astype(np.float32), factor), Levels(*patch.levels))


def gather(runs: Sequence[Run], labels: Sequence[VolumeLike]) -> list[Correction]:
    """From each run's `labels` folder, and from label volumes and WEBKNOSSOS downloads."""
    corrections = []
    with ExitStack() as stack:
        canvases = [(str(getattr(s, "shape", s)), _open_canvas(s, stack)) for s in labels]
        volumes = [volume for run in runs for volume in run.record.volumes]
        require(
            not canvases or all(volume.is_same_data(volumes[0]) for volume in volumes),
            "These runs cover several volumes, so it is unclear which one --labels belongs to. "
            "Save each patch's label in its run's labels folder.",
        )
        for run in runs:
            files, rejected = _label_files(run), run.rejected()
            for patch in (
                p for p in run.queue if p not in rejected and (canvases or p.rank in files)
            ):
                proposal = _read_image(run.path / "proposals" / f"{patch.stem}.tif") > 127
                label = np.full(proposal.shape, NOT_JUDGED, np.uint8)
                for name, values, on_canvas in _sources(run, patch, files, canvases):
                    more = decode_correction(values, proposal, name, on_canvas=on_canvas)
                    label = np.where(label == NOT_JUDGED, more, label)
                if (label != NOT_JUDGED).any():
                    corrections.append(Correction(run, patch, label))
                elif patch.rank in files:
                    log.warning("Nothing is painted in %s, so it is left out.", files[patch.rank])
    return corrections


def _sources(
    run: Run, patch: Patch, files: dict[int, Path], canvases: Sequence[tuple[str, Canvas]]
) -> Iterator[tuple[str, Array, bool]]:
    if file := files.get(patch.rank):
        yield str(file), _read_image(file), False
    for name, canvas in canvases:
        yield f"Patch {patch.stem} in {name}", canvas(run.volume_of(patch), patch.box), True


def _read_image(path: Path) -> Array:
    image = open_volume(path)
    values = image.read(image.box, colour=True)
    return values[0] if len(values) == 1 else values


def _label_files(run: Run) -> dict[int, Path]:
    files: dict[int, Path] = {}
    for path in sorted((run.path / "labels").glob("[!.]*")):
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            log.warning("%s is not an image, so it is left out.", path)
            continue
        rank = rank_of(path)
        require(
            1 <= rank <= len(run.queue),
            f"{path} belongs to no patch. Name it after its patch, "
            f"from 0001 to {len(run.queue):04d}, or move it out of that folder.",
        )
        require(
            rank not in files, f"{path} and {files.get(rank)} are for the same patch. Keep one."
        )
        files[rank] = path
    return files


def _open_canvas(source: VolumeLike, stack: ExitStack) -> Canvas:
    if isinstance(source, str | Path) and Path(source).suffix.lower() == ".zip":
        read = stack.enter_context(webknossos.open_download(Path(source)))
        return lambda record, box: read(record.in_viewer(box))
    painted = open_volume(source)

    def canvas(record: VolumeRecord, box: Box) -> Array:
        require(
            painted.shape == record.shape,
            f"{painted.name} has the shape {painted.shape}, but the volume has {record.shape}.",
        )
        values: Array = painted.read(box, colour=True)[0]
        return values

    return canvas
