"""Membrane maps for unlabelled electron microscopy, and the patches most worth annotating.

Each command is a function here. A mistake raises `MacsError`, and progress goes to the
`macs_deploy` logger.
"""

from macs_core import __version__
from macs_core.errors import MacsError
from macs_deploy.api.about import demo, doctor, info
from macs_deploy.api.adaptation import adapt, distill, weigh
from macs_deploy.api.models import evaluate, export, import_model, train
from macs_deploy.api.rounds import finetune, queue, review, simulate
from macs_deploy.api.volumes import predict, score, segment, select, view
from macs_deploy.api.workspace import annotate

__all__ = [
    "MacsError",
    "__version__",
    "adapt",
    "annotate",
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
    "segment",
    "select",
    "simulate",
    "train",
    "view",
    "weigh",
]
