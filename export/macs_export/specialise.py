"""A fused module cut down to some of its outputs, in float32 or float16."""

import copy
from collections.abc import Sequence

from torch import fx, nn
from torch.fx.experimental.optimization import fuse


def specialise(module: nn.Module, outputs: Sequence[str], precision: str) -> fx.GraphModule:
    """Batch norm is folded in. In float16, last layers and what follows them stay float32."""
    traced = fuse(copy.deepcopy(module).eval(), inplace=True)
    assert isinstance(traced, fx.GraphModule)
    if precision == "float16":
        _halve_bodies(traced)
    result = traced.graph.output_node()
    result.args = ({name: result.args[0][name] for name in outputs},)  # type: ignore[index,call-overload]
    traced.graph.eliminate_dead_code()
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced.requires_grad_(False)


def _halve_bodies(traced: fx.GraphModule) -> None:
    """A body runs from a network's first layer to the features that its head sees."""
    nodes = list(traced.graph.nodes)
    before_head, body = set[fx.Node](), set[fx.Node]()
    for node in reversed(nodes):
        if node in before_head or str(node.target).endswith(".head"):
            before_head.update(node.all_input_nodes)
    for node in (node for node in nodes if node in before_head):
        if node.op == "call_module":
            traced.get_submodule(str(node.target)).half()
        if node.op == "call_module" or body.intersection(node.all_input_nodes):
            body.add(node)
    for node in nodes:
        for source in node.all_input_nodes:
            if (source in body) != (node in body):
                with traced.graph.inserting_before(node):
                    cast = traced.graph.call_method("half" if node in body else "float", (source,))
                node.replace_input_with(source, cast)
