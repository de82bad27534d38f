from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import macs_deploy
from helpers import places, score
from macs_core.box import Box
from macs_core.runs.record import Settings, VolumeRecord
from macs_deploy import MacsError
from macs_serving.inference import task as inference
from macs_serving.scoring import store
from macs_serving.scoring.diversity import Cover, Looks, like_rejected
from macs_serving.scoring.quadrants import CHANNELS
from macs_serving.scoring.score_grid import ScoreGrid
from macs_serving.scoring.selection import Past, choose


def grid_of(values, folder, shape=None):
    shape = shape or (len(values[0]), values.shape[2] * 16, values.shape[3] * 16)
    store.create_scores(folder / "scores.zarr", shape, 16).write(values.astype("f4")).result()
    record = VolumeRecord(name="v", format="test", shape=shape, roi=str(Box.of(shape)))
    return ScoreGrid(record, folder / "scores.zarr", 16)


@settings(max_examples=12)
@given(seed=st.integers(0, 999), k=st.integers(1, 60), overlap=st.booleans())
def test_streamed_selection_equals_a_plain_greedy_search(seed, k, overlap, tmp_path_factory):
    rng = np.random.default_rng(seed)
    shape = (2, *rng.integers(20, 700, 2).tolist())
    values = rng.random((16, *Box.of(shape).coarsen(16).shape)).astype("f4")
    values[3] = np.where(values[3] < 0.05, -1, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "CHUNK_QUADRANTS", 16)
        patch.setattr(store, "FILE_QUADRANTS", 256)
        grid = grid_of(values, tmp_path_factory.mktemp("grid"), shape)

    pixels = values[[0, 3]].repeat(16, 2).repeat(16, 3).astype("f8")
    corners = np.ndindex(2, values.shape[2] - 1, values.shape[3] - 1)
    boxes = [Box.at((z, 16 * r, 16 * c), (1, 32, 32)) & Box.of(shape) for z, r, c in corners]
    expected = []
    for box in sorted(boxes, key=lambda box: -pixels[0][box.slices].mean()):
        free = overlap or not any((box & other).size for other in expected)
        if len(expected) < k and free and pixels[1][box.slices].min() > 0:
            expected.append(box)
    queue = choose([grid], Settings(k=k, patch=32, strategy="macs" if overlap else "top"), [])
    assert [patch.box for patch in queue] == expected


def test_diverse_takes_every_kind_of_tissue_where_top_takes_one(tmp_path):
    rng = np.random.default_rng(0)
    values = np.ones((16, 1, 20, 80)) + rng.normal(0, 0.01, (16, 1, 20, 80))
    kind = np.arange(80) // 20
    values[0] += 0.1 * kind
    values[8:12] += 5 * np.eye(4)[:, None, None, kind]
    grid = grid_of(values, tmp_path)

    def kinds(strategy):
        return {p.x // 320 for p in choose([grid], Settings(k=4, patch=32, strategy=strategy), [])}

    assert kinds("top") == {3}
    assert kinds("diverse") == {0, 1, 2, 3}


@pytest.mark.parametrize("strategy", ["diverse", "top", "random"])
def test_patches_never_overlap_even_when_the_volume_runs_out(strategy, stack):
    queue = score(stack, k=500, strategy=strategy).queue
    assert 30 <= len(queue) <= 60
    assert not any((a.box & b.box).size for a, b in combinations(queue, 2))


def test_a_diverse_queue_avoids_the_same_spot_in_nearby_sections(stack):
    queue = score(stack, k=8, nearby=2).queue
    assert not any((a.box.grow(0, 2) & b.box).size for a, b in combinations(queue, 2))


def test_select_equals_score_without_a_new_pass(stack_file, monkeypatch):
    first, expected = score(stack_file), score(stack_file, k=9, strategy="random", seed=3)
    monkeypatch.setattr(inference, "infer", None)
    again = macs_deploy.select(first.path, out="again", k=9, strategy="random", seed=3)
    assert again.queue == expected.queue
    assert places(macs_deploy.select(first, out="other", k=9, strategy="random")) != places(again)
    assert len(list(Path("again/proposals").iterdir())) == 9


def test_select_refuses_another_volume(stack):
    with pytest.raises(MacsError, match="does not hold the data"):
        macs_deploy.select(score(stack), out="again", volume=stack // 2)


def test_earlier_rounds_stay_out_also_at_another_patch_size(stack_file):
    first = score(stack_file, k=3)
    second = score(stack_file, k=3, exclude=first.path, nearby=1)
    third = score(stack_file, k=99, patch=64, exclude=second.path, nearby=1, strategy="macs")
    for old in first.queue + second.queue:
        assert not any((old.box.grow(0, 1) & new.box).size for new in third.queue)


def test_a_batch_has_one_queue_and_survives_a_bad_volume(stack, stack_file):
    Path("bad.tif").write_text("no")
    run = macs_deploy.score(
        stack_file, "bad.tif", stack[::-1, ::-1], 0 * stack, out="run", patch=128
    )
    assert {patch.volume for patch in run.queue} == {str(stack_file), "<array 3>"}
    assert set(run.record.failed) == {"bad.tif", "<array 4>"}


def looks_at(places, scores):
    own = np.zeros((len(places), len(CHANNELS)))
    own[:, 0], own[:, -1] = scores, places
    return Looks(own, 0 * own, 1 + 0 * own)


def test_picks_take_turns_at_uncertain_and_ordinary_tissue():
    places = np.r_[np.linspace(-1, 1, 81), np.linspace(19, 21, 9)]
    looks = looks_at(places, np.r_[np.full(81, 0.2), np.full(9, 0.5)])
    cover = Cover(looks, np.ones(90), looks[:0])
    cover.pick(first := cover.best_first()[0])
    assert places[first] > 19 and abs(places[cover.best_first()[0]]) < 0.1
    # What an earlier round has covered is passed over.
    assert abs(places[Cover(looks, np.ones(90), looks[81:]).best_first()[0]]) <= 1


def test_rare_tissue_gets_more_than_its_share_of_a_queue(tmp_path):
    """Its patches differ from the rest by less than they vary, so only a region tells it apart."""
    values = np.random.default_rng(0).normal(1, 0.1, (16, 20, 16, 16))
    values[3] = 1
    values[8:12, 18:] += 0.1
    grid = grid_of(values, tmp_path)
    for seed in range(3):
        assert sum(p.z >= 18 for p in choose([grid], Settings(patch=32, seed=seed))) >= 2


def test_surroundings_equal_a_plain_median_over_the_tissue(tmp_path):
    values = np.random.default_rng(0).random((16, 2, 9, 11)).astype("f4")
    values[3] = np.where(values[3] < 0.3, 0, 1)
    grid = grid_of(values, tmp_path)
    corners = [(0, 0, 0), (1, 4, 5), (1, 7, 9)]
    medians, _ = grid.surroundings([grid.patch(*corner) for corner in corners])
    for (z, row, column), median in zip(corners, medians, strict=True):
        window = values[:, z, max(row - 3, 0) : row + 5, max(column - 3, 0) : column + 5]
        tissue = np.sort(window[-1][window[3] > 0])
        assert median[-1] == tissue[len(tissue) // 2]


def test_later_rounds_avoid_the_like_of_a_rejected_patch():
    own = np.random.default_rng(0).normal(100, 1, (500, 16))
    own[:6, 8:] += 8
    looks = Looks(own, own, own)
    assert not like_rejected(looks, looks[:0]).any()
    flagged = like_rejected(looks, looks[:1])
    assert flagged[:6].all() and flagged.mean() < 0.05


def test_a_volume_that_is_all_artefact_still_fills_its_queue(tmp_path):
    values = np.random.default_rng(0).normal(1, 0.01, (16, 3, 20, 20))
    looked = []
    queue = choose(
        [grid_of(values, tmp_path)], Settings(patch=32), [Past()], lambda *p: not looked.append(p)
    )
    assert len(queue) == 8 and len(looked) < 100


def spots(stack, lasting):
    """Dirt, cracks and blur in one section each or, if `lasting`, dark bands in all sections."""
    volume, planted = np.tile(stack, (2, 2, 2)), np.zeros((10, 660, 920), bool)
    rng = np.random.default_rng(0)
    for i in range(3 if lasting else 30):
        z, y, x = rng.integers((10, 560, 820))
        spot = np.s_[slice(None) if lasting else z, y : y + (30 if lasting else 100), x : x + 100]
        dirt = rng.normal(12, 3, volume[spot].shape).clip(0)
        looks = [dirt, 255 - dirt, ndimage.gaussian_filter(volume[spot], 4)]
        volume[spot], planted[spot] = looks[0 if lasting else i % 3], True
    return volume, planted


def share_planted(volume, planted, **options):
    return np.mean([planted[p.box.slices].mean() > 0.1 for p in score(volume, **options).queue])


def test_blur_dirt_and_cracks_do_not_fill_a_queue(stack):
    diverse, top = (
        share_planted(*spots(stack, False), k=30, strategy=s) for s in ("diverse", "top")
    )
    assert diverse <= 0.05 < top


def test_what_is_as_dark_as_dirt_but_goes_on_through_the_sections_is_queued(stack):
    assert share_planted(*spots(stack, True), k=8) > 0
