"""`segment`: its accuracy, its speed beside python-elf, its memory, and what blocks change."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile

import macs_deploy
from common import PIXEL_NM, data, domain, hardware, header, row, timed
from macs_core.box import Box
from macs_core.threads import usable_cores
from macs_core.volumes import open_volume
from macs_serving.segmentation.metrics import measure_3d

STACKS = {"snemi3d": "thick", "fib25": "cubic"}
LARGE = {"snemi3d": (128, 2048, 2048), "fib25": (512, 1024, 1024)}


def stack(name, folder):
    """The `test` stack's image, ids and map."""
    source = data() / "stacks" / name / "test"
    out = folder / f"{name}-map.tif"
    macs_deploy.predict(source / "raw.tif", out, three_axes=STACKS[name] == "cubic")
    return map(tifffile.imread, (source / "raw.tif", source / "labels.tif", out))


def errors(result):
    return f"{result['vi_3d']:.3f} ({result['vi_3d_splits']:.3f} + {result['vi_3d_merges']:.3f})"


def accuracy(folder):
    header("Set", "`vi`", "`vi_segments` (splits + merges)")
    results = {name: macs_deploy.evaluate(domain(name)) for name in PIXEL_NM}
    table = np.array(
        [[r[k] for k in ("vi", "vi_segments", "vi_splits", "vi_merges")] for r in results.values()]
    )
    for name, (vi, *parts) in zip([*results, "Mean"], [*table, table.mean(0)], strict=True):
        row(name, f"{vi:.3f}", "{:.3f} ({:.3f} + {:.3f})".format(*parts))
    header("Stack", "3D VI (splits + merges)", "Adapted Rand error", "VI with `--block` 256, 512")
    for name in STACKS:
        result, (raw, ids, membranes) = (
            macs_deploy.evaluate(data() / "stacks" / name),
            stack(name, folder),
        )
        by_block = []
        for block in 256, 512:
            out = folder / f"{name}-{block}.tif"
            macs_deploy.segment(
                raw, out, map=membranes, voxels=STACKS[name], block=block, pixel_size=PIXEL_NM[name]
            )
            by_block.append(f"{measure_3d(tifffile.imread(out), ids)['vi_3d']:.3f}")
        row(name, errors(result), f"{result['rand_error_3d']:.3f}", ", ".join(by_block))


def mirrored(values, shape):
    """Mirroring keeps neurons continuous, so a large volume has as large a graph as real tissue."""
    return np.pad(
        values, [(0, max(n - m, 0)) for n, m in zip(shape, values.shape, strict=True)], "symmetric"
    )


def with_elf(membranes, out, method):
    """Its documented multicut workflow, with its quickest solver and every core."""
    import zarr
    from elf.segmentation import features, multicut, watershed

    p, threads = tifffile.imread(membranes).astype("f4") / 255, usable_cores()
    seeds = {"threshold": 0.5, "sigma_seeds": 2.0, "n_threads": threads}
    if method == "thick":
        fragments, _ = watershed.stacked_watershed(p, **seeds)
    else:
        fragments, _ = watershed.blockwise_two_pass_watershed(
            p, (128, 256, 256), (16, 16, 16), **seeds
        )
    graph = features.compute_rag(fragments, n_threads=threads)
    means, sizes = features.compute_boundary_mean_and_length(
        graph, fragments, p, n_threads=threads
    ).T
    costs = multicut.compute_edge_costs(means, edge_sizes=sizes, weighting_scheme="all")
    ids = multicut.multicut_gaec(graph, costs).astype("u4")[fragments]
    zarr.create_array(out, data=ids, chunks=(16, 256, 256))


def speed(folder, names):
    header("From a map to ids on disk", "Mvx", "s", "Peak MB", "3D VI (splits + merges)", "× elf")
    for name in names:
        (raw, ids, membranes), method, times = stack(name, folder), STACKS[name], []
        for file, values in ("raw.tif", raw), ("map.tif", membranes):
            tifffile.imwrite(folder / file, mirrored(values, LARGE[name]), photometric="minisblack")
        ours = ["segment", folder / "raw.tif", "--map", folder / "map.tif", "--voxels", method]
        ours += ["--pixel-size", PIXEL_NM[name]]
        for tool in "python-elf", "segment":
            out = folder / f"{name}-{tool}.zarr"
            spent, peak = (
                timed(*ours, "--out", out)
                if tool == "segment"
                else timed(
                    "--elf", folder / "map.tif", out, method, command=[sys.executable, __file__]
                )
            )
            times.append(spent)
            result = errors(measure_3d(open_volume(out).read(Box.of(ids.shape)), ids))
            size = f"{np.prod(LARGE[name]) / 1e6:.0f}"
            row(
                f"{name}, {tool}",
                size,
                f"{spent:.0f}",
                f"{peak:.0f}",
                result,
                f"{times[0] / spent:.2f}",
            )


def memory(folder, sizes):
    """Sections of 4096², in which hard links repeat a stack that is mirrored along z."""
    raw, _, membranes = stack("snemi3d", folder)
    header("Gvx", "Peak MB")
    for gvx in sizes:
        count = round(gvx * 1e9 / 4096**2)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            for kind, values in ("raw", raw), ("map", membranes):
                (sections := Path(name, kind)).mkdir()
                for z in range(count):
                    if (source := min(z % 60, 59 - z % 60)) == z:
                        tifffile.imwrite(sections / f"{z}.tif", mirrored(values[z], (4096, 4096)))
                    else:
                        os.link(sections / f"{source}.tif", sections / f"{z}.tif")
            options = "--voxels", "thick", "--pixel-size", 6, "--out", Path(name, "ids.zarr")
            _, peak = timed("segment", Path(name, "raw"), "--map", Path(name, "map"), *options)
        row(gvx, f"{peak:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["accuracy", "speed", "memory"])
    parser.add_argument("--stacks", nargs="+", default=list(STACKS))
    parser.add_argument("--gvx", nargs="+", type=float, default=[1, 10])
    parser.add_argument("--elf", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.elf:
        sys.exit(with_elf(*arguments.elf))
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        if "accuracy" in arguments.parts:
            accuracy(Path(scratch))
        if "speed" in arguments.parts:
            speed(Path(scratch), arguments.stacks)
        if "memory" in arguments.parts:
            memory(Path(scratch), arguments.gvx)
