"""OpenVINO on the CPU: the tuned path."""

from macs_core.models.cpu import CpuRunner
from macs_serving.inference.runtimes.catalogue import Request, shares_blocks


class Runner(CpuRunner):
    def __init__(self, request: Request) -> None:
        shared = shares_blocks(request.model.manifest, request.choice, request.threads)
        super().__init__(
            request.graph, request.outputs, request.threads, 1 if shared else 0, scaled=True
        )
