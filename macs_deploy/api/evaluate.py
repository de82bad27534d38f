"""`evaluate`: a model's accuracy on labelled data, by the path that `predict` takes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from macs_deploy.api.jobs import make_plan
from macs_deploy.core.feed import Feed
from macs_deploy.core.model import Model, PathLike, open_model
from macs_deploy.core.progress import log, progress
from macs_deploy.core.runner import PROBABILITY
from macs_deploy.core.threads import ordered_map
from macs_deploy.core.types import Bytes, Mask
from macs_deploy.core.viewpoint import choose_viewpoint
from macs_serving.inference import predict_box
from macs_serving.plan import Options
from macs_serving.runtimes.engine import open_probe
from macs_training.datasets import Dataset, Section, load_dataset
from macs_training.metrics import measure


def evaluate(
    dataset: PathLike,
    *,
    model: PathLike | Model | None = None,
    split: str = "test",
    pixel_size: float | None = None,
    membranes: str = "auto",
    runtime: str = "auto",
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """`dice`, `iou`, `precision`, `recall`, `vi` and `vi_mask` on one split of a dataset."""
    predictor = open_model(model)
    data = load_dataset(dataset, split, pixel_size, membranes)
    if not data.has_splits:
        log.info("%s has no splits, so all of it is evaluated.", data.name)
    options = Options(runtime=runtime, device=device, precision=precision, membranes=membranes)

    def pairs() -> Iterator[tuple[Mask, Bytes]]:
        for section, probability in zip(
            data.sections, predict_dataset(data, predictor, options), strict=True
        ):
            yield probability > 127, section.label

    about = {
        "dataset": data.name,
        "split": split if data.has_splits else "all",
        "images": len(data.sections),
    }
    return {**measure(pairs()), **about, "model": predictor.manifest.name}


def predict_dataset(data: Dataset, model: Model, options: Options) -> Iterator[Bytes]:
    """Each section's membrane probability."""
    volumes = list({id(s.volume): s.volume for s in data.sections}.values())
    options = replace(options, pixel_size=data.pixel_size_nm)
    whole = choose_viewpoint(volumes, model, data.pixel_size_nm, data.membranes, open_probe)
    plan = make_plan(volumes[0], model, [PROBABILITY], options, settled=whole)
    plans = {id(v): replace(plan, feed=Feed(v, whole), extent=v.box) for v in volumes}

    def one(section: Section) -> Bytes:
        return predict_box(plans[id(section.volume)], section.volume.box.section(section.z))

    with progress("Evaluating", len(data.sections), "images") as advance:
        for probability in ordered_map(one, data.sections, plan.threads):
            advance(1)
            yield probability
