"""`torch.compile(model, backend="gemsgen")` and `gemsgen.scan`. Dynamo does the tracing for both."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule

from ..errors import GemsgenError, warn
from . import checking, editing, effects, examples, record
from .after_autograd import pipeline
from .before_autograd import matmuls, padding, resampling
from .before_autograd.preparation import prepared
from .findings import Findings
from .fusing import Fuser
from .options import Options
from .partition import Partition

# Without Inductor, the first builds the whole matrix of scores, the scans run step by step, and the last
# copies each tensor that its kernel writes to. On a CPU only the first is worth needing a C++ compiler for.
_FOR_INDUCTOR = ("flex_attention", "associative_scan", "scan", "triton_kernel_wrapper_mutation")


def compile_graph(module: GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    originals = {each: editing.copy_of(each.graph) for each in _modules_in(module)}
    try:
        with record.undone_by_errors():
            return _compiled(module, inputs, options)
    except (TorchDynamoException, GemsgenError, Warning):  # Dynamo raises some only in order to trace again
        raise
    except Exception as error:  # whatever the graph holds, the model has to run
        for each, graph in originals.items():
            each.graph = graph
        compiled = pipeline.compiled(module, inputs, pipeline.Settings(options.uses_cuda_graphs))
        warn(record.note(f"gemsgen left a graph as it is, because of {error!r}"))
        return compiled


def _compiled(module: GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    fuser = Fuser(options)
    graphs = dict(prepared(module, effects.current_autocast(), fuser.devices))
    for_inductor = _step_for_inductor(module, inputs)
    is_linear = not any(steps.has_own_gradients() for steps in graphs.values())
    fuser.fuse(list(graphs.values()), outermost=None if for_inductor else graphs[module])
    for each, steps in graphs.items():
        matmuls.restore_biases(each.graph.nodes)
        padding.pad_odd_products(each.graph)
        if not for_inductor:
            resampling.keep_kernels(steps)
        each.recompile()
    if for_inductor:
        from torch._inductor.compile_fx import compile_fx

        record.note(f"A graph went on to Inductor with its regions replaced, because it has {for_inductor}.")
        compiled: Any = compile_fx(module, inputs, config_patches=options.inductor_settings)
    else:
        settings = pipeline.Settings(
            options.uses_cuda_graphs, fuser.devices, fuser.fuse_gradients, is_linear, options.share_of_step
        )
        compiled = pipeline.compiled(module, inputs, settings)
    return checking.before_first_call(module, graphs[module], compiled) if options.check else compiled


def _step_for_inductor(module: GraphModule, inputs: Sequence[Any]) -> str | None:
    """The name of a step that only Inductor runs well, if there is one."""
    names = _FOR_INDUCTOR if any(each.is_cuda for each in examples.tensors_in(inputs)) else _FOR_INDUCTOR[:1]
    targets = (node.target for each in _modules_in(module) for node in each.graph.nodes)
    return next((t.name() for t in targets if isinstance(t, HigherOrderOperator) and t.name() in names), None)


def _modules_in(module: GraphModule) -> list[GraphModule]:
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def scan(model: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Findings:
    findings = Findings()

    def recording(module: GraphModule, _: Any) -> Callable[..., Any]:
        graphs = dict(prepared(module, effects.current_autocast(), (*effects.DEVICE_TYPES, "meta")))
        partitions = list(map(Partition, graphs.values()))
        for each in graphs:
            each.recompile()

        def run(*inputs: Any) -> Any:  # a graph runs once for each layer, if the loop over those is not in it
            for partition in partitions:
                findings.add(partition)
            return module.forward(*inputs)

        return run

    # Dynamo keeps a function's graphs for each backend, and counts them all towards this limit.
    with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
        torch.compile(model, backend=recording, dynamic=False)(*args, **keywords)
    return findings
