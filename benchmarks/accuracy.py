"""The default network beside the paper's U-Net, each trained on one set. It draws trade-off.png."""

import argparse
from functools import partial

import macs_deploy
from common import domain, remembered, work_folder

MEDIUM = {"steps": 8000, "batch": 32}
NETWORKS = {
    "paper": {"arch": "unet", "steps": 5000},
    "default": {},
    "default-long": {"steps": 30000, "batch": 32},
    "compact-16": {"width": 16, **MEDIUM},
    "compact-24": MEDIUM,
    "compact-32": {"width": 32, **MEDIUM},
    "compact-48": {"width": 48, **MEDIUM},
    "resunet": {"arch": "resunet", **MEDIUM},
    "deeplab": {"arch": "deeplab", **MEDIUM},
}


def accuracy(work, name, target):
    model = macs_deploy.train(domain(target), out=work / target / name, **NETWORKS[name])
    # The reference runs in float32, in its favour. The others run as they do by default.
    options = {"runtime": "torch", "precision": "float32"} if name == "paper" else {"device": "cpu"}
    results = {
        split: macs_deploy.evaluate(domain(target), model=model, split=split, **options)
        for split in ("val", "test")
    }
    return {split: [result["dice"], result["vi"]] for split, result in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    work_folder(parser)
    parser.add_argument("--networks", nargs="+", default=list(NETWORKS), choices=list(NETWORKS))
    a = parser.parse_args()
    for name in a.networks:
        for target in a.domains:
            print(
                name,
                target,
                remembered(
                    a.work / target / f"{name}.json", partial(accuracy, a.work, name, target)
                ),
            )


if __name__ == "__main__":
    main()
