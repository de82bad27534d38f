"""What the Laplace term adds, and what MC dropout costs."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorstore as ts
import torch
from scipy.stats import spearmanr
from torch.nn import functional as F

import macs_deploy
from adaptation import student
from baselines import dropout_score
from common import domain, hardware, header, real_sections, row, seconds, work_folder
from macs_core.grid import pad_to
from macs_core.labels.datasets import load_dataset
from macs_core.models.folder import open_model
from macs_training.data.windows import as_batch
from macs_training.networks.laplace import PRIOR, LaplaceHead, entropy, fit_hessian
from macs_training.networks.weights import load_weights


def signals(model, target):
    """Spearman correlation of each candidate signal with the error of 64 px patches on `val`."""
    network, fits = load_weights(model)
    train, val = (load_dataset(domain(target), split).sections for split in ("train", "val"))
    few = fit_hessian(network, [section.grey[:128, :128] for section in train[:8]])

    def activations(grey):
        logits, z, _ = network.activations(as_batch(pad_to(grey, 64)))
        return (
            logits,
            z,
            F.pad(z, (0, 0, 0, 0, 0, 1), value=1.0),
            logits.sigmoid() * (-logits).sigmoid(),
        )

    full = PRIOR * torch.eye(network.head.in_channels + 1, dtype=torch.float64)
    for section in train[:12]:
        _, _, z, slope = activations(section.grey[:256, :256])
        full += torch.einsum("nhw,nihw,njhw->ij", slope.mean(1), z, z)

    found, errors = {}, []
    for section in val:
        logits, z, with_bias, slope = activations(section.grey)
        nats, variance = entropy(logits), LaplaceHead(fits.hessian)(z**2)
        joint = torch.einsum("nihw,ij,njhw->nhw", with_bias, full.inverse().float(), with_bias)[
            :, None
        ]
        maps = {
            "Entropy alone": nats,
            "Entropy + σ²/2 (the default)": nats + variance / 2,
            "Entropy + σ²/2, tempered 100 times": nats + 50 * variance,
            "Entropy + σ²/2, H from 8 patches": nats + LaplaceHead(few)(z**2) / 2,
            "σ² alone": variance,
            "p(1 − p) σ²": slope * variance,
            "p(1 − p) σ², full H": slope * joint,
        }
        for name, values in maps.items():
            found.setdefault(name, []).append(
                F.avg_pool2d(values, 64 // network.shuffle).mean(1).ravel()
            )
        wrong = (F.pixel_shuffle(logits, network.shuffle) > 0) != (
            as_batch(pad_to(section.label, 64)) > 0
        )
        errors.append(F.avg_pool2d(wrong.float(), 64).ravel())
    return {
        name: spearmanr(torch.cat(values), torch.cat(errors))[0] for name, values in found.items()
    }


def shared_with_entropy(model, target, folder: Path) -> float:
    """The share of a default queue of 32 that is also chosen with the Laplace term removed."""
    run = macs_deploy.score(
        domain(target) / "train/raw", model=model, out=folder / "run", k=32, patch=128
    )
    copy = shutil.copytree(run.path, folder / "copy")
    store = ts.open({"driver": "zarr3", "kvstore": f"file://{copy}/scores.zarr"}).result()
    store[0].write(store[1].read().result()).result()
    plain = macs_deploy.select(copy, out=folder / "plain", k=32)
    return len({p.box for p in run.queue} & {p.box for p in plain.queue}) / 32


def laplace(work, targets) -> None:
    results = [signals(student(work, target), target) for target in targets]
    for target, result in zip(targets, results, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            result["Share of the queue kept without σ²"] = shared_with_entropy(
                student(work, target), target, Path(folder)
            )
    header("Spearman with patch error", *targets, "Mean")
    for name in results[0]:
        values = [result[name] for result in results]
        row(name, *(f"{value:.3f}" for value in [*values, np.mean(values)]))


def dropout() -> None:
    network, fits = load_weights(open_model())
    grey, head = next(real_sections(1, 2048)), LaplaceHead(fits.hessian)

    def single(grey):
        logits, z, _ = network.activations(as_batch(grey))
        return F.avg_pool2d(entropy(logits), 4).mean(1) + head(F.avg_pool2d(z * z, 4)).mean(1) / 2

    methods = {"Laplace, one pass": single} | {
        f"MC dropout, {n} passes": dropout_score(network, n) for n in (5, 20)
    }
    times = {name: min(seconds(method, grey) for _ in range(2)) for name, method in methods.items()}
    header("In eager PyTorch", "Mpx/s", "Times as long")
    for name, spent in times.items():
        row(name, f"{grey.size / spent / 1e6:.2f}", f"{spent / min(times.values()):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["laplace", "dropout"])
    work_folder(parser)
    a = parser.parse_args()
    print(hardware())
    parts = {
        "laplace": lambda: laplace(a.work, a.domains),
        "dropout": dropout,
    }
    with torch.no_grad():
        for name in a.parts:
            parts[name]()


if __name__ == "__main__":
    main()
