"""`segment`: from a volume and its membrane map to neuron ids, in three passes.

Beside the output stands a folder of details. Its map and its fragments are outputs in their own
right, so a job with another threshold finds them there and makes only the last two passes.
"""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from macs_core.defaults import AUTO
from macs_core.errors import Busy, require, require_choice
from macs_core.models.folder import open_model
from macs_core.models.graph import PROBABILITY
from macs_core.models.manifest import MAX_RESAMPLING
from macs_core.preprocessing.survey import quick_survey
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.staging import Stage, job_key, require_free, require_outside, staged, write_whole
from macs_core.volumes import Volume, open_volume
from macs_serving.blocks.checkpoint import Checkpoint
from macs_serving.blocks.engine import open_workers, run_task
from macs_serving.blocks.shards import Shard, agree
from macs_serving.blocks.task import BlockGrid, Task
from macs_serving.blocks.workers import Resources, Workers
from macs_serving.inference.prediction import Prediction
from macs_serving.outputs.maps import check_output, open_sink, stored_key
from macs_serving.segmentation.agglomeration import fitted_weights
from macs_serving.segmentation.cutting import GRAPH_FOLDER, Cutting, id_type
from macs_serving.segmentation.fragments import Method
from macs_serving.segmentation.joining import Joining
from macs_serving.segmentation.layout import VOXELS, Layout, choose_method
from macs_serving.segmentation.maps import check_map
from macs_serving.segmentation.numbering import Relabelling, number_segments
from macs_serving.segmentation.report import segments_report

MEMBRANES_NAME, FRAGMENTS_NAME = "membranes.zarr", "fragments.zarr"


@dataclass(frozen=True)
class Segmentation:
    target: Target
    out: Path
    membranes: Prediction | Volume
    """The job that makes the map, or the map itself."""
    threshold: float
    voxels: str
    two_d: bool
    resources: Resources
    shard: Shard

    def __post_init__(self) -> None:
        check_output(self.out, Shard(1, 1), self.target.volume)
        require(
            0 < self.threshold < 1,
            f"--threshold is {self.threshold}, but must lie between 0 and 1.",
        )
        require_choice("--voxels", self.voxels, VOXELS)
        require(not self.two_d or self.voxels == AUTO, "Give --2d or --voxels, but not both.")
        if isinstance(given := self.membranes, Volume):
            volume = self.target.volume
            require(
                given.shape == volume.shape,
                f"The map {given.name} has the shape {given.shape}, "
                f"but {volume.name} has {volume.shape}.",
            )
            require_outside(self.out, [given.name])

    @property
    def details(self) -> Path:
        return details_of(self.out)

    @cached_property
    def method(self) -> Method:
        given = self.membranes if isinstance(self.membranes, Volume) else self.target.volume
        return choose_method(self.target, given, self.voxels, self.two_d)

    @cached_property
    def _source(self) -> Prediction | Volume:
        given = self.membranes
        return (
            given
            if isinstance(given, Volume)
            else replace(given, three_axes=self.method == "cubic")
        )

    @cached_property
    def _fragments_key(self) -> str:
        source = self._source
        made_from = source.identity if isinstance(source, Volume) else source.key(PROBABILITY)
        return job_key(self.target.key, made_from, self.method, self.resources.block_px)

    @cached_property
    def key(self) -> str:
        return job_key(self._fragments_key, self.threshold, fitted_weights(self.method))

    def run(self) -> dict[str, Any]:
        """Does what is left, or this shard's part of it. Says where everything is."""
        facts: dict[str, Any] = {"segments": str(self.out), "shape": self.target.volume.shape}
        if stored_key(self.out) == self.key:
            log.info("%s is already the result of this job.", self.out)
            return facts | {"complete": True, "details": str(self.details)}
        require_free(self.out)
        self.details.mkdir(parents=True, exist_ok=True)
        try:
            made = self._make()
        except Busy:  # Two shards have finished together, and the other one goes on.
            if self.shard.count == 1:
                raise
            made = None
        finally:
            with suppress(OSError):
                self.details.rmdir()  # Only if nothing was begun.
        if not made:
            log.info("%s will appear when the last shard has finished.", self.out)
        return facts | {"complete": bool(made), **(made or {})}

    def _find(self, name: str, key: str) -> Path:
        """Where a job beside this one has left that output, or else where this one puts it."""
        others = sorted(self.out.parent.glob(f"*-details/{name}"))
        return next((path for path in others if stored_key(path) == key), self.details / name)

    def _make(self) -> dict[str, Any] | None:
        """Shards share the first pass. The one that completes it does the others by itself."""
        source, shard, inputs, facts = self._source, self.shard, self.target.inputs, {}
        if isinstance(source, Prediction):
            path = self._find(MEMBRANES_NAME, source.key(PROBABILITY))
            if (prediction := replace(source, paths={PROBABILITY: path})).missing:
                facts = prediction.run()
            if prediction.missing:
                return None
            membranes, shard = open_volume(path), Shard(1, 1)
            facts["map"] = str(path)
        else:
            membranes, inputs = source, [*inputs, source]
        fragments = self._find(FRAGMENTS_NAME, self._fragments_key)
        with open_workers(self.resources) as workers:
            if stored_key(fragments) != self._fragments_key:
                with shard.staged(fragments, self._fragments_key, inputs) as stage:
                    self._cut(stage, membranes, shard, workers)
            else:
                log.info("Using the fragments in %s.", fragments)
            if not fragments.exists():
                return None
            with staged(self.out, self.key, inputs) as stage:
                return facts | self._join(stage, membranes, fragments, workers)

    def _cut(self, stage: Stage, membranes: Volume, shard: Shard, workers: Workers) -> None:
        target, folder = self.target, stage.path / GRAPH_FOLDER
        check_map(target, membranes)
        method, scale = self.method, agree([stage], _scale(target))
        layout = Layout.of(target.extent, method, scale, self.resources.block_px)
        with stage.alone():
            dtype = id_type(target.extent.size)
            sink = open_sink(
                stage.path, "fragments", target, layout.block, self._fragments_key, dtype
            )
            folder.mkdir(exist_ok=True)
            write_whole(folder / "layout.json", json.dumps([method, scale, layout.block]).encode())
        part = shard.share(target.extent, layout.block)
        task = Cutting(target, membranes, layout, folder, sink)
        stage.checkpoint.touch()
        _run(task, layout.blocks(part), workers, "Cutting into fragments", target)

    def _join(
        self, stage: Stage, membranes: Volume, fragments: Path, workers: Workers
    ) -> dict[str, Any]:
        target, work, blocks = self.target, stage.path.parent, fragments / GRAPH_FOLDER
        method, scale, block = json.loads((blocks / "layout.json").read_bytes())
        layout = Layout(target.extent, method, scale, tuple(block))
        checkpoint = Checkpoint.resume(stage.checkpoint, stage.path, self.key, layout.block, True)
        checkpoint.save()
        (joined := work / "joined").mkdir(exist_ok=True)
        _run(
            Joining(layout, blocks, joined, self.threshold),
            layout.regions(),
            workers,
            "Joining",
            target,
        )
        graph, table, report = (
            work / name for name in (GRAPH_FOLDER, "segments.csv", "report.html")
        )
        census = number_segments(layout, joined, graph, table)
        dtype = id_type(2 * census.count)
        sink = open_sink(stage.path, "segments", target, layout.block, self.key, dtype)
        task = Relabelling(layout, fragments, graph, dtype, (sink, checkpoint))
        _run(task, layout.blocks(), workers, "Writing ids", target)
        segments = open_volume(stage.path, stored=True)
        report.write_bytes(
            segments_report(target, membranes, segments, census, method, self.threshold)
        )
        shutil.rmtree(self.details / GRAPH_FOLDER, ignore_errors=True)  # From a deleted output.
        self.details.mkdir(exist_ok=True)
        for path in graph, table, report:
            path.replace(self.details / path.name)
        return {
            "method": method,
            "threshold": self.threshold,
            "count": census.count,
            "segmented": round(census.voxels / target.extent.size, 6),
            "fragments": str(fragments),
            "table": str(self.details / table.name),
            "report": str(self.details / report.name),
        }


def details_of(out: Path) -> Path:
    return out.with_name(f"{out.name}-details")


def _run(task: Task[Any], grid: BlockGrid, workers: Workers, title: str, target: Target) -> None:
    workers.start(task, grid.size)
    run_task(task, grid, workers, title, target.volume.name)


def _scale(target: Target) -> int:
    """Fragments and their weights suit the pixels that the default model takes."""
    manifest, size = open_model().manifest, target.pixel_size_nm
    if size or not quick_survey(target.volume, 1):
        return max(1, min(int(manifest.nearest_resampling(size)) if size else 1, MAX_RESAMPLING))
    return max(1, int(target.usual_view.resampling))
