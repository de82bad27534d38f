"""`view`: Neuroglancer on the loopback address, fed by our own reader as the user moves about."""

import itertools
import os
import webbrowser
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import neuroglancer as ng
import numpy as np

from macs_core.box import Box, Slices
from macs_core.errors import explained, require
from macs_core.preprocessing.survey import quick_survey
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.runs.folder import Run, is_run, open_queue
from macs_core.runs.whereabouts import shows_patches
from macs_core.types import Array
from macs_core.volumes import Volume, VolumeLike, open_volume
from macs_serving.queues.neuroglancer import annotation_layer
from macs_serving.segmentation.layout import NEAR_CUBIC
from macs_serving.segmentation.maps import full_scale, sample_boxes

MESH_VX = 1 << 27
"""Neuroglancer builds meshes from a whole volume in memory, so larger ones get none."""
MAP_SHADER = """#uicontrol invlerp probability
void main() { emitRGBA(vec4(0.0, 0.84, 1.0, probability())); }"""
Kind = Literal["image", "map", "ids"]

_open: list[Any] = []
"""Neuroglancer stops serving a viewer once nobody holds on to it."""


class _Lazy:
    """A volume as Neuroglancer wants it: x first, in a type that it can draw."""

    def __init__(self, volume: Volume, kind: Kind) -> None:
        self._volume, self.shape, self.rank = volume, volume.shape[::-1], 3
        small = volume.dtype.kind in "bui" and volume.dtype.itemsize <= 2
        own = np.dtype("u1") if volume.dtype.kind == "b" else volume.dtype.newbyteorder("=")
        wide = "u8" if volume.dtype.itemsize == 8 else "u4"
        self.dtype = np.dtype(wide if kind == "ids" else own if small else "f4")

    def __getitem__(self, index: Slices) -> Array:
        box = Box(*(range(part.start, part.stop) for part in index[::-1]))
        return np.nan_to_num(self._volume.read(box)).astype(self.dtype, copy=False).T

    def transpose(self) -> Array:
        """Only meshing asks for this."""
        return self._volume.read(self._volume.box).astype(self.dtype)


def open_viewer(
    target: Target, layers: Sequence[VolumeLike], port: int, browser: bool, host: str = "127.0.0.1"
) -> Any:
    require(0 <= port < 65536, f"--port is {port}, but must be from 0 to 65535.")
    volume, size = target.volume, target.pixel_size_nm
    scales = [size, size, volume.spacing_nm[0] or size] if size else [1, 1, 1]
    space = ng.CoordinateSpace(names=list("xyz"), units="nm" if size else "", scales=scales)
    state = ng.ViewerState(
        dimensions=space, layout="xy", show_axis_lines=False, show_default_annotations=False
    )
    state.position = [n // 2 + 0.5 for n in volume.shape[::-1]]
    state.cross_section_scale = min(max(volume.shape[1:]), 2048) / 800
    state.layers[_name(volume.name, state)] = _layer(volume, "image", space, volume)
    for source in layers:
        if isinstance(source, Run) or (
            isinstance(source, str | os.PathLike) and is_run(Path(source))
        ):
            _add_queue(open_queue(source), volume, state)
        else:
            layer, kind = _open_layer(source)
            require(
                layer.shape == volume.shape,
                f"{layer.name} has the shape {layer.shape}, but {volume.name} has {volume.shape}.",
            )
            log.info(
                "Showing %s as %s.",
                layer.name,
                {"image": "an image", "map": "a map", "ids": "segments"}[kind],
            )
            state.layers[_name(layer.name, state)] = _layer(layer, kind, space, volume)
    with explained(f"Cannot listen on port {port}"):
        ng.set_server_bind_address(host, port)
        viewer = ng.Viewer()
    viewer.set_state(state)
    _open.append(viewer)
    if browser:
        webbrowser.open(viewer.get_viewer_url())
    return viewer


def _name(path: str, state: Any) -> str:
    name = Path(path.removesuffix("/0")).name.encode(errors="replace").decode()
    return next(
        n for i in itertools.count(1) if (n := f"{name} {i}".removesuffix(" 1")) not in state.layers
    )


def _open_layer(source: VolumeLike) -> tuple[Volume, Kind]:
    """Ids are flat over whole cells, and meet in many values. A map changes from pixel to pixel,
    and lies near 0 in most places."""
    volume = open_volume(source, stored=True)
    sample = np.concatenate([volume.read(box)[0].ravel() for box in sample_boxes(volume.box)[:8]])
    values, flat = np.unique(sample), (sample[1:] == sample[:-1]).mean() if sample.size > 1 else 1
    filled = volume.dtype.itemsize > 1 or (sample > 0).mean() > 0.5
    if (
        volume.dtype.kind in "ui"
        and flat > 0.75
        and filled
        and (len(values) > 2 or volume.dtype.itemsize > 2)
    ):
        return volume, "ids"
    is_map = np.nanmin(sample) >= 0 and np.nanpercentile(sample, 25) <= 0.1 * np.nanmax(sample)
    return (volume, "map") if is_map or len(values) <= 2 else (open_volume(source), "image")


def _layer(volume: Volume, kind: Kind, space: Any, base: Volume) -> Any:
    thick = (
        space.scales[2] > NEAR_CUBIC * space.scales[0] or not space.units[0] or base.chunks[0] == 1
    )
    source = ng.LocalVolume(
        _Lazy(volume, kind),
        space,
        "segmentation" if kind == "ids" else "image",
        downsampling="2d" if thick else "3d",
    )
    if kind == "ids":
        if volume.box.size > MESH_VX:
            source.get_object_mesh = _no_mesh
        return ng.SegmentationLayer(source=source, selected_alpha=0.3)
    if kind == "map":
        controls = {"probability": {"range": [0, full_scale(volume, volume.box)]}}
        return ng.ImageLayer(
            source=source, shader=MAP_SHADER, shader_controls=controls, opacity=0.6
        )
    whole = quick_survey(volume, 1)
    mean, std = whole.levels if whole else (128, 42)
    limits = np.array([mean - 3 * std, mean + 3 * std])
    if (dtype := np.dtype(source.data_type)).kind != "f":
        limits = limits.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(int)
    return ng.ImageLayer(source=source, shader_controls={"normalized": {"range": limits.tolist()}})


def _no_mesh(segment: int) -> None:
    raise ng.local_volume.MeshesNotSupportedForVolume


def _add_queue(run: Run, volume: Volume, state: Any) -> None:
    records = [r for r in run.record.volumes if shows_patches(volume, run, r)]
    require(records, f"{run.path} is not a run of {volume.name}.")
    patches = [patch for patch in run.accepted() if patch.volume == records[0].name]
    layer = annotation_layer(patches, [patch.box for patch in patches], state.dimensions.to_json())
    state.layers[_name(str(run.path), state)] = ng.viewer_state.make_layer(layer)
    if patches:
        state.position = [axis.start + len(axis) / 2 for axis in patches[0].box.axes[::-1]]
