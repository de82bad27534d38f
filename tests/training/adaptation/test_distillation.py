import json
from pathlib import Path

import numpy as np
import pytest

import macs_deploy
from helpers import cli, dice, predict, score
from macs_core.models.folder import open_model
from macs_core.preprocessing.target import Target
from macs_core.volumes.arrays import array_volume
from macs_deploy import MacsError
from macs_training.adaptation.distillation import STUDENT_ZOOM, pseudo_label


def test_views_are_turned_back_before_they_are_averaged(stack):
    (example,) = pseudo_label(lambda grey: grey, [stack[0, :64, :128]], 1)
    np.testing.assert_array_equal(example.target, example.grey)


def test_a_sample_costs_the_same_however_large_the_volume(stack):
    def pixels_read(shape):
        total = 0

        class Endless:
            dtype = stack.dtype

            def __getitem__(self, index):
                nonlocal total
                y, x = (
                    np.arange(s.start, s.stop) % n
                    for s, n in zip(index[1:], stack.shape[1:], strict=True)
                )
                total += len(y) * len(x)
                return stack[:1, y[:, None], x]

        Endless.shape = shape
        assert len(Target.open(array_volume(Endless(), "v", "test", str)).sample(1, 8, 256, 0)) == 8
        return total

    assert pixels_read((20_000, 10**5, 10**5)) < 1.5 * pixels_read((100, 4096, 4096))


def test_adapt_gives_a_student_that_follows_its_teacher(stack, stack_file):
    result = cli(
        "adapt", stack_file, "--out", "mine", "--steps", 30, "--cap", "snemi3d=0", "--json"
    )
    manifest = json.loads(result.stdout)
    assert (manifest["kind"], manifest["name"], manifest["weights"]["snemi3d"]) == (
        "student",
        "mine",
        0,
    )
    assert (
        dice(predict(stack, model="mine") > 127, predict(stack, model="mine/teacher") > 127) > 0.8
    )
    assert manifest["training"]["start"] == "general"
    assert score(stack, model="mine").queue[0].variance > 0
    assert [path.name for path in Path().glob("mine*")] == ["mine"]


@pytest.mark.parametrize("arch", ["unet", "resunet", "deeplab"])
def test_any_architecture_can_be_the_student(arch, stack):
    student = macs_deploy.distill(
        stack[:1], "s", teacher="fib25", arch=arch, width=4, steps=2, pixel_size=4
    )
    assert (student.manifest.architecture, student.manifest.training["start"]) == (arch, "scratch")
    assert score(stack, model=student).queue
    assert student.manifest.pixel_size_range_nm == pytest.approx(
        (4 / STUDENT_ZOOM, 4 * STUDENT_ZOOM)
    )


def test_a_student_starts_only_from_its_own_teacher_unless_told(stack):
    def start(out, **options):
        return macs_deploy.distill(stack[:1], out, steps=1, **options).manifest.training["start"]

    assert start("a", teacher="cremi-a") == "scratch"
    assert start("b", teacher="cremi-a", start="general") == "general"
    assert start("c", teacher="general", start="fib25") == "fib25"
    assert open_model("c").manifest.architecture == "compact"
    with pytest.raises(MacsError, match="--start"):
        start("d", teacher="general", start="cremi-a", arch="slim")


def test_a_student_that_training_leads_astray_keeps_its_first_weights(stack, monkeypatch):
    monkeypatch.setattr("macs_training.adaptation.student.GENTLE_RATE", 1.0)
    student = macs_deploy.distill(stack[:1], "s", teacher="general", steps=3)
    assert student.manifest.training["kept_earlier_weights"]
    assert dice(predict(stack, model=student) > 127, predict(stack) > 127) > 0.99
