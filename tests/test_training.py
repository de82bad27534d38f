import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import macs_deploy
from helpers import cli, score
from macs_deploy import MacsError
from macs_deploy.core.model import GRAPHS, SHIPPED, open_model
from macs_export import parity
from macs_training import fit, steps
from macs_training.augment import Augmentation, augment
from macs_training.crops import Batches, Example, Pool
from macs_training.losses import distillation_loss, segmentation_loss
from macs_training.networks import build
from macs_training.recipe import Recipe


def test_the_loss_is_bce_plus_dice_plus_focal_over_judged_pixels():
    rng = np.random.default_rng(0)
    logits, target, judged = rng.normal(0, 2, 500), rng.random(500) < 0.3, rng.random(500) < 0.7
    p, y = 1 / (1 + np.exp(-logits[judged])), target[judged]
    right = np.where(y, p, 1 - p)
    bce, focal = -np.log(right).mean(), (-0.8 * (1 - right) ** 2 * np.log(right)).mean()
    dice = 1 - (2 * p[y].sum() + 1) / (p.sum() + y.sum() + 1)
    tensors = [torch.tensor(a, dtype=torch.float64) for a in (logits, target, judged)]
    assert segmentation_loss(*tensors).item() == pytest.approx(bce + dice + focal)
    assert distillation_loss(*tensors).item() == pytest.approx(bce)


def test_crops_keep_image_and_target_together(stack):
    pool = Pool([Example.soft(stack[0], stack[0])], zoom=(0.6, 1.6))
    batches = Batches([pool], 16, 128, seed=0)
    grey, target, judged = batches[3].unbind(1)
    real = (judged == 255) & (target > 0)
    assert real.float().mean() > 0.8
    assert torch.equal(grey[real], target[real])
    assert torch.equal(batches[3], batches[3]) and not torch.equal(batches[3], batches[4])


def test_augmentation_varies_grain_but_keeps_the_tissue(stack):
    crops = torch.tensor(stack[0, :128, :128]).float().expand(32, 1, 128, 128)
    varied = augment(crops, Augmentation(), torch.Generator().manual_seed(0))
    grain = varied.diff(dim=-1).std((1, 2, 3))
    assert grain.max() > 3 * grain.min()
    assert min(np.corrcoef(crops[0].ravel(), v.ravel())[0, 1] for v in varied) > 0.3


def test_a_trained_model_is_complete_and_has_learnt(trained, dataset, stack):
    assert macs_deploy.evaluate(dataset, model=trained.path)["dice"] > 0.6
    assert trained.manifest.pixel_size_range_nm == pytest.approx((4 / 1.5, 6), abs=0.01)
    assert {path.suffix for path in trained.path.iterdir()} == {".json", ".onnx", ".safetensors"}
    assert all(map(parity.passes, trained.manifest.parity.values()))
    assert score(stack, model=trained.path).queue[0].variance > 0


def test_interrupted_training_ends_as_an_unbroken_run(dataset, monkeypatch):
    options = {"steps": 8, "batch": 2, "width": 4}
    unbroken = macs_deploy.train(dataset, out="a", **options)
    steps, original = [], Batches.__getitem__

    def batch(self, step):
        steps.append(step)
        if steps == list(range(6)):
            raise KeyboardInterrupt
        return original(self, step)

    monkeypatch.setattr(Batches, "__getitem__", batch)
    monkeypatch.setattr(fit, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        macs_deploy.train(dataset, out="b", **options)
    continued = macs_deploy.train(dataset, out="b", **options)
    assert steps == [0, 1, 2, 3, 4, 5, 5, 6, 7]
    weights = [m.manifest.files["weights.safetensors"] for m in (unbroken, continued)]
    assert weights[0] == weights[1]
    with pytest.raises(MacsError, match="already exists"):
        macs_deploy.train(dataset, out="b", seed=1, **options)


@pytest.mark.parametrize("mixed", [False, True])
def test_the_best_checkpoint_is_kept(mixed, stack, monkeypatch):
    monkeypatch.setattr(steps, "mixed_precision", lambda device: mixed)
    network, seen = build("compact", 4), []

    def validate(network):
        seen.append(network.head.bias.detach().clone())
        return [0.1, 0.9, 0.5][len(seen) - 1]

    pools, recipe = [Pool([Example.soft(stack[0], stack[0])])], Recipe(3, batch=1, crop_px=32)
    assert fit.fit(network, pools, recipe, torch.device("cpu"), validate=validate) == 0.9
    assert torch.equal(network.head.bias, seen[1]) and not torch.equal(seen[1], seen[2])


def test_export_rebuilds_lost_graphs(stack_file, stack):
    shutil.copytree(SHIPPED / "general", "m")
    Path("m/notes.txt").write_text("mine")
    Path("m/float32.onnx").unlink()
    cli("export", "m")
    Path("m/int8.onnx").write_text("damaged")
    assert set(macs_deploy.export("m", sample=stack_file).manifest.parity) == set(GRAPHS)
    assert score(stack, model="m").record.precision == "int8"
    assert Path("m/notes.txt").read_text() == "mine"


def test_a_precision_that_fails_parity_is_not_offered(stack, monkeypatch):
    shutil.copytree(SHIPPED / "general", "m")
    monkeypatch.setattr(parity, "MIN_SPEARMAN", 1.01)
    assert set(macs_deploy.export("m", sample=stack).manifest.refused) == set(GRAPHS) - {"float32"}
    assert score(stack, model="m").record.precision == "float32"
    with pytest.raises(MacsError, match="float32 only"):
        score(stack, model="m", precision="int8")


@pytest.mark.parametrize("name", [p.parent.name for p in SHIPPED.glob("*/model.json")])
def test_shipped_models_are_intact_and_fitted_on_open_data(name):
    assert macs_deploy.info(name)["type"] == "model"
    manifest = open_model(name).manifest
    assert {data.name for data in manifest.training_data} <= {"cremi-a", "snemi3d", "fib25"}
    assert all(parity.passes(manifest.parity[precision]) for precision in ("float32", "int8"))


def test_the_shipped_model_carries_over_to_unseen_tissue(real_data):
    results = [macs_deploy.evaluate(real_data / "domains" / name) for name in ("isbi2012", "vnc")]
    assert np.mean([result["dice"] for result in results]) >= 0.72
