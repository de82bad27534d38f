"""`review`, and labels that outlast their files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

import macs_deploy
from helpers import cli, score
from macs_core.models.folder import open_model
from macs_core.runs.corrections import load_learnt
from macs_deploy import MacsError


def paint(run, ids, name):
    canvas = np.zeros(ids.shape, "u1")
    for patch in run.queue:
        canvas[patch.box.slices] = np.where(ids[patch.box.slices] == 0, 1, 2)
    tifffile.imwrite(name, canvas, photometric="minisblack")
    return name


def test_the_page_shows_each_label_and_each_problem(tissue, stack_file):
    run = score(stack_file, out="run", k=4)
    masks = [tissue[1][patch.box.slices][0] == 0 for patch in run.queue]
    tifffile.imwrite("run/labels/0001.tif", masks[0] * np.uint8(255))
    shutil.move("run/patches/0004.tif", "run/rejected")
    result = json.loads(cli("review", "run", "--json").stdout)
    assert result["corrections"][0]["membrane"] == pytest.approx(masks[0].mean(), abs=1e-4)
    facts = macs_deploy.info("run")
    assert (facts["patches"], facts["labelled"], facts["rejected"]) == (4, 1, 1)

    tifffile.imwrite("run/labels/0002.tif", masks[2] * np.uint8(255))
    Path("run/labels/<script>.png").touch()
    cli("review", "run", expect=2)
    page = Path("run/review.html").read_text()
    assert "labels/0001.tif" in page and "0002.tif does not match its image" in page
    assert "&lt;script&gt;.png" in page and "<script" not in page

    Path("run/review.html").unlink()
    with pytest.raises(MacsError, match="2 labels have a problem"):
        macs_deploy.finetune("run", out="m")
    assert Path("run/review.html").read_text() == page and not Path("m").exists()


def test_a_reviewed_label_volume_counts_as_labelled(tissue):
    run = score(tissue[0], k=3)
    macs_deploy.review(run, labels=paint(run, tissue[1], "painted.tif"))
    assert macs_deploy.info(run.path)["labelled"] == 3


def test_a_project_moves_as_one_folder_and_no_label_is_lost(tissue, stack_file):
    ids, here = tissue[1], Path("here")
    shutil.copytree(open_model().path, here / "mine")
    shutil.copy(stack_file, here / "v.tif")
    first = score(here / "v.tif", model=here / "mine", out=here / "r1", k=3)
    paint(first, ids, here / "painted.tif")
    there = here.rename("there")
    assert len(macs_deploy.select(there / "r1", out="again", k=2).queue) == 2
    one = macs_deploy.finetune(there / "r1", labels=there / "painted.tif", out="one", steps=2)

    second = score(there / "v.tif", model=one, out=there / "r2", k=2, exclude=there / "r1")
    assert all(not (a.box & b.box).size for a in first.queue for b in second.queue)
    shutil.rmtree(there / "r1")
    paint(second, ids, there / "painted.tif")  # Over the first round's.
    two = macs_deploy.finetune(second, labels=there / "painted.tif", out="two", steps=2)
    expected = [255 * (ids[patch.box.slices][0] == 0) for patch in second.queue + first.queue]
    np.testing.assert_equal([correction.label for correction in load_learnt(two)], expected)
