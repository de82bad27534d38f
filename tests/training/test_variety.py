import numpy as np
import pytest

from macs_training.data import variety
from macs_training.data.crops import Batches, Example, Pool


def crop_of(tissue, z=0):
    grey, ids = (part[z, :128, :128] for part in tissue)
    return np.array([grey, (ids == 0) * 255, np.full_like(grey, 255)], "u1")


@pytest.mark.parametrize("change", variety.CHANCES, ids=lambda change: change.__name__)
def test_a_change_shows_and_leaves_every_boundary_a_boundary(change, tissue):
    crop, changed = crop_of(tissue), 0
    for seed in range(8):
        canvas = variety.Canvas(crop.copy(), np.random.default_rng(seed))
        change(canvas)
        assert np.isfinite(canvas.grey).all() and (canvas.target >= crop[1]).all()
        if change not in (variety.myelin, variety.wide_membranes):
            assert (canvas.target == crop[1]).all()
        changed += np.abs(canvas.grey - crop[0]).max() > 10
    assert changed >= 4


@pytest.mark.parametrize("target", [0, 255])
def test_a_crop_without_cells_or_without_membranes_can_be_varied(target, tissue):
    for seed in range(30):
        crop = crop_of(tissue)
        crop[1], crop[2, :40] = target, 0
        variety.vary(crop, lambda: crop_of(tissue, 1), np.random.default_rng(seed))
        assert not crop[2, :40].any() and crop[1].min() >= target


def test_a_varied_batch_follows_from_its_step_alone(tissue):
    def batch(share):
        return Batches([Pool([Example(*crop_of(tissue))], variety=share)], 4, 96, 0)[7]

    assert batch(1).equal(batch(1)) and not batch(1).equal(batch(0))
