"""The rate of the training loop, beside a plain one with the same crops, loss and optimiser."""

import torch

from common import header, row, seconds
from macs_training.data.augment import augment
from macs_training.data.crops import Batches
from macs_training.fit import fit
from macs_training.losses import segmentation_loss
from macs_training.networks import build
from macs_training.optimiser import Optimiser
from macs_training.recipe import Recipe


def eager(network, pools, recipe, device) -> None:
    optimiser = Optimiser(network.to(device), 0.02)
    optimiser.rate.fill_(recipe.learning_rate)
    batches, generator = Batches(pools, recipe.batch, recipe.crop_px, 0), torch.Generator(device)
    loaders = 0 if device.type == "cpu" else 8
    for batch in torch.utils.data.DataLoader(
        batches, None, sampler=range(recipe.steps), num_workers=loaders, pin_memory=loaders > 0
    ):
        grey, target, judged = batch.to(device, non_blocking=True).float().split(1, dim=1)
        network.zero_grad()
        logits = network(augment(grey, recipe.augmentation, generator))
        segmentation_loss(logits, target / 255, judged / 255).backward()
        optimiser.step()
    network.cpu()


def training_rates(pools, device, steps) -> None:
    """`steps` maps each architecture to the length of its timed runs."""
    header("Training, Mpx/s", "Eager float32", "`train`", "Ratio")
    for arch, count in steps.items():
        recipe, rates = Recipe(count), []
        for loop in eager, fit:
            loop(build(arch), pools, Recipe(4), torch.device(device))  # Warms the libraries up.
            spent = seconds(loop, build(arch), pools, recipe, torch.device(device))
            rates.append(count * recipe.batch * recipe.crop_px**2 / 1e6 / spent)
        row(f"`{arch}`", *(f"{rate:.3g}" for rate in rates), f"{rates[1] / rates[0]:.2f}")
