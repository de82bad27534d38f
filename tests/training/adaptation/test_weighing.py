import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import macs_deploy
from helpers import cli, predict, score
from macs_core.models.folder import open_model, write_model
from macs_core.models.manifest import Manifest
from macs_core.preprocessing.target import Target
from macs_deploy import MacsError
from macs_export.ensemble import load_module
from macs_export.writing import write_network
from macs_training.adaptation.mmd import BANDWIDTHS, solve_weights, squared_mmd
from macs_training.data.windows import as_batch
from macs_training.networks import build
from macs_training.networks.members import Member
from macs_training.networks.weights import Trained, load_weights

distances = st.lists(st.floats(0, 1), min_size=1, max_size=8).map(np.array)


@given(distances, st.floats(0.01, 1))
def test_the_solver_matches_the_closed_form(d, temperature):
    weights = solve_weights(d, temperature, np.ones(len(d)))
    np.testing.assert_allclose(weights, softmax(-d / temperature), atol=2e-4)


def test_a_cap_holds_and_the_rest_share_in_proportion():
    d = np.array([0.0, 0.2, 0.3])
    weights = solve_weights(d, 0.1, np.array([0.4, 1, 1]))
    np.testing.assert_allclose(weights, [0.4, *(0.6 * softmax(-d[1:] / 0.1))], atol=2e-4)
    with pytest.raises(MacsError, match="caps add up"):
        solve_weights(d, 0.1, np.full(3, 0.3))


def test_mmd_matches_a_double_loop_and_ignores_scale():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(12, 5)), rng.normal(1, 1, (9, 5))
    both = np.vstack([a, b])
    median = np.median([np.sum((x - y) ** 2) for i, x in enumerate(both) for y in both[:i]])

    def mean_kernel(left, right):
        pairs = [(x, y) for x in left for y in right if not np.array_equal(x, y)]
        return np.mean(
            [
                np.exp(-np.sum((x - y) ** 2) / (2 * median * s**2))
                for x, y in pairs
                for s in BANDWIDTHS
            ]
        )

    expected = mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b)
    assert squared_mmd(a, b) == pytest.approx(expected) == squared_mmd(100 * a, 100 * b)
    assert squared_mmd(a, rng.normal(size=(12, 5))) < expected / 4


@pytest.fixture(scope="module")
def volume(stack):
    return np.ascontiguousarray(stack[:2, :320, :448])


@pytest.fixture(scope="module")
def mixed(volume, tmp_path_factory):
    """Three architectures at two pixel sizes, with their batch-norm statistics untouched."""
    out = tmp_path_factory.mktemp("mixed")
    return macs_deploy.weigh(
        volume, out, source=["cremi-a", "snemi3d", "fib25"], method="equal", pixel_size=4
    )


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime", "torch"])
def test_the_fused_ensemble_is_the_weighted_sum_of_its_sources(runtime, mixed, volume):
    view = Target.open(volume).at_scale(mixed.manifest.resampling(4))
    grey = torch.cat([as_batch(view.read(view.volume.box.section(z)).grey) for z in range(2)])
    with torch.no_grad():
        p = {name: load_weights(open_model(name))[0] for name in mixed.manifest.weights}
        coarse = p["fib25"](torch.nn.functional.avg_pool2d(grey, 2)).sigmoid()
        total = torch.nn.functional.interpolate(coarse, scale_factor=2, mode="bilinear")
        total += p["cremi-a"](grey).sigmoid() + p["snemi3d"](grey).sigmoid()
    fused = predict(volume, model=mixed, precision="float32", block=128, runtime=runtime)
    assert np.abs(fused - 255 * total[:, 0].numpy() / 3).max() < 0.55


def test_an_ensemble_scores_by_entropy_and_exports_again(mixed, volume):
    assert all(p.variance == 0 and p.score == p.entropy for p in score(volume, model=mixed).queue)
    shutil.copytree(mixed.path, "copy")
    Path("copy/float32.onnx").unlink()
    again = macs_deploy.export("copy")
    np.testing.assert_array_equal(
        *(predict(volume, model=m, precision="float32") for m in (again, mixed))
    )
    with pytest.raises(MacsError, match="cannot be a source"):
        macs_deploy.weigh(volume, "nested", source=mixed)


def test_new_statistics_are_the_targets(volume):
    member = Member(load_weights(open_model("fib25"))[0])
    images = [volume[0, :256, :256] // 2, volume[1, :256, :256] // 2]
    convolution, norm, _ = member.with_statistics_of(images).source.encoder[0][0]
    x = (torch.cat([as_batch(image) for image in images]) - 128) / 40
    torch.testing.assert_close(norm.running_mean, convolution(x).mean((0, 2, 3)))
    assert not torch.equal(norm.running_mean, member.source.encoder[0][0][1].running_mean)


def test_the_nearest_source_wins_and_leep_is_shown(trained, dataset):
    sources = ("--source", trained.path, "--source", "snemi3d")
    result = cli("weigh", dataset / "train/raw", "--out", "e", *sources, "--labels", dataset)
    assert "leep" in result.stdout and "#####" in result.stdout
    weights = json.loads(Path("e/model.json").read_text())["weights"]
    assert weights["model"] > 0.9 and sum(weights.values()) == pytest.approx(1)
    assert "<svg" in Path("e/weights.svg").read_text()


def test_one_source_and_identical_sources(volume):
    assert macs_deploy.weigh(volume, "one", source="general").manifest.weights == {"general": 1}
    twins = macs_deploy.weigh(volume, "two", source=["general"] * 2).manifest.weights
    assert twins == pytest.approx({"general": 0.5, "general-2": 0.5}, abs=1e-4)


def test_a_useless_source_is_dropped_from_the_graph(volume, monkeypatch, caplog):
    def untrained(stage):
        manifest = Manifest(name="noise", kind="source", architecture="compact", width=4)
        images = [volume[0, :256, :256], volume[1, :256, :256]]
        return write_network(
            stage.path, Trained(manifest, build("compact", 4).eval(), images, images)
        )

    write_model("noise", "0" * 16, untrained)
    monkeypatch.setattr("macs_training.adaptation.teacher.FAR", -1)
    ensemble = macs_deploy.weigh(volume, "e", source=["noise", "general"])
    assert ensemble.manifest.weights == {"noise": 0, "general": 1}
    assert len(load_module(ensemble).members) == 1
    assert any("far from every source" in message for message in caplog.messages)
    with pytest.raises(MacsError, match="No source finds membranes"):
        macs_deploy.weigh(volume, "none", source="noise")


def test_a_blank_target_and_an_unknown_cap_are_errors(volume):
    with pytest.raises(MacsError, match="no tissue"):
        macs_deploy.adapt(0 * volume, "blank")
    with pytest.raises(MacsError, match="--cap"):
        macs_deploy.weigh(volume, "e", cap={"nobody": 0.5})
    assert not list(Path().iterdir())
