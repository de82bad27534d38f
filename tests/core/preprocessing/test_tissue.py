"""Telling tissue from padding and resin, and the fast statistics behind that."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import macs_deploy
from helpers import dice, predict, score, scores_of
from macs_core.grid import neighbourhood_sum, window_sum
from macs_core.preprocessing import tissue
from macs_core.preprocessing.intensity import Levels, byte_scaling, normalise, to_grey
from macs_core.preprocessing.survey import survey, survey_in_memory, survey_sections, to_model_scale
from macs_core.preprocessing.tissue import measure_squares
from macs_core.volumes import open_volume


def plain_square(square):
    edges = square[0], square[-1], square[:, 0], square[:, -1]
    spots = np.array(
        [[square[y : y + 3, x : x + 3] for x in range(0, 32, 4)] for y in range(0, 32, 4)]
    )
    means = spots.mean((2, 3))
    centred = means - means.mean()

    def correlation(lag):
        down, across = (np.mean(c[lag:] * c[:-lag]) for c in (centred, centred.T))
        return (down + across) / 2 / (centred.var() or 1)

    return {
        "cut": any(len(set(edge)) == 1 for edge in edges),
        "empty": len(np.unique(square)) == 1,
        "near": correlation(1),
        "far": correlation(2),
        "mean": means.mean(),
        "amplitude": means.std(),
        "grain": np.abs(spots[..., 1].mean(2) - means).mean(),
    }


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4"])
def test_the_statistics_of_squares_against_a_plain_version(dtype, stack, monkeypatch):
    images = stack[:2, :160, :256].astype(dtype)
    images[0, :70, :100], images[0, 40, 40] = 7, 255
    images[1, 64:] = np.random.default_rng(0).integers(0, 256, (96, 256))
    monkeypatch.setattr(tissue, "BAND_PX", 30_000)
    fast = tissue.measure_squares(images)
    for z, row, column in np.ndindex(fast.cut.shape):
        plain = plain_square(images[z, 32 * row :, 32 * column :][:32, :32].astype(float))
        assert {name: getattr(fast, name)[z, row, column] for name in plain} == pytest.approx(
            plain, abs=1e-4
        )


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4))
def test_sums_over_windows_equal_a_convolution(rows, columns, radius):
    image = np.random.default_rng(rows).integers(0, 9, (rows, columns))
    for fast, side in (window_sum(image, radius), 2 * radius + 1), (neighbourhood_sum(image), 3):
        np.testing.assert_array_equal(
            fast, ndimage.correlate(image, np.ones((side, side)), mode="constant")
        )


def with_gains(stack, rng):
    return stack * np.array([1, 0.1, 10, 1, 1], "f4")[:, None, None] + 3000


def with_a_dim_tile(stack, rng):
    volume = stack.astype("f4")
    volume[:, :, :200] *= 0.15
    return volume


def with_noise(stack, rng):
    return stack + rng.normal(0, 2 * stack.std(), stack.shape)


def with_precipitate(stack, rng):
    field = ndimage.gaussian_filter(rng.normal(size=stack.shape), (0, 6, 6))
    dirt = ndimage.gaussian_filter(1.0 * (field > np.percentile(field, 97)), (0, 1, 1))
    return ((stack - stack.mean()) * 0.5 + 190) * (1 - dirt) + 10 * dirt


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("spoil", "least_dice"),
    [(with_gains, 0.99), (with_a_dim_tile, 0.85), (with_noise, 0.5), (with_precipitate, 0.7)],
)
def test_poor_images_lose_no_tissue_and_keep_their_polarity(spoil, least_dice, sign, stack):
    volume = sign * spoil(stack, np.random.default_rng(0))
    facts = macs_deploy.predict(volume, "map.tif")
    assert facts["coverage"]["predicted"] > 0.995
    assert facts["membranes"] == ("dark" if sign > 0 else "bright")
    for found, clean in zip(predict(volume) > 127, predict(stack) > 127, strict=True):
        assert dice(found, clean) > least_dice


def test_blocks_do_not_show_in_a_dim_tile(stack):
    volume = with_a_dim_tile(np.tile(stack[:1], (1, 2, 2)), None)
    whole, blocks = (predict(volume, block=block).astype(int) for block in (None, 128))
    assert np.abs(whole - blocks).max() <= 1


def test_every_job_says_how_much_was_blank_resin_and_masked(stack):
    volume = np.zeros((4, 320, 1280), "f4")
    volume[:3, :, :448] = stack[:3, :320, :448]
    volume[:3, :, 448:960] = np.random.default_rng(0).normal(190, 10, (3, 320, 512))
    volume[:3, :, 960:1120] = np.nan
    mask = np.ones(volume.shape, bool)
    mask[0] = False
    shares = macs_deploy.predict(volume, "map.tif", mask=mask)["coverage"]
    assert shares["masked"] == 0.25 and shares["blank"] == 0.25 + 0.5 * 320 / 1280
    assert 0.5 * 400 / 1280 <= shares["resin"] <= 0.5 * 512 / 1280
    assert sum(shares.values()) == pytest.approx(1)
    run = score(volume, mask=mask, block=256)
    assert run.summary()["coverage"] == shares
    assert all(patch.x + patch.width <= 480 for patch in run.queue)


def test_clean_tissue_is_never_reported_as_resin(real_data):
    for folder in real_data.glob("domains/*/val/raw"):
        run = score(folder, patch=256)
        assert run.summary()["coverage"]["predicted"] == 1
        assert (scores_of(run)[3] >= 0.5).mean() > 0.99


@given(st.integers(1, 9), st.integers(1, 9), st.floats(0, 255), st.floats(5, 80), st.booleans())
def test_normalising_bytes_by_table_equals_the_formula(stack, rows, columns, mean, std, turned):
    image = stack[0, 1 : 1 + 7 * rows, 3 : 3 + 5 * columns]
    image, std = (image.T, -std) if turned else (image, std)
    exact = (128 + 40 * (image - np.float64(mean)) / std).clip(0, 255)
    assert np.abs(normalise(image, Levels(mean, std)) - exact).max() <= 0.5 + 1e-9


@given(st.floats(0, 255), st.floats(1, 120), st.sampled_from([1, -1]))
def test_a_graphs_float32_normalises_exactly_wherever_that_is_promised(mean, std, sign):
    (gain,), (offset,), (exact,) = byte_scaling(np.array([mean]), np.array([sign * std]))
    values, (gain, offset) = np.arange(256, dtype="u1"), np.float32([gain, offset])
    fused = (values * np.float64(gain) + offset).astype("f4")
    for greys in (values * gain + offset, fused) if exact else ():
        assert (np.floor(greys.clip(0, 255)) == to_grey(values, mean, sign * std)).all()
    assert not byte_scaling(np.array([100.5]), np.array([40.0]))[2]


def test_a_squares_extremes_and_grain():
    image = np.random.default_rng(0).integers(0, 256, (64, 96), "u1")
    image[:8, :8] = 255
    squares = measure_squares(image)
    for row, column in np.ndindex(2, 3):
        spots = image[32 * row :, 32 * column :][:32, :32].reshape(8, 4, 8, 4)[:, :3, :, :3]
        means = spots.mean((1, 3))
        fours = means.reshape(4, 2, 4, 2).mean((1, 3))
        expected = fours.min(), fours.max(), np.abs(spots[..., 1].mean(1) - means).mean()
        found = [
            values[row, column] for values in (squares.darkest, squares.brightest, squares.grain)
        ]
        assert found == pytest.approx(expected, rel=1e-5)


def test_a_dim_tile_in_small_sections_does_not_change_the_scale(real_data):
    """Binned by 2, this tile is too small to get levels of its own."""
    volume = np.stack([Image.open(p) for p in sorted(real_data.glob("domains/fib25/val/raw/*"))])
    volume[:, :134, :134] //= 6
    assert macs_deploy.predict(volume, "map.tif")["resampling"] == 1


@pytest.mark.parametrize("shape", [(300, 400), (300, 1500), (1100, 1300)])
@pytest.mark.parametrize("resampling", [1, 2])
def test_a_section_in_memory_is_surveyed_as_one_in_its_file(shape, resampling, stack):
    volume = open_volume(np.tile(stack[:2], (1, 4, 4))[:, : shape[0], : shape[1]])
    whole = survey([volume], resampling)
    images = np.stack([to_model_scale(section, resampling) for section in volume.read(volume.box)])
    found = survey_in_memory(volume, images, measure_squares(images), whole)
    assert found == survey_sections(volume, range(2), whole)
