"""Writes a small project for `test_released.py`. Run it with a release, in an empty folder."""

import shutil

import numpy as np
import tifffile

import macs_deploy

macs_deploy.demo("demo")
volume = tifffile.imread("demo/volume.tif")[:2, :256, :256]
tifffile.imwrite("volume.tif", volume, photometric="minisblack")
macs_deploy.predict("volume.tif", "demo/map.tif")
membranes = tifffile.imread("demo/map.tif") > 127  # Model-labelled.
tifffile.imwrite("demo/raw.tif", volume, photometric="minisblack")
tifffile.imwrite("demo/membranes.tif", membranes * np.uint8(255), photometric="minisblack")
macs_deploy.train("demo", out="source", width=4, steps=600)
shutil.rmtree("demo")

run = macs_deploy.score("volume.tif", model="source", out="round1", k=4, patch=96, nearby=0)
first, second, third, _ = (patch.box.slices for patch in run.queue)
tifffile.imwrite("round1/labels/0001.tif", membranes[first][0] * np.uint8(255))
partial = membranes[second][0] * np.uint8(255)
partial[60:] = 128
tifffile.imwrite("round1/labels/0002.tif", partial)
canvas = np.zeros(volume.shape, np.uint8)
canvas[third] = np.where(membranes[third], 1, 2)
tifffile.imwrite("painted.tif", canvas, photometric="minisblack")
shutil.move("round1/patches/0004.tif", "round1/rejected")
macs_deploy.finetune("round1", labels="painted.tif", out="tuned", steps=20)
macs_deploy.score(
    "volume.tif", model="tuned", out="round2", k=1, patch=64, nearby=0, exclude="round1"
)
macs_deploy.predict("volume.tif", "map.tif", model="tuned", precision="float32")
