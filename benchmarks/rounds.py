"""One round of annotation from each leave-one-out student, with simulated annotators.

Each seed has its own volume, student, queue and fine-tuning. Finished results are kept in --work,
so two processes can share the seeds, and a third call then prints the tables.
"""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import macs_deploy
from adaptation import student, volume_file
from common import PIXEL_NM, domain, hardware, header, remembered, row, work_folder
from macs_serving.quality.annotators import ANNOTATORS
from macs_training.adaptation.simulation import Annotator
from mixed import MIXES, tissues, volume_of

PATCH_PX = 128
FIGURES = ("dice", "vi_segments", "vi")
DEFAULT = ("diverse", 8, "exact")
"""A trial: the strategy, the number of patches and the annotator."""
ON_DOMAINS = [DEFAULT, ("random", 8, "exact"), *(("diverse", 8, a) for a in list(ANNOTATORS)[1:])]
ON_MIXES = [DEFAULT, ("random", 24, "exact")]
SUPERVISED_STEPS, SUPERVISED_SEEDS = 4000, 1
ARTEFACT_SHARE = 0.02
"""A simulated annotator rejects a patch with more."""
CHANGE = 0.05


class Study:
    def __init__(self, work: Path, split: str, seeds) -> None:
        self.work, self.split, self.seeds = work, split, seeds

    def measured(self, target, model):
        """The mean over the target's tissues."""
        results = [
            macs_deploy.evaluate(folder, model=model, split=self.split, pixel_size=size)
            for folder, size in tissues(target, self.split, self.work)
        ]
        return {name: np.mean([result[name] for result in results]) for name in FIGURES}

    def queue(self, target, seed, out, **options):
        volume, size = volume_file(self.work, target, seed), PIXEL_NM[target.split("+")[0]]
        model = student(self.work, target, seed)
        run = macs_deploy.score(volume, model=model, out=out, pixel_size=size, seed=seed, **options)
        return run, {str(volume.resolve()): volume_of(target, seed).masks}

    def round(self, target, seed, strategy, k, annotator):
        volume = volume_of(target, seed)
        folder = self.work / target / str(seed) / f"{strategy}-{k}-{annotator}"
        run, masks = self.queue(
            target, seed, folder / "run", k=k, strategy=strategy, patch=PATCH_PX
        )
        spoilt = [p for p in run.queue if volume.artefacts[p.box.slices].mean() > ARTEFACT_SHARE]
        for patch in spoilt:
            run.crop("rejected", patch).touch()
        effort = Annotator(masks, ANNOTATORS[annotator]).annotate(run, seed)
        model = macs_deploy.finetune(run, out=folder / "model", encoding="white", seed=seed)
        found = {
            "artefacts": len(spoilt) / k,
            "rare": np.mean([volume.rare[p.z] for p in run.queue]),
        }
        found |= {"undone": model.manifest.training["kept_earlier_weights"]}
        if target in PIXEL_NM:
            # In a folder of its own, so that the round above did not have its help.
            audit, _ = self.queue(target, seed, folder.parent / "audit/run", audit=True, nearby=0)
            Annotator(masks, ANNOTATORS["exact"]).annotate(audit)
            judged = macs_deploy.evaluate(audit, model=model, encoding="white")
            found |= {name: judged[name] for name in ("verdict", "change")}
        return found | effort | self.measured(target, model)

    def supervised(self, target, seed):
        with tempfile.TemporaryDirectory() as folder:
            options = {"steps": SUPERVISED_STEPS, "seed": seed, "pixel_size": PIXEL_NM[target]}
            model = macs_deploy.train(domain(target), out=Path(folder, "model"), **options)
            return self.measured(target, model)

    def results(self, target, trial):
        """For each seed. `trial` may also be "student" or "supervised"."""

        def compute(seed):
            if trial == "student":
                return self.measured(target, student(self.work, target, seed))
            if trial == "supervised":
                return self.supervised(target, seed)
            return self.round(target, seed, *trial)

        name = trial if isinstance(trial, str) else "-".join(map(str, trial))
        return [
            remembered(
                self.work / target / str(seed) / f"{name}-{self.split}.json", partial(compute, seed)
            )
            for seed in self.seeds
            if trial != "supervised" or seed < SUPERVISED_SEEDS
        ]

    def table(self, targets, trial, figure):
        """(target, seed)"""
        return np.array([[r[figure] for r in self.results(t, trial)] for t in targets])


def standard_error(values):
    return values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else 0.0


def accuracy(study, targets, trials) -> None:
    header("`vi_segments` ± its standard error, Dice", *targets, "Mean")
    for trial in trials:
        vi, dice = (study.table(targets, trial, figure) for figure in ("vi_segments", "dice"))
        if vi.size:
            cells = zip([*vi, vi.mean(0)], [*dice, dice.mean(0)], strict=True)
            name = trial if isinstance(trial, str) else "{1} `{0}`, {2}".format(*trial)
            row(
                name,
                *(f"{v.mean():.3f} ± {standard_error(v):.3f}, {d.mean():.3f}" for v, d in cells),
            )


def effort(study, targets, trials) -> None:
    header(
        "Mean of a round", "Traced, px", "Clicks", "Artefacts", "Rare tissue", "Thresholded `vi`"
    )
    for trial in trials:
        names = "traced_px", "clicks", "artefacts", "rare", "vi"
        means = (study.table(targets, trial, name).mean() for name in names)
        forms = ",.0f", ".0f", ".0%", ".0%", ".2f"
        row("{1} `{0}`, {2}".format(*trial), *map(format, means, forms))
    print(f"\nBefore the round, `vi` was {study.table(targets, 'student', 'vi').mean():.2f}.")


def harm_and_advice(study, targets) -> None:
    before = study.table(targets, "student", "vi_segments")
    changes = np.array([study.table(targets, t, "vi_segments") - before for t in ON_DOMAINS])
    header("The largest rise of `vi_segments` in one round", *targets)
    for trial, change in zip(ON_DOMAINS, changes, strict=True):
        row("{1} `{0}`, {2}".format(*trial), *(f"{rise:+.3f}" for rise in change.max(1)))
    verdicts = np.array([study.table(targets, trial, "verdict") for trial in ON_DOMAINS])
    said = np.char.endswith(verdicts, "harmed").astype(int) - np.char.endswith(verdicts, "helped")
    agreement = (said * np.sign(changes))[np.abs(changes) > CHANGE]
    print(
        f"\nOf {agreement.size} rounds that changed `vi_segments` by over {CHANGE}, the advice had "
        f"the right sign in {np.sum(agreement > 0)} and the wrong one in {np.sum(agreement < 0)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    work_folder(parser)
    parser.add_argument("--mixes", nargs="*", default=MIXES, choices=MIXES)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--split", default="test")
    a = parser.parse_args()
    study = Study(a.work, a.split, a.seeds)
    print(hardware())
    for targets, trials in (a.domains, ON_DOMAINS), (a.mixes, ON_MIXES):
        for target, trial in product(targets, trials):
            study.results(target, trial)
    if a.domains:
        accuracy(study, a.domains, ["student", *ON_DOMAINS, "supervised"])
        effort(study, a.domains, ON_DOMAINS)
        harm_and_advice(study, a.domains)
    if a.mixes:
        accuracy(study, a.mixes, ["student", *ON_MIXES])
        effort(study, a.mixes, ON_MIXES)


if __name__ == "__main__":
    main()
