import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

import macs_deploy
from helpers import cli, score
from macs_core.models.folder import SHIPPED, open_model
from macs_core.models.manifest import GRAPHS
from macs_deploy import MacsError
from macs_export import parity
from macs_training import fit, steps
from macs_training.data import crops
from macs_training.data.augment import Augmentation, augment
from macs_training.data.crops import Batches, Example, Pool
from macs_training.losses import distillation_loss, segmentation_loss
from macs_training.networks import build
from macs_training.optimiser import MUON_FACTOR, Optimiser, orthogonalised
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
    same = torch.tensor(stack[0, :128, :128]).float().expand(32, 1, 128, 128)
    varied = augment(same, Augmentation(), torch.Generator().manual_seed(0))
    grain = varied.diff(dim=-1).std((1, 2, 3))
    assert grain.max() > 3 * grain.min()
    assert min(np.corrcoef(same[0].ravel(), v.ravel())[0, 1] for v in varied) > 0.3


def test_a_trained_model_is_complete_and_has_learnt(trained, dataset, stack):
    assert macs_deploy.evaluate(dataset, model=trained.path)["dice"] > 0.6
    assert trained.manifest.pixel_size_range_nm == pytest.approx((4 / 1.5, 6), abs=0.01)
    assert {path.suffix for path in trained.path.iterdir()} == {".json", ".onnx", ".safetensors"}
    assert all(map(parity.passes, trained.manifest.parity.values()))
    assert score(stack, model=trained.path).queue[0].variance > 0


def test_interrupted_training_ends_as_an_unbroken_run(dataset, monkeypatch):
    options = {"steps": 8, "width": 4, "device": "cpu"}
    unbroken = macs_deploy.train(dataset, out="a", **options)
    taken, original = [], Recipe.rate

    def rate(self, step):
        taken.append(step)
        if taken == list(range(6)):
            raise KeyboardInterrupt
        return original(self, step)

    monkeypatch.setattr(Recipe, "rate", rate)
    monkeypatch.setattr(fit, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        macs_deploy.train(dataset, out="b", **options)
    continued = macs_deploy.train(dataset, out="b", **options)
    assert taken == [0, 1, 2, 3, 4, 5, 5, 6, 7]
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


def test_steps_are_those_of_a_plain_loop(stack, monkeypatch):
    monkeypatch.setattr(steps, "mixed_precision", lambda device: False)
    torch.manual_seed(0)
    pools, ours = [Pool([Example.soft(stack[0], stack[1])])], build("compact", 4)
    plain, anchor = copy.deepcopy(ours), [torch.ones_like(p) for p in ours.parameters()]
    recipe = Recipe(3, crop_px=32, gamma=0.01)
    fit.fit(ours, pools, recipe, torch.device("cpu"), anchor=anchor)

    inner = [p for name, p in plain.named_parameters() if p.ndim == 4 and "head" not in name]
    momenta = dict.fromkeys(inner, 0)
    optimiser = torch.optim.AdamW(
        [p for p in plain.parameters() if p not in momenta], weight_decay=0
    )
    for step in range(3):
        grey, target, judged = Batches(pools, 8, 32, 0)[step].float().split(1, dim=1)
        grey = augment(grey, Augmentation(), torch.Generator().manual_seed(hash((0, step))))
        drift = sum((p - 1).square().sum() for p in plain.parameters())
        optimiser.param_groups[0]["lr"] = recipe.rate(step)
        plain.zero_grad()
        (segmentation_loss(plain(grey), target / 255, judged / 255) + 0.01 * drift).backward()
        optimiser.step()
        for p in inner:
            momenta[p] = 0.9 * momenta[p] + 0.1 * p.grad
            change = orthogonalised((0.9 * momenta[p] + 0.1 * p.grad).flatten(1)).view_as(p)
            p.data -= MUON_FACTOR * recipe.rate(step) * change
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=2e-5, rtol=1e-4)


def test_a_resampled_crop_is_plain_bilinear_interpolation():
    rng = np.random.default_rng(0)
    layers, matrix = rng.integers(0, 256, (3, 40, 50), "u1"), rng.normal(size=(2, 2))
    x, y = np.tensordot(matrix, np.indices((32, 32))[::-1] - 15.5, 1) + np.array([[[20]], [[9]]])
    crop = crops._resampled(layers, matrix, np.array([20, 9]), 32)
    for ours, layer, fill in zip(crop, layers, (128, 0, 0), strict=True):
        form = {"output": float, "order": 1, "mode": "grid-constant", "cval": fill}
        assert np.abs(ours - map_coordinates(layer, [y - 0.5, x - 0.5], **form)).max() < 0.51


@pytest.mark.skipif(not torch.cuda.is_available(), reason="This machine has no GPU.")
def test_replayed_steps_are_the_steps_that_were_recorded(stack, monkeypatch):
    monkeypatch.setattr(steps, "mixed_precision", lambda device: False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    pools, results = [Pool([Example.soft(stack[0], stack[1])])], []
    for warm_up in 2, 99:
        monkeypatch.setattr(steps, "WARM_UP_STEPS", warm_up)
        torch.manual_seed(0)
        fit.fit(network := build("slim", 8), pools, Recipe(12), torch.device("cuda"))
        results.append(network.state_dict())
    torch.testing.assert_close(*results)


def test_a_run_keeps_its_model_when_the_graphs_are_rebuilt(stack_file):
    shutil.copytree(SHIPPED / "general", "m")
    run = score(stack_file, model="m")
    assert macs_deploy.export("m", sample=stack_file).hash != run.record.model.hash
    assert macs_deploy.select(run, out="again", k=6).queue == run.queue
    with pytest.raises(MacsError, match="not the model"):
        macs_deploy.select(run, out="other", model="fib25")


def test_runs_of_the_first_version_keep_their_shipped_model():
    assert open_model().is_or_was(
        "b5ff9bc66ae7069a0474523680a29d2361742920ae4a9bc3f8c199506634b8c2"
    )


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
    assert {data.name for data in manifest.training_data} <= {
        "cremi-a",
        "snemi3d",
        "fib25",
        "fib25-b",
    }
    assert all(parity.passes(manifest.parity[precision]) for precision in ("float32", "int8"))


def test_the_shipped_model_carries_over_to_unseen_tissue(real_data):
    results = [macs_deploy.evaluate(real_data / "domains" / name) for name in ("isbi2012", "vnc")]
    assert np.mean([result["dice"] for result in results]) >= 0.72


@pytest.mark.parametrize("shape", [(8, 40), (32, 16), (1, 9)])
def test_orthogonalising_keeps_the_directions_and_evens_out_their_sizes(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    sizes = u.T @ orthogonalised(matrix) @ v.T
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=1e-4, rtol=0)
    assert sizes.diag().min() > 0.6 and sizes.diag().max() < 1.25


def test_a_wide_network_takes_the_steps_of_pytorchs_adamw():
    ours, theirs = build("unet", 4), build("unet", 4)
    optimisers = (
        Optimiser(ours, 0.02),
        torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.02),
    )
    optimisers[0].rate.fill_(0.01)
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
