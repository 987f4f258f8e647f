"""Makes the changes of this folder in order, in a graph and in the inner functions that it calls."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

from torch.fx import GraphModule, Node

from .. import editing
from ..effects import Autocast
from ..steps import CHECKPOINT, FUNCTION, Steps
from . import attention, contractions, eager_meaning, layout, matmuls


def prepared(
    module: GraphModule,
    autocast: Autocast,
    devices: Container[str],
    is_causal_argument: Callable[[Node], bool] = lambda node: False,
) -> Iterator[tuple[GraphModule, Steps]]:
    """`is_causal_argument` says whether one of the graph's placeholders is a causal mask."""
    editing.put_arguments_first(module.graph)
    steps = Steps(module.graph, autocast, devices)
    steps = _after(steps, eager_meaning.drop_identities, eager_meaning.take_temporaries_out_of_place)
    steps = _after(steps, eager_meaning.detach_in_place_of_no_grad, _drop_dead_steps)
    masks = attention.Masks(steps, is_causal_argument)
    for node in module.graph.find_nodes(op="call_function", target=CHECKPOINT):
        inner = getattr(module, node.args[0].target)
        given = dict(zip(inner.graph.find_nodes(op="placeholder"), node.args[1:], strict=True))
        yield from prepared(inner, steps.autocast[node], devices, partial(_is_causal, masks, given))
    for node in module.graph.find_nodes(op="call_function", target=FUNCTION):
        yield from prepared(getattr(module, node.args[0].target), steps.autocast[node], devices)
    steps = _after(steps, partial(attention.simplify, masks=masks), contractions.to_matmuls)
    yield module, _after(steps, matmuls.expose_casts, layout.use_channels_last, matmuls.expose_biases)


def _is_causal(masks: attention.Masks, given: Mapping[Node, Any], placeholder: Node) -> bool:
    return masks.is_causal(given[placeholder])


def _drop_dead_steps(steps: Steps) -> bool:
    """A formula would have parameters for them that its result does not read."""
    editing.erase_unused(steps.graph, steps.calls.keys() - steps.barriers)
    return len(steps.graph.nodes) < len(steps.position)


def _after(steps: Steps, *changes: Callable[[Steps], Any]) -> Steps:
    """Each change returns whether it has done anything."""
    for change in changes:
        if change(steps):
            steps = steps.again()
    return steps
