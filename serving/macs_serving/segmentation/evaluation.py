"""`evaluate`: predicts a labelled dataset by the same steps as `predict`, and measures it."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from macs_core.defaults import AUTO, THRESHOLD
from macs_core.labels.datasets import Dataset, Section
from macs_core.models.folder import Model
from macs_core.models.graph import PROBABILITY
from macs_core.preprocessing.survey import Survey
from macs_core.preprocessing.target import Target
from macs_core.preprocessing.view import View
from macs_core.preprocessing.viewpoint import choose_viewpoint
from macs_core.progress import log, progress
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import Array, Bytes
from macs_serving.blocks.shards import Shard
from macs_serving.blocks.workers import Resources
from macs_serving.inference.plan import Plan
from macs_serving.inference.prediction import Prediction
from macs_serving.inference.result import infer
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.segmentation.job import Segmentation
from macs_serving.segmentation.metrics import measure, measure_3d


def evaluate_on(data: Dataset, split: str, model: Model, choice: Choice) -> dict[str, Any]:
    if not data.has_splits:
        log.info("%s has no splits, so all of it is evaluated.", data.name)
    volumes = list({id(s.volume): s.volume for s in data.sections}.values())
    whole = choose_viewpoint(volumes, model, data.pixel_size_nm, data.membranes)
    maps = predict_dataset(data, model, choice, whole)
    result = measure(
        zip(maps, (s.label for s in data.sections), strict=True), max(1, int(whole.resampling))
    )
    if data.neurons is not None:
        target = Target.open(volumes[0], pixel_size=data.pixel_size_nm, membranes=data.membranes)
        result |= measure_3d(_segments(target, model, choice), data.neurons)
    return result | {
        "dataset": data.name,
        "split": split if data.has_splits else "all",
        "images": len(data.sections),
        "model": model.manifest.name,
    }


def _segments(target: Target, model: Model, choice: Choice) -> Array:
    """By the very steps of `segment`."""
    with tempfile.TemporaryDirectory() as folder:
        out, spread = Path(folder, "ids.tif"), (Resources(), Shard(1, 1))
        prediction = Prediction(target, model, {}, choice, *spread)
        Segmentation(target, out, prediction, THRESHOLD, AUTO, False, *spread).run()
        return tifffile.imread(out).reshape(target.volume.shape)


def predict_dataset(data: Dataset, model: Model, choice: Choice, whole: Survey) -> Iterator[Bytes]:
    """Each section's membrane probability."""
    volumes, threads = [section.volume for section in data.sections], usable_cores()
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
        for part in box.split(plan.block_shape(plan.usual_block_sides(engine.choice, threads), 1)):
            if result := infer(plan, engine.run, part)[0]:
                probability[part.within(box)[1:]] = result.pixels(PROBABILITY)[0]
        return probability

    with progress("Evaluating", len(data.sections), "images") as advance:
        for probability in ordered_map(predict, data.sections, threads):
            advance(1)
            yield probability
