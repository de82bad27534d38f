"""`weigh`: a teacher for a volume, as the weighted ensemble of the sources that suit it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from macs_core.errors import require, require_choice
from macs_core.grid import resample
from macs_core.labels.datasets import Dataset, load_dataset
from macs_core.models.folder import EMBEDDINGS, SHIPPED_SOURCES, Model, ModelLike, open_model
from macs_core.models.manifest import Manifest, MemberSpec
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.staging import job_key
from macs_core.threads import ordered_map, usable_cores
from macs_core.types import PathLike
from macs_training.adaptation.charts import draw_weights
from macs_training.adaptation.weighing import FAR, METHODS, Verdict, judge, leep, weights_for
from macs_training.data.crops import Example, Pool
from macs_training.data.windows import sample_windows
from macs_training.networks.base import Predictor
from macs_training.networks.members import Member, Weighed

WINDOWS = 48
LEEP_WINDOWS = 32
USUAL_PIXEL_NM = 5.0
"""On a volume of unknown pixel size, each source is also tried at the scale that this implies."""


def open_sources(sources: Sequence[ModelLike]) -> dict[str, Model]:
    """By folder name, with a number after a name that repeats. By default, the shipped ones."""
    found: dict[str, Model] = {}
    for model in map(open_model, sources or SHIPPED_SOURCES):
        name = model.path.name
        found[name if name not in found else f"{name}-{len(found) + 1}"] = model
    return found


class Weighing:
    def __init__(
        self,
        target: Target,
        sources: Sequence[ModelLike],
        method: str,
        caps: Mapping[str, float],
        labels: PathLike | None,
        seed: int,
    ) -> None:
        require_choice("--method", method, METHODS)
        self.target, self.sources = target, open_sources(sources)
        for name, limit in caps.items():
            require_choice("--cap", name, self.sources)
            require(0 <= limit <= 1, f"--cap for {name} is {limit}, but must be from 0 to 1.")
        self._method, self._caps, self._seed = method, dict(caps), seed
        size = target.pixel_size_nm
        self._labelled = load_dataset(labels, "train", size, target.membranes) if labels else None
        models = {name: model.identity for name, model in self.sources.items()}
        digest = self._labelled and self._labelled.digest
        self.key = job_key(target.key, models, method, self._caps, digest, seed)

    def run(self, networks: Mapping[str, Predictor], folder: Path) -> Weighed:
        """`networks` are the sources, loaded. The chart of weights goes into `folder`."""
        shared, candidates = self._scales(networks)
        tissue = self.target.sample(shared, WINDOWS, 256, self._seed)

        def judged(name: str) -> tuple[str, Verdict]:
            own = self.sources[name].arrays(EMBEDDINGS)["embeddings"]
            adapt = self._method == "default"
            return name, judge(networks[name], own, candidates[name], tissue, adapt)

        verdicts = dict(ordered_map(judged, self.sources, min(2, usable_cores())))
        for name, verdict in verdicts.items():
            if verdict.fault:
                log.warning("%s gets no weight: on this volume, %s.", name, verdict.fault)
        usable = [verdict.distance for verdict in verdicts.values() if not verdict.fault]
        require(usable, "No source finds membranes here. Check --membranes and --pixel-size.")
        if far := min(usable) > FAR:
            log.warning("This volume is far from every source, so expect weak pseudo-labels.")
        caps = np.array([self._caps.get(name, 1.0) for name in verdicts])
        solved = weights_for(list(verdicts.values()), caps, self._method).tolist()
        weights = dict(zip(verdicts, solved, strict=True))

        table = {}
        for name, verdict in verdicts.items():
            resampling = verdict.member.resampling
            row = {"distance": round(verdict.distance, 5), "weight": weights[name]}
            table[name] = row | {"resampling": resampling * shared}
            if self._labelled:
                plain = Member(networks[name], resampling)
                table[name]["leep"] = round(_leep(plain, self._labelled, shared), 5)
        draw_weights(folder / "weights.svg", table)

        kept = {name: self.sources[name].manifest for name in weights if weights[name] > 0}
        manifest = Manifest(
            kind="ensemble",
            architecture="ensemble",
            parents=list(self.sources),
            training_data=[data for source in kept.values() for data in source.training_data],
            training={"method": self._method, "far_from_every_source": far, "sources": table},
            weights=weights,
            members=[
                MemberSpec(
                    name=name, architecture=m.architecture, width=m.width, weight=weights[name]
                )
                for name, m in kept.items()
            ],
        )
        manifest.fit_to(self.target.pixel_size_nm, shared, math.sqrt(2))
        return Weighed(manifest, [verdicts[name].member for name in kept], tissue)

    def _scales(self, networks: Mapping[str, Predictor]) -> tuple[float, dict[str, list[float]]]:
        """The resampling that is done once, on the way in; and what each source may add to it."""
        size = self.target.pixel_size_nm
        usual = 1.0 if size else self.target.usual_view.resampling
        manifests = {name: model.manifest for name, model in self.sources.items()}
        wanted = {name: m.resampling(size) if size else usual for name, m in manifests.items()}
        # A source of fixed size cannot be rescaled inside the graph, so it sets the scale.
        fixed = [wanted[name] for name, network in networks.items() if network.tile_px]
        middle = float(np.median([min(wanted.values()), usual, max(wanted.values())]))
        shared, candidates = fixed[0] if fixed else middle, {}
        for name, manifest in manifests.items():
            candidates[name] = [1.0 if networks[name].tile_px else wanted[name] / shared]
            if self._method == "default" and not size and not fixed:
                candidates[name] += {manifest.resampling(USUAL_PIXEL_NM)} - {1.0}
        return shared, candidates


def _leep(member: Member, data: Dataset, resampling: float) -> float:
    pool, probabilities, truths = (
        Pool([Example.labelled(s.grey, s.label) for s in data.sections]),
        [],
        [],
    )
    for window in sample_windows([pool], LEEP_WINDOWS):
        p = resample(member.predict(resample(window.grey, resampling)), 1 / resampling)
        judged = window.judged[: len(p), : p.shape[1]] > 0
        probabilities.append(p[judged])
        truths.append(window.target[: len(p), : p.shape[1]][judged] > 127)
    return leep(np.concatenate(probabilities), np.concatenate(truths))
