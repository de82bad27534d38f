import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch

import macs_deploy
from helpers import cli, score
from macs_core.labels.lines import line_width
from macs_core.models.folder import open_model
from macs_core.runs.folder import open_run
from macs_deploy import MacsError
from macs_export.writing import held_apart
from macs_training.adaptation import tuning
from macs_training.adaptation.rounds import unlabelled_tissue
from macs_training.adaptation.strokes import widened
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
    assert report["verdict"] == "unmeasured" and "cannot be told yet" in report["advice"]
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


def test_a_run_of_an_array_needs_no_volume(stack):
    run = score(stack, k=4)
    for proposal in (run.path / "proposals").iterdir():
        (run.path / "labels" / proposal.name).write_bytes(proposal.read_bytes())
    assert macs_deploy.finetune(run, out="m", steps=4).manifest.training["patches"] == 4


def test_gamma_holds_the_weights_and_statistics_stay_fixed(stack):
    def drift(gamma):
        network, start = (load_weights(open_model())[0] for _ in range(2))
        labels = [Example.soft(stack[z, :128, :128], 255 - stack[z, :128, :128]) for z in (0, 1)]
        tuning.tune(
            network,
            labels,
            [],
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


def test_the_halfway_network_owes_nothing_to_the_held_out_labels(stack):
    def halfway(last):
        labels = [Example.soft(stack[z, :96, :96], 255 - stack[z, :96, :96]) for z in (0, 1, last)]
        network, recipe = load_weights(open_model())[0], tuning.tuning_recipe(4, 0, 0)
        copy = tuning.tune(network, labels, [2], [stack[2]], recipe, torch.device("cpu"))
        return [torch.cat([p.flatten() for p in n.parameters()]) for n in (copy, network)]

    assert list(map(torch.equal, halfway(3), halfway(4))) == [True, False]
    assert [tuning.hold_out(range(n)) for n in (1, 6, 8)] == [[], [], [2, 6]]


@pytest.mark.parametrize(("drawn", "learnt"), [(1.5, 5.5), (3, 5), (6, 6)])
def test_a_thin_tracing_is_widened_and_a_mask_is_left_alone(drawn, learnt):
    off = np.abs(np.hypot(*np.mgrid[-64:64, -64:64]) - 40)
    label, model = (off < drawn / 2) * np.uint8(255), (off < 7) * np.uint8(200)
    label[:, :8] = 128
    result = widened(Example.labelled(model, label), lambda grey: model)
    assert (result.target == 255).sum() / (80 * np.pi) == pytest.approx(learnt, abs=0.6)
    assert not result.judged[:, :8].any()
    # Beside a tracing, what the model takes for membrane is neither right nor wrong.
    assert result.judged[(off > 4) & (off < 6)].any() == (drawn == 6)


def test_line_width_does_not_depend_on_the_direction():
    radius = np.hypot(*np.mgrid[-100:100, -100:100])
    ring = np.abs(radius - 80) < 2.5
    assert line_width(ring, np.ones_like(ring)) == pytest.approx(5, abs=0.15)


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
    assert 0 == int(rows[0]["traced_px"]) < int(rows[1]["traced_px"]) < int(rows[2]["traced_px"])
    assert float(rows[-1]["dice"]) > float(rows[0]["dice"])
    assert Path("phantom-simulation/curve.png").stat().st_size > 5000
