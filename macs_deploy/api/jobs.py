"""What jobs over a volume need from more than one stage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from macs_deploy.core.errors import needs_extra, require
from macs_deploy.core.model import Model
from macs_deploy.core.progress import log
from macs_deploy.core.survey import Survey
from macs_deploy.core.volumes import VolumeLike
from macs_serving.helpers import Helped
from macs_serving.pipeline import Workers
from macs_serving.plan import Options, Plan, lay_out
from macs_serving.runtimes.engine import open_runner


def torch_module(model: Model, outputs: Sequence[str], precision: str) -> Any:
    """For the `torch` runtime: the module that the model's graphs were traced from."""
    require(
        not any(member.foreign for member in model.manifest.members),
        f"{model.manifest.name} holds an imported ONNX graph, which PyTorch cannot run.",
    )
    from macs_export.ensemble import load_module
    from macs_export.specialise import specialise

    return specialise(load_module(model, open_runner), outputs, precision)


@contextmanager
def open_workers(options: Options) -> Iterator[Workers]:
    if options.cluster is None:
        yield Helped()
        return
    with needs_extra("cluster"):
        from macs_serving.cluster.pool import open_cluster
    with open_cluster(options.cluster, options) as cluster:
        yield cluster


def make_plan(
    source: VolumeLike,
    model: Model,
    outputs: Sequence[str],
    options: Options,
    workers: Workers | None = None,
    settled: Survey | None = None,
) -> Plan:
    return start_plan(lay_out(source, model, outputs, options, torch_module, settled), workers)


def start_plan(plan: Plan, workers: Workers | None = None) -> Plan:
    plan = (workers or Workers()).start(plan)
    log.info("Running %s with %s.", plan.model.manifest.name, plan.choice)
    return plan
