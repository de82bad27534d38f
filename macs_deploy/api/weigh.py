"""`weigh`: learn the source weights for a volume, and write the ensemble."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from macs_deploy.api.models import write_ensemble, write_model
from macs_deploy.api.score import as_list
from macs_deploy.api.target import Target
from macs_deploy.core.errors import require, require_choice
from macs_deploy.core.grid import shrink
from macs_deploy.core.model import (
    EMBEDDINGS,
    SHIPPED_SOURCES,
    Manifest,
    MemberSpec,
    Model,
    PathLike,
    open_model,
)
from macs_deploy.core.progress import log
from macs_deploy.core.staging import Stage, job_key
from macs_deploy.core.volumes import VolumeLike
from macs_export.ensemble import load_source
from macs_serving.runtimes.engine import open_runner
from macs_training.charts import draw_weights
from macs_training.crops import Example, Pool
from macs_training.datasets import load_dataset
from macs_training.members import Member
from macs_training.metrics import leep
from macs_training.weighing import FAR, METHODS, judge, weights_for
from macs_training.windows import sample_windows

WINDOWS = 48
LEEP_WINDOWS = 32
USUAL_PIXEL_NM = 5.0
"""On a volume of unknown pixel size, each source is also tried at the scale that this implies."""

Sources = PathLike | Model | Sequence[PathLike | Model] | None


def weigh(
    volume: VolumeLike,
    out: PathLike,
    *,
    source: Sources = None,
    method: str = "default",
    cap: Mapping[str, float] | None = None,
    labels: PathLike | None = None,
    seed: int = 0,
    **options: Any,
) -> Model:
    """Weigh the sources (by default the shipped ones) by their MK-MMD to a sample of `volume`.

    `cap` limits sources' weights by name. With `labels`, a labelled piece of the target, each
    source's LEEP is reported too; it does not change the weights. `options` are roi, mask,
    pixel_size and membranes. The table is in the manifest's `training["sources"]`.
    """
    require_choice("--method", method, METHODS)
    sources = open_sources(source)
    caps = dict(cap or {})
    for name, limit in caps.items():
        require_choice("--cap", name, sources)
        require(0 <= limit <= 1, f"--cap for {name} is {limit}, but must be from 0 to 1.")
    target = Target(volume, **options)
    size = target.pixel_size_nm
    labelled = load_dataset(labels, "train", size, target.membranes) if labels else None

    def make(stage: Stage) -> Manifest:
        networks = {name: load_source(model, open_runner) for name, model in sources.items()}
        usual = 1.0 if size else target.usual_view.factor
        wanted = {
            name: model.manifest.resampling(size) if size else usual
            for name, model in sources.items()
        }
        # Resampling that all sources need is done once, on the way in. A source of fixed size
        # cannot be rescaled inside the graph, so it sets the scale.
        fixed = [wanted[name] for name, network in networks.items() if network.tile_px]
        base = (
            fixed[0]
            if fixed
            else float(np.median([min(wanted.values()), usual, max(wanted.values())]))
        )
        tissue = target.sample(base, WINDOWS, 256, seed)

        verdicts = []
        for name, model in sources.items():
            factors = [1.0 if networks[name].tile_px else wanted[name] / base]
            if method == "default" and not size and not fixed:
                factors += {model.manifest.resampling(USUAL_PIXEL_NM)} - {1.0}
            own = model.arrays(EMBEDDINGS)["embeddings"]
            verdicts.append(
                verdict := judge(networks[name], own, factors, tissue, adapt=method == "default")
            )
            if verdict.fault:
                log.warning("%s gets no weight: on this volume, %s.", name, verdict.fault)
        usable = [verdict.distance for verdict in verdicts if not verdict.fault]
        require(
            usable, "No source finds membranes in this volume. Check --membranes and --pixel-size."
        )
        if far := min(usable) > FAR:
            log.warning("This volume is far from every source, so expect weak pseudo-labels.")
        weights = weights_for(verdicts, np.array([caps.get(name, 1.0) for name in sources]), method)

        table: dict[str, dict[str, Any]] = {
            name: {
                "distance": round(v.distance, 5),
                "weight": float(w),
                "resampling": v.member.factor * base,
            }
            for name, v, w in zip(sources, verdicts, weights, strict=True)
        }
        if labelled:
            pool = Pool([Example.labelled(s.grey, s.label) for s in labelled.sections])
            for name, verdict in zip(sources, verdicts, strict=True):
                plain = Member(networks[name], verdict.member.factor)
                table[name]["leep"] = round(
                    _leep(plain, sample_windows([pool], LEEP_WINDOWS), base), 5
                )
        draw_weights(stage.path / "weights.svg", table)

        kept = {
            name: v.member for name, v, w in zip(sources, verdicts, weights, strict=True) if w > 0
        }
        manifest = Manifest(
            name=Path(out).resolve().name,
            kind="ensemble",
            architecture="ensemble",
            parents=list(sources),
            training_data=[data for name in kept for data in sources[name].manifest.training_data],
            training={"method": method, "far_from_every_source": far, "sources": table},
            weights={name: row["weight"] for name, row in table.items()},
            members=[MemberSpec.of(name, sources[name], table[name]["weight"]) for name in kept],
        )
        if size:
            nm = manifest.pixel_size_nm = size * base
            manifest.pixel_size_range_nm = nm / math.sqrt(2), nm * math.sqrt(2)
        else:
            manifest.usual_resampling = base
        return write_ensemble(stage.path, manifest, list(kept.values()), tissue)

    hashes = {name: model.identity for name, model in sources.items()}
    label_key = labelled and labelled.digest
    return write_model(
        out, job_key(target.key, hashes, method, caps, label_key, seed), make, target.inputs
    )


def open_sources(source: Sources) -> dict[str, Model]:
    """By folder name, with a number after a name that repeats."""
    found: dict[str, Model] = {}
    for model in map(open_model, as_list(source) if source else SHIPPED_SOURCES):
        name = model.path.name
        found[name if name not in found else f"{name}-{len(found) + 1}"] = model
    return found


def _leep(member: Member, windows: Sequence[Example], base: float) -> float:
    probabilities, truths = [], []
    for window in windows:
        p = shrink(member.predict(shrink(window.grey, base)), 1 / base)
        judged = window.judged[: len(p), : p.shape[1]] > 0
        probabilities.append(p[judged])
        truths.append(window.target[: len(p), : p.shape[1]][judged] > 127)
    return leep(np.concatenate(probabilities), np.concatenate(truths))
