"""Opens the workers that a job's options ask for."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from macs_core.errors import needs_extra
from macs_serving.blocks.helpers import Helpers
from macs_serving.blocks.workers import Resources, Workers


@contextmanager
def open_workers(resources: Resources, can_use_gpus: bool = False) -> Iterator[Workers]:
    if resources.cluster is None:
        yield Helpers(resources.local_threads)
        return
    with needs_extra("cluster"):
        from macs_serving.blocks.cluster.connection import connected
        from macs_serving.blocks.cluster.pool import Cluster
    with connected(resources.cluster), closing(Cluster(resources, can_use_gpus)) as cluster:
        yield cluster
