"""`select`: a new queue from the stored scores of one or more runs."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from macs_core.errors import require
from macs_core.models.folder import ModelLike, open_model
from macs_core.preprocessing.target import Target
from macs_core.runs.folder import Run, RunLike
from macs_core.runs.history import followed, links_to, queue_key, with_earlier_rounds
from macs_core.runs.record import RunRecord, Settings, VolumeRecord
from macs_core.runs.whereabouts import find_model, find_volume
from macs_core.staging import Stage, job_key, require_outside
from macs_core.threads import usable_cores
from macs_core.volumes import VolumeLike
from macs_serving.inference.plan import Plan
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.scoring.finish import finish_run
from macs_serving.scoring.merge import copy_scores, group_by_volume


class Reselection:
    def __init__(
        self,
        runs: Sequence[Run],
        given: dict[str, Any],
        exclude: Sequence[RunLike],
        model: ModelLike | None,
        volume: VolumeLike,
    ) -> None:
        """`given` holds those of the `Settings` that the user named."""
        require(runs, "Give at least one run.")
        # Shards come first, so that the order in which they are named cannot show.
        self._runs = runs = sorted(
            runs, key=lambda r: (-len(r.record.volumes) if r.record.shard else 0, r.record.shard)
        )
        first, patch = runs[0].record, runs[0].record.settings.patch
        for run in runs:
            require(
                (run.record.model.hash, run.record.settings.patch) == (first.model.hash, patch),
                f"{run.path} and {runs[0].path} differ in model or patch size, so their scores "
                "cannot be compared.",
            )
        require(
            given.get("patch", patch) == patch,
            f"These scores are for patches of {patch} px. For another size, score again.",
        )
        usual = first.settings.model_dump() if first.shard else {"patch": patch}
        if given.get("audit") and not first.settings.audit:  # It has defaults of its own.
            usual = {"patch": patch}
        self._settings = Settings.of(**usual | given | {"exclude": []})
        # An audit keeps clear of the queues whose scores it is drawn from, wherever they are.
        queues = [run for run in runs if self._settings.audit and not run.record.shard]
        inherited = followed(first.settings.exclude, runs[0].path) if first.shard else []
        self._model, self._volume = open_model(model) if model else find_model(runs[0]), volume
        require(
            self._model.is_or_was(first.model.hash),
            f"{self._model.path} is not the model that gave these scores.",
        )
        self._earlier = with_earlier_rounds([*exclude, *inherited, *queues])
        self.key = queue_key(job_key([r.record.job for r in runs]), self._settings, self._earlier)

    def run(self, stage: Stage, out: Path) -> RunRecord:
        groups, failed = group_by_volume(self._runs)
        require(self._volume is None or len(groups) == 1, "--volume needs a run of one volume.")
        by_name = {parts[0][1].name: parts[0] for parts in groups}
        require_outside(out, by_name)
        records = copy_scores(groups, stage.path)
        settings = self._settings.model_copy(update={"exclude": links_to(self._earlier, out)})
        changes = {
            "job": self.key,
            "settings": settings,
            "failed": failed,
            "shard": "",
            "timings": {},
        }
        record = self._runs[0].record.model_copy(update=changes)
        record.volume, record.volumes = records[0].name, records
        plan_of = cache(lambda name: self._plan(*by_name[name]))
        finish_run(
            Run(stage.path, record),
            out,
            self._earlier,
            plan_of,
            Choice(device="cpu"),
            usable_cores(),
        )
        return record

    def _plan(self, run: Run, record: VolumeRecord) -> Plan:
        """One that sees the volume of an earlier run just as that run did."""
        volume = find_volume(run, record, self._volume)
        target = Target.open(volume, record.roi, None, record.pixel_size_nm, record.membranes)
        view = target.at_scale(record.resampling)
        # The first release measured levels differently. There, `find_volume` has compared crops.
        vouched = run.queue and not record.identity
        require(
            vouched or record.has_levels(view.survey.levels, exactly=bool(record.identity)),
            f"{volume.name} does not hold the data that was scored. Score it again.",
        )
        plan = Plan(target, view, self._model)
        return plan.for_sample(sum(box.size for box in record.scored)) if record.sample else plan
