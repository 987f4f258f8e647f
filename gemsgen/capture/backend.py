"""Compiles a graph that Dynamo has traced, for `torch.compile(model, backend="gemsgen")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.exc import TorchDynamoException
from torch._functorch import config
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule

from ..errors import GemsgenError, warn
from . import checking, editing, effects, examples, record
from .after_autograd import pipeline
from .before_autograd import matmuls, padding, resampling
from .before_autograd.preparation import prepared
from .fusing import Fuser
from .options import Options

# Without Inductor, the first builds the whole matrix of scores, the scans run step by step, and the last
# copies each tensor that its kernel writes to. On a CPU only the first is worth needing a C++ compiler for.
_FOR_INDUCTOR = ("flex_attention", "associative_scan", "scan", "triton_kernel_wrapper_mutation")


# A model calls `backward` outside autocast. AOTAutograd would trace that pass inside, and so take the
# gradients of a block that has turned autocast off in halves.
@config.patch(backward_pass_autocast="off")
def compile_graph(module: GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    restore = restorer(module)
    try:
        with record.undone_by_errors():
            return _compiled(module, inputs, options)
    except (TorchDynamoException, GemsgenError, Warning):  # Dynamo raises some only in order to trace again
        raise
    except Exception as error:  # whatever the graph holds, the model has to run
        restore()
        compiled = pipeline.compiled(module, inputs, pipeline.Settings(options.uses_cuda_graphs))
        warn(record.note(f"gemsgen left a graph as it is, because of {error!r}"))
        return compiled


def restorer(module: GraphModule) -> Callable[[], None]:
    """Returns a function that gives the module, and those in it, the graphs that they have now."""
    originals = {each: editing.copy_of(each.graph) for each in _modules_in(module)}

    def restore() -> None:
        for each, graph in originals.items():
            each.graph = graph

    return restore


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
    settings = pipeline.Settings(
        options.uses_cuda_graphs,
        fuser.devices,
        fuser.fuse_gradients,
        is_linear,
        options.share_of_step,
        builds_ops=options.package is None and not options.is_scan,
    )
    if options.is_scan:
        return (
            module.forward
            if for_inductor
            else pipeline.compiled(module, inputs, settings._replace(is_scan=True))
        )
    if for_inductor:
        from torch._inductor.compile_fx import compile_fx

        record.note(f"A graph went on to Inductor with its regions replaced, because it has {for_inductor}.")
        compiled: Any = compile_fx(module, inputs, config_patches=options.inductor_settings)
    else:
        compiled = pipeline.compiled(module, inputs, settings)
    return checking.before_first_call(module, graphs[module], compiled) if options.check else compiled


def _step_for_inductor(module: GraphModule, inputs: Sequence[Any]) -> str | None:
    """The name of a step that only Inductor runs well, if there is one."""
    names = _FOR_INDUCTOR if any(each.is_cuda for each in examples.tensors_in(inputs)) else _FOR_INDUCTOR[:1]
    targets = (node.target for each in _modules_in(module) for node in each.graph.nodes)
    return next((t.name() for t in targets if isinstance(t, HigherOrderOperator) and t.name() in names), None)


def _modules_in(module: GraphModule) -> list[GraphModule]:
    return [each for each in module.modules() if isinstance(each, GraphModule)]
