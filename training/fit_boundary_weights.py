"""Fits the weights by which `segment` joins fragments, and measures them on `val`.

MACS_DATA must hold domains/ and stacks/. Only the `train` splits of cremi-a, snemi3d and fib25 are
fitted on. The maps come from several shipped models, so the weights suit more than one.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage, optimize, sparse, special

import macs_deploy
from macs_serving.segmentation import agglomeration
from macs_serving.segmentation.metrics import Contingency, away_from_boundaries

DATA = Path(os.environ["MACS_DATA"])
PIXEL_NM = {"cremi-a": 4, "snemi3d": 6, "fib25": 10, "isbi2012": 4, "vnc": 4.6}
FITTED_ON = ["cremi-a", "snemi3d", "fib25"]
STACKS = {"thick": "snemi3d", "cubic": "fib25"}
FIRST_GUESS = {"constant": -2, "side by side": 8, "mean p": -12, "open share of overlap": 0}
FIRST_GUESS |= {"share of the smaller's size": 6, "share of the larger's size": 6}
PASSES = 3
"""Each pass adds the edges that the weights so far meet in any round, and fits on them all."""
RIDGE = 1e-3
LEAN = {"2d": 0.3, "thick": 0, "cubic": 0}
"""Added to the log odds, and chosen on `val`. Within one image, a merge does not spread."""


def predict(raw, name, model, three_axes=False):
    with tempfile.TemporaryDirectory() as folder:
        options = {"model": model, "pixel_size": PIXEL_NM[name], "membranes": "dark"}
        options["three_axes"] = three_axes
        macs_deploy.predict(np.ascontiguousarray(raw), out := Path(folder, "map.tif"), **options)
        return tifffile.imread(out).reshape(raw.shape)


def examples(method, split):
    """Each is a set's name, a graph, and the pixels that each node shares with each true cell."""
    if method == "2d":
        for name in FITTED_ON if split == "train" else PIXEL_NM:
            folders = (DATA / "domains" / name / split / kind for kind in ("raw", "membranes"))
            raw, masks = (np.stack([Image.open(p) for p in sorted(f.iterdir())]) for f in folders)
            count = max(4, 4_000_000 // raw[0].size)
            for model in ["general", *FITTED_ON] if split == "train" else ["general"]:
                for p, mask in zip(predict(raw[:count], name, model), masks, strict=False):
                    yield name, *example(p[None], ndimage.label(mask == 0)[0][None], method)
        return
    name = STACKS[method]
    raw, ids = (
        tifffile.imread(DATA / "stacks" / name / split / f"{k}.tif") for k in ("raw", "labels")
    )
    for model in ["general", name] if split == "train" else ["general"]:
        # `segment` predicts cubic voxels along all three axes, but a user's map may not be.
        for three_axes in [method == "cubic"] + [False] * (method == "cubic" and split == "train"):
            yield (
                name,
                *example(predict(raw, name, model, three_axes), away_from_boundaries(ids), method),
            )


def example(membranes, truth, method):
    fragments, graph = agglomeration.stack_graph(membranes, method)
    places, shape = (
        (fragments[truth > 0], truth[truth > 0]),
        (len(graph.bodies), int(truth.max()) + 1),
    )
    return graph, sparse.csr_array((np.ones(len(places[0])), places), shape)


def grouped(shared, groups):
    return sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups))))) @ shared


def edges_met(graph, shared, weights):
    """Features; the chance that both sides lie in one cell; and how much that matters."""
    first = np.arange(len(graph.bodies)), graph
    for groups, joined in [first, *agglomeration.rounds(graph, weights, 0.5)][:-1]:
        cells, (a, b) = grouped(shared, groups), joined.edges.T
        sizes = cells.sum(1)
        same = cells[a].multiply(cells[b]).sum(1) / np.maximum(sizes[a] * sizes[b], 1)
        table = np.column_stack([values for _, values in agglomeration.features(joined)])
        yield table, same, np.sqrt(np.minimum(sizes[a], sizes[b]))


def logistic(table, same, importance):
    mean, std = table.mean(0), table.std(0)
    x, share = (table - mean) / np.where(std > 1e-6, std, np.inf), importance / importance.sum()
    x[:, 0] = 1

    def loss(w):
        z = x @ w
        value = share @ (np.logaddexp(0, z) - same * z) + RIDGE / 2 * w[1:] @ w[1:]
        return value, x.T @ (share * (special.expit(z) - same)) + RIDGE * np.r_[0, w[1:]]

    w = optimize.minimize(loss, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B").x
    slopes = w / np.where(std > 1e-6, std, np.inf)
    return np.r_[w[0] - slopes @ mean, slopes[1:]]


def fit(method):
    train, weights, met = list(examples(method, "train")), FIRST_GUESS, []
    names = [name for name, _ in agglomeration.features(train[0][1])]
    for _ in range(PASSES):
        met += [edges for _, graph, shared in train for edges in edges_met(graph, shared, weights)]
        fitted = logistic(*(np.concatenate(part).astype(float) for part in zip(*met, strict=True)))
        weights = {name: round(w, 4) for name, w in zip(names, fitted.tolist(), strict=True) if w}
    return weights | {"constant": round(weights["constant"] + LEAN[method], 4)}


def report(method, weights):
    val = list(examples(method, "val"))
    for threshold in 0.3, 0.4, 0.5, 0.6, 0.7:
        errors = {}
        for name, graph, shared in val:
            cells = grouped(shared, list(agglomeration.rounds(graph, weights, threshold))[-1][0])
            errors.setdefault(name, []).append(
                Contingency(cells.data, cells.sum(0), cells.sum(1)).vi()
            )
        by_set = np.array([np.mean(some, axis=0) for some in errors.values()])
        print(method, threshold, "splits, merges:", by_set.mean(0).round(3), by_set.sum(1).round(2))


if __name__ == "__main__":
    fitted = {method: fit(method) for method in ("2d", "thick", "cubic")}
    agglomeration.WEIGHTS.write_text(json.dumps(fitted, indent=2) + "\n")
    for method, weights in fitted.items():
        report(method, weights)
