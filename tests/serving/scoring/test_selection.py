from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import macs_deploy
from helpers import places, score
from macs_core.box import Box
from macs_core.runs.record import Settings, VolumeRecord
from macs_deploy import MacsError
from macs_serving.inference import task as inference
from macs_serving.scoring import store
from macs_serving.scoring.diversity import cluster_orders
from macs_serving.scoring.quadrants import CHANNELS
from macs_serving.scoring.score_grid import ScoreGrid
from macs_serving.scoring.selection import choose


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


def test_clusters_take_turns_to_offer_a_typical_and_an_uncertain_patch():
    rows = np.zeros((42, len(CHANNELS)))
    rows[:, -1] = np.r_[np.linspace(-1, 1, 21), np.linspace(9, 11, 21)]
    weights = np.r_[np.full(21, 2.0), np.ones(21)]
    weights[[3, 24]] *= 1.1
    orders = cluster_orders(rows, weights, np.arange(42), rows[:0], 2, 0)
    assert abs(orders[0, 0] - 10) <= 1 and orders[1, 0] == 24
    assert all(sorted(order) == list(range(42)) for order in orders)
