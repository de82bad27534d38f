"""The fast statistics of pixels, against slow and obvious ones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import correlate

from macs_deploy.core import tissue
from macs_deploy.core.intensity import Levels, normalise
from macs_serving.cells import _extremes


def plain_squares(image):
    shape = len(image) // 32, image.shape[1] // 32
    edges, covariance, variance = np.zeros((3, *shape))
    for row, column in np.ndindex(shape):
        square = image[32 * row :, 32 * column :][:32, :32].astype(float)
        sides = square[0], square[-1], square[:, 0], square[:, -1]
        edges[row, column] = sum(len(set(side)) == 1 for side in sides)
        eights = square[1::4].reshape(-1, 8)
        runs = [eights[:, :3].sum(1), eights[:, 4:7].sum(1)]
        matrix = np.cov([run.clip(sorted(run)[1], sorted(run)[-2]) for run in runs], bias=True)
        covariance[row, column], variance[row, column] = matrix[0, 1], matrix.trace() / 2
    covariance, variance, count = (
        correlate(values * (edges == 0), np.ones((3, 3)), mode="constant")
        for values in (covariance, variance, np.ones(shape))
    )
    related = covariance > tissue.MIN_CORRELATION * variance
    return edges > 0, edges == 4, np.sqrt(covariance * related / count.clip(1)) / 3


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4"])
def test_squares_of_tissue_padding_and_resin(dtype, stack, monkeypatch):
    images = stack[:2, :160, :256].astype(dtype)
    images[0, :70, :100], images[0, 100, 100] = 7, 255
    images[1, 64:] = np.random.default_rng(0).integers(0, 256, (96, 256))
    monkeypatch.setattr(tissue, "BAND_PX", 30_000)
    together = tissue.measure_squares(images)
    for fast, image in (together[0], images[0]), (together[1], images[1]):
        padded, empty, structure = plain_squares(image)
        assert np.array_equal(fast.padded, padded) and np.array_equal(fast.empty, empty)
        np.testing.assert_allclose(fast.structure, structure, rtol=1e-4)


@given(st.integers(1, 9), st.integers(1, 9), st.floats(0, 255), st.floats(5, 80), st.booleans())
def test_normalising_bytes_by_table_equals_the_formula(stack, rows, columns, mean, std, turned):
    image = stack[0, 1 : 1 + 7 * rows, 3 : 3 + 5 * columns]
    image, std = (image.T, -std) if turned else (image, std)
    exact = (128 + 40 * (image - np.float64(mean)) / std).clip(0, 255)
    assert np.abs(normalise(image, Levels(mean, std)) - exact).max() <= 0.5 + 1e-9


def test_extremes():
    grey = np.random.default_rng(0).integers(0, 256, (64, 96), "u1")
    grey[:8, :8] = 255
    darkest, brightest, _, grain = _extremes(grey)
    for row, column in np.ndindex(2, 3):
        rows = grey[32 * row :, 32 * column :][2:32:4, :32].astype(float)
        means = np.floor(rows.reshape(4, 2, 4, 8).mean((1, 3)) + 0.5)
        assert (-darkest[row, column], brightest[row, column]) == (means.min(), means.max())
        assert grain[row, column] == np.abs(rows[:, 0::4] - rows[:, 2::4]).mean()
