"""Takes a graph through AOTAutograd, and then both its passes through the changes in this folder."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node

from ...errors import GemsgenError, warn
from .. import editing, examples, record
from . import (
    addends,
    checkpoints,
    dry_run,
    gradients,
    in_place,
    matmuls,
    recomputation,
    repeats,
    running,
    shared_launches,
    strides,
    unused,
)
from .cuda_graphs import CudaGraphs
from .running import Boxed


class Settings(NamedTuple):
    uses_cuda_graphs: bool
    devices: Container[str] = ()  # the device types on which the graph is changed
    fuse: Callable[[Graph, Container[Node]], None] | None = None  # replaces regions of the given nodes by ops
    is_linear: bool = False  # each step's backward pass is known to give zeros for a gradient of zeros
    share_of_step: float = 1.0  # as in `Options`
    builds_ops: bool = False  # the graph may get ops that no package of the user's has
    # Nothing is going to run, so the backward pass is made at once, and no kernel is compiled.
    is_scan: bool = False


def compiled(module: GraphModule, inputs: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    passes = _Passes(settings)
    function = aot_autograd(
        partition_fn=passes.partition,
        fw_compiler=passes.forward,
        bw_compiler=passes.backward,
        inference_compiler=passes.inference,
        keep_inference_input_mutations=True,
    )(module, inputs)
    if settings.is_scan:
        passes.scan_backward()

    def run(*inputs: Any) -> Any:
        results = function(*inputs)
        passes.adjust(results)
        return results

    return run if passes.facts is not None else function


class _Passes:
    """The functions that AOTAutograd calls for one graph."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cuda_graphs = CudaGraphs() if settings.uses_cuda_graphs else None
        self._takes_none = False  # whether the backward pass can do without the gradients of unused results
        self._result_count: int | None = None  # of the forward pass's outputs, if the others are saved
        self._backward_module: GraphModule | None = None
        self.facts: Any = None  # AOTAutograd's, about a graph that has a backward pass

    def partition(self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **more: Any) -> Any:
        recomputation.take_results_of_ops(joint.graph)
        shared_launches.share_keys(joint.graph)
        self._compile_kernels(joint.graph)  # as early as can be, since the rest takes seconds
        joint.graph = graph = repeats.merged(joint.graph)
        in_place.spare_running_statistics(graph)
        running.shorten_views(graph)
        recomputation.choose(graph, self._settings.share_of_step)
        weights = more.get("static_lifetime_input_indices") or ()
        gradients.lay_out_as_parameters(graph, num_fwd_outputs, weights, self._settings.devices)
        checkpoints.mark_results(graph)
        with config.patch(cse=False):  # that has been done, and would now merge the recomputations too
            halves = min_cut_rematerialization_partition(
                joint, inputs, num_fwd_outputs=num_fwd_outputs, **more
            )
        for each in halves:
            checkpoints.remove_marks(each)
        in_place.save_old_values(halves[0], num_fwd_outputs)
        self._takes_none, self._result_count = unused.can_leave_out(halves[1].graph), num_fwd_outputs
        self._backward_module = halves[1] if self._settings.is_scan else None
        return halves

    def inference(self, module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        shared_launches.share_keys(module.graph)
        module.graph = repeats.merged(module.graph)
        recomputation.take_results_of_ops(module.graph)
        recomputation.choose(module.graph, self._settings.share_of_step)
        self._compile_kernels(module.graph)
        return self._forward(module, is_inference=True)

    def forward(self, module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        self.facts = TracingContext.get().fw_metadata
        self.facts.bw_donated_idxs = []  # no saved tensor is overwritten here, so `retain_graph` can work
        return self._forward(module, is_inference=False)

    def backward(self, module: GraphModule, inputs: Sequence[Any]) -> Boxed:
        """Compiles a version for each set of absent gradients that it meets."""
        versions: dict[tuple[int, ...], Boxed] = {}
        positions = unused.positions_of_gradients(module.graph)

        def run(inputs: list[Any]) -> Any:
            absent = tuple([position for position in positions if inputs[position] is None])
            if absent not in versions:
                try:
                    versions[absent] = self._backward(module, absent, self._settings)
                except (GemsgenError, Warning):
                    raise
                except Exception as error:  # whatever the graph holds, the model has to run
                    versions[absent] = self._backward(module, absent, Settings(False))
                    warn(record.note(f"gemsgen left a backward pass as it is, because of {error!r}"))
            for position in reversed(absent):
                del inputs[position]
            return versions[absent](inputs)

        return running.boxed(run)

    def scan_backward(self) -> None:
        """Compiles the likely version, in which a scalar result is the loss, and is used alone."""
        if module := self._backward_module:
            shapes = [examples.of(each).shape for each in gradients.incoming(module.graph)]
            pairs = zip(unused.positions_of_gradients(module.graph), shapes, strict=True)
            is_partial = self._takes_none and not all(shapes)
            self._backward(
                module, [position for position, shape in pairs if shape and is_partial], self._settings
            )

    def adjust(self, results: Sequence[Any]) -> None:
        """Finds the call's node in autograd's graph, and sets how that node takes its gradients."""
        for result in results:
            node: Any = getattr(result, "grad_fn", None)
            function: Any = getattr(node, "_forward_cls", None)
            if getattr(function, "metadata", None) is self.facts:
                node.set_materialize_grads(not self._takes_none or bool(function.maybe_subclass_metadata))
                node.register_prehook(_refusing_second_derivatives)
                return

    def _compile_kernels(self, graph: Graph) -> None:
        if not self._settings.is_scan:
            dry_run.compile_kernels(graph)

    def _forward(self, module: GraphModule, is_inference: bool) -> Boxed:
        graph = editing.copy_of(module.graph)
        running.shorten_views(graph)
        run = self._finished(module, graph, self._result_count)
        return self._cuda_graphs.forward(module, graph, run, is_inference) if self._cuda_graphs else run

    def _backward(self, module: GraphModule, absent: Sequence[int], settings: Settings) -> Boxed:
        graph = editing.copy_of(module.graph)
        unused.leave_out(graph, absent, settings.is_linear)
        shared_launches.share_blanks(graph)
        running.shorten_views(graph)
        matmuls.absorb_casts_and_sums(graph, gradients.among(graph), settings.devices)
        if settings.fuse:
            settings.fuse(graph, gradients.among(graph))
            addends.absorb_sums(graph)
        gradients.keep_apart(graph)
        run = self._finished(module, graph, 0)
        return self._cuda_graphs.backward(module, graph, run) if self._cuda_graphs else run

    def _finished(self, module: GraphModule, graph: Graph, result_count: int | None) -> Boxed:
        shared_launches.share_casts(graph, self._settings.devices)
        in_place.reuse_memory(graph)
        shared_launches.share_counts(graph)
        shared_launches.share_updates(graph)
        strides.keep_traced(graph, result_count)
        if self._settings.builds_ops:
            shared_launches.share_cache_writes(graph, self._settings.devices)
        return running.function_of(module, graph)


def _refusing_second_derivatives(grads: Sequence[torch.Tensor | None]) -> Any:
    """Unless one of its inputs requires a gradient, torch 2.11 takes a backward pass for a constant."""
    if not torch.is_grad_enabled():
        return None
    return tuple(
        each if each is None or each.requires_grad else each.detach().requires_grad_() for each in grads
    )
