"""`torch.compile(model, backend="gemsgen")` and `gemsgen.scan`. Dynamo does the tracing for both."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.fx import GraphModule

from ..errors import GemsgenError, Origin, unknown, warn
from ..live import cache, portable
from ..package import manifest
from ..spec.formula import parse_formula
from . import identity, padding, rehearsal, trial
from .findings import Findings, has_subgraphs, partitions_of
from .partition import Partition
from .rewriting import Replacement, rewrite


class _Op(NamedTuple):
    function: Callable[..., Any]
    order: tuple[int, ...]  # as in `Spelling`


_built: dict[str, _Op] = {}  # the ops of all graphs so far, by the keys of their formulas
_lock = threading.Lock()


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    _fuse(module, options)
    # Checkpointing and Dynamo's other higher-order ops have their meaning only under AOTAutograd.
    return aot_eager(module, list(inputs)) if has_subgraphs(module) else module.forward


def _fuse(module: GraphModule, options: Mapping[str, Any]) -> None:
    for key in options.keys() - {"package"}:
        raise GemsgenError(unknown("option", key, ["package"]))
    given = _ops_in(options["package"]) if "package" in options else None
    try:
        partitions = list(partitions_of(module))
        findings = Findings()
        for _, partition in partitions:
            findings.add(partition)
        ops = _build(findings) if given is None else given
        replacements = {graph: _replacements(partition, ops) for graph, partition in partitions}
        rehearsal.compile_kernels([each for own in replacements.values() for each in own])
    except Exception as error:  # whatever the graph holds, the model has to run
        warn(f"gemsgen left a graph as it is, because of {error!r}")
        return
    if lacking := [each for each in findings.regions if each.spelling.key not in ops]:
        listed = "".join(f"\n    {each.name} at {each.place}, {each.count} times" for each in lacking)
        warn(f"the package has no op for these regions, which stay in eager; see `gemsgen scan`{listed}")
    for graph, own in replacements.items():
        rewrite(graph, own)
        padding.pad_odd_products(graph)


def _replacements(partition: Partition, ops: Mapping[str, _Op]) -> list[Replacement]:
    return [
        Replacement(region, op.function, trial.arranged(spelling, op.order))
        for region, spelling in partition.fusions
        if (op := ops.get(spelling.key))
    ]


def _build(findings: Findings) -> Mapping[str, _Op]:
    """Builds one package of the formulas that no earlier graph had. It has no sizes, so it suits any."""
    with _lock:
        if new := [each for each in findings.regions if each.spelling.key not in _built]:
            tables = {
                each.name: {"signature": each.spelling.signature, "formula": each.spelling.formula}
                for each in sorted(new, key=lambda each: each.name)
            }
            ops = cache.compiled(portable.texts_of(tables))
            _built.update({e.spelling.key: _Op(getattr(ops, e.name), e.spelling.order) for e in new})
    return _built


def _ops_in(package: Any) -> dict[str, _Op]:
    """The ops of a generated package that could stand for a region, by the keys of their formulas."""
    ops = getattr(package, "ops", package)
    if not isinstance(ops, ModuleType) or not (file := getattr(ops, "__file__", None)):
        raise GemsgenError(
            f"the option 'package' takes a generated package that is imported, not {package!r}"
        )
    return {
        key: _Op(_by_position(ops, op), order) for key, (op, order) in formulas_in(Path(file).parent).items()
    }


def formulas_in(package: Path) -> dict[str, tuple[manifest.Entry, tuple[int, ...]]]:
    found = {}
    for name, op in manifest.read(package).ops.items():
        formula = parse_formula(op.formula, Origin(manifest.FILE, "", name))
        key, order = identity.of(formula.body, formula.result, op.parameters)
        if len(order) == len(op.parameters) and not (op.mutates or op.promotion):
            found[key] = op, order
    return found


def _by_position(ops: ModuleType, op: manifest.Entry) -> Callable[..., Any]:
    """The op's function, which is imported only if it is called, with its keyword-only parameters in line."""
    count = sum(not each.keyword_only for each in op.parameters)
    names = [each.name for each in op.parameters[count:]]

    def call(*arguments: Any) -> Any:
        return getattr(ops, op.name)(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))

    call.__name__ = op.name
    return call


def scan(model: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Findings:
    findings = Findings()

    def record(module: GraphModule, _: Any) -> Callable[..., Any]:
        partitions = [partition for _, partition in partitions_of(module)]

        def run(*inputs: Any) -> Any:  # a graph runs once for each layer, if the loop over those is not in it
            for partition in partitions:
                findings.add(partition)
            return module.forward(*inputs)

        return run

    # Dynamo keeps a function's graphs for each backend, and counts them all towards this limit.
    with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
        torch.compile(model, backend=record, dynamic=False)(*args, **keywords)
    return findings
