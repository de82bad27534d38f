"""Membrane maps for unlabelled electron microscopy, and the patches most worth annotating.

Each command is a function here. They load on first use, which keeps start-up short and lets
scoring work without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from macs_deploy.core.errors import MacsError as MacsError
from macs_deploy.core.errors import needs_extra
from macs_deploy.core.privacy import silence_telemetry

if TYPE_CHECKING:
    from macs_deploy.api.adapt import adapt as adapt
    from macs_deploy.api.demo import demo as demo
    from macs_deploy.api.distill import distill as distill
    from macs_deploy.api.doctor import doctor as doctor
    from macs_deploy.api.evaluate import evaluate as evaluate
    from macs_deploy.api.export import export as export
    from macs_deploy.api.finetune import finetune as finetune
    from macs_deploy.api.import_model import import_model as import_model
    from macs_deploy.api.info import info as info
    from macs_deploy.api.predict import predict as predict
    from macs_deploy.api.queue import queue as queue
    from macs_deploy.api.review import review as review
    from macs_deploy.api.score import score as score
    from macs_deploy.api.select import select as select
    from macs_deploy.api.simulate import simulate as simulate
    from macs_deploy.api.train import train as train
    from macs_deploy.api.weigh import weigh as weigh

__version__ = "0.1.0"
_COMMANDS = (
    "adapt",
    "demo",
    "distill",
    "doctor",
    "evaluate",
    "export",
    "finetune",
    "import_model",
    "info",
    "predict",
    "queue",
    "review",
    "score",
    "select",
    "simulate",
    "train",
    "weigh",
)

silence_telemetry()


def __getattr__(name: str) -> Any:
    if name not in _COMMANDS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("train"):
        return getattr(import_module(f"{__name__}.api.{name}"), name)


def __dir__() -> list[str]:
    return ["MacsError", "__version__", *_COMMANDS]
