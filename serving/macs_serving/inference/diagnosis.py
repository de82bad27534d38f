"""`doctor`: which runtimes and extras work on this machine and, for the others, what to do."""

from importlib import import_module, metadata
from typing import Any

from macs_core.cache import cache_folder
from macs_core.errors import MacsError, explained, needs_extra
from macs_core.models.folder import Model
from macs_core.models.graph import SCORING_OUTPUTS
from macs_core.threads import gpu_count, usable_cores
from macs_serving.inference.runtimes.catalogue import BACKENDS, Backend, Choice
from macs_serving.inference.runtimes.engine import open_engine

EXTRAS = {"train": "nncf", "cluster": "ray"}
"""Each with a package that it alone brings."""


def diagnose(model: Model) -> dict[str, Any]:
    def settled(choice: Choice) -> Choice:
        return open_engine(model, SCORING_OUTPUTS, [], choice, 1).choice

    def attempt(backend: Backend) -> dict[str, Any]:
        facts = {"runtime": backend.runtime, "device": backend.device}
        try:
            return facts | {"works": True, "precision": settled(Choice(**facts)).precision}
        except MacsError as error:
            return facts | {"works": False, "reason": str(error).splitlines()[0]}

    return {
        "cores": usable_cores(),
        "gpus": gpu_count(),
        "cache": str(cache_folder()),
        "auto": str(settled(Choice())),
        "runtimes": list(map(attempt, BACKENDS)),
        "extras": {extra: _extra(extra, package) for extra, package in EXTRAS.items()},
    }


def _extra(extra: str, package: str) -> str:
    try:
        with explained(f"{package} is damaged"), needs_extra(extra):
            import_module(package)
    except MacsError as error:
        return str(error)
    return f"installed, with {package} {metadata.version(package)}"
