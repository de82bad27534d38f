"""Brings the scores of several runs, which may be shards, into one run folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from macs_core.errors import require
from macs_core.progress import log
from macs_core.runs.coverage import Coverage
from macs_core.runs.folder import Run, scores_name
from macs_core.runs.record import VolumeRecord
from macs_serving.scoring.store import overlay_scores

Parts = list[tuple[Run, VolumeRecord]]


def group_by_volume(runs: Sequence[Run]) -> tuple[list[Parts], dict[str, str]]:
    """Each volume's parts, which together are whole; and the volumes that failed, with why."""
    groups: dict[str, Parts] = {}
    for run in runs:
        for part in run.record.volumes:
            groups.setdefault(part.name, []).append((run, part))
    failed = {name: why for run in runs for name, why in run.record.failed.items()}
    shards = {run.record.shard for run in runs}
    for name, parts in list(groups.items()):
        if name in failed:  # It may have been scored again, whole.
            groups[name] = parts = [p for p in parts if not p[0].record.shard] or parts
        if not (missing := _missing_shards(parts)):
            failed.pop(name, None)
            continue
        require(
            name in failed and shards.issuperset(missing),
            f"Of {name}, these shards are missing: {', '.join(missing[:20])}. "
            "Run score with each of them as --shard, and give select all the runs.",
        )
        log.warning("Skipping %s, which failed in shard %s. %s", name, missing[0], failed[name])
        del groups[name]
    require(groups, "No volume was scored in every shard.\n" + "\n".join(failed.values()))
    return list(groups.values()), failed


def _missing_shards(parts: Parts) -> list[str]:
    first, volume = parts[0]
    if not all(run.record.shard for run, _ in parts):
        require(len(parts) == 1, "The runs share a volume. Give each volume once.")
        return []
    count = int(first.record.shard.split("/")[1])
    for run, part in parts:
        require(
            part.precision == volume.precision,
            f"{first.path} ran in {volume.precision}, but {run.path} in {part.precision}. "
            "Give every shard the same --precision.",
        )
        require(
            part.scoring == volume.scoring and run.record.shard.endswith(f"/{count}"),
            f"{first.path} and {run.path} are not shards of one job: the volume, the options or "
            "the number of shards differ.",
        )
        require(
            (part.resampling, part.membranes) == (volume.resampling, volume.membranes),
            f"{first.path} and {run.path} chose different scales or polarities for {volume.name}. "
            "Give every shard the same --pixel-size and --membranes.",
        )
    given = {run.record.shard for run, _ in parts}
    return [name for n in range(count) if (name := f"{n + 1}/{count}") not in given]


def copy_scores(groups: Sequence[Parts], folder: Path) -> list[VolumeRecord]:
    records = []
    for number, ((run, part), *others) in enumerate(groups, 1):
        path = folder / scores_name(number)
        shutil.rmtree(path, ignore_errors=True)  # Left by an attempt that was stopped.
        shutil.copytree(run.path / part.scores, path)
        for shard, rest in others:
            overlay_scores(shard.path / rest.scores, path)
        # A shard that was named twice counts once.
        counts = {each.record.shard: its.coverage for each, its in [(run, part), *others]}
        known = list(filter(None, counts.values()))
        coverage = sum(known, Coverage()) if len(known) == len(counts) else None
        records.append(part.model_copy(update={"scores": path.name, "coverage": coverage}))
    return records
