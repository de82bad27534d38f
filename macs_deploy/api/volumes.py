"""The commands that pass over a volume. None of them needs PyTorch."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from macs_core.defaults import AUTO, PATCH_PX, SEED, THRESHOLD
from macs_core.errors import require
from macs_core.progress import log
from macs_deploy.api import as_list

if TYPE_CHECKING:
    from macs_core.models.folder import ModelLike
    from macs_core.runs.folder import Run, RunLike
    from macs_core.types import PathLike
    from macs_core.volumes import VolumeLike


def score(
    volume: VolumeLike,
    *more: VolumeLike,
    model: ModelLike | None = None,
    out: PathLike | None = None,
    k: int | None = None,
    patch: int = PATCH_PX,
    strategy: str | None = None,
    audit: bool = False,
    sample: float | None = None,
    exclude: RunLike | Sequence[RunLike] | None = None,
    nearby: int | None = None,
    seed: int = SEED,
    runtime: str = AUTO,
    device: str = AUTO,
    precision: str = AUTO,
    roi: str | None = None,
    mask: VolumeLike = None,
    pixel_size: float | None = None,
    membranes: str = AUTO,
    threads: int | None = None,
    block: int | None = None,
    shard: str | None = None,
    cluster: str | None = None,
    workers: int | None = None,
) -> Run:
    """Rank a volume's patches, and queue those most worth annotating.

    Without `out`, the run is named after the volume. A stopped job continues when called again.
    Of several volumes, one that cannot be scored is skipped and listed in `record.failed`.
    An `audit` queues random patches, which measure models and are never trained on.
    A `sample` of so many megapixels is ranked in a time that does not grow with the volume.
    A `shard`, as "I/N", writes scores only; `select` makes the queue from all N runs.
    """
    from macs_core.models.folder import open_model
    from macs_core.preprocessing.target import Target
    from macs_core.runs import folder, history, record
    from macs_serving.blocks.shards import Shard
    from macs_serving.blocks.workers import Resources
    from macs_serving.inference.runtimes.catalogue import Choice
    from macs_serving.scoring.scoring import Batch, Scoring

    sources = [*as_list(volume), *more]
    job = Scoring(
        settings=record.Settings.of(
            k=k, patch=patch, strategy=strategy, audit=audit, nearby=nearby, seed=seed
        ),
        choice=Choice(runtime, device, precision),
        resources=Resources(threads, block, cluster, workers),
        shard=None if shard is None else Shard.parse(shard),
        model=open_model(model),
        earlier=history.with_earlier_rounds(as_list(exclude)),
        sample_mpx=None if sample is None else float(sample),
        batch=Batch.open(
            sources, lambda one: Target.open(one, roi, mask, pixel_size, membranes), bool(sample)
        ),
    )
    path = job.default_out() if out is None else Path(out)
    inputs = [each for target in job.batch.targets for each in target.inputs]
    return folder.write_run(path, job.key, job.run, job.scoring_key, inputs)


def select(
    runs: RunLike | Sequence[RunLike],
    *more: RunLike,
    out: PathLike,
    k: int | None = None,
    patch: int | None = None,
    strategy: str | None = None,
    audit: bool = False,
    exclude: RunLike | Sequence[RunLike] | None = None,
    nearby: int | None = None,
    seed: int | None = None,
    volume: VolumeLike = None,
    model: ModelLike | None = None,
) -> Run:
    """Make a new queue from stored scores; merge shards, or the runs of several volumes.

    The defaults are `score`'s or, for shards, what the shards were given.
    `volume` and `model` say where those of the run are now, if they have moved or were arrays.
    """
    from macs_core.runs.folder import open_run, write_run
    from macs_serving.scoring.reselection import Reselection

    named = {"k": k, "patch": patch, "strategy": strategy, "nearby": nearby, "seed": seed}
    given = {name: value for name, value in named.items() if value is not None}
    given |= {"audit": True} if audit else {}
    job = Reselection(
        list(map(open_run, [*as_list(runs), *more])), given, as_list(exclude), model, volume
    )
    return write_run(Path(out), job.key, job.run, job.key, [])


def predict(
    volume: VolumeLike,
    out: PathLike,
    *,
    model: ModelLike | None = None,
    uncertainty: PathLike | None = None,
    three_axes: bool = False,
    runtime: str = AUTO,
    device: str = AUTO,
    precision: str = AUTO,
    roi: str | None = None,
    mask: VolumeLike = None,
    pixel_size: float | None = None,
    membranes: str = AUTO,
    threads: int | None = None,
    block: int | None = None,
    shard: str | None = None,
    cluster: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Write membrane probability (0–255) in the volume's shape.

    `out` ends in `.zarr` or `.tif`, as does `uncertainty`, a second output for each pixel's score.
    `three_axes`, for near-cubic voxels, also predicts from the side and takes the mean.
    A stopped job continues when called again. The N jobs of `shard`, as "I/N", all name the same
    outputs, which appear when the last job has finished.
    """
    from macs_core.models.folder import open_model
    from macs_core.preprocessing.target import Target
    from macs_serving.blocks.shards import Shard
    from macs_serving.blocks.workers import Resources
    from macs_serving.inference.prediction import Prediction
    from macs_serving.inference.runtimes.catalogue import Choice

    started, outputs = time.monotonic(), {"probability": out, "uncertainty": uncertainty}
    job = Prediction(
        paths={name: Path(path).resolve() for name, path in outputs.items() if path},
        choice=Choice(runtime, device, precision),
        resources=Resources(threads, block, cluster, workers),
        shard=Shard.parse("1/1" if shard is None else shard),
        model=open_model(model),
        target=Target.open(volume, roi, mask, pixel_size, membranes),
        three_axes=three_axes,
    )
    summary: dict[str, Any] = {name: str(path) for name, path in job.paths.items()}
    summary |= {"shape": job.target.volume.shape, "model": job.model.manifest.name}
    if not job.missing:
        log.info("%s is already the result of this job.", out)
        return summary
    summary |= job.run()
    if shard:
        summary |= {"shard": str(job.shard), "complete": not job.missing}
        if not summary["complete"]:
            log.info("%s will appear when the last shard has finished.", out)
    return summary | {"total_s": round(time.monotonic() - started, 3)}


def segment(
    volume: VolumeLike,
    out: PathLike,
    *,
    map: VolumeLike = None,
    threshold: float = THRESHOLD,
    two_d: bool = False,
    voxels: str = AUTO,
    model: ModelLike | None = None,
    runtime: str = AUTO,
    device: str = AUTO,
    precision: str = AUTO,
    roi: str | None = None,
    mask: VolumeLike = None,
    pixel_size: float | None = None,
    membranes: str = AUTO,
    threads: int | None = None,
    block: int | None = None,
    shard: str | None = None,
    cluster: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Find the neurons, and write their ids in the volume's shape.

    `map` is a membrane map to use in place of predicting one. A higher `threshold` joins more.
    `two_d` is for separate images, and `voxels` ("thick" or "cubic") overrides the choice of
    method. The map, fragments, graph, table and report go into the folder `OUT-details`.
    """
    from macs_core.models.folder import open_model
    from macs_core.preprocessing.target import Target
    from macs_core.volumes import open_volume
    from macs_serving.blocks.shards import Shard
    from macs_serving.blocks.workers import Resources
    from macs_serving.inference.prediction import Prediction
    from macs_serving.inference.runtimes.catalogue import Choice
    from macs_serving.segmentation.job import Segmentation

    require(map is None or model is None, "Give --map or --model, but not both.")
    started, resources = time.monotonic(), Resources(threads, block, cluster, workers)
    part, choice = (
        Shard.parse("1/1" if shard is None else shard),
        Choice(runtime, device, precision),
    )
    target = Target.open(volume, roi, mask, pixel_size, membranes)
    source = (
        Prediction(target, open_model(model), {}, choice, resources, part)
        if map is None
        else open_volume(map)
    )
    job = Segmentation(
        target, Path(out).resolve(), source, threshold, voxels, two_d, resources, part
    )
    return job.run() | {"total_s": round(time.monotonic() - started, 3)}


def view(
    volume: VolumeLike,
    layers: VolumeLike = None,
    *more: VolumeLike,
    pixel_size: float | None = None,
    port: int = 0,
    browser: bool = True,
) -> Any:
    """Look at a volume in Neuroglancer, with maps, segments and queues over it.

    Returns the `neuroglancer.Viewer`, which serves on the loopback address until Python ends.
    """
    from macs_core.preprocessing.target import Target
    from macs_serving.viewer import open_viewer

    return open_viewer(
        Target.open(volume, pixel_size=pixel_size), [*as_list(layers), *more], port, browser
    )
