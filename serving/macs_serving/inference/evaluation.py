"""`evaluate`: predicts a labelled dataset by the same steps as `predict`, and measures it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from macs_core.labels.datasets import Dataset, Section
from macs_core.models.folder import Model
from macs_core.models.graph import PROBABILITY
from macs_core.preprocessing.target import Target
from macs_core.preprocessing.view import View
from macs_core.preprocessing.viewpoint import choose_viewpoint
from macs_core.progress import log, progress
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import Bytes
from macs_serving.inference.plan import Plan
from macs_serving.inference.result import infer
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.segmentation.metrics import measure


def evaluate_on(data: Dataset, split: str, model: Model, choice: Choice) -> dict[str, Any]:
    if not data.has_splits:
        log.info("%s has no splits, so all of it is evaluated.", data.name)
    maps = zip(predict_dataset(data, model, choice), data.sections, strict=True)
    return measure((probability > 127, section.label) for probability, section in maps) | {
        "dataset": data.name,
        "split": split if data.has_splits else "all",
        "images": len(data.sections),
        "model": model.manifest.name,
    }


def predict_dataset(data: Dataset, model: Model, choice: Choice) -> Iterator[Bytes]:
    """Each section's membrane probability."""
    volumes, threads = (
        list({id(s.volume): s.volume for s in data.sections}.values()),
        usable_cores(),
    )
    whole = choose_viewpoint(volumes, model, data.pixel_size_nm, data.membranes)
    plans = {
        id(v): Plan(
            Target(v, v.box, None, data.pixel_size_nm, data.membranes), View(v, whole), model
        )
        for v in volumes
    }
    engine = plans[id(volumes[0])].open_engine([PROBABILITY], choice, threads)
    log.info("Running %s with %s.", model.manifest.name, engine.choice)

    def predict(section: Section) -> Bytes:
        plan, box = plans[id(section.volume)], section.volume.box.section(section.z)
        probability = np.zeros(box.shape[1:], np.uint8)
        for part in box.split(plan.block_shape(plan.usual_block_px(engine.choice, threads), 1)):
            if result := infer(plan, engine.run, part)[0]:
                probability[part.within(box)[1:]] = result.pixels(PROBABILITY)
        return probability

    with progress("Evaluating", len(data.sections), "images") as advance:
        for probability in ordered_map(predict, data.sections, threads):
            advance(1)
            yield probability
