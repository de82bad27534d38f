"""Builds TensorRT engines from ONNX graphs, and keeps them on disk.

`trt` is the `tensorrt` module, or `tensorrt_rtx`, which has the same builder and needs no GPU.
Both report failure by returning None or False.
"""

import hashlib
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from macs_core.box import round_up
from macs_core.cache import cache_folder
from macs_core.errors import MacsError, require
from macs_core.models.graph import PIXELS, SCALING
from macs_core.models.manifest import Manifest
from macs_core.preprocessing.tissue import REACH_PX
from macs_core.progress import log
from macs_core.staging import job_key, write_whole
from macs_serving.inference.runtimes.catalogue import Choice, block_px
from macs_serving.inference.runtimes.pieces import TooLarge

DIGEST_BYTES = 32


@dataclass(frozen=True)
class Profile:
    """The heights and widths that an engine takes. It is tuned for the largest."""

    smallest: tuple[int, int]
    largest: tuple[int, int]


def profiles(manifest: Manifest) -> list[Profile]:
    """The first holds a whole block with its halo; the rest are for a GPU with less memory."""
    if manifest.tile_px:
        return [Profile(manifest.tile_px, manifest.tile_px)]
    block, margin = (
        block_px(manifest, Choice(device="cuda"), 1),
        2 * round_up(manifest.halo_px + REACH_PX, manifest.stride_px),
    )
    sides = (round_up(block >> n, manifest.stride_px) + margin for n in range(3))
    return [Profile((manifest.stride_px,) * 2, (side, side)) for side in sides]


@cache
def logger(trt: Any) -> Any:
    """TensorRT holds on to the first logger that it sees, for the life of the process."""
    return trt.Logger(trt.Logger.ERROR)


def build_engine(trt: Any, graph: bytes, profile: Profile, timings: bytes) -> tuple[bytes, bytes]:
    """The engine, and the kernel timings with this build's added. Precision lives in the graph."""
    builder = trt.Builder(logger(trt))
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger(trt))
    require(
        parser.parse(graph),
        "TensorRT cannot read the graph: "
        + "; ".join(parser.get_error(i).desc() for i in range(parser.num_errors)),
    )
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # It would round the float32 head.
    shapes = builder.create_optimization_profile()
    smallest, largest = (1, 1, *profile.smallest), (1, 1, *profile.largest)
    shapes.set_shape(PIXELS, smallest, largest, largest)
    for name in SCALING:
        shapes.set_shape(name, *[(1, 1, 1, 1)] * 3)
    config.add_optimization_profile(shapes)
    measured = config.create_timing_cache(timings)
    if measured is None or not config.set_timing_cache(measured, False):
        measured = config.create_timing_cache(b"")
        config.set_timing_cache(measured, False)
    engine = builder.build_serialized_network(network, config)
    if engine is None:  # The usual cause, once the graph has been parsed.
        raise TooLarge(f"TensorRT cannot build an engine for blocks of {max(profile.largest)} px.")
    return bytes(engine), bytes(measured.serialize())


def cached_engine(
    trt: Any, graph: bytes, profile: Profile, gpu: str, load: Callable[[bytes], Any]
) -> Any:
    """What `load` makes of the engine. One on disk that is damaged, or refused, is built again."""
    machine = job_key(trt.__name__, trt.__version__, platform.system(), platform.machine(), gpu)
    key = job_key(machine, hashlib.sha256(graph).hexdigest(), profile)
    engine_file, timing_file = (
        cache_folder() / f"{key}.engine",
        cache_folder() / f"{machine}.timing",
    )
    if (stored := _read(engine_file)) and (engine := load(stored)) is not None:
        return engine
    log.info("Building a TensorRT engine, to be kept in %s.", cache_folder())
    built, timings = build_engine(trt, graph, profile, _read(timing_file))
    _write(engine_file, built)
    _write(timing_file, timings)
    require((engine := load(built)) is not None, "TensorRT cannot load the engine that it built.")
    return engine


def _read(path: Path) -> bytes:
    """Nothing, unless the file is intact: a damaged engine can crash TensorRT."""
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    digest, data = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    return data if digest == _digest(path, data) else b""


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, _digest(path, data) + data)
    except (OSError, MacsError) as error:
        log.warning("Cannot keep %s (%s). Point MACS_CACHE at another folder.", path, error)


def _digest(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()
