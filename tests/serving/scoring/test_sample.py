from itertools import combinations

import numpy as np
import pytest

import macs_deploy
from helpers import cli, places, save_store, score, scores_of
from macs_core.volumes.arrays import array_volume
from macs_deploy import MacsError


def endless(stack, shape):
    """A volume of any shape, and the list of the sizes that are read from it."""
    sizes = []

    class Endless:
        dtype = stack.dtype

        def __getitem__(self, index):
            z, y, x = (
                np.arange(s.start, s.stop) % n for s, n in zip(index, stack.shape, strict=True)
            )
            sizes.append(len(z) * len(y) * len(x))
            return stack[np.ix_(z, y, x)]

    Endless.shape = shape
    return array_volume(Endless(), "<array>", "array", str), sizes


def test_a_sample_is_spread_out_and_costs_the_same_at_any_size(stack):
    costs = []
    for shape in (200, 8192, 8192), (20_000, 10**5, 10**5):
        volume, sizes = endless(stack, shape)
        run = score(volume, sample=4, pixel_size=4, membranes="dark")
        tiles = run.record.volumes[0].scored
        assert 4e6 <= sum(tile.size for tile in tiles) == run.coverage.total < 4.5e6
        assert not any((a & b).size for a, b in combinations(tiles, 2))
        assert (np.ptp([tile.start for tile in tiles], axis=0) > 0.5 * np.array(shape)).all()
        assert all(any(p.box & tile == p.box for tile in tiles) for p in run.queue)
        costs.append(sum(sizes))
    assert costs[1] < 1.2 * costs[0]


def test_a_sample_has_the_scores_of_a_whole_pass_and_lies_within_a_larger_one(stack):
    volume = np.tile(stack[:3], (1, 4, 3))
    whole, small, large = (score(volume, sample=mpx) for mpx in (None, 1, 2.5))
    scored = np.isfinite(scores_of(small)[0])
    assert 0.15 < scored.mean() < 0.3
    np.testing.assert_allclose(scores_of(small)[0][scored], scores_of(whole)[0][scored], rtol=1e-4)
    assert set(small.record.volumes[0].sample) < set(large.record.volumes[0].sample)
    store = save_store("v.zarr", volume, chunks=[3, 64, 64])
    assert places(score(store, sample=1)) == places(small)
    again = macs_deploy.select(small, out="again", k=6, volume=volume)
    assert places(again) == places(small)


def test_a_sample_keeps_to_the_region_and_the_mask(stack):
    volume, mask = np.tile(stack[:2], (1, 6, 5)), np.zeros((2, 198, 230), "u1")
    mask[:, 100:] = 1
    run = score(volume, sample=1, roi="1:2,:,100:", mask=mask)
    assert all(p.z == 1 and p.y >= 1000 and p.x >= 100 for p in run.queue) and len(run.queue) == 6


def test_a_sample_larger_than_the_volume_is_the_volume(stack_file):
    cli("score", stack_file, "--out", "run", "--sample", 50, "-k", 6, "--patch", 128)
    assert places(macs_deploy.select("run", out="again", k=6)) == places(score(stack_file))


@pytest.mark.parametrize(
    "options", [{"sample": 0}, {"sample": np.nan}, {"sample": 1, "shard": "1/2"}]
)
def test_a_sample_that_makes_no_sense_is_refused(stack, options):
    with pytest.raises(MacsError, match="--sample"):
        score(stack, **options)
