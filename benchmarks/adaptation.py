"""Leave one out: each domain in turn is the unlabelled target, and the other four are sources."""

import argparse
from functools import partial
from itertools import combinations

import numpy as np
import tifffile
from scipy.stats import spearmanr

import macs_deploy
from common import PIXEL_NM, domain, hardware, header, remembered, row, work_folder
from macs_core.labels.datasets import load_dataset
from macs_core.models.folder import EMBEDDINGS, open_model
from macs_core.preprocessing.target import Target
from macs_serving.segmentation.metrics import measure
from macs_training.adaptation.teacher import WINDOWS
from macs_training.adaptation.weighing import judge, weights_for
from macs_training.networks.weights import load_weights
from mixed import volume_of

OWN_SOURCES = ("isbi2012", "vnc")
"""These two may not be shipped, so they are trained here. The other three sources are shipped."""
SOURCE_STEPS = 4000
STUDENTS = {"slim": None, "compact": None, "unet": 8, "resunet": None, "deeplab": None}
SHORT_STEPS = 400


def sources(work, target):
    def source(name):
        if name not in OWN_SOURCES:
            return open_model(name)
        if (folder := work / "sources" / name).exists():
            return open_model(folder)
        return macs_deploy.train(
            domain(name), out=folder, pixel_size=PIXEL_NM[name], steps=SOURCE_STEPS
        )

    return {name: source(name) for name in PIXEL_NM if name not in target.split("+")}


def volume_file(work, target, seed):
    if not (path := work / target / str(seed) / "volume.tif").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, volume_of(target, seed).raw, photometric="minisblack")
    return path


def student(work, target, seed=0):
    """`target` is a domain or a mix. None of its tissues is among the sources."""
    if (folder := work / target / str(seed) / "student").exists():
        return open_model(folder)
    return macs_deploy.adapt(
        volume_file(work, target, seed),
        folder,
        source=list(sources(work, target).values()),
        pixel_size=PIXEL_NM[target.split("+")[0]],
        labels=domain(target) if target in PIXEL_NM and not seed else None,  # To report LEEP.
        seed=seed,
    )


def tested(target, model):
    result = macs_deploy.evaluate(domain(target), model=model, pixel_size=PIXEL_NM[target])
    return [result["dice"], result["vi_segments"]]


def ensembles(work, target):
    """Each source predicts once, in PyTorch; the weightings then only mix those maps."""
    test, nm = load_dataset(domain(target), "test").sections, PIXEL_NM[target]
    tissue = Target.open(domain(target) / "train/raw").sample(1, WINDOWS, 256, 0)
    verdicts, maps = {}, {}
    for name, model in sources(work, target).items():
        network, own = load_weights(model)[0], model.arrays(EMBEDDINGS)["embeddings"]
        for adapt in (False, True):
            verdict = judge(network, own, [model.manifest.resampling(nm)], tissue, adapt)
            verdicts[name, adapt] = verdict
            maps[name, adapt] = np.stack([verdict.member.predict(section.grey) for section in test])

    def mixed(names, method):
        keys = [(name, method == "default") for name in names]
        weights = weights_for([verdicts[key] for key in keys], np.ones(len(keys)), method)
        p = sum(weight * maps[key] for weight, key in zip(weights, keys, strict=True))
        result = measure(
            zip((255 * p).round().astype("u1"), (section.label for section in test), strict=True)
        )
        return [result["dice"], result["vi_segments"]]

    names = list(sources(work, target))
    results = {method: mixed(names, method) for method in ("equal", "macs")}
    for count in range(1, len(names) + 1):
        results[str(count)] = np.mean(
            [mixed(s, "default") for s in combinations(names, count)], 0
        ).tolist()
    return results


def study(work, target):
    adapted = student(work, target)
    teacher, table = adapted.path / "teacher", adapted.manifest.training["sources"]
    singles = {name: tested(target, model) for name, model in sources(work, target).items()}
    mixes = ensembles(work, target)
    weights, leeps = ([table[name][key] for name in singles] for key in ("weight", "leep"))
    return {
        "Equal weights": mixes["equal"],
        "Best single source by MMD": singles[
            min(singles, key=lambda name: table[name]["distance"])
        ],
        "Best single source in hindsight": max(singles.values()),
        "The paper's weights (`--method macs`)": mixes["macs"],
        "Our weights": tested(target, teacher),
        "**Student**": tested(target, adapted),
        **{f"Our weights, {n} of 4 sources": mixes[str(n)] for n in range(1, 5)},
        "Spearman of weights with LEEP": [spearmanr(weights, leeps)[0]],
        "Spearman of weights with transfer Dice": [
            spearmanr(weights, [s[0] for s in singles.values()])[0]
        ],
    }


def architectures(work, target):
    options = {
        "teacher": student(work, target).path / "teacher",
        "pixel_size": PIXEL_NM[target],
        "steps": SHORT_STEPS,
    }
    volume = domain(target) / "train/raw"
    return {
        f"`{arch}` student, {SHORT_STEPS} steps": tested(
            target,
            macs_deploy.distill(volume, work / target / arch, arch=arch, width=width, **options),
        )
        for arch, width in STUDENTS.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    work_folder(parser)
    parser.add_argument("--no-architectures", action="store_true")
    arguments = parser.parse_args()
    work, results = arguments.work, {target: {} for target in arguments.domains}
    for part in (study, architectures)[: 2 - arguments.no_architectures]:
        for target in arguments.domains:
            results[target] |= remembered(
                work / target / f"{part.__name__}.json", partial(part, work, target)
            )
    print(hardware())
    header("Dice, `vi_segments`", *results, "Mean")
    for name in results[arguments.domains[0]]:
        values = [result[name] for result in results.values()]
        values.append(np.mean(values, 0))
        row(name, *(f"{v[0]:.3f}, {v[1]:.2f}" if len(v) == 2 else f"{v[0]:.2f}" for v in values))


if __name__ == "__main__":
    main()
