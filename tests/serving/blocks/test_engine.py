"""The block engine serves a task that has nothing to do with models."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import toy
from hypothesis import given
from hypothesis import strategies as st

from macs_core.box import Box
from macs_serving.blocks.task import BlockGrid

triples = st.tuples(*[st.integers(1, 9)] * 3)


@given(triples, triples, triples)
def test_a_blocks_position_counts_the_pixels_before_it(start, size, shape):
    region, seen = Box.at(start, size), 0
    for block in BlockGrid(region, shape, lambda box: box.grow(3)):
        for section in (block.sections(range(z, z + 1)) for z in block.write.z):
            assert (section.position, section.read) == (seen, section.write.grow(3))
            seen += section.write.size
    assert seen == region.size


@pytest.mark.parametrize("mode", ["threads", "helpers", "shards", "ray"])
def test_a_toy_task_is_killed_in_the_middle_and_finishes(mode, stack):
    pixels = stack[:, :200, :250]
    tifffile.imwrite("v.tif", pixels, photometric="minisblack")

    def run(shard, kill_at=0):
        variables = {"PYTHONPATH": str(Path(toy.__file__).parent), "KILL_AT": str(kill_at)}
        command = [sys.executable, toy.__file__, mode, shard]
        return subprocess.run(
            command, env=os.environ | variables, stdout=subprocess.PIPE, timeout=120
        )

    shards = ["2/3", "1/3", "3/3"] if mode == "shards" else ["1/1"]
    assert run(shards[0], kill_at=8).returncode == -signal.SIGKILL
    kept = sum(Box.parse(path.stem, pixels.shape).size for path in Path().glob("[!.]*.npz"))
    assert 0 < kept < pixels.size / 3
    assert sum(int(run(shard).stdout) for shard in shards) == pixels.size - kept

    result = np.zeros(pixels.shape)
    for path in Path().glob("[!.]*.npz"):
        with np.load(path) as stored:
            result[Box.parse(path.stem, pixels.shape).slices] += stored["values"]
            assert stored["elsewhere"] == (mode in ("helpers", "ray"))
    np.testing.assert_array_equal(result, toy.smooth(pixels))
