"""A task with no model: a 3D mean filter. Run as `toy.py MODE [SHARD]`, beside v.tif."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
from scipy import ndimage

from macs_core.staging import whole_file
from macs_core.volumes import open_volume
from macs_serving.blocks import helpers
from macs_serving.blocks.engine import open_workers, run_task
from macs_serving.blocks.shards import Shard
from macs_serving.blocks.task import BlockGrid, Task
from macs_serving.blocks.workers import Resources

SHAPE = (2, 64, 64)


def smooth(pixels):
    return ndimage.correlate(pixels.astype(int), np.ones((3, 5, 5)), mode="constant")


class Smoothing(Task):
    def __init__(self, volume):
        self.volume, self.kept = volume, 0

    def is_done(self, block):
        return Path(f"{block.write}.npz").exists()

    def read(self, block):
        return self.volume.read(block.read)

    def do(self, block, pixels):
        return smooth(pixels)[block.write.within(block.read)], os.getpid()

    def keep(self, block, result):
        self.kept += 1
        if self.kept == int(os.environ.get("KILL_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        with whole_file(Path(f"{block.write}.npz")) as draft, draft.open("wb") as file:
            np.savez(file, values=result[0], elsewhere=result[1] != os.getpid())
        return {}

    def helpers_wanted(self, threads):
        return threads


def main(mode, shard="1/1"):
    if mode == "helpers":
        helpers.LEAST_PX = 0
    volume = open_volume("v.tif")
    region = Shard.parse(shard).share(volume.box, SHAPE)
    grid, task = (
        BlockGrid(region, SHAPE, lambda box: box.grow(2, 1) & volume.box),
        Smoothing(volume),
    )
    with open_workers(Resources(cluster="local") if mode == "ray" else Resources(2)) as workers:
        workers.start(task, region.size)
        left = run_task(task, grid, workers, "Smoothing", volume.name)
    print(left)


if __name__ == "__main__":
    import toy  # Under this name, other processes can find the task's class.

    toy.main(*sys.argv[1:])
