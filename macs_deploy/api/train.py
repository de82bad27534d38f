"""`train`: fit a source model on labelled data."""

import hashlib
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from macs_deploy.api.models import FIT_WINDOWS, PARITY_WINDOWS, write_model, write_network
from macs_deploy.core.errors import require
from macs_deploy.core.model import Manifest, Model, PathLike, TrainingData
from macs_deploy.core.staging import Stage, job_key
from macs_training.crops import Example, Pool
from macs_training.datasets import Section, load_train_and_val
from macs_training.fit import fit, pick_device
from macs_training.networks import Network, build, resolve_width
from macs_training.recipe import Recipe
from macs_training.windows import sample_windows, window_dice

ZOOM = 1.5
"""Crops are scaled by up to this either way, which sets the range of pixel sizes a model takes."""
CROPS_PER_WINDOW = 128
"""One validation window for so many training crops keeps validation to a tenth of a short run."""


def train(
    datasets: PathLike | Sequence[PathLike],
    *more: PathLike,
    out: PathLike,
    arch: str = "compact",
    width: int | None = None,
    steps: int = 4000,
    batch: int = 8,
    seed: int = 0,
    pixel_size: float | Sequence[float] | None = None,
    membrane_width: float | Sequence[float] | None = None,
    terms: str | Sequence[str] | None = None,
    membranes: str = "auto",
    device: str = "auto",
) -> Model:
    """Fit on each dataset's `train`, keep the best checkpoint on `val`, and export.

    `pixel_size` (nm), `membrane_width` (px, to draw membranes from neuron ids) and `terms`
    (a licence, for the manifest) are each given once for all datasets, or once for each.
    Calling it again after an interruption continues from the last checkpoint.
    """
    paths = [*([datasets] if isinstance(datasets, str | os.PathLike) else datasets), *more]
    require(paths, "Give at least one dataset.")
    width, recipe = resolve_width(arch, width), Recipe(steps, seed, batch)
    where = pick_device(device)
    sizes = _one_each("--pixel-size", pixel_size, len(paths))
    licences = _one_each("--terms", terms, len(paths))
    bands = _one_each("--membrane-width", membrane_width, len(paths))
    loaded = [
        load_train_and_val(p, size, membranes, band)
        for p, size, band in zip(paths, sizes, bands, strict=True)
    ]
    pools = [_pool(data.sections) for data, _ in loaded]
    held_out = [_pool(val) for _, val in loaded]
    records = [
        TrainingData(
            name=data.name,
            pixels=sum(section.grey.size for section in data.sections),
            pixel_size_nm=data.pixel_size_nm,
            terms=licence,
        )
        for (data, _), licence in zip(loaded, licences, strict=True)
    ]

    def make(stage: Stage) -> Manifest:
        count = min(max(steps * batch // CROPS_PER_WINDOW, 4), PARITY_WINDOWS)
        windows = [sample_windows([pool], count) for pool in held_out]

        def validate(network: Network) -> float:
            return statistics.mean(window_dice(network, domain) for domain in windows)

        torch.manual_seed(seed)
        network = build(arch, width)
        best = fit(network, pools, recipe, where, validate=validate, checkpoint=stage.checkpoint)
        manifest = Manifest(
            name=Path(out).resolve().name,
            kind="source",
            architecture=arch,
            width=width,
            training_data=records,
            training={
                "steps": steps,
                "batch": batch,
                "seed": seed,
                "val_dice": round(best or 0, 4),
            },
        )
        if known := [record.pixel_size_nm for record in records if record.pixel_size_nm]:
            manifest.pixel_size_nm = round(statistics.geometric_mean(known), 3)
            manifest.pixel_size_range_nm = round(min(known) / ZOOM, 3), max(known) * ZOOM
        else:
            manifest.usual_resampling = 1.0
        images = [window.grey for window in sample_windows(pools, FIT_WINDOWS)]
        return write_network(
            stage.path, manifest, network, images, sample_windows(held_out, PARITY_WINDOWS)
        )

    pixels = hashlib.sha256()
    for example in (e for pool in pools + held_out for e in pool.examples):
        pixels.update(example.grey.tobytes() + example.target.tobytes())
    return write_model(out, job_key(pixels.hexdigest(), records, arch, width, recipe), make)


def _pool(sections: Sequence[Section]) -> Pool:
    return Pool([Example.labelled(s.grey, s.label) for s in sections], (1 / ZOOM, ZOOM))


def _one_each(option: str, values: Any, count: int) -> list[Any]:
    if isinstance(values, str | int | float | None) or not values:
        return [None if values in ([], ()) else values] * count
    require(
        len(values) in (1, count), f"Give {option} once, or once for each of the {count} datasets."
    )
    return list(values) * (count // len(values))
