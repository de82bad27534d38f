"""PyTorch, running the module that the graphs were traced from."""

from functools import partial

import torch
from torch import Tensor, nn

from macs_core.errors import explained, require
from macs_core.models.graph import Runner as Run
from macs_core.types import Tensors
from macs_export.ensemble import load_module
from macs_export.specialise import specialise
from macs_serving.inference.runtimes.catalogue import Request, gpu_index
from macs_serving.inference.runtimes.pieces import TooLarge


class _Scaled(nn.Module):
    """A model's module, with the `SCALING` in front."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, pixels: Tensor, grey_gain: Tensor, grey_offset: Tensor) -> dict[str, Tensor]:
        return dict(self.module((pixels * grey_gain + grey_offset).clamp(0, 255).floor()))


class Runner:
    def __init__(self, request: Request) -> None:
        manifest, device = request.model.manifest, request.choice.device
        require(
            not any(member.foreign for member in manifest.members),
            f"{manifest.name} holds an imported ONNX graph, which PyTorch cannot run.",
        )
        whole = _Scaled(load_module(request.model))
        module = specialise(whole, request.outputs, request.choice.precision)
        self._device = device
        with explained(f"PyTorch cannot use {device}"):
            module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._run: Run = partial(_eager, module, device)
        if device.startswith("cuda"):
            from macs_serving.inference.runtimes.torch_cuda import open_lanes

            self._run = open_lanes(module, gpu_index(device), request.threads)

    def __call__(self, inputs: Tensors) -> Tensors:
        try:
            with torch.no_grad():
                return self._run(inputs)
        except torch.OutOfMemoryError as error:
            raise TooLarge(f"PyTorch is out of memory on {self._device}.") from error


def _eager(module: nn.Module, device: str, inputs: Tensors) -> Tensors:
    outputs = module.forward(**{k: torch.tensor(v, device=device) for k, v in inputs.items()})
    return {name: value.contiguous().numpy(force=True) for name, value in outputs.items()}
