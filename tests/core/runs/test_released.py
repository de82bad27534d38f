"""What a release has stored opens whole in every later one.

Each archive in `released` was written by `make.py`, run with the release that it is named after.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

import macs_deploy
from helpers import dice, predict
from macs_core.runs.corrections import load_learnt
from macs_core.runs.folder import open_run

ARCHIVES = sorted(Path(__file__).with_name("released").glob("*.zip"))


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda path: path.stem)
def project(request, in_empty_folder):
    shutil.unpack_archive(request.param, ".")


def test_a_model_predicts_what_it_did():
    found = predict("volume.tif", model="tuned", precision="float32")
    assert dice(found > 127, tifffile.imread("map.tif") > 127) > 0.99
    assert macs_deploy.export("source").manifest.kind == "source"


def test_a_run_keeps_its_queue_and_its_scores():
    facts = macs_deploy.info("round1")
    assert (facts["patches"], facts["labelled"], facts["rejected"]) == (4, 2, 1)
    everything = macs_deploy.select("round1", out="again", k=999, strategy="macs").queue
    scores = {patch.box: patch.score for patch in everything}
    assert all(scores[patch.box] == patch.score for patch in open_run("round1").queue)
    assert macs_deploy.queue("round1", "fiji")[0].is_file()
    later = macs_deploy.score("volume.tif", out="later", patch=64, exclude="round2")
    earlier = open_run("round1").queue + open_run("round2").queue
    assert all(not (a.box & b.box).size for a in later.queue for b in earlier)


def test_the_next_round_learns_from_all_earlier_labels():
    shutil.copy("round2/proposals/0001.tif", "round2/labels")
    model = macs_deploy.finetune("round2", out="next", steps=2)
    painted = tifffile.imread("painted.tif")[open_run("round1").queue[2].box.slices][0]
    files = "round2/labels/0001.tif", "round1/labels/0001.tif", "round1/labels/0002.tif"
    expected = [*map(tifffile.imread, files), (painted == 1) * 255]
    np.testing.assert_equal([correction.label for correction in load_learnt(model)], expected)
