"""The first pass: each block's fragments, and the graph within it."""

import itertools
import zipfile
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from macs_core.box import Box
from macs_core.grid import neighbourhood_sum, pad_to, pool_sum, repeat
from macs_core.preprocessing.survey import without_nan
from macs_core.preprocessing.target import Target
from macs_core.preprocessing.tissue import RESIN_CORRELATION, SQUARE_PX, measure_squares
from macs_core.staging import whole_file
from macs_core.types import Array, Bytes, Mask, Tensors
from macs_core.volumes import Volume
from macs_serving.blocks.task import Block, Task
from macs_serving.outputs.maps import Sink, stored_key
from macs_serving.segmentation.fragments import cut
from macs_serving.segmentation.graph import Runs, faces, overlap_plane, region_graph
from macs_serving.segmentation.layout import Layout, file_for
from macs_serving.segmentation.maps import as_bytes, full_scale

GRAPH_FOLDER = "graph"

Cut = tuple[Array, Tensors]


class Cutting(Task[Cut]):
    """Writes fragment ids to `sink`, and for each block a file of its graph and its six faces."""

    def __init__(
        self,
        target: Target,
        membranes: Volume,
        layout: Layout,
        folder: Path,
        sink: Sink | None = None,
    ) -> None:
        self._target, self._membranes, self._layout = target, membranes, layout
        self._folder, self._sink = folder, sink
        self._is_ours = stored_key(Path(membranes.name.removesuffix("/0"))) is not None
        self._full = full_scale(membranes, target.extent)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sink": None}

    def is_done(self, block: Block) -> bool:
        return file_for(self._folder, block.write).exists()

    def helpers_wanted(self, threads: int) -> int:
        return 0  # The watershed releases the GIL, so threads do not wait for each other.

    def read(self, block: Block) -> Array:
        return as_bytes(self._membranes.read(block.read), self._full)

    def do(self, block: Block, pixels: Array | None) -> Cut:
        assert pixels is not None
        layout, box, own = self._layout, block.write, block.write.within(block.read)
        method, scale, void = layout.method, layout.scale, self._void(block.read, pixels)
        # One pixel beyond each face shows which fragments the face cuts through.
        wider = box.grow(1, method == "cubic") & block.read
        beyond, membranes = cut(pixels, void, method, scale, wider.within(block.read))
        inner = box.within(wider)
        fragments, membranes = (
            np.ascontiguousarray(beyond[inner]),
            np.ascontiguousarray(membranes[inner]),
        )
        runs, planes = Runs(fragments), faces(fragments, range(3))
        outside = [faces(beyond[(*inner[:a], slice(None), *inner[a + 1 :])], [a]) for a in range(3)]
        del beyond
        is_outer = [
            (a.start, a.stop)[end] == (b.start, b.stop)[end] and (axis > 0 or method == "cubic")
            for axis, (a, b) in enumerate(zip(box.axes, layout.extent.axes, strict=True))
            for end in (0, 1)
        ]
        outer = np.concatenate(
            [np.zeros(1, np.uint32), *itertools.compress(planes, is_outer)], None
        )
        graph = region_graph(fragments, membranes, method, scale, runs, outer)
        if void is not None:
            runs = Runs(fragments * ~void[own])

        # The watershed also numbered the halo. Numbers without gaps keep each id within its block.
        used = graph.bodies[:, 0] > 0
        used[0] = True
        numbers = (np.cumsum(used) - 1).astype(np.uint32)
        size, start, stop = runs.extents(len(used)).take(used)
        arrays = {
            "edges": numbers[graph.edges],
            "contacts": graph.contacts,
            "bodies": graph.bodies[used],
        }
        arrays |= {
            "size": size,
            "start": start.clip(max=2**40) + box.start,
            "stop": stop + box.start,
        }
        for n, (plane, p, past) in enumerate(
            zip(planes, faces(membranes, range(3)), chain(*outside), strict=True)
        ):
            if n >= 2 or method == "cubic":
                arrays |= {
                    f"face{n}": numbers[plane],
                    f"face{n}_p": p,
                    f"face{n}_cut": plane == past,
                }
            elif method == "thick":
                arrays |= {
                    f"face{n}": numbers[overlap_plane(plane, scale)],
                    f"face{n}_p": overlap_plane(p, scale),
                }
        ids = numbers.astype(id_type(layout.extent.size)) + layout.first_id(box)
        ids[0] = 0
        return ids[runs.numbers].repeat(runs.lengths).reshape(box.shape), arrays

    def _void(self, box: Box, membranes: Bytes) -> Mask | None:
        """Padding, lost sections, what lies outside the mask, and the resin that `predict` skipped.

        In a map these all look like the inside of one huge cell, so only the image can tell.
        """
        void, mask = np.zeros(box.shape, bool), self._target.mask
        for z, raw in enumerate(self._target.volume.read(box)):
            image = pad_to(without_nan(raw), SQUARE_PX)
            squares = measure_squares(image)
            dead = squares.empty
            if self._is_ours and not (live := squares.live(RESIN_CORRELATION)).all():
                unseen = pool_sum(pad_to(membranes[z], SQUARE_PX).astype(np.int32), SQUARE_PX) == 0
                dead = dead | (~live & unseen)
            if dead.any():
                void[z] = repeat(dead, SQUARE_PX)[: len(raw), : raw.shape[1]]
                # Padding also reaches into the squares beside it.
                beside = repeat(neighbourhood_sum(squares.empty), SQUARE_PX)[
                    : len(raw), : raw.shape[1]
                ]
                fills = np.unique(image[::SQUARE_PX, ::SQUARE_PX][squares.empty])
                void[z] |= beside & (np.isin(raw, fills) | ~np.isfinite(raw))
        if mask:
            void |= np.logical_not(mask.inside(box))
        return void if void.any() else None

    def keep(self, block: Block, result: Cut) -> Mapping[str, int]:
        assert self._sink
        self._sink.put(block.write, result[0])
        save_arrays(file_for(self._folder, block.write), result[1])
        return {}


def id_type(largest: int) -> np.dtype[Any]:
    return np.dtype(np.uint32 if largest < 2**32 else np.uint64)


def save_arrays(path: Path, arrays: Tensors) -> None:
    """As `np.savez_compressed` does, but at a level of compression that is four times as quick."""
    with (
        whole_file(path) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file,
    ):
        for name, values in arrays.items():
            with file.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, values)
