"""The command line and the Python functions are one interface."""

import inspect
import logging

import numpy as np
import pytest
import torch
import typer
from PIL import Image
from typer.testing import CliRunner

import macs_deploy
from macs_deploy.cli import commands

FUNCTIONS = [name for name in macs_deploy.__all__ if name.islower() and name[0] != "_"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_command_has_its_functions_arguments_and_defaults(name):
    command = typer.main.get_command(commands.app).commands[name.removesuffix("_model")]
    parameters = inspect.signature(getattr(macs_deploy, name)).parameters.values()
    assert all(p.kind != p.VAR_KEYWORD and p.annotation != p.empty for p in parameters)
    wanted = {p.name: p.default for p in parameters if p.kind != p.VAR_POSITIONAL}
    found = {p.name: inspect.Parameter.empty if p.required else p.default for p in command.params}
    assert found == wanted | {"json": False}
    assert CliRunner().invoke(commands.app, [command.name, "--help"]).exit_code == 0


def test_commands_leave_the_processes_settings_alone(dataset):
    def settings():
        return [
            Image.MAX_IMAGE_PIXELS,
            torch.backends.cudnn.allow_tf32,
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            logging.getLogger("tifffile").handlers,
        ]

    before = settings()
    macs_deploy.train(dataset, out="m", steps=2, width=4)
    assert settings() == before and before[0] is not None


def test_an_image_may_be_larger_than_pillows_limit(stack, monkeypatch):
    Image.fromarray(stack[0]).save("v.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert macs_deploy.score("v.png", k=1).queue
