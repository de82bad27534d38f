"""`predict`: one pass over a volume, into maps of its shape."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from macs_core.errors import require
from macs_core.models.folder import Model
from macs_core.models.graph import UNCERTAINTY
from macs_core.preprocessing.target import Target
from macs_core.progress import log
from macs_core.staging import Stage, job_key
from macs_core.types import Triple
from macs_serving.blocks.checkpoint import Checkpoint
from macs_serving.blocks.shards import Shard, agree
from macs_serving.blocks.workers import Resources, Workers
from macs_serving.inference.plan import Plan
from macs_serving.inference.result import Inferred
from macs_serving.inference.runtimes.catalogue import Choice
from macs_serving.inference.task import Inference, open_workers_for
from macs_serving.inference.three_axes import ThreeAxes
from macs_serving.outputs.maps import SMALLEST_CHUNK_PX, check_output, open_sink, stored_key


@dataclass(frozen=True)
class Prediction:
    target: Target
    model: Model
    paths: Mapping[str, Path]
    """By the name of the graph's output."""
    choice: Choice
    resources: Resources
    shard: Shard
    three_axes: bool = False

    def __post_init__(self) -> None:
        for path in self.paths.values():
            check_output(path, self.shard, self.target.volume)
        distinct = {path.resolve() for path in self.paths.values()}
        require(len(distinct) == len(self.paths), "The two outputs must differ.")
        require(
            not self.three_axes or UNCERTAINTY not in self.paths,
            "--three-axes has no --uncertainty.",
        )

    def key(self, output: str) -> str:
        return job_key(
            self.target.key, self.model.identity, self.choice.on_any_gpu(), output, self.three_axes
        )

    @property
    def missing(self) -> list[str]:
        return [name for name, path in self.paths.items() if stored_key(path) != self.key(name)]

    def run(self) -> dict[str, Any]:
        """Writes the missing outputs, or this shard's part of them, and says how."""
        outputs, shard = self.missing, self.shard
        with ExitStack() as stack:
            stages = [
                stack.enter_context(
                    shard.staged(self.paths[name], self.key(name), self.target.inputs)
                )
                for name in outputs
            ]
            workers = stack.enter_context(open_workers_for(self.choice, self.resources))
            plan = Plan.of(self.target, self.model)
            reducers = [partial(Inferred.pixels, name=name) for name in outputs]
            kind = ThreeAxes if self.three_axes else Inference
            (task := kind(plan, outputs, reducers, self.choice)).settle(workers)
            checkpoints = self._checkpoints(task, stages, workers)
            with stages[0].alone():
                stores = [
                    (open_sink(c.output, name, self.target, c.shape, self.key(name)), c)
                    for name, c in zip(outputs, checkpoints, strict=True)
                ]
            region = shard.share(self.target.extent, checkpoints[0].shape)
            coverage, _ = task.run(region, stores, workers, "Predicting")
        return asdict(task.choice) | {
            "membranes": plan.view.survey.membranes,
            "resampling": plan.view.resampling,
            "coverage": coverage.shares(),
        }

    def _checkpoints(
        self, task: Inference, stages: list[Stage], workers: Workers
    ) -> list[Checkpoint]:
        side_px = None if self.three_axes else self.resources.block_px
        shape = task.block_shape(workers, side_px, SMALLEST_CHUNK_PX)
        if self.shard.count > 1:
            shape = _follow_the_first_shard(task, stages, shape, workers)
            return [Checkpoint.of_shard(s.checkpoint, s.path, task.key, shape) for s in stages]
        found = [
            Checkpoint.resume(s.checkpoint, s.path, task.key, shape, not side_px) for s in stages
        ]
        if len({checkpoint.shape for checkpoint in found}) > 1:
            for checkpoint in found:
                checkpoint.restart(shape)
        return found


def _follow_the_first_shard(
    task: Inference, stages: list[Stage], shape: Triple, workers: Workers
) -> Triple:
    """Shards write one map, so they need one runtime and one shape of block."""
    survey, own = task.plan.view.survey, task.choice.on_any_gpu()
    viewpoint = [survey.resampling, survey.membranes]
    names, (depth, height, width), theirs = agree(stages, [astuple(own), shape, viewpoint])
    require(
        theirs == viewpoint,
        "This shard chose another scale or polarity than the first. "
        "Give every shard the same --pixel-size and --membranes.",
    )
    if (agreed := Choice(*names)) != own:
        log.info("Changing to %s, as the other shards run.", agreed)
        same_kind = agreed.device == own.device
        task.choice = replace(agreed, device=task.choice.device) if same_kind else agreed
        task.settle(workers)
    return depth, height, width
