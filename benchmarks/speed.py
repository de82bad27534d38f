"""Whole commands beside the published method, MONAI and the bare graph. It draws speed.png."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from accuracy import PAPER, briefly_trained
from commands import every_command
from common import data, domain, hardware, header, real_sections, row, seconds, timed, write_stack
from loops import training_rates
from macs_core.defaults import ARCH
from macs_core.labels.datasets import load_dataset
from macs_core.models.folder import open_model
from macs_core.models.graph import PIXELS, SCORING_OUTPUTS
from macs_core.runs.folder import open_run
from macs_core.threads import ordered_map, usable_cores
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.inference.runtimes.engine import open_engine
from macs_training.data.crops import Example, Pool
from peers import peer_seconds
from published import published_rate

PARTS = ["headline", "sizes", "unet", "commands", "training"]
ROUNDS = 3
UNET_WINDOW = 256


def bare_rate(section, choice) -> float:
    """Of the fused graph alone, on a block with no halo."""
    threads, block = usable_cores(), np.ascontiguousarray(section[None, None, :2048, :2048])
    engine = open_engine(open_model(), SCORING_OUTPUTS, [], choice, threads)
    engine.expect([block.shape[1:]])
    for blocks in (2 * threads, 24 * threads):  # The first pass warms up.
        spent = seconds(list, ordered_map(engine.run, [{PIXELS: block}] * blocks, threads))
    return blocks * block.size / 1e6 / spent


def draw(path, rates) -> None:
    figure = Figure((7, 2), layout="constrained")
    axes, slowest = figure.subplots(), min(rates.values())
    names = ["macs-deploy score" if name == "score" else name for name in rates]
    bars = axes.barh(names, list(rates.values()), color=["#a8b3bd"] * 3 + ["#3b7dbf"])
    labels = [f"{rate:.3g} Mpx/s ({rate / slowest:,.0f}×)" for rate in rates.values()]
    axes.bar_label(bars, labels, padding=4)
    axes.set(xticks=[], xlim=(0, 1.4 * max(rates.values())))
    axes.tick_params(left=False)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=130)


def headline(folder, large, sections) -> None:
    section, mpx, outs = next(real_sections(1)), sections * 4096**2 / 1e6, itertools.count()

    def peer(name, sample):
        return mpx / peer_seconds(name, large, "general", sections, sample)

    def ours(command, suffix=""):
        return mpx / timed(command, large, "--out", folder / f"out-{next(outs)}{suffix}")[0]

    def bare(runtime, precision):
        return bare_rate(section, Choice(runtime, "cpu", precision))

    # These take turns, so that a spell in which the machine is slow cannot favour one of them.
    compared = {
        "Published method": lambda: published_rate(section),
        "MONAI, tuned": lambda: peer("monai-tuned", 10),
        "score": lambda: ours("score"),
        "Bare graph, openvino int8": lambda: bare("openvino", "int8"),
    }
    rounds = [{name: job() for name, job in compared.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(r[name] for r in rounds) for name in compared}
    rates |= {
        "MONAI, defaults": peer("monai", 3),
        "predict to Zarr": ours("predict", ".zarr"),
        "predict to TIFF": ours("predict", ".tif"),
        "Bare graph, openvino float32": bare("openvino", "float32"),
        "Bare graph, onnxruntime int8": bare("onnxruntime", "int8"),
        "Bare graph, onnxruntime float32": bare("onnxruntime", "float32"),
    }
    header(f"On {mpx:,.0f} Mpx", "Mpx/s", "× published")
    for name, rate in sorted(rates.items(), key=lambda pair: pair[1]):
        row(name, f"{rate:.3g}", f"{rate / rates['Published method']:,.0f}")
    header("`score` beside", "Ratio of the medians", "In each round")
    for name in (name for name in compared if name != "score"):
        digits = 0 if name == "Published method" else 2
        ratios = [f"{r['score'] / r[name]:,.{digits}f}" for r in (rates, *rounds)]
        row(name, ratios[0], "; ".join(ratios[1:]))
    shown = "Published method", "MONAI, defaults", "MONAI, tuned", "score"
    draw(Path("speed.png"), {name: rates[name] for name in shown})


def paper_unet(folder, large, sections, model) -> None:
    """Both are timed as whole commands on a sample, and their passes then count for the rest."""
    model = model or briefly_trained(folder, PAPER)
    # MONAI's windows do not overlap, so the size of a section makes no difference to it.
    write_stack(pieces := folder / "pieces.tif", real_sections(12, 1024), 12, 1024)
    peer = peer_seconds("monai-tuned", pieces, model, 16 * sections, 5, "--window", UNET_WINDOW)
    out, mpx = folder / "unet-run", sections * 4096**2 / 1e6
    spent, peak = timed("score", large, "--model", model, "--roi", "0:1,:,:", "--out", out)
    record = open_run(out).record
    spent += record.timings["scoring_s"] * (sections - 1)
    header(f"The paper's U-Net on {mpx:,.0f} Mpx", "Mpx/s", "× tuned MONAI", "Peak MB")
    row("MONAI, tuned", f"{mpx / peer:.3g}", "1.00", "")
    row(f"score, in {record.precision}", f"{mpx / spent:.3g}", f"{peer / spent:.2f}", f"{peak:.0f}")


def section_sizes(folder, pixels) -> None:
    rates = {}
    header("Sections", "Mpx/s", "Share of 4096²", "Peak MB")
    for side in 4096, 256, 512, 1024, 3000, 5000, 10000:
        count, volume = round(pixels / side**2), folder / f"{side}.tif"
        write_stack(volume, real_sections(count, side), count, side)
        spent, peak = timed("score", volume, "--out", folder / f"run-{side}")
        rates[side] = rate = count * side**2 / 1e6 / spent
        row(f"{count:,} of {side:,}²", f"{rate:.1f}", f"{rate / rates[4096]:.0%}", f"{peak:.0f}")
        volume.unlink()


def training() -> None:
    sections = load_dataset(domain("vnc"), "train").sections
    pool = Pool([Example.labelled(s.grey, s.label) for s in sections])
    training_rates([pool], "cpu", {ARCH: 600})
    print("\nBeside a job that keeps one core busy:")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            training_rates([pool], "cpu", {ARCH: 300})
        finally:
            busy.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--sections", type=int, default=120, help="of 4096²; 120 are 2 Gpx")
    parser.add_argument("--unet", help="a trained U-Net, to save training one briefly")
    a = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_stack(large := folder / "large.tif", real_sections(a.sections), a.sections)
        parts = {
            "headline": lambda: headline(folder, large, a.sections),
            "sizes": lambda: section_sizes(folder, a.sections * 4096**2),
            "unet": lambda: paper_unet(folder, large, a.sections, a.unet),
            "commands": lambda: every_command(folder, data() / "files/isbi-stack.tif", large),
            "training": training,
        }
        for part in a.parts:
            parts[part]()


if __name__ == "__main__":
    main()
