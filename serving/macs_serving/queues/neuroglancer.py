"""Neuroglancer: a viewer state with one box per patch, and a link that holds it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from macs_core.box import Box
from macs_core.progress import log
from macs_core.runs.record import Patch, VolumeRecord

SCHEMES = {"Zarr v2": "zarr2", "Zarr v3": "zarr3", "N5": "n5", "precomputed": "precomputed"}


def annotation_layer(
    patches: Sequence[Patch], boxes: Sequence[Box], dimensions: dict[str, Any], shift: float = 0
) -> dict[str, Any]:
    return {
        "type": "annotation",
        "name": "queue",
        "source": {"url": "local://annotations", "transform": {"outputDimensions": dimensions}},
        "annotationProperties": [
            {"id": "rank", "type": "uint16"},
            {"id": "score", "type": "float32"},
        ],
        "annotations": [
            {
                "type": "axis_aligned_bounding_box",
                "id": patch.stem,
                "description": f"patch {patch.stem}",
                "pointA": [axis.start - shift for axis in box.axes[::-1]],
                "pointB": [axis.stop - shift for axis in box.axes[::-1]],
                "props": [patch.rank, patch.score],
            }
            for patch, box in zip(patches, boxes, strict=True)
        ],
        "tab": "annotations",
    }


def write(
    folder: Path, volume: VolumeRecord, patches: Sequence[Patch], source: str | None, viewer: str
) -> None:
    dimensions = {a: [nm * 1e-9, "m"] for a, nm in zip("xyz", volume.spacing_nm[::-1], strict=True)}
    half = 0.5 if volume.format.startswith("OME-") else 0  # OME-Zarr counts from pixels' centres.
    layers = [
        annotation_layer(patches, [volume.in_viewer(p.box) for p in patches], dimensions, half)
    ]
    boxes = layers[0]["annotations"]
    scheme = SCHEMES.get(volume.format.removeprefix("OME-"))
    source = source or (volume.name if "://" in volume.name else None)
    if source:
        url = f"{scheme}://{source}" if scheme and source.count("://") == 1 else source
        layers.insert(
            0, {"type": "image", "name": "em", "source": _image_source(url, volume, dimensions)}
        )
    else:
        log.info(
            "The state holds the boxes only. To show the EM too, serve it and give --source URL."
        )
    state = {
        "dimensions": dimensions,
        "position": [
            (a + b) / 2 for a, b in zip(boxes[0]["pointA"], boxes[0]["pointB"], strict=True)
        ],
        "crossSectionScale": patches[0].width / 400,
        "layout": "xy",
        "showAxisLines": False,
        "showDefaultAnnotations": False,
        "layers": layers,
        "selectedLayer": {"layer": "queue", "visible": True},
    }
    (folder / "state.json").write_text(json.dumps(state, indent=2) + "\n")
    fragment = quote(json.dumps(state, separators=(",", ":")), safe=":/,")
    (folder / "link.txt").write_text(f"{viewer.rstrip('/')}/#!{fragment}\n", "utf-8")


def _image_source(
    url: str, volume: VolumeRecord, dimensions: dict[str, Any]
) -> str | dict[str, Any]:
    """A bare array does not tell the viewer its axes or their size, so the state has to."""
    if not volume.stored_axes:
        return url
    inputs = {name: dimensions.get(axis, [1, ""]) for name, axis in volume.stored_axes.items()}
    # A prime keeps any further axis to the layer itself.
    outputs = {axis or f"{name}'": inputs[name] for name, axis in volume.stored_axes.items()}
    return {"url": url, "transform": {"inputDimensions": inputs, "outputDimensions": outputs}}
