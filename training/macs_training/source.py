"""`train`: a source model from labelled data."""

import hashlib
import statistics
from collections.abc import Sequence
from pathlib import Path

from macs_core.errors import require
from macs_core.labels.datasets import Dataset, Section
from macs_core.models.manifest import Manifest, TrainingData
from macs_core.staging import job_key
from macs_training.data.crops import Example, Pool
from macs_training.data.windows import FIT_WINDOWS, PARITY_WINDOWS, sample_windows, window_dice
from macs_training.fit import fit, pick_device
from macs_training.networks import Network, build, resolve_width
from macs_training.networks.weights import Trained
from macs_training.recipe import Recipe

SOURCE_ZOOM = 1.5
"""Crops are scaled by up to this either way, which sets the range of pixel sizes a model takes."""
CROPS_PER_WINDOW = 128
"""One validation window for so many training crops keeps validation to a tenth of a short run."""


class SourceTraining:
    def __init__(
        self, arch: str, width: int | None, recipe: Recipe, variety: float, device: str
    ) -> None:
        require(0 <= variety <= 1, f"--variety is {variety}, but must be from 0 to 1.")
        self._arch, self._width, self._variety = arch, resolve_width(arch, width), variety
        self._recipe, self._device = recipe, pick_device(device)
        self._train: list[Pool] = []
        self._val: list[Pool] = []
        self._records: list[TrainingData] = []

    def add(self, data: Dataset, val: Sequence[Section], terms: str | None) -> None:
        for pools, sections in (self._train, data.sections), (self._val, val):
            examples = [Example.labelled(s.grey, s.label) for s in sections]
            pools.append(Pool(examples, (1 / SOURCE_ZOOM, SOURCE_ZOOM), self._variety))
        pixels, size = sum(section.grey.size for section in data.sections), data.pixel_size_nm
        record = TrainingData(name=data.name, pixels=pixels, pixel_size_nm=size, terms=terms)
        if record not in self._records:  # A dataset that is named twice gets a double share.
            self._records.append(record)

    @property
    def key(self) -> str:
        pixels = hashlib.sha256()
        for example in (e for pool in self._train + self._val for e in pool.examples):
            pixels.update(example.grey.tobytes() + example.target.tobytes())
        settings = self._arch, self._width, self._recipe, self._variety
        return job_key(pixels.hexdigest(), self._records, settings)

    def run(self, checkpoint: Path) -> Trained:
        """Keeps the weights that do best on `val`."""
        recipe = self._recipe
        count = min(max(recipe.steps * recipe.batch // CROPS_PER_WINDOW, 4), PARITY_WINDOWS)
        windows = [sample_windows([pool], count) for pool in self._val]

        def validate(network: Network) -> float:
            return statistics.mean(window_dice(network, domain) for domain in windows)

        network = build(self._arch, self._width, recipe.seed)
        best = fit(
            network, self._train, recipe, self._device, validate=validate, checkpoint=checkpoint
        )
        facts = {"steps": recipe.steps, "batch": recipe.batch, "seed": recipe.seed}
        manifest = Manifest(
            kind="source",
            architecture=self._arch,
            width=self._width,
            training_data=self._records,
            training=facts | {"variety": self._variety, "val_dice": round(best or 0, 4)},
        )
        known = [record.pixel_size_nm for record in self._records if record.pixel_size_nm]
        manifest.fit_to(
            round(statistics.geometric_mean(known), 3) if known else None, 1, SOURCE_ZOOM
        )
        if known:  # Several datasets widen the range.
            manifest.pixel_size_range_nm = (
                round(min(known) / SOURCE_ZOOM, 3),
                max(known) * SOURCE_ZOOM,
            )
        images = [window.grey for window in sample_windows(self._train, FIT_WINDOWS)]
        return Trained(manifest, network, images, sample_windows(self._val, PARITY_WINDOWS))
