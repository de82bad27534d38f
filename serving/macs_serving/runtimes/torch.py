"""PyTorch, running the module that the graphs were traced from. The API supplies that module."""

from functools import partial

import torch
from torch import fx, nn

from macs_deploy.core.runner import Runner as Run
from macs_deploy.core.types import Array, Bytes
from macs_serving.runtimes.catalogue import gpu_index
from macs_serving.runtimes.pieces import TooLarge


class Runner:
    def __init__(self, module: fx.GraphModule, threads: int, device: str) -> None:
        self._device = device
        module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._run: Run = partial(_eager, module, device)
        if device.startswith("cuda"):
            from macs_serving.runtimes.torch_cuda import open_feeder

            self._run = open_feeder(module, gpu_index(device), threads)

    def __call__(self, pixels: Bytes) -> dict[str, Array]:
        try:
            with torch.no_grad():
                return self._run(pixels)
        except torch.OutOfMemoryError as error:
            raise TooLarge(f"PyTorch is out of memory on {self._device}.") from error


def _eager(module: nn.Module, device: str, pixels: Bytes) -> dict[str, Array]:
    outputs = module.forward(torch.tensor(pixels, device=device))
    return {name: value.contiguous().numpy(force=True) for name, value in outputs.items()}
