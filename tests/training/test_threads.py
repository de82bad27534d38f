import pytest
import torch

import macs_deploy
from helpers import cli
from macs_core.threads import usable_cores
from macs_deploy import MacsError
from macs_training.threads import training_threads


def test_the_team_gets_half_of_the_threads_and_the_caller_gets_its_own_back():
    before = torch.get_num_threads(), usable_cores()
    with training_threads(6):
        assert (torch.get_num_threads(), usable_cores()) == (3, 6)
    assert (torch.get_num_threads(), usable_cores()) == before


def test_a_thread_that_prepares_batches_changes_no_weight(dataset):
    one, two = (
        macs_deploy.train(dataset, out=f"m{n}", steps=4, width=4, threads=n) for n in (1, 2)
    )
    assert (
        one.file("weights.safetensors").read_bytes() == two.file("weights.safetensors").read_bytes()
    )
    with pytest.raises(MacsError, match="--threads"):
        macs_deploy.train(dataset, out="m", threads=0)


@pytest.mark.parametrize("command", ["train", "weigh", "distill", "adapt", "finetune", "simulate"])
def test_every_command_that_trains_takes_threads(command):
    assert "--threads" in cli(command, "--help").stdout
