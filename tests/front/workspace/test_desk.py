import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import macs_deploy
from clients import Caller, layers_of
from macs_core.runs.folder import open_run
from macs_core.runs.gathering import gather
from macs_deploy import MacsError

pytestmark = pytest.mark.usefixtures("no_jobs")
ACROSS = (5, 60), (120, 70)


def learnt(run):
    gathered = gather([open_run(run)])
    assert not gathered.problems
    return {c.origin.rank: c for c in gathered.labelled}


def test_only_what_was_accepted_is_learnt_and_just_as_it_was_meant(workspace, run):
    tab = Caller(workspace.address)
    for verdict in "skip", "reject", None:
        tab.open()
        tab.stroke("join", *ACROSS)
        verdict and tab.act(verdict)
    assert not learnt(run) and [p.rank for p in open_run(run).rejected()] == [2]
    # One cell all over: from any other tool, that would look unfinished.
    tab.stroke("join", *[(x, y) for y in range(128) for x in (0, 127)])
    tab.act("accept")
    (label,) = (c.label for c in learnt(run).values())
    assert not label[8:-8, 8:-8].any() and learnt(run)[3].began_as.any()

    assert tab.stroke("paint", *ACROSS)["patch"]["status"] == "changed"
    assert (learnt(run)[3].label == label).all()
    tab.act("accept")
    assert learnt(run)[3].label[65, 62] == 255
    tab.act("reject")
    assert not learnt(run)
    tab.act("accept")
    assert 3 in learnt(run) and macs_deploy.info(run)["labelled"] == 1


def test_a_label_that_another_editor_has_changed_is_checked_again(workspace, run):
    tab = Caller(workspace.address)
    tab.open()
    tab.act("accept")
    tifffile.memmap(run / "labels/0001.tif")[:] = np.flip(tifffile.imread(run / "labels/0001.tif"))
    assert "turned or mirrored" in macs_deploy.review(run)["problems"][0]


def test_edits_outlast_a_restart_a_torn_line_and_a_move(run):
    with macs_deploy.annotate(run, browser=False) as workspace:
        tab = Caller(workspace.address)
        states = [tab.open()["layers"]]
        states += [tab.stroke(tool, *ACROSS)["patch"]["layers"] for tool in ("join", "paint")]
        assert tab.act("undo")["patch"]["layers"] == states[1]
    with (run / "edits/0001.jsonl").open("ab") as journal:
        journal.write(b'{"id":"torn","ta')
    with macs_deploy.annotate(run.rename("moved"), browser=False) as workspace:
        tab = Caller(workspace.address)
        assert tab.open()["layers"] == states[1]
        assert [tab.act(a)["patch"]["layers"] for a in ("redo", "undo", "undo")] == states[::-1]
        assert "nothing to undo" in tab.act("undo")["notice"]
    assert b"torn" not in Path("moved/edits/0001.jsonl").read_bytes()


def test_an_edit_that_is_sent_twice_counts_once(workspace):
    tab = Caller(workspace.address)
    tab.open()
    tab.stroke("join", *ACROSS)
    tab.stroke("paint", *ACROSS)
    assert [tab.act("undo", id="same")["patch"]["seen"] for _ in range(2)] == [3, 3]


def test_a_failed_save_names_its_cause_and_changes_nothing(workspace, run):
    tab = Caller(workspace.address)
    before = tab.open()
    (run / "edits").touch()
    assert "Cannot write" in tab.stroke("join", *ACROSS, expect=503, id="again")["error"]
    assert tab.open(before["key"]) == before
    (run / "edits").unlink()
    assert tab.stroke("join", *ACROSS, id="again")["patch"]["layers"] != before["layers"]


def test_each_annotator_has_their_own_patch_and_may_get_what_another_skipped(workspace):
    ada, bo = (Caller(workspace.address, name) for name in ("Ada", "Bo"))
    first, second = ada.open()["key"], bo.open()["key"]
    assert first != second and Caller(workspace.address, "Bo").open()["key"] == second
    ada.act("skip")
    assert ada.open()["key"] not in (first, second)
    assert Caller(workspace.address, "Cy").open()["key"] == first


def test_two_tabs_keep_each_others_strokes_and_cannot_accept_what_they_have_not_seen(
    workspace, run
):
    one, two = Caller(workspace.address), Caller(workspace.address)
    stale = one.open(two.open()["key"])
    two.stroke("paint", (10, 30), (110, 30))
    for action in "accept", "undo", "reject":
        one.patch = stale
        assert "another window" in one.act(action)["notice"]
    assert not learnt(run)
    one.patch = stale
    one.stroke("paint", (10, 90), (110, 90))
    assert not one.act("accept")["notice"]
    assert learnt(run)[1].label[[30, 90], 10:110].all()


def test_a_label_from_another_tool_can_be_reopened_and_is_never_overwritten(run, tissue):
    mask = (tissue[1][open_run(run).queue[0].box.slices][0] == 0) * np.uint8(255)
    Image.fromarray(mask).save(run / "labels/0001.png")
    with macs_deploy.annotate(run, browser=False) as workspace:
        tab = Caller(workspace.address)
        assert tab.open()["key"] == "round-1-0002"
        assert (
            tab.open("round-1-0001")["status"] == "accepted" and layers_of(tab.patch)[0].max() > 3
        )
        tab.act("accept")
    assert (learnt(run)[1].label == mask).mean() > 0.99
    assert (np.array(Image.open(run / "edits/replaced-1-0001.png")) == mask).all()


def test_audit_patches_are_mixed_in(run):
    macs_deploy.select(run, out=run / "audit-1", audit=True, k=3, nearby=0)
    with macs_deploy.annotate(run, browser=False) as workspace:
        tab = Caller(workspace.address)
        order = [tab.open()["audit"] + 0 * len(tab.act("accept")) for _ in range(9)]
    assert order == [0, 0, 0, 0, 1, 0, 0, 1, 0]


def test_a_project_continues_and_refuses_what_is_not_its_own(stack, stack_file, run):
    def first_patch(*arguments, **options):
        with macs_deploy.annotate(*arguments, browser=False, **options) as workspace:
            return workspace.address, Caller(workspace.address).open()

    began = first_patch(stack_file, patch=128)
    assert first_patch("stack-project") == first_patch(stack_file, patch=128) == began
    assert first_patch(shutil.copy(stack_file, "moved.tif"), "stack-project") == began
    Path("full/notes").mkdir(parents=True)
    for arguments, options, cause in [
        ((stack[::-1], "stack-project"), {}, "does not hold the data"),
        ((stack_file,), {"patch": 64}, "begun with another --patch"),
        ((stack_file, "full"), {}, "is no project"),
        ((run,), {"roi": ":,:,:"}, "has its patches already"),
        ((0 * stack, "blank"), {}, "no tissue"),
        (("absent.tif",), {}, "absent.tif"),
    ]:
        with pytest.raises(MacsError, match=cause):
            first_patch(*arguments, **options)
    assert not Path("blank").exists() and not Path("absent-project").exists()


def test_a_project_holds_all_that_it_needs(stack, run, trained):
    macs_deploy.annotate(stack, "own", model=trained, patch=128, browser=False).close()
    assert {"volume.tif", "model-0", "round-1"} <= {path.name for path in Path("own").iterdir()}
    assert macs_deploy.select(Path("own").rename("moved") / "round-1", out="again").queue
    with macs_deploy.annotate(run, "copy", browser=False) as workspace:
        tab = Caller(workspace.address)
        tab.open()
        tab.act("accept")
    assert learnt("copy/round-1") and not learnt(run)
