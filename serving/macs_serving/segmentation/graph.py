"""The graph of which fragments touch, and how.

Every statistic is a sum, so those of joined fragments, and those of several blocks, simply add up.
Lengths are in the model's pixels, whatever the volume's are.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import bioimage_cpp as bic
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from macs_core.types import Array, Bytes
from macs_serving.segmentation.fragments import Method

CONTACT = ("length", "p", "p_squared", "overlap", "open_overlap")
"""An edge's sums. Along its boundary: 1, p and p². Where thick sections overlap: 1 and 1 − p."""
BODY = ("size", "p", "rim")
"""A node's sums. Over its pixels: 1 and p. The rim is its boundary with padding or the outside."""


@dataclass(frozen=True)
class Graph:
    edges: Array
    """(edge, 2): indices into `bodies`, the lower first, in order and without repeats."""
    contacts: Array
    """(edge, `CONTACT`)."""
    bodies: Array
    """(node, `BODY`)."""

    @classmethod
    def of(cls, ends: Array, contacts: Array, bodies: Array) -> Self:
        """From edges in any order. Repeats add up, and an edge from a node to itself goes."""
        low, high = np.minimum(*ends.T).astype(np.int64), np.maximum(*ends.T).astype(np.int64)
        apart = low != high
        keys, index = np.unique((low * len(bodies) + high)[apart], return_inverse=True)
        edges = np.stack(np.divmod(keys, max(len(bodies), 1)), axis=1)
        return cls(edges, sums(index, contacts[apart], len(keys)), bodies)

    @classmethod
    def of_parts(cls, parts: Sequence[tuple[Array, Array]], bodies: Array) -> Self:
        """Each part is some ends and their contacts."""
        nothing = np.zeros((0, 2), np.int32), np.zeros((0, len(CONTACT)), np.float32)
        ends, contacts = map(np.concatenate, zip(nothing, *parts, strict=True))
        return cls.of(ends, contacts, bodies)

    def joined(self, groups: Array) -> Self:
        """With one node for each group. `groups` numbers them from 0, for each node."""
        bodies = sums(groups, self.bodies, int(groups.max(initial=-1)) + 1)
        return self.of(groups[self.edges], self.contacts, bodies)


def sums(groups: Array, rows: Array, count: int) -> Array:
    return np.stack([np.bincount(groups, column, count) for column in rows.T], 1, dtype=np.float32)


def components(ends: Array, count: int) -> Array:
    """Each node's connected component, numbered from 0 in the order of their first nodes."""
    matrix = coo_array((np.ones(len(ends), bool), (ends[:, 0], ends[:, 1])), (count, count))
    return np.asarray(connected_components(matrix, directed=False)[1], np.intp)


def _unit(method: Method, scale: int) -> int:
    """The boundary that one model pixel has with another, in the volume's own pixels."""
    return scale**2 if method == "cubic" else scale


def contacts_across(
    before: tuple[Array, Bytes], after: tuple[Array, Bytes], axis: int, method: Method, scale: int
) -> tuple[Array, Array]:
    """Edges, with repeats, between two planes that face each other. Each is (fragments, map).

    For thick sections along z, the planes are those of `overlap_plane`.
    """
    (a, p), (b, q) = ((part.ravel() for part in plane) for plane in (before, after))
    starts = np.flatnonzero(np.r_[True, (a[1:] != a[:-1]) | (b[1:] != b[:-1])])
    lengths, contacts = np.diff(starts, append=len(a)), np.zeros((len(starts), len(CONTACT)), "f4")
    if axis == 0 and method == "thick":
        closed = np.add.reduceat(np.maximum(p, q), starts, dtype=np.int64) / 255
        contacts[:, 3], contacts[:, 4] = 4 * lengths, 4 * (lengths - closed)
    else:
        mean = (p.astype(np.float32) + q) / 510
        totals = [lengths, np.add.reduceat(mean, starts), np.add.reduceat(mean**2, starts)]
        contacts[:, :3] = np.stack(totals, 1) / _unit(method, scale)
    return np.stack([a[starts], b[starts]], 1), contacts


def overlap_plane(section: Array, scale: int) -> Array:
    """One pixel in four of the model's is enough to measure how sections overlap."""
    return section[:: 2 * scale, :: 2 * scale]


def region_graph(
    fragments: Array, membranes: Bytes, method: Method, scale: int, runs: "Runs", outer: Array
) -> Graph:
    """Of a stack. Node 0 stands for the void, and has no edges.

    `outer` holds the fragment of each pixel on the stack's faces that have nothing beyond them.
    """
    unit, parts = _unit(method, scale), []
    pieces = (
        [(fragments, membranes)] if method == "cubic" else zip(fragments, membranes, strict=True)
    )
    for numbers, p in pieces:
        ends, stats = bic.graph.distributed.block_edge_map_stats(
            numbers, p, (0,) * p.ndim, p.shape, number_of_threads=1
        )
        count, mean, spread = stats[:, 0], stats[:, 1] / 255, stats[:, 2] / 255**2
        totals = [count, count * mean, spread + count * mean**2, 0 * count, 0 * count]
        parts.append((ends.astype(np.uint32), np.stack(totals, 1, dtype=np.float32) / unit))
    if method == "thick":
        stack = zip(fragments, membranes, strict=True)
        planes = [(overlap_plane(f, scale), overlap_plane(p, scale)) for f, p in stack]
        parts += [contacts_across(a, b, 0, method, scale) for a, b in pairwise(planes)]
    ends, contacts = map(np.concatenate, zip(*parts, strict=True))
    nodes, at_void = runs.count, np.minimum(*ends.T) == 0
    rim = np.bincount(ends[at_void].max(1), contacts[at_void, 0], nodes)
    p = np.add.reduceat(membranes.ravel(), runs.starts, dtype=np.int64) / 255
    inner = sums(runs.numbers, np.stack([runs.lengths, p], 1), nodes) / (unit * scale)
    bodies = np.column_stack([inner, rim + np.bincount(outer, minlength=nodes) / unit])
    return Graph.of(ends[~at_void], contacts[~at_void], bodies.astype(np.float32))


class Runs:
    """A stack of fragments as runs of equal pixels along x, which are some twenty times fewer."""

    def __init__(self, fragments: Array) -> None:
        begins = np.ones(fragments.shape, bool)
        np.not_equal(fragments[..., 1:], fragments[..., :-1], out=begins[..., 1:])
        self.shape, self.starts = fragments.shape, np.flatnonzero(begins)
        self.numbers = fragments.ravel()[self.starts].astype(np.intp)
        self.lengths = np.diff(self.starts, append=fragments.size)
        self.count = int(self.numbers.max()) + 1

    def extents(self, count: int) -> "Extents":
        first = np.stack(np.unravel_index(self.starts, self.shape), 1)
        end = first + 1
        end[:, 2] += self.lengths - 1
        return Extents(self.lengths, first, end).joined(self.numbers, count)


class Extents(NamedTuple):
    """The sizes in voxels of some things, and their bounding boxes as (thing, z y x)."""

    size: Array
    start: Array
    stop: Array

    def joined(self, groups: Array, count: int) -> "Extents":
        start, stop = np.full((3, count), np.iinfo(np.int64).max), np.zeros((3, count), np.int64)
        for axis in range(3):
            np.minimum.at(start[axis], groups, self.start[:, axis].astype(np.int64))
            np.maximum.at(stop[axis], groups, self.stop[:, axis].astype(np.int64))
        return Extents(np.bincount(groups, self.size, count).astype(np.int64), start.T, stop.T)

    def take(self, index: Array) -> "Extents":
        return Extents(*(values[index] for values in self))


def faces(stack: Array, axes: Iterable[int]) -> list[Array]:
    """The first and the last plane along each axis."""
    return [np.moveaxis(stack, axis, 0)[end].copy() for axis in axes for end in (0, -1)]
