"""`simulate`: annotation rounds, with a dataset's published masks standing in for the annotator."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import tifffile

from macs_core.errors import NoPatches, require
from macs_core.labels.datasets import Dataset
from macs_core.labels.painting import Paint
from macs_core.models.folder import Model
from macs_core.progress import log
from macs_core.runs.folder import Run
from macs_core.runs.record import MAX_K, Settings
from macs_core.staging import whole_file
from macs_core.types import Bytes
from macs_training.adaptation.charts import draw_curves

METRICS = ("dice", "iou", "precision", "recall", "vi", "vi_mask", "vi_segments")
DENSE = 0.15
"""Past this share of the volume, nearby sections have to be annotated too."""


@dataclass(frozen=True)
class Annotator:
    """A dataset's training images as stacks, one for each image size, and their masks."""

    masks: dict[str, Bytes]
    paint: Paint

    @classmethod
    def of(cls, data: Dataset, folder: Path, paint: Paint) -> Self:
        folder.mkdir(parents=True, exist_ok=True)
        masks = {}
        for shape in dict.fromkeys(section.label.shape for section in data.sections):
            sections = [section for section in data.sections if section.label.shape == shape]
            if not (path := folder.resolve() / f"{shape[0]}x{shape[1]}.tif").exists():
                stack = np.concatenate([s.volume.read(s.volume.box.section(s.z)) for s in sections])
                with whole_file(path) as draft:
                    tifffile.imwrite(draft, stack, photometric="minisblack")
            masks[str(path)] = np.stack([section.label for section in sections])
        return cls(masks, paint)

    @property
    def volumes(self) -> list[str]:
        """The largest first."""
        return sorted(self.masks, key=lambda name: -self.masks[name].size)

    def annotate(self, run: Run, seed: int = 0) -> Counter[str]:
        """Labels the patches that are not rejected. Returns the effort that it took."""
        rng, effort = np.random.default_rng(seed), Counter[str](traced_px=0, clicks=0)
        for number, patch in zip(rng.permutation(len(run.queue)), run.accepted(), strict=False):
            truth = self.masks[patch.volume][patch.box.slices][0]
            label, traced_px, clicks = self.paint(truth, run.read_map(patch), int(number), rng)
            run.write_crop("labels", patch, label)
            effort.update(traced_px=traced_px, clicks=clicks)
        return effort


def trials(
    strategies: Sequence[str], seeds: int, k: int | None, patch: int
) -> list[tuple[str, int]]:
    """Each strategy with each seed. Mistakes show here, and not after the first model is made."""
    require(seeds >= 1, "--seeds must be at least 1.")
    for name in strategies:
        Settings(k=1 if k is None else k, patch=patch, strategy=name).checked()
    return list(product(strategies, range(seeds)))


def patch_totals(
    data: Dataset, patch: int, k: int | None, rounds: int, shares: Sequence[float]
) -> list[int]:
    """How many patches are labelled after each round."""
    require(shares and 0 < min(shares) <= max(shares) <= 1, "Each --budget is a share from 0 to 1.")
    require(rounds >= 1, "--rounds must be at least 1.")
    if k:
        return [k * (n + 1) for n in range(rounds)]
    pixels = sum(section.label.size for section in data.sections)
    return sorted({max(1, round(share * pixels / patch**2)) for share in shares})


@dataclass(frozen=True)
class Simulation:
    """It is given the very commands that a user would run, with their other options filled in."""

    annotator: Annotator
    totals: Sequence[int]
    patch: int
    score: Callable[..., Run]
    finetune: Callable[..., Model]
    evaluate: Callable[..., dict[str, Any]]

    def curve(self, model: Model, strategy: str, seed: int, work: Path) -> Iterator[dict[str, Any]]:
        """One row for the first model, and one after each round."""
        pixels, runs = sum(mask.size for mask in self.annotator.masks.values()), list[Run]()
        nearby = 0 if self.totals[-1] * self.patch**2 > DENSE * pixels else None
        options = {"patch": self.patch, "strategy": strategy, "nearby": nearby, "seed": seed}
        effort = Counter[str](traced_px=0, clicks=0)
        for number, total in enumerate([0, *self.totals]):
            if number:
                folder = work / f"{strategy}-{seed}-{number}"
                k = min(total - sum(len(run.queue) for run in runs), MAX_K)
                try:
                    run = self.score(model=model, out=folder / "run", k=k, exclude=runs, **options)
                except NoPatches:
                    log.info("No unlabelled patch is left after %d rounds.", number - 1)
                    return
                effort.update(self.annotator.annotate(run, 1000 * seed + number))
                runs.append(run)
                model = self.finetune(runs, out=folder / "model", encoding="white", seed=seed)
            result, queued = self.evaluate(model=model), [p for run in runs for p in run.queue]
            where = f"{strategy}, seed {seed}, round {number}"
            log.info("%s: Dice %.3f, VI %.2f", where, result["dice"], result["vi_segments"])
            row = {"strategy": strategy, "seed": seed, "round": number, "patches": len(queued)}
            share = round(sum(p.box.size for p in queued) / pixels, 5)
            figures = {name: round(result[name], 5) for name in METRICS}
            yield row | {"share": share} | figures | effort


def write_curves(folder: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    folder.mkdir(exist_ok=True)
    with (folder / "curve.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    draw_curves(folder / "curve.png", rows)
