"""`simulate`: the whole loop, with a dataset's published masks standing in for the annotator."""

import csv
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from macs_deploy.api.adapt import adapt
from macs_deploy.api.distill import STEPS
from macs_deploy.api.evaluate import evaluate
from macs_deploy.api.finetune import finetune
from macs_deploy.api.score import as_list, score
from macs_deploy.api.weigh import Sources, open_sources
from macs_deploy.core.errors import NoPatches, require
from macs_deploy.core.model import Model, PathLike, open_model
from macs_deploy.core.progress import log
from macs_deploy.core.staging import job_key, staged
from macs_deploy.core.types import Bytes
from macs_serving.run import Run, Settings
from macs_serving.selection import MAX_K, check_settings
from macs_training import tuning
from macs_training.charts import draw_curves
from macs_training.datasets import Dataset, load_dataset

BUDGETS = (0.1, 0.2, 0.4, 0.6, 0.8, 1.0)
METRICS = ("dice", "iou", "precision", "recall", "vi", "vi_mask")
DENSE = 0.15
"""Past this share of the volume, nearby sections have to be annotated too."""


@dataclass(frozen=True)
class Annotator:
    """A dataset's training images as stacks, one for each image size, and their masks."""

    masks: dict[str, Bytes]

    @classmethod
    def of(cls, data: Dataset, folder: Path) -> "Annotator":
        folder.mkdir(parents=True, exist_ok=True)
        masks = {}
        for shape in dict.fromkeys(section.label.shape for section in data.sections):
            sections = [section for section in data.sections if section.label.shape == shape]
            path = folder.resolve() / f"{shape[0]}x{shape[1]}.tif"
            if not path.exists():
                with staged(path, job_key()) as stage:
                    stack = np.concatenate(
                        [s.volume.read(s.volume.box.section(s.z)) for s in sections]
                    )
                    tifffile.imwrite(stage.path, stack, photometric="minisblack")
            masks[str(path)] = np.stack([section.label for section in sections])
        return cls(masks)

    def annotate(self, run: Run) -> None:
        for patch in run.queue:
            label = self.masks[patch.volume][patch.box.slices][0]
            tifffile.imwrite(run.path / "labels" / f"{patch.stem}.tif", label)


def simulate(
    dataset: PathLike,
    *,
    out: PathLike | None = None,
    source: Sources = None,
    model: PathLike | Model | None = None,
    budget: float | Sequence[float] = BUDGETS,
    k: int | None = None,
    rounds: int = 6,
    patch: int = 256,
    strategy: str | Sequence[str] = "diverse",
    seeds: int = 1,
    split: str = "test",
    steps: int = tuning.STEPS,
    adapt_steps: int = STEPS,
    pixel_size: float | None = None,
) -> dict[str, Any]:
    """Rounds of `score`, annotation and `finetune` on `train`, with `evaluate` after each.

    The first student is `model`, or else `adapt`'s from the sources. Each round brings the
    labelled share of the volume up to the next `budget` or, given `k`, adds `k` patches for
    `rounds` rounds. Writes curve.csv and curve.png. A stopped job continues.
    """
    data = load_dataset(dataset, "train", pixel_size)
    require(data.has_splits, f"{dataset} needs a train and a {split} folder.")
    measured_on = load_dataset(dataset, split, pixel_size).digest
    strategies, shares = as_list(strategy), sorted(as_list(budget))
    for name in strategies:
        check_settings(Settings(k=1 if k is None else k, patch=patch, strategy=name))
    require(shares and 0 < shares[0] <= shares[-1] <= 1, "Each --budget is a share from 0 to 1.")
    require(seeds >= 1 and rounds >= 1, "--seeds and --rounds must be at least 1.")
    pixels = sum(section.label.size for section in data.sections)
    totals = (
        [k * (n + 1) for n in range(rounds)]
        if k
        else sorted({max(1, round(s * pixels / patch**2)) for s in shares})
    )
    options: dict[str, Any] = {"pixel_size": data.pixel_size_nm}
    nearby = 0 if totals[-1] * patch**2 > DENSE * pixels else None

    out = Path(out or f"{data.name}-simulation")
    origin = (
        [open_model(model).identity]
        if model
        else [m.identity for m in open_sources(source).values()]
    )
    identities = data.digest, measured_on
    key = job_key(
        identities, origin, totals, patch, strategies, seeds, split, steps, adapt_steps, options
    )
    rows: list[dict[str, Any]] = []
    with staged(out, key) as stage:
        work = stage.path.parent
        stage.checkpoint.touch()
        annotator = Annotator.of(data, work / "volumes")
        volumes = sorted(annotator.masks, key=lambda name: -annotator.masks[name].size)
        first = (
            open_model(model)
            if model
            else adapt(volumes[0], work / "student", source=source, steps=adapt_steps, **options)
        )

        def measured(current: Model) -> dict[str, float]:
            result = evaluate(dataset, model=current, split=split, pixel_size=pixel_size)
            return {name: round(result[name], 5) for name in METRICS}

        unlabelled = measured(first)
        for name, seed in ((name, seed) for name in strategies for seed in range(seeds)):
            current, runs, metrics = first, list[Run](), unlabelled
            for number, total in enumerate([0, *totals]):
                if number:
                    folder = work / f"{name}-{seed}-{number}"
                    wanted = min(total - sum(len(run.queue) for run in runs), MAX_K)
                    try:
                        run = score(
                            volumes,
                            model=current,
                            out=folder / "run",
                            k=wanted,
                            patch=patch,
                            strategy=name,
                            exclude=runs,
                            nearby=nearby,
                            seed=seed,
                            **options,
                        )
                    except NoPatches:
                        log.info("No unlabelled patch is left after %d rounds.", number - 1)
                        break
                    annotator.annotate(run)
                    runs.append(run)
                    current = finetune(
                        runs, out=folder / "model", encoding="white", steps=steps, seed=seed
                    )
                    metrics = measured(current)
                queued = [p for run in runs for p in run.queue]
                share = round(sum(p.box.size for p in queued) / pixels, 5)
                rows.append(
                    {
                        "strategy": name,
                        "seed": seed,
                        "round": number,
                        "patches": len(queued),
                        "share": share,
                    }
                    | metrics
                )
                log.info(
                    "%s, seed %d, round %d: Dice %.3f, VI %.2f",
                    name,
                    seed,
                    number,
                    metrics["dice"],
                    metrics["vi"],
                )

        shutil.rmtree(stage.path, ignore_errors=True)
        stage.path.mkdir()
        with (stage.path / "curve.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        draw_curves(stage.path / "curve.png", rows)
    return {
        "csv": str(out.resolve() / "curve.csv"),
        "plot": str(out.resolve() / "curve.png"),
        "rounds": rows,
    }
