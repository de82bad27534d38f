"""The second pass: each region's fragments are agglomerated, in the context of those around it.

Two segments of neighbouring regions become one only if both regions join them (see `numbering`).
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from macs_core.errors import explained
from macs_core.staging import whole_file
from macs_core.types import Array, Bytes, Mask, Tensors, Triple
from macs_serving.blocks.task import Block, Task
from macs_serving.segmentation.agglomeration import agglomerate, fitted_weights, log_odds
from macs_serving.segmentation.graph import Extents, Graph, components, contacts_across
from macs_serving.segmentation.layout import Layout, file_for, next_along

CUT_SHARE = 0.75
"""Two pieces are one fragment if, along this much of their contact, both blocks saw no boundary."""
SLIVER_P = 0.7
"""A piece with this mean probability is part of a membrane. A cell with its wall has under 0.5."""


class Joining(Task[Tensors]):
    def __init__(self, layout: Layout, blocks: Path, folder: Path, threshold: float) -> None:
        """`blocks` is the folder of `Cutting`, and `folder` gets a file for each region."""
        self._layout, self._blocks, self._folder, self._threshold = (
            layout,
            blocks,
            folder,
            threshold,
        )

    def is_done(self, block: Block) -> bool:
        return file_for(self._folder, block.write).exists()

    def do(self, block: Block, pixels: Array | None) -> Tensors:
        method = self._layout.method
        ids, own, extents, graph, halves = self._load(block)
        whole = components(halves, len(ids))
        groups = agglomerate(graph.joined(whole), method, self._threshold)[whole]
        names, segments = np.unique(groups[own], return_inverse=True)
        first, second = graph.edges.T
        crossing = graph.edges[(own[first] != own[second]) & (groups[first] == groups[second])]
        inner = np.where(own[crossing[:, 0]], *crossing.T)
        odds = log_odds(graph, fitted_weights(method))[own[first]]
        return extents.take(own).joined(segments, len(names))._asdict() | {
            "fragments": ids[own],
            "segments": segments,
            "links": np.column_stack([ids[crossing], np.searchsorted(names, groups[inner])]),
            "edges": ids[graph.edges[own[first]]],
            "scores": (1 / (1 + np.exp(odds.clip(-30, 30)))).astype(np.float16),
        }

    def keep(self, block: Block, result: Tensors) -> Mapping[str, int]:
        with whole_file(file_for(self._folder, block.write)) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **result)
        return {}

    def _load(self, region: Block) -> tuple[Array, Mask, Extents, Graph, Array]:
        """The fragments that reach into the region or its halo: their ids in order, which of them
        are its own, their extents, their graph, and the pairs that a block's face cut apart."""
        layout, count = self._layout, 0
        low, high = region.read.start, np.add(region.read.start, region.read.shape)
        edges, cuts, inner = (list[tuple[Array, Array]]() for _ in range(3))
        nodes, waiting = [], dict[tuple[Triple, int], Tensors]()

        def across(
            a: tuple[Array, Bytes], b: tuple[Array, Bytes], axis: int
        ) -> tuple[Array, Array]:
            return _between_kept(*contacts_across(a, b, axis, layout.method, layout.scale))

        for box in layout.blocks_in(region.read):
            path, is_own = file_for(self._blocks, box), bool((box & region.write).size)
            with explained(f"Cannot read {path}"), np.load(path) as file:
                size, start, stop = (file[name] for name in Extents._fields)
                kept = is_own | ((start < high) & (stop > low)).all(1)
                kept[0] = False
                index = np.where(kept, count + np.cumsum(kept) - 1, -1).astype(np.int32)
                ids, count = layout.first_id(box) + np.flatnonzero(kept), count + int(kept.sum())
                bodies = file["bodies"][kept]
                nodes.append(
                    (ids, np.full(len(ids), is_own), size[kept], start[kept], stop[kept], bodies)
                )
                edges.append(_between_kept(index[file["edges"]], file["contacts"]))
                for axis in range(layout.method == "2d", 3):
                    near, far = (_face(file, n, index) for n in (2 * axis, 2 * axis + 1))
                    if facing := waiting.pop((box.start, axis), None):
                        before, after = ((face["nodes"], face["p"]) for face in (facing, near))
                        edges.append(across(before, after, axis))
                        if "cut" in near:
                            before, after = (
                                (face["nodes"], face["cut"]) for face in (facing, near)
                            )
                            cuts.append(across(before, after, axis))
                            cells = np.where(near["p"] < 128, near["nodes"], -1)
                            inner.append(across(before, (cells, near["cut"]), axis))
                    waiting[next_along(box, axis), axis] = far
        ids, own, size, start, stop, bodies = map(np.concatenate, zip(*nodes, strict=True))
        graph, seams, in_cells = (Graph.of_parts(parts, bodies) for parts in (edges, cuts, inner))
        halves = _halves(seams, in_cells)
        return ids, own, Extents(size, start, stop), graph, halves


def _face(file: Mapping[str, Array], number: int, index: Array) -> Tensors:
    """Its nodes, its map, and 255 where its fragment goes on beyond the face."""
    face = {"nodes": index[file[f"face{number}"]], "p": file[f"face{number}_p"]}
    if (name := f"face{number}_cut") in file:
        face["cut"] = file[name] * np.uint8(255)
    return face


def _halves(seams: Graph, inner: Graph) -> Array:
    """The pairs of pieces that are one fragment. `inner` counts only what is not membrane.

    Where a membrane lies along a face, the fragment on each side floods across it, and they seem
    to be one. So a pair has to meet inside a cell. A sliver of membrane goes to one piece only.
    """
    length, flagged = seams.contacts[:, 0], seams.contacts[:, 1]
    size, p = seams.bodies[:, 0], seams.bodies[:, 1]
    order = np.argsort(-length, kind="stable")
    pairs = seams.edges[order[(flagged > CUT_SHARE * length)[order]]]
    inside = np.isin(pairs @ (len(size), 1), inner.edges @ (len(size), 1))
    nodes, first = np.unique(pairs, return_index=True)
    inside[first[(p > SLIVER_P * size)[nodes]] // 2] = True
    halves: Array = pairs[inside]
    return halves


def _between_kept(ends: Array, contacts: Array) -> tuple[Array, Array]:
    kept = np.minimum(*ends.T) >= 0
    return ends[kept], contacts[kept]
