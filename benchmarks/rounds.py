"""Annotation rounds from the leave-one-out students of adaptation.py, measured on `test`."""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import macs_deploy
from adaptation import sources, student
from baselines import dropout_score, laplace_score, published_rounds, random_score
from common import PIXEL_NM, domain, hardware, header, remembered, row, timed, work_folder
from macs_core.labels.datasets import load_dataset
from macs_training.adaptation.charts import draw_curves
from macs_training.adaptation.simulation import Annotator
from macs_training.networks import build
from macs_training.networks.weights import load_weights

SEEDS = 3
PUBLISHED_TOTALS = [21 * n for n in range(1, 7)]
BUDGETS = (0.1, 0.2, 0.4, 0.6, 0.8, 1.0)


def simulated(work, target, name, **options):
    out = work / target / name
    shutil.rmtree(out, ignore_errors=True)
    model, size = student(work, target), PIXEL_NM[target]
    return macs_deploy.simulate(domain(target), out=out, model=model, pixel_size=size, **options)[
        "rounds"
    ]


def splits(target):
    return [load_dataset(domain(target), split).sections for split in ("train", "test")]


def one_round(work, target, k, strategy):
    rows = simulated(
        work, target, f"{strategy}-{k}", k=k, rounds=1, patch=128, strategy=strategy, seeds=SEEDS
    )
    return [[r["dice"], r["vi"]] for r in rows if r["round"]]


def six_published_rounds(work, target):
    """(round, seed, metric)"""
    runs, data = [], splits(target)
    for seed in range(SEEDS):
        network, fits = load_weights(student(work, target))
        rows = published_rounds(
            network, laplace_score(network, fits), *data, PUBLISHED_TOTALS, 128, seed
        )
        runs.append([[r["dice"], r["vi"]] for r in rows])
    return np.swapaxes(runs, 0, 1).tolist()


def few_labels(work, targets, counts) -> None:
    table = {}
    for k in counts:
        for strategy in ("diverse", "random", "macs"):
            table[f"`{strategy}`, {k} patches"] = [
                remembered(
                    work / t / f"{strategy}-{k}.json", partial(one_round, work, t, k, strategy)
                )
                for t in targets
            ]
    published = np.array(
        [
            remembered(work / t / "published.json", partial(six_published_rounds, work, t))
            for t in targets
        ]
    )
    for number in (0, 2, 5):
        table[f"Published recipe, {PUBLISHED_TOTALS[number]} patches"] = published[:, number]

    header("Dice, VI (± over seeds)", *targets, "Mean")
    for name, values in table.items():
        cells = [*np.array(values), np.mean(values, 0)]
        row(
            name,
            *(
                "{:.3f} ± {:.3f}, {:.2f} ± {:.2f}".format(
                    *np.c_[c.mean(0), c.std(0, ddof=1)].ravel()
                )
                for c in cells
            ),
        )


def curve(work, target, method):
    if method == "defaults":
        return simulated(work, target, "curve")[1:]
    train, test = splits(target)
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
        network, score = build("compact"), random_score
    return published_rounds(network, score, train, test, totals, 256, 0)


def curves(work, targets) -> None:
    header("Dice, VI", *(f"{share:.0%}" for share in BUDGETS))
    means = []
    for method in ("defaults", "published recipe", "from scratch", "NeuroADDA"):
        runs = [
            remembered(work / t / f"curve-{method}.json", partial(curve, work, t, method))
            for t in targets
        ]
        # A queue of patches that never overlap runs out before the volume is covered.
        values = np.mean(
            [[[r["dice"], r["vi"]] for r in (run + run[-1:] * 6)[:6]] for run in runs], 0
        )
        row(method, *(f"{dice:.3f}, {vi:.2f}" for dice, vi in values))
        means += [
            {"strategy": method, "round": s, "share": s, "dice": d, "vi": v}
            for s, (d, v) in zip(BUDGETS, values, strict=True)
        ]
    draw_curves(work / "curves.png", means)


def small_rounds(work, target):
    return [r["dice"] for r in simulated(work, target, "small", k=8, rounds=4, patch=128)]


def steadiness(work, targets) -> None:
    """Does any round do harm?"""
    header("The least change in Dice from one round", *targets)
    small = [remembered(work / t / "small.json", partial(small_rounds, work, t)) for t in targets]
    large = [
        remembered(work / t / "curve-defaults.json", partial(curve, work, t, "defaults"))
        for t in targets
    ]
    large = [[s[0], *(r["dice"] for r in rows)] for s, rows in zip(small, large, strict=True)]
    for name, runs in {"Four rounds of 8 patches": small, "Budgets of 10–100%": large}.items():
        row(name, *(f"{np.diff(dices).min():+.3f}" for dices in runs))


def finetune_seconds(work, targets) -> None:
    header("One round of 8 patches", *targets)
    times = []
    for target in targets:
        with tempfile.TemporaryDirectory() as folder:
            annotator = Annotator.of(load_dataset(domain(target), "train"), Path(folder))
            options = {"model": student(work, target), "k": 8, "patch": 128}
            run = macs_deploy.score(list(annotator.masks), out=Path(folder, "run"), **options)
            annotator.annotate(run)
            times.append(timed("finetune", run.path, "--out", Path(folder, "model"))[0])
    row("`finetune`, whole command, s", *(f"{spent:.0f}" for spent in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["few", "curves", "steady", "time"])
    parser.add_argument("--patches", type=int, nargs="+", default=[8, 32], help="for few")
    work_folder(parser)
    arguments = parser.parse_args()
    print(hardware())
    if arguments.part == "few":
        few_labels(arguments.work, arguments.domains, arguments.patches)
    else:
        parts = {"curves": curves, "steady": steadiness, "time": finetune_seconds}
        parts[arguments.part](arguments.work, arguments.domains)


if __name__ == "__main__":
    main()
