"""The default network beside the paper's U-Net, each trained on one set, and what speed costs.

`train` wants a GPU. `draw` times each network on the CPU, and draws trade-off.png from both.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

import macs_deploy
from common import domain, hardware, header, real_sections, remembered, row, write_stack

DOMAINS = ["vnc", "snemi3d", "isbi2012"]
HARDEST = "snemi3d"
PAPER, LONG = "unet-64", "compact-24-long"
COMPARED = {
    PAPER: {"arch": "unet", "steps": 5000},
    "slim-16": {},
    LONG: {"arch": "compact", "steps": 30000, "batch": 32},
}
FORMS = [("compact", 24), ("slim", 24)]
OTHERS = {f"{a}-{w}": {"arch": a, "width": w} for a, w in FORMS}
NETWORKS = COMPARED | OTHERS


def accuracy(work, name, target):
    def measure():
        model = macs_deploy.train(domain(target), out=work / target / name, **NETWORKS[name])
        # The reference runs in float32, in its favour. The others run in int8, as by default.
        how = {"runtime": "torch", "precision": "float32"} if name == PAPER else {"device": "cpu"}
        results = {
            split: macs_deploy.evaluate(domain(target), model=model, split=split, **how)
            for split in ("val", "test")
        }
        return {split: [result["dice"], result["vi"]] for split, result in results.items()}

    return remembered(work / target / f"{name}.json", measure)["test"]


def briefly_trained(folder, name):
    """Just enough to have something to quantise. The weights do not change the time."""
    options = NETWORKS[name] | {"steps": 24 if name == PAPER else 200, "batch": 4}
    return macs_deploy.train(domain("vnc"), out=folder / name, **options).path


def rate(work, name) -> float:
    """Mpx/s of `score`'s pass, in int8."""
    model, sections = briefly_trained(work / "timed", name), 1 if name == PAPER else 16
    with tempfile.TemporaryDirectory() as folder:
        write_stack(volume := Path(folder, "v.tif"), real_sections(sections), sections)
        options = {"device": "cpu", "precision": "int8", "k": 1}
        run = macs_deploy.score(volume, model=model, out=Path(folder, "run"), **options)
    return run.record.timings["scored_mpx"] / run.record.timings["scoring_s"]


def train(work, networks, targets) -> None:
    header("Dice, VI", *targets)
    for name in networks:
        results = {t: accuracy(work, name, t) for t in targets if name in COMPARED or t == HARDEST}
        row(name, *("{:.3f}, {:.2f}".format(*results[t]) if t in results else "" for t in targets))


def draw(work) -> None:
    rates = {
        n: remembered(work / f"{n}.json", partial(rate, work, n)) for n in NETWORKS if n != LONG
    }
    header("Network", "Mpx/s")
    for name, value in rates.items():
        row(name, f"{value:.3g}")
    rates[LONG] = rates["compact-24"]
    figure = Figure((9, 3.4), layout="constrained")
    titles = "Dice (higher is better)", "VI (lower is better)"
    for metric, (axes, title) in enumerate(zip(figure.subplots(1, 2), titles, strict=True)):
        for name, x in rates.items():
            y, default = accuracy(work, name, HARDEST)[metric], name == "slim-16"
            axes.plot(x, y, "o", color="#3b7dbf" if default else "#7d8891")
            place = {"xytext": (-6, 0), "textcoords": "offset points", "ha": "right"}
            if name == PAPER:
                axes.axhline(y, color="#7d8891", linewidth=0.7, linestyle=":")
                place |= {"xytext": (6, 6), "ha": "left"}
            axes.annotate(name, (x, y), fontsize=8, va="center", **place)
        axes.set(xscale="log", xlabel="Mpx/s on the CPU", title=f"{title} on {HARDEST}")
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("trade-off.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["train", "draw"])
    parser.add_argument("--work", type=Path, required=True, help="keeps models and results")
    parser.add_argument("--domains", nargs="+", default=DOMAINS, choices=DOMAINS)
    parser.add_argument("--networks", nargs="+", default=list(NETWORKS), choices=list(NETWORKS))
    a = parser.parse_args()
    print(hardware())
    if a.part == "train":
        train(a.work, a.networks, a.domains)
    else:
        draw(a.work)


if __name__ == "__main__":
    main()
