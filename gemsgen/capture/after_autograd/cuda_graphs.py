"""Runs the passes of one graph on torch's CUDA graph trees, or says why they cannot be captured."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node

from ...errors import warn
from .. import examples, naming, record
from . import gradients
from .running import Boxed, boxed


class CudaGraphs:
    """Each method takes AOTAutograd's own `module`, the `graph` made from it, and that graph's `run`."""

    def __init__(self) -> None:
        self._gpu: int | None = None  # on which the forward pass is captured, if it is

    def forward(self, module: GraphModule, graph: Graph, run: Boxed, is_inference: bool) -> Boxed:
        # Parameters and buffers stay where they are. Any other input is copied to where the CUDA graph reads
        # it.
        static = TracingContext.get().fw_metadata.static_input_indices  # type: ignore[union-attr]
        if self._is_refused("A graph", module, static):
            return run
        self._gpu = _devices(module.graph).popitem()[0].index
        return self._captured(module, graph, run, static, is_backward=False, is_inference=is_inference)

    def backward(self, module: GraphModule, graph: Graph, run: Boxed) -> Boxed:
        from torch._inductor.cudagraph_trees import get_manager

        if self._gpu is None:
            return run
        # What the forward pass has saved lies in the pool of the CUDA graphs.
        incoming, arguments = gradients.incoming(graph), graph.find_nodes(op="placeholder")
        static = [
            i for i, node in enumerate(arguments) if node not in incoming and examples.has_tensors(node)
        ]
        if not self._is_refused("A backward pass", module, static):
            return self._captured(module, graph, run, static, is_backward=True, is_inference=False)

        def run_beside_the_trees(inputs: list[Any]) -> Any:
            """The trees start a new step only once they have seen the backward pass of the last step."""
            get_manager(self._gpu).set_to_running_backward()  # type: ignore[arg-type, union-attr]
            return run(inputs)

        return boxed(run_beside_the_trees)

    def _is_refused(self, subject: str, module: GraphModule, static: Collection[int]) -> bool:
        if reason := _obstacle(module, static):
            record.note(message := f"{subject} runs without CUDA graphs, because {reason}.")
            if any(device.type == "cuda" for device in _devices(module.graph)):
                warn(message)
        return bool(reason)

    def _captured(
        self, module: GraphModule, graph: Graph, run: Boxed, static: Collection[int], **kind: bool
    ) -> Boxed:
        from torch._inductor.cudagraph_trees import cudagraphify_impl
        from torch._inductor.cudagraph_utils import get_placeholder_info

        arguments, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
        changed = {each.name for each in _changed_inputs(module.graph)}
        constants = (getattr(module, node.target) for node in graph.find_nodes(op="get_attr"))
        return boxed(
            cudagraphify_impl(
                lambda inputs: list(run(inputs)),
                [examples.seen(examples.of(node)) for node in arguments],  # of which only the ints matter
                tuple(static),
                device_index=self._gpu,
                stack_traces=[getattr(each, "stack_trace", None) for each in results],  # type: ignore[union-attr]
                constants=tuple(filter(torch.is_tensor, constants)),
                placeholders=tuple(get_placeholder_info(graph)),
                mutated_input_idxs=tuple(i for i, node in enumerate(arguments) if node.name in changed),
                **kind,
            )
        )


def reset() -> None:
    """Frees the CUDA graphs and their memory."""
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def _obstacle(module: GraphModule, static: Collection[int]) -> str | None:
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    graph, devices = module.graph, _devices(module.graph)
    if not any(device.type == "cuda" for device in devices):
        return "its tensors are not on a GPU"
    for device, node in devices.items():
        if device.type != "cuda" or len(devices) > 1 and all(each.type == "cuda" for each in devices):
            return f"it has a tensor on {device} too: {_described(node)}"
    # A condition or a loop reads its test on the host.
    branches = (
        user
        for node in graph.find_nodes(op="get_attr")
        for user in node.users
        if not examples.has_tensors(node)
    )
    if waiting := get_first_incompatible_cudagraph_node(module) or next(branches, None):
        return f"{_described(waiting)} has to wait for the GPU, or cannot be captured"
    arguments = graph.find_nodes(op="placeholder")
    for node in _changed_inputs(graph):
        if arguments.index(node) not in static:
            return (
                f"it changes an input in place that is no parameter or buffer: {_described(node)}."
                " If that input is the same tensor in each call, pass it to torch._dynamo.mark_static_address"
            )
    return None


def _devices(graph: Graph) -> dict[torch.device, Node]:
    """The first node on each device."""
    found: dict[torch.device, Node] = {}
    for node in graph.nodes:
        if torch.is_tensor(value := examples.of(node)) and not value.is_meta:
            found.setdefault(value.device, node)
    return found


def _changed_inputs(graph: Graph) -> list[Node]:
    """The placeholders that a graph of AOTAutograd's writes to. Such a graph writes to nothing else."""
    writes = (
        node for node in graph.nodes if getattr(getattr(node.target, "_schema", None), "is_mutable", False)
    )
    return [each for node in writes for each in node.all_input_nodes[:1] if each.op == "placeholder"]


def _described(node: Node) -> str:
    place = next(filter(str, map(naming.place, (node, *node.users))), None)
    return f"{node.name} at {place}" if place else node.name
