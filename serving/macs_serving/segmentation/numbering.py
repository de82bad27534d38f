"""Gives the regions' segments their final ids, lists them in a table, and writes them as a volume.

Only segments that cross a region's face are in memory all at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from macs_core.box import Box
from macs_core.types import Array
from macs_serving.blocks.checkpoint import Checkpoint
from macs_serving.blocks.task import Block, Counts, Task
from macs_serving.outputs.maps import Sink, read_level
from macs_serving.segmentation.graph import Extents, components
from macs_serving.segmentation.layout import Layout, file_for, next_along

COLUMNS = "id,voxels,z,y,x,depth,height,width"
LARGEST_LISTED = 12


@dataclass
class Census:
    """What the report says about all segments."""

    count: int = 0
    voxels: int = 0
    by_size: Array = field(default_factory=lambda: np.zeros(16))
    """The voxels that lie in segments of 1–9, 10–99, … voxels."""
    largest: Array = field(default_factory=lambda: np.zeros((0, 8), np.int64))
    """Rows of the table."""

    def add(self, rows: Array) -> None:
        self.count, self.voxels = self.count + len(rows), self.voxels + int(rows[:, 1].sum())
        self.by_size += np.bincount(np.log10(rows[:, 1]).astype(int), rows[:, 1], len(self.by_size))
        both = np.concatenate([self.largest, rows])
        self.largest = both[np.argsort(-both[:, 1], kind="stable")[:LARGEST_LISTED]]


def number_segments(layout: Layout, joined: Path, graph: Path, table: Path) -> Census:
    """Reads the files of `Joining`. `graph` gets each region's fragments, final ids and edges."""
    regions = [block.write for block in layout.regions()]

    def load(region: Box, *names: str) -> list[Array]:
        with np.load(file_for(joined, region)) as file:
            return [file[name] for name in names]

    # Until the end, a segment is known by its place among those of all regions.
    counts = [len(load(region, "size")[0]) for region in regions]
    first = dict(zip(regions, np.cumsum([0, *counts]).tolist(), strict=False))
    pairs = [np.zeros((0, 2), np.int64)]
    for region, axis in product(regions, range(3)):
        if (
            beyond := layout.containing(next_along(region, axis), layout.region)
        ) != region and beyond in first:
            links = [load(each, "links")[0] + (0, 0, first[each]) for each in (region, beyond)]
            pairs.append(_agreed(np.concatenate(links)))
    linked, ends = np.unique(np.concatenate(pairs), return_inverse=True)
    component = components(ends.reshape(-1, 2), len(linked))
    count = int(component.max(initial=-1)) + 1
    roots = linked[np.unique(component, return_index=True)[1]]
    absorbed = linked[linked != roots[component]]

    def crossing(region: Box, segments: int) -> tuple[Array, Array]:
        """Which of its segments are linked, and to which component each belongs."""
        span = slice(*np.searchsorted(linked, [first[region], first[region] + segments]))
        return linked[span] - first[region], component[span]

    totals = Extents(
        np.zeros(count, np.int64), np.full((count, 3), 2**62), np.zeros((count, 3), np.int64)
    )
    for region, segments in zip(regions, counts, strict=True):
        which, wholes = crossing(region, segments)
        part = Extents(*load(region, *Extents._fields)).take(which)
        for join, total, values in zip((np.add, np.minimum, np.maximum), totals, part, strict=True):
            join.at(total, wholes, values)

    census = Census()
    graph.mkdir(exist_ok=True)
    with table.open("w") as file:
        print(COLUMNS, file=file)
        for region, segments in zip(regions, counts, strict=True):
            extents, places = (
                Extents(*load(region, *Extents._fields)),
                np.arange(segments) + first[region],
            )
            (which, wholes), final = crossing(region, segments), places.copy()
            final[which] = roots[wholes]
            for values, total in zip(extents, totals, strict=True):
                values[which] = total[wholes]
            ids = 1 + final - np.searchsorted(absorbed, final)
            rows = np.column_stack([ids, extents.size, extents.start, extents.stop - extents.start])
            census.add(rows := rows[(final == places) & (extents.size > 0)])
            np.savetxt(file, rows, "%d", ",")
            fragments, own, edges, scores = load(region, "fragments", "segments", "edges", "scores")
            np.savez(
                file_for(graph, region),
                fragments=fragments,
                segments=ids[own],
                edges=edges,
                scores=scores,
            )
    return census


def _agreed(links: Array) -> Array:
    """From two regions' rows of (fragment, fragment, segment): the segments on a shared link."""
    links = links[np.lexsort(links.T[::-1])]
    twice = (links[1:, :2] == links[:-1, :2]).all(1)
    return np.unique(np.column_stack([links[:-1, 2], links[1:, 2]])[twice], axis=0)


class Relabelling(Task[Array]):
    """The last pass: from fragment ids to segment ids."""

    def __init__(
        self,
        layout: Layout,
        fragments: Path,
        graph: Path,
        dtype: np.dtype[Any],
        store: tuple[Sink, Checkpoint],
    ) -> None:
        self._layout, self._fragments, self._graph, self._dtype = layout, fragments, graph, dtype
        self._sink, self._checkpoint = store

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sink": None, "_checkpoint": None}

    def is_done(self, block: Block) -> bool:
        return self._checkpoint.covers(block)

    def do(self, block: Block, pixels: Array | None) -> Array:
        layout, box = self._layout, block.write
        with np.load(file_for(self._graph, layout.containing(box.start, layout.region))) as file:
            fragments, first = file["fragments"], layout.first_id(box)
            span = slice(*np.searchsorted(fragments, [first + 1, first + box.size + 1]))
            segments = np.r_[0, file["segments"][span]].astype(self._dtype)
        result = read_level(self._fragments, box)
        for section in result:  # One at a time, since indexing makes a 64-bit copy.
            section[:] = segments.take(np.maximum(section, first) - first)
        return result.astype(self._dtype, copy=False)

    def keep(self, block: Block, result: Array) -> Mapping[str, int]:
        self._sink.put(block.write, result)
        return {}

    def note_done(self, counts: Counts) -> None:
        self._checkpoint.counts += counts

    def save(self) -> None:
        self._sink.flush()
        self._checkpoint.save()
