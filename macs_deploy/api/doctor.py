"""`doctor`: which runtimes work on this machine and, for the others, what to do."""

from importlib import import_module, metadata
from typing import Any

from macs_deploy import __version__
from macs_deploy.api.jobs import torch_module
from macs_deploy.core.errors import MacsError, explained, needs_extra
from macs_deploy.core.model import Model, PathLike, open_model
from macs_deploy.core.threads import usable_cores
from macs_serving.cells import OUTPUTS
from macs_serving.runtimes.catalogue import BACKENDS, gpu_count
from macs_serving.runtimes.engine import Choice, open_engine
from macs_serving.runtimes.tensorrt_build import cache_folder

EXTRAS = {"train": "nncf", "cluster": "ray"}
"""Each with a package that it alone brings."""


def doctor(model: PathLike | Model | None = None) -> dict[str, Any]:
    """Run the model's self-test on every runtime and device."""
    tested = open_model(model)

    def attempt(choice: Choice) -> dict[str, Any]:
        facts = {"runtime": choice.runtime, "device": choice.device}
        try:
            engine = open_engine(tested, OUTPUTS, [], choice, 1, torch_module)
        except MacsError as error:
            return facts | {"works": False, "reason": str(error).splitlines()[0]}
        return facts | {"works": True, "precision": engine.choice.precision}

    return {
        "version": __version__,
        "cores": usable_cores(),
        "gpus": gpu_count(),
        "cache": str(cache_folder()),
        "auto": str(open_engine(tested, OUTPUTS, [], Choice(), 1, torch_module).choice),
        "runtimes": [attempt(Choice(b.runtime, b.device)) for b in BACKENDS],
        "extras": {extra: _extra(extra, package) for extra, package in EXTRAS.items()},
    }


def _extra(extra: str, package: str) -> str:
    try:
        with explained(f"{package} is damaged"), needs_extra(extra):
            import_module(package)
    except MacsError as error:
        return str(error)
    return f"installed, with {package} {metadata.version(package)}"
