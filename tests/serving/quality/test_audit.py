import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import macs_deploy
from helpers import cli, score
from macs_core.models.folder import open_model
from macs_core.models.graph import Contestant
from macs_core.runs.corrections import Correction, Origin, load_learnt
from macs_deploy import MacsError
from macs_serving.quality import intervals
from macs_serving.quality.errors import errors_of


def label(run, ids, spoil=lambda mask: mask):
    for patch in run.queue:
        run.write_crop("labels", patch, spoil(ids[patch.box.slices][0] == 0) * np.uint8(255))
    return run


def test_an_audit_is_random_and_no_queue_beside_it_meets_it(stack_file):
    audit = macs_deploy.score(stack_file, out="audit", audit=True, patch=64, nearby=0)
    assert (len(audit.queue), audit.record.settings.strategy) == (16, "random")
    later = macs_deploy.score(stack_file, out="later", k=500, patch=64, strategy="top")
    again = macs_deploy.select(later, out="again", k=500, strategy="macs")
    for patch in audit.queue:
        assert not any((patch.box & other.box).size for other in later.queue + again.queue)
    with pytest.raises(MacsError, match="drawn at random"):
        score(stack_file, audit=True, strategy="top")


def test_an_audit_measures_each_round_and_is_never_learnt(stack_file, tissue):
    options = {"patch": 128, "nearby": 0}
    audit = label(macs_deploy.score(stack_file, out="audit", audit=True, k=6, **options), tissue[1])
    run = label(macs_deploy.score(stack_file, out="r1", k=4, **options), tissue[1])
    with pytest.raises(MacsError, match="never trained on"):
        macs_deploy.finetune(audit, out="never")
    model = macs_deploy.finetune(run, audit, out="m1", steps=60)
    assert {c.origin.run for c in load_learnt(model)} == {"r1"}
    told = model.manifest.training["audit"]
    assert told["patches"] == 6 and told["change"]["dice_interval"][0] > 0

    result = json.loads(cli("evaluate", "audit", "--model", "m1", "--json").stdout)
    assert [r["model"] for r in result["rounds"]] == ["general", "m1"]
    assert result["dice"] == pytest.approx(told["dice"], abs=0.002)
    low, high = result["vi_merges_interval"]
    assert low <= result["vi_merges"] <= high
    assert Path(result["page"]).read_text().count("data:image/jpeg") == 3 * 6
    with pytest.raises(MacsError, match="has learnt from all"):
        macs_deploy.evaluate(run, model=model)


def test_a_round_that_does_harm_keeps_the_earlier_weights(stack_file, tissue):
    options = {"patch": 128, "nearby": 0}
    label(macs_deploy.score(stack_file, out="audit", audit=True, k=6, **options), tissue[1])
    run = label(macs_deploy.score(stack_file, out="r1", k=4, **options), tissue[1], np.logical_not)
    model = macs_deploy.finetune(run, out="m1", steps=60, encoding="white")
    assert model.manifest.training["kept_earlier_weights"]
    assert "earlier weights were kept" in model.manifest.training["advice"]
    ours, theirs = (m.arrays("weights.safetensors") for m in (model, open_model()))
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours if "weight" in name)


def test_cells_do_not_merge_through_the_blank_beyond_the_volume():
    grey, truth = np.zeros((256, 256), "u1"), np.zeros((128, 128), "u1")
    truth[:, 62:67] = grey[64:192, 126:131] = 255
    facts = {"job": "", "rank": 1, "run": "", "source": "", "encoding": "", "resampling": 1}
    origin = Origin(**facts, pixel_size_nm=None, volume_shape=(1, 128, 128), corner=(0, 0, 0))
    patch, model = Correction(origin, grey, truth), Contestant(open_model().manifest, lambda g: g)

    def merges(patch):
        return intervals.level(errors_of(model, [patch]), "vi_merges").value

    inland = origin.model_copy(update={"volume_shape": (1, 999, 999), "corner": (0, 99, 99)})
    assert merges(patch) == 0 and merges(replace(patch, origin=inland)) > 0.9
