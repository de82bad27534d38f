"""Joins fragments into segments.

A logistic model gives the odds that two touching pieces are one cell, from the membrane between
them, how much of each that contact is, and their sizes. Pieces join by average linkage on the log
odds. That happens in rounds, the surest joins first, and the odds are worked out anew after each.
`training/fit_boundary_weights.py` fits the model.
"""

import json
import math
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import bioimage_cpp as bic
import numpy as np

from macs_core.defaults import THRESHOLD
from macs_core.types import Array, Bytes
from macs_serving.segmentation.fragments import Method, cut
from macs_serving.segmentation.graph import Graph, Runs, faces, region_graph, sums

WEIGHTS = Path(__file__).with_name("boundary-weights.json")
CAUTION = (3, 1.5, 0.5, 0, 0)
"""In each round, by how much the log odds have to pass the threshold's."""
SURE_MEMBRANE, SURE_SLOPE = 0.8, 30
"""Whatever else speaks for a join, its log odds fall below 0 where the mean probability along the
boundary passes the first figure. The fit has seen few maps that are so sure. Chosen on `val`."""
LARGEST = {"contact": 5e3, "overlap": 1e5, "size": 1e6}
"""The model has seen few larger values, so they count as these and it never extrapolates."""


def features(graph: Graph) -> Iterator[tuple[str, Array]]:
    """One at a time, since a table of them all would take more memory than the graph."""
    length, p, squares, overlap, opening = graph.contacts.T
    size, inner_p, rim = graph.bodies.T
    swap = size[graph.edges[:, 0]] > size[graph.edges[:, 1]]
    ends = {
        "smaller": np.where(swap, *graph.edges.T[::-1]),
        "larger": np.where(swap, *graph.edges.T),
    }
    around = sums(graph.edges.ravel(), graph.contacts[:, [0, 1, 4]].repeat(2, 0), len(size)) + 1
    yield "constant", np.ones_like(p)
    yield "side by side", length > 0
    yield "mean p", (mean := (p + 0.5) / (length + 1))
    yield "spread of p", np.sqrt(np.maximum((squares + 0.25) / (length + 1) - mean**2, 0))
    yield "log contact", np.log1p(length.clip(max=LARGEST["contact"]))
    yield "open share of overlap", (opening + 0.5) / (overlap + 1)
    yield "log overlap", np.log1p(opening.clip(0, LARGEST["overlap"]))
    for name, node in ends.items():
        yield f"share of the {name}'s boundary", length / (around[:, 0] + rim)[node]
        yield f"share of the {name}'s overlaps", opening / around[node, 2]
        yield f"share of the {name}'s size", opening / (size + 1)[node]
        yield f"log size of the {name}", np.log1p(size.clip(max=LARGEST["size"]))[node]
        yield f"mean p in the {name}", (inner_p / (size + 1))[node]
        yield f"mean p around the {name}", (around[:, 1] / around[:, 0])[node]


@cache
def fitted_weights(method: Method) -> dict[str, float]:
    return dict(json.loads(WEIGHTS.read_bytes())[method])


def log_odds(graph: Graph, weights: Mapping[str, float]) -> Array:
    """For each edge, that its two nodes are one cell."""
    total = np.zeros(len(graph.edges), np.float32)
    for name, values in features(graph):
        total += np.float32(weights.get(name, 0)) * values
        if name == "mean p":
            ceiling = SURE_SLOPE * (SURE_MEMBRANE - values)
    return np.minimum(total, ceiling)


def rounds(
    graph: Graph, weights: Mapping[str, float], threshold: float
) -> Iterator[tuple[Array, Graph]]:
    """After each round: the group of each of `graph`'s nodes, and the graph of those groups."""
    groups, least = np.arange(len(graph.bodies)), math.log((1 - threshold) / threshold)
    linkage = bic.graph.agglomeration.GaspClusterPolicy(linkage="mean")
    for caution in CAUTION:
        gain = log_odds(graph, weights) - np.float32(least + caution)
        if (gain > 0).any():
            count, edges = len(graph.bodies), graph.edges.astype(np.uint64)
            # A boundary stands for the depth of a section, which is a few pixels.
            areas = 3 * graph.contacts[:, 0] + graph.contacts[:, 3]
            topology = bic.graph.UndirectedGraph.from_unique_edges(count, edges)
            joined = np.unique(
                linkage.optimize(topology, gain, edge_sizes=areas), return_inverse=True
            )[1]
            groups, graph = joined[groups], graph.joined(joined)
        yield groups, graph


def agglomerate(graph: Graph, method: Method, threshold: float) -> Array:
    """Each node's segment, from 0. Pieces join while a boundary between them is less likely than
    `threshold`, so a higher one gives fewer splits and more merges."""
    return deque(rounds(graph, fitted_weights(method), threshold), maxlen=1)[0][0]


def stack_graph(membranes: Bytes, method: Method, scale: int = 1) -> tuple[Array, Graph]:
    """The fragments of a whole stack that fits in memory, and their graph."""
    fragments, _ = cut(membranes, None, method, scale, np.s_[:, :, :])
    outer = np.concatenate(faces(fragments, range(method != "cubic", 3)), axis=None)
    return fragments, region_graph(fragments, membranes, method, scale, Runs(fragments), outer)


def segment_image(membranes: Bytes, threshold: float = THRESHOLD, scale: int = 1) -> Array:
    """The cells of one image, numbered from 1. `membranes` is 255 × the probability."""
    fragments, graph = stack_graph(membranes[None], "2d", scale)
    segments = agglomerate(graph, "2d", threshold) + 1
    used = graph.bodies[:, 0] > 0
    used[0] = False
    numbers: Array = np.unique(segments * used, return_inverse=True)[1].astype(np.uint32)[
        fragments[0]
    ]
    return numbers
