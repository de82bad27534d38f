import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from scipy import ndimage

import macs_deploy
from helpers import cli, score
from macs_core.models.folder import open_model
from macs_core.runs.folder import open_run
from macs_deploy import MacsError
from macs_export.writing import held_apart
from macs_serving.scoring.diversity import suspect
from macs_training.adaptation import tuning
from macs_training.adaptation.rounds import unlabelled_tissue
from macs_training.data.crops import Example
from macs_training.networks.weights import load_weights


def annotate(run, masks, count):
    for patch in open_run(run).queue[:count]:
        tifffile.imwrite(
            f"{run}/labels/{patch.stem}.tif", masks[patch.box.slices][0] * np.uint8(255)
        )


def test_two_rounds_through_the_cli(tissue, stack_file, dataset):
    masks = tissue[1] == 0
    cli("score", stack_file, "--out", "r1", "-k", 6, "--patch", 128)
    assert "Nothing is labelled" in cli("finetune", "r1", "--out", "m1", expect=2).stderr
    cli("queue", "r1", "--for", "napari")
    annotate("r1", masks, 4)  # The queue is left unfinished.
    report = json.loads(cli("finetune", "r1", "--out", "m1", "--steps", 60, "--json").stdout)[
        "training"
    ]
    assert report["patches"] == 4
    assert (
        report["held_out_dice_after"] > report["held_out_dice_before"] and report["still_improving"]
    )
    before, after = (macs_deploy.evaluate(dataset, model=m)["dice"] for m in (None, "m1"))
    assert after > before + 0.02

    macs_deploy.score(stack_file, model="m1", out="r2", k=2, patch=128)
    annotate("r2", masks, 1)
    second = macs_deploy.finetune("r2", out="m2", steps=2)
    assert (second.manifest.training["patches"], second.manifest.parents) == (5, ["m1"])
    assert not torch.equal(
        load_weights(second)[1].hessian, load_weights(open_model("m1"))[1].hessian
    )
    with pytest.raises(MacsError, match="already exists"):
        macs_deploy.finetune("r2", out="m1", steps=2)


def test_labels_that_teach_nothing_are_reported_and_an_array_needs_no_volume(stack):
    run = score(stack, k=4)
    for proposal in (run.path / "proposals").iterdir():
        (run.path / "labels" / proposal.name).write_bytes(proposal.read_bytes())
    assert not macs_deploy.finetune(run, out="m", steps=4).manifest.training["still_improving"]


def test_gamma_holds_the_weights_and_statistics_stay_fixed(stack):
    def drift(gamma):
        network, start = (load_weights(open_model())[0] for _ in range(2))
        labels = [Example.soft(stack[z, :128, :128], 255 - stack[z, :128, :128]) for z in (0, 1)]
        tuning.tune(
            network,
            [],
            labels,
            [stack[2, :128, :128]],
            tuning.tuning_recipe(20, 0, gamma),
            torch.device("cpu"),
        )
        assert all(map(torch.equal, network.buffers(), start.buffers()))
        return sum(
            (a - b).square().sum()
            for a, b in zip(network.parameters(), start.parameters(), strict=True)
        )

    assert drift(10) < drift(0) / 10


@pytest.mark.parametrize("count", [1, 2, 9])
def test_held_out_pixels_are_not_trained_on(count):
    labels = [Example.soft(np.full((8, 8), i, "u1"), np.zeros((8, 8), "u1")) for i in range(count)]
    kept, held = tuning.hold_out([], labels)
    uses = np.zeros((count, 8, 8))
    for example in kept + held:
        uses[example.grey[0, 0]] += example.judged > 0
    assert kept and held and (uses == 1).all()


@pytest.mark.parametrize("count", [2, 5, 100])
def test_int8_is_never_checked_on_what_it_was_calibrated_on(count):
    calibration, checks = held_apart(list(range(count)), 48)
    assert calibration and checks and sorted([*calibration, *checks]) == list(range(count))


def test_each_volume_of_a_batch_is_replayed_at_its_own_scale(stack):
    for name, times in ("coarse.tif", 1), ("fine.tif", 4):
        pixels, dots = stack[:1].repeat(times, 1).repeat(times, 2), times / 6
        tifffile.imwrite(
            name, pixels, imagej=True, resolution=(dots, dots), metadata={"unit": "nm"}
        )
    run = score(["coarse.tif", "fine.tif"], k=32, strategy="random")
    sides = {len(grey) for grey in unlabelled_tissue(run, None, open_model(), 0)}
    assert {64, 256} <= sides  # A crop of 256 px, binned by 4 and as it is.


def test_simulate_writes_a_learning_curve(dataset):
    cli(
        "simulate",
        dataset,
        "--model",
        "general",
        "-k",
        3,
        "--rounds",
        2,
        "--patch",
        128,
        "--steps",
        30,
    )
    rows = list(csv.DictReader(Path("phantom-simulation/curve.csv").read_text().splitlines()))
    assert [row["patches"] for row in rows] == ["0", "3", "6"]
    assert float(rows[-1]["dice"]) > float(rows[0]["dice"])
    assert Path("phantom-simulation/curve.png").stat().st_size > 5000


def test_blur_dirt_and_cracks_do_not_fill_a_queue(stack):
    volume, planted = np.tile(stack, (2, 2, 2)), np.zeros((10, 660, 920), bool)
    rng = np.random.default_rng(0)
    for i in range(30):
        z, y, x = rng.integers((10, 560, 820))
        spot = np.s_[z, y : y + 100, x : x + 100]
        dirt = rng.normal(12, 3, (100, 100)).clip(0)
        volume[spot], planted[spot] = (
            [ndimage.gaussian_filter(volume[spot], 4), dirt, 255 - dirt][i % 3],
            True,
        )

    def share(strategy):
        return np.mean(
            [
                planted[p.box.slices].mean() > 0.1
                for p in score(volume, k=30, strategy=strategy).queue
            ]
        )

    assert share("diverse") <= 0.05 < share("top")


def test_later_rounds_avoid_the_like_of_a_rejected_patch():
    rows = np.random.default_rng(0).normal(100, 1, (500, 16))
    rows[:6, 8:] += 8
    assert not suspect(rows, rows[:0])[:6].any()
    flagged = suspect(rows, rows[:1])
    assert flagged[:6].all() and flagged.mean() < 0.05
