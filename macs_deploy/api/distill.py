"""`distill`: train a student on a teacher's pseudo-labels."""

from pathlib import Path
from typing import Any

import torch

from macs_deploy.api.jobs import torch_module
from macs_deploy.api.models import FIT_WINDOWS, write_model, write_network
from macs_deploy.api.target import Target
from macs_deploy.core.errors import require
from macs_deploy.core.grid import pad_to, shrink
from macs_deploy.core.model import Manifest, Model, PathLike, open_model
from macs_deploy.core.progress import log
from macs_deploy.core.runner import PROBABILITY, run_image
from macs_deploy.core.staging import Stage, job_key
from macs_deploy.core.threads import usable_cores
from macs_deploy.core.types import Bytes
from macs_deploy.core.volumes import VolumeLike
from macs_export.ensemble import load_module
from macs_export.fused import Fused
from macs_serving.runtimes.engine import Choice, open_engine, open_runner
from macs_training import distil
from macs_training.crops import Pool
from macs_training.fit import fit, pick_device
from macs_training.losses import distillation_loss
from macs_training.networks import Network, build, resolve_width
from macs_training.recipe import Recipe
from macs_training.weights import load_weights
from macs_training.windows import sample_windows, window_dice

STEPS = 2000


def distill(
    volume: VolumeLike,
    out: PathLike,
    *,
    teacher: PathLike | Model,
    arch: str = "compact",
    width: int | None = None,
    steps: int = STEPS,
    start: PathLike | Model = "auto",
    seed: int = 0,
    runtime: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    **options: Any,
) -> Model:
    """Pseudo-label a sample of `volume` once, train a student on it, and export that.

    `start` is a model whose weights the student begins with, "scratch", or "auto": the heaviest
    network of the student's form within the teacher, if there is one. `device` is where to
    train; `options` are roi, mask, pixel_size and membranes. A stopped job continues.
    """
    width, where = resolve_width(arch, width), pick_device(device)
    recipe = Recipe(steps, seed, augmentation=distil.STUDENT_AUGMENTATION)
    mentor, target = open_model(teacher), Target(volume, **options)
    origin = start if start in ("auto", "scratch") else open_model(start)
    size = target.pixel_size_nm

    def make(stage: Stage) -> Manifest:
        # A student works at the volume's own pixel size, within the range known to suit membranes.
        factor = target.usual_view.factor
        torch.manual_seed(seed)
        network, began = _first_weights(origin, mentor, arch, width)
        windows = target.sample(factor, distil.window_count(steps), distil.WINDOW_PX, seed)
        ratio = (
            mentor.manifest.resampling(size) if size else target.seen_by(mentor).factor
        ) / factor
        checks = [shrink(w[:128, :128], ratio) for w in windows[:4]]
        # The sample is small, so a GPU would take longer to set up than the CPU takes to label it.
        choice = Choice(runtime, "cpu" if runtime == "auto" else "auto", precision)
        engine = open_engine(mentor, [PROBABILITY], checks, choice, usable_cores(), torch_module)
        log.info("Pseudo-labelling with %s, %s.", mentor.manifest.name, engine.choice)

        def predict(grey: Bytes) -> Bytes:
            scaled = pad_to(shrink(grey, ratio), mentor.manifest.stride_px)
            probability = shrink(run_image(engine.run, scaled)[PROBABILITY], 1 / ratio)
            return probability[: len(grey), : grey.shape[1]]

        pool = Pool(
            distil.pseudo_label(predict, windows, usable_cores()), (1 / distil.ZOOM, distil.ZOOM)
        )
        fit(network, [pool], recipe, where, loss=distillation_loss, checkpoint=stage.checkpoint)
        sample = sample_windows([pool], FIT_WINDOWS)
        manifest = Manifest(
            name=Path(out).resolve().name,
            kind="student",
            architecture=arch,
            width=width,
            parents=[mentor.manifest.name],
            weights=mentor.manifest.weights,
            training_data=mentor.manifest.training_data
            + (origin.manifest.training_data if isinstance(origin, Model) else []),
            training={
                "volume": Path(target.volume.name).name,
                "steps": steps,
                "seed": seed,
                "start": began,
                "pseudo_labelled_mpx": round(sum(w.size for w in windows) / 1e6, 2),
                "dice_with_teacher": round(window_dice(network, sample), 4),
            }
            | {key: value for key, value in mentor.manifest.training.items() if key == "sources"},
        )
        if size:
            nm = manifest.pixel_size_nm = size * factor
            manifest.pixel_size_range_nm = nm / distil.ZOOM, nm * distil.ZOOM
        else:
            manifest.usual_resampling = factor
        return write_network(stage.path, manifest, network, [w.grey for w in sample])

    first = origin.identity if isinstance(origin, Model) else origin
    key = job_key(target.key, mentor.identity, arch, width, recipe, first, runtime, precision)
    return write_model(out, key, make, target.inputs)


def _first_weights(origin: object, teacher: Model, arch: str, width: int) -> tuple[Network, str]:
    """By default only from within the teacher, so a student owes nothing to any other data."""
    if isinstance(origin, Model):
        form = origin.manifest.architecture, origin.manifest.width
        require(form == (arch, width), f"--start is {form}, but the student is {arch, width}.")
        return load_weights(origin)[0], origin.manifest.name
    manifest = teacher.manifest
    forms = [
        (spec.weight, n)
        for n, spec in enumerate(manifest.members)
        if (spec.architecture, spec.width) == (arch, width)
    ]
    if origin == "auto" and (forms or (manifest.architecture, manifest.width) == (arch, width)):
        module = load_module(teacher, open_runner)
        if isinstance(module, Fused):
            return module.network, manifest.name
        network = module.members[number := max(forms)[1]].source
        assert isinstance(network, Network)
        return network, manifest.members[number].name
    return build(arch, width), "scratch"
