"""Turns a graph of ATen ops into a Python function that costs the host as little as it can."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.graph import _BoxedCodeGen

from ...errors import warn
from .. import editing, examples
from . import memory

aten = torch.ops.aten
# A boxed function takes its arguments in a list and empties the list, so that each argument is freed after
# its last use.
Boxed = Callable[[list[Any]], Any]
# The commonest ops, as methods of a tensor. Methods take half the time of a call through `torch.ops`. A
# kernel can give other strides than its tracer expected, so a `view` has to be able to copy.
_METHODS = {
    aten.view.default: "reshape",
    aten.t.default: "t",
    aten.transpose.int: "transpose",
    aten.permute.default: "permute",
    aten.unsqueeze.default: "unsqueeze",
    aten.select.int: "select",
    aten.expand.default: "expand",
    aten.mm.default: "mm",
    aten.addmm.default: "addmm",
}


def boxed(function: Boxed) -> Boxed:
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def shorten_views(graph: Graph) -> None:
    """Removes the views that only autograd needed, views that undo each other, and slices of a whole."""
    for node in graph.nodes:
        source: Any = node.args[0] if node.args else None
        if node.op != "call_function" or any(user.op == "output" for user in node.users):
            continue
        if node.target in (aten.detach.default, aten.alias.default) or _is_whole_slice(node):
            node.replace_all_uses_with(source)
        elif node.target is aten.t.default and source.target is aten.t.default:
            node.replace_all_uses_with(source.args[0])
        elif node.target is aten.view.default and source.target in (node.target, aten._unsafe_view.default):
            node.replace_input_with(source, source.args[0])
    graph.eliminate_dead_code()


def _is_whole_slice(node: Node) -> bool:
    """A tracer keeps `x[:, :]` if the sizes are symbols, and its gradient would be a copy into zeros."""
    is_slice = node.target in (aten.slice.Tensor, aten.slice_backward.default)
    return is_slice and examples.are_equal(examples.of(node).shape, examples.of(node.args[0]).shape)


def function_of(module: GraphModule, graph: Graph) -> Boxed:
    """`module` has the constants and the subgraphs that the graph refers to."""
    graph, sites = editing.copy_of(graph), dict[Any, Callable[..., Any]]()
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target in _METHODS:
            node.op, node.target = "call_method", _METHODS[node.target]
            if node.args[1:] and isinstance(sizes := node.args[1], list) and sizes:
                node.args = (node.args[0], *sizes)  # which are quicker to parse than a list
        elif memory.is_op(node):
            _call_directly(node, sites)
    graph.set_codegen(_BoxedCodeGen())
    forward = GraphModule(module, graph).forward

    def run(inputs: list[Any]) -> Any:
        with torch._C._DisableAutocast():  # the graph has its casts already
            return forward(inputs)

    return boxed(run)


def call_key(node: Node) -> Any:
    """Equal for the calls of an op that take the same launches."""
    return node.target, repr(map_arg(node.args, lambda each: examples.looks(examples.of(each))))


def _call_directly(node: Node, sites: dict[Any, Callable[..., Any]]) -> None:
    """Has a node launch its op without torch's dispatcher. The ops of an older package cannot do that."""
    direct = getattr(node.target, "direct_call", lambda flat: None)(node.args)
    if direct is None or node.kwargs:
        return
    graph, is_single = node.graph, torch.is_tensor(examples.of(node))
    if not is_single and not {user.args[1] for user in node.users} <= set(direct.results):
        return
    function = sites.setdefault(call_key(node), site(direct.name, direct.launch, direct.in_eager))
    with graph.inserting_before(node):
        call = graph.call_function(function, tuple(direct.arguments))
        for old in [node] if is_single else list(node.users):
            index = 0 if is_single else direct.results.index(old.args[1])
            new = graph.call_function(operator.getitem, (call, index))
            old.replace_all_uses_with(new, propagate_meta=True)  # which `call_key` reads for the next op
            if old is not node:
                graph.erase_node(old)
    graph.erase_node(node)


def site(
    name: str, launch: Callable[[Sequence[Any]], Any], in_eager: Callable[[Sequence[Any]], Any]
) -> Callable[..., Any]:
    """The function that a graph calls for an op. If the op raises, the function warns and runs `in_eager`."""
    label = f"gemsgen::{name.lstrip('_')}"

    def call(*arguments: Any) -> Any:
        try:
            if not profiler._is_profiler_enabled:
                return launch(arguments)
            with _RecordFunctionFast(label):
                return launch(arguments)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # some layouts turn out to have no launch only when that is planned
            results = in_eager(arguments)
            warn(f"a region ran in eager PyTorch, as its op raised: {error}")
            return results

    call.__name__ = call.__qualname__ = name
    return call
