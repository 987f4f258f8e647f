"""`torch.compile(model, backend="gemsgen")` and `gemsgen.scan`. Dynamo does the tracing for both."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException
from torch._ops import HigherOrderOperator
from torch.fx import Graph, GraphModule, Node

from ..errors import GemsgenError, warn
from ..runtime.lang import HAVE_TRITON
from ..runtime.planning.plan import backend as kernel_backend
from . import checking, editing, effects, examples, region_ops, trial
from .after_autograd import pipeline
from .before_autograd import eager_meaning, matmuls, padding
from .before_autograd.preparation import prepared
from .findings import Findings, base_name
from .options import Options
from .partition import Fusion, Partition
from .region_ops import RegionOp
from .rewriting import Replacement, rewrite
from .steps import Steps

# Without Inductor, the first builds the whole matrix of scores, the scans run step by step, and the last
# copies each tensor that its kernel writes to. On a CPU only the first is worth needing a C++ compiler for.
_FOR_INDUCTOR = ("flex_attention", "associative_scan", "scan", "triton_kernel_wrapper_mutation")
_findings = Findings()  # of all the graphs of this process
_lock = threading.RLock()  # for those and for the ops, as autograd's threads compile the backward passes


def compile_graph(module: GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    fuser = _Fuser(options)
    originals, findings = {each: editing.copy_of(each.graph) for each in _modules_in(module)}, report()
    try:
        return _compiled(module, inputs, fuser)
    except Exception as error:
        vars(_findings).update(vars(findings))
        if isinstance(error, TorchDynamoException | GemsgenError | Warning):  # Dynamo may want to trace again
            raise
        for each, graph in originals.items():  # whatever the graph holds, the model has to run
            each.graph = graph
        compiled = pipeline.compiled(module, inputs, pipeline.Settings(_note, options.uses_cuda_graphs))
        warn(_note(f"gemsgen left a graph as it is, because of {error!r}"))
        return compiled


def report() -> Findings:
    with _lock:
        return copy.deepcopy(_findings)


def _compiled(module: GraphModule, inputs: Sequence[Any], fuser: _Fuser) -> Callable[..., Any]:
    options, devices = fuser.options, _kernel_devices()
    graphs = dict(prepared(module, effects.current_autocast(), devices))
    unusual = _step_for_inductor(module, inputs)
    is_linear = not any(steps.has_own_gradients() for steps in graphs.values())
    fuser.fuse(list(graphs.values()), outermost=None if unusual else graphs[module])
    for each, steps in graphs.items():
        matmuls.restore_biases(each.graph.nodes)
        padding.pad_odd_products(each.graph)
        if not unusual:
            eager_meaning.keep_resampling_kernels(steps)
        each.recompile()
    if unusual:
        _note(f"A graph went on to Inductor with its regions replaced, because it has {unusual}.")
        from torch._inductor.compile_fx import compile_fx

        compiled: Any = compile_fx(module, inputs, config_patches=options.inductor_settings)
    else:
        settings = pipeline.Settings(
            _note, options.uses_cuda_graphs, devices, fuser.fuse_gradients, is_linear
        )
        compiled = pipeline.compiled(module, inputs, settings)
    return checking.before_first_call(module, graphs[module], compiled) if options.check else compiled


class _Fuser:
    """Replaces regions by ops, as the options ask."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._given = None if options.package is None else region_ops.of_package(options.package)

    def fuse(self, graphs: Sequence[Steps], outermost: Steps | None) -> None:
        """Fuses the steps that the model's source has. The ops of all the graphs are one package.

        The `outermost` of them is given if `after_autograd` follows, which can choose what to save.
        """
        with _lock:
            partitions = [Partition(steps, self._given) for steps in graphs]
            if lacking := {name for each in partitions for name in self._leave_out(each)}:
                listed = "".join(f"\n    {name}" for name in sorted(lacking))
                warn(
                    "the package has no op for these regions, which stay in eager;"
                    f" see `gemsgen scan`{listed}"
                )
            self._replace(partitions, outermost)
            for each in partitions:
                _findings.add(each)

    def fuse_gradients(self, graph: Graph, gradients: Container[Node]) -> None:
        """Fuses the sums and the casts among those nodes of a backward pass."""
        steps = Steps(graph, {}, _kernel_devices())
        steps.computing = [node for node in steps.computing if node in gradients]
        with _lock:
            self._leave_out(partition := Partition(steps))
            self._replace([partition], None)
            _findings.add_regions(partition)

    def _leave_out(self, partition: Partition) -> list[str]:
        """Drops the regions that are excluded, and those that the package lacks, which it returns."""
        lacking = []
        for fusion in partition.fusions:
            found, op = _findings.named(fusion), (self._given or {}).get(fusion.spelling.key)
            names = {found.name, base_name(fusion), op and op.function.__name__}
            if excluded := names.intersection(self.options.exclude):
                partition.leave_out(fusion, f"its region {excluded.pop()} is excluded")
            elif self._given is not None and op is None:
                partition.leave_out(fusion, f"the package has no op for its region {found.name}")
                lacking.append(f"{found.name} at {found.place}")
            elif self.options.check and fusion.region.draws:
                _note(f"{found.name} was not checked, because it draws other random numbers than eager.")
        return lacking

    def _replace(self, partitions: Sequence[Partition], outermost: Steps | None) -> None:
        fusions = [fusion for each in partitions for fusion in each.fusions]
        # A function under checkpointing is computed again as a whole anyway.
        tails = {f.region: e.tails(f.region) for e in partitions if e.steps is outermost for f in e.fusions}
        ops: Mapping[str, RegionOp] | None = self._given
        if ops is None:
            ops = region_ops.built([*(tail for own in tails.values() for tail in own), *fusions], _findings)

        def replacement(fusion: Fusion) -> Replacement:
            op = ops[fusion.spelling.key]
            return Replacement(fusion.region, op.function, trial.arranged(fusion.spelling, op.order))

        def with_choices(fusion: Fusion) -> Replacement:
            region = fusion.region
            return replacement(fusion)._replace(
                tails=[replacement(each) for each in tails.get(region, ()) if each.spelling.key in ops],
                is_forward_only=region.has_free_gradient
                and any(map(examples.needs_gradient, region.outputs)),
            )

        for each in partitions:
            replacements = list(map(with_choices if outermost else replacement, each.fusions))
            rewrite(each.steps, replacements, self.options.check)


def _kernel_devices() -> tuple[str, ...]:
    """The types of device on which an op runs kernels. Anywhere else an op is slower than the steps."""
    return () if not HAVE_TRITON else ("cpu",) if kernel_backend() == "interpreter" else ("cuda",)


def _step_for_inductor(module: GraphModule, inputs: Sequence[Any]) -> str | None:
    """The name of a step that only Inductor runs well, if there is one."""
    names = _FOR_INDUCTOR if any(each.is_cuda for each in examples.tensors_in(inputs)) else _FOR_INDUCTOR[:1]
    targets = (node.target for each in _modules_in(module) for node in each.graph.nodes)
    return next((t.name() for t in targets if isinstance(t, HigherOrderOperator) and t.name() in names), None)


def _modules_in(module: GraphModule) -> list[GraphModule]:
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def _note(text: str) -> str:
    with _lock:
        _findings.notes[text] += 1
    return text


def scan(model: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Findings:
    findings = Findings()

    def record(module: GraphModule, _: Any) -> Callable[..., Any]:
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
        torch.compile(model, backend=record, dynamic=False)(*args, **keywords)
    return findings
