"""The paper's experiment: six rounds from a leave-one-out student, beside three baselines."""

import argparse
import shutil
from functools import partial

import numpy as np
import torch

import macs_deploy
from adaptation import sources, student
from baselines import dropout_score, laplace_score, published_rounds, random_score
from common import PIXEL_NM, domain, hardware, header, remembered, row, work_folder
from macs_core.defaults import ARCH
from macs_core.labels.datasets import load_dataset
from macs_training.adaptation.charts import draw_curves
from macs_training.networks import build
from macs_training.networks.weights import load_weights

BUDGETS = (0.1, 0.2, 0.4, 0.6, 0.8, 1.0)


def curve(work, target, method):
    if method == "defaults":
        shutil.rmtree(out := work / target / "curve", ignore_errors=True)
        options = {"model": student(work, target), "pixel_size": PIXEL_NM[target]}
        return macs_deploy.simulate(domain(target), out=out, **options)["rounds"][1:]
    train, test = (load_dataset(domain(target), split).sections for split in ("train", "test"))
    totals = [round(share * sum(s.grey.size for s in train) / 256**2) for share in BUDGETS]
    if method == "published recipe":
        network, fits = load_weights(student(work, target))
        score = laplace_score(network, fits)
    elif method == "NeuroADDA":
        table = student(work, target).manifest.training["sources"]
        network, _ = load_weights(
            sources(work, target)[min(table, key=lambda n: table[n]["distance"])]
        )
        score = dropout_score(network)
    else:
        torch.manual_seed(0)
        network, score = build(ARCH), random_score
    return published_rounds(network, score, train, test, totals, 256, 0)


def curves(work, targets) -> None:
    header("Dice, `vi_segments`", *(f"{share:.0%}" for share in BUDGETS))
    means = []
    for method in ("defaults", "published recipe", "from scratch", "NeuroADDA"):
        runs = [
            remembered(work / t / f"curve-{method}.json", partial(curve, work, t, method))
            for t in targets
        ]
        # A queue of patches that never overlap runs out before the volume is covered.
        values = np.mean(
            [[[r["dice"], r["vi_segments"]] for r in (run + run[-1:] * 6)[:6]] for run in runs], 0
        )
        row(method, *(f"{dice:.3f}, {vi:.2f}" for dice, vi in values))
        means += [
            {"strategy": method, "round": s, "share": s, "dice": d, "vi_segments": v}
            for s, (d, v) in zip(BUDGETS, values, strict=True)
        ]
    draw_curves(work / "curves.png", means)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    work_folder(parser)
    arguments = parser.parse_args()
    print(hardware())
    curves(arguments.work, arguments.domains)
