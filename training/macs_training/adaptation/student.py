"""`distill`: a fast student, trained on a teacher's pseudo-labels for a sample of a volume."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from macs_core.defaults import ARCH, AUTO
from macs_core.errors import require
from macs_core.grid import resample
from macs_core.models.folder import DEFAULT_MODEL, Model, ModelLike, open_model
from macs_core.models.graph import Runner, predict_image
from macs_core.models.manifest import Manifest
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.staging import job_key
from macs_core.threads import usable_cores
from macs_core.types import Bytes
from macs_training.adaptation.distillation import (
    ASTRAY,
    GENTLE_RATE,
    PSEUDO_LABEL_PX,
    STUDENT_AUGMENTATION,
    STUDENT_VARIETY,
    STUDENT_ZOOM,
    distance_to_teacher,
    pseudo_label,
    window_count,
)
from macs_training.data.crops import Pool
from macs_training.data.windows import FIT_WINDOWS, sample_windows, window_dice
from macs_training.fit import fit, pick_device
from macs_training.losses import distillation_loss
from macs_training.networks import Network, build, resolve_width
from macs_training.networks.weights import Trained, has_network, load_member, load_weights
from macs_training.recipe import Recipe

OpenTeacher = Callable[[Sequence[Bytes]], Runner]
"""From tissue to check its runtime on, to a runner of the teacher's probability."""


class Distillation:
    def __init__(
        self,
        target: Target,
        arch: str | None,
        width: int | None,
        steps: int,
        start: ModelLike,
        seed: int,
        device: str,
    ) -> None:
        self._recipe = Recipe(steps, seed, augmentation=STUDENT_AUGMENTATION)
        self._start = str(start) if start in (AUTO, "scratch") else open_model(start)
        if arch is None and isinstance(self._start, Model) and has_network(self._start):
            arch, width = self._start.manifest.architecture, width or self._start.manifest.width
        self.target, self._arch = target, arch or ARCH
        self._width = resolve_width(self._arch, width)
        self._device = pick_device(device)
        first = self._start.identity if isinstance(self._start, Model) else self._start
        self.key = job_key(target.key, self._arch, self._width, self._recipe, first)

    def run(self, teacher: Model, open_teacher: OpenTeacher, checkpoint: Path) -> Trained:
        target, recipe, size = self.target, self._recipe, self.target.pixel_size_nm
        # A student works at the volume's own pixel size, within the range known to suit membranes.
        own = target.usual_view.resampling
        network, began = self._first_weights(teacher)
        windows = target.sample(own, window_count(recipe.steps), PSEUDO_LABEL_PX, recipe.seed)
        teachers = teacher.manifest.resampling(size) if size else target.seen_by(teacher).resampling
        further = teachers / own
        runner = open_teacher([resample(w[:128, :128], further) for w in windows[:4]])
        predict = partial(predict_image, runner, teacher.manifest, further)
        examples = pseudo_label(predict, windows, usable_cores())
        pool = Pool(examples, (1 / STUDENT_ZOOM, STUDENT_ZOOM), STUDENT_VARIETY)
        sample, inherited = sample_windows([pool], FIT_WINDOWS), teacher.manifest
        untrained = None if began == "scratch" else copy.deepcopy(network).eval()
        if untrained:
            recipe = replace(recipe, learning_rate=GENTLE_RATE)
        fit(network, [pool], recipe, self._device, loss=distillation_loss, checkpoint=checkpoint)
        distance = partial(distance_to_teacher, windows=sample[::4])
        if untrained and distance(network) > ASTRAY * distance(untrained):
            log.warning("Training led away from the teacher, so the weights of %s are kept.", began)
            network = untrained
        started_from = self._start.manifest.training_data if isinstance(self._start, Model) else []
        facts = {
            "volume": Path(target.volume.name).name,
            "steps": recipe.steps,
            "seed": recipe.seed,
            "start": began,
            "pseudo_labelled_mpx": round(sum(w.size for w in windows) / 1e6, 2),
            "dice_with_teacher": round(window_dice(network, sample), 4),
            "kept_earlier_weights": network is untrained,
        }
        manifest = Manifest(
            kind="student",
            architecture=self._arch,
            width=self._width,
            parents=[inherited.name],
            weights=inherited.weights,
            training_data=inherited.training_data + started_from,
            training=facts | {k: v for k, v in inherited.training.items() if k == "sources"},
        )
        manifest.fit_to(size, own, STUDENT_ZOOM)
        return Trained(manifest, network, [window.grey for window in sample])

    def _first_weights(self, teacher: Model) -> tuple[Network, str]:
        """By default only from within the teacher, so a student owes nothing to any other data."""
        wanted, start = (self._arch, self._width), self._start
        if isinstance(start, Model):
            its = start.manifest.architecture, start.manifest.width
            require(its == wanted, f"--start is {its}, but the student is {wanted}.")
            return load_weights(start)[0], start.manifest.name
        if start == AUTO:
            if (teacher.manifest.architecture, teacher.manifest.width) == wanted:
                return load_weights(teacher)[0], teacher.manifest.name
            members = teacher.manifest.members
            alike = [n for n, m in enumerate(members) if (m.architecture, m.width) == wanted]
            if alike:
                # The default model has seen most, and is what the student must not fall behind.
                best = max(
                    alike, key=lambda n: (members[n].name == DEFAULT_MODEL, members[n].weight)
                )
                return load_member(teacher, best), members[best].name
        return build(*wanted, self._recipe.seed), "scratch"
