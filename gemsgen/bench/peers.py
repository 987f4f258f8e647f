"""The implementations that are timed side by side."""

from __future__ import annotations

import importlib
import importlib.metadata
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ..package.manifest import Entry
from ..validate.oracle import Oracle
from ..validate.twins import widen
from . import liger
from .cases import INDEXED, LAYERS, LOSSES, ROWS, SURVEY, TRAINING, UNTUNED, WIDTHS, Case
from .steps import Step

NAMES = ("eager", "compile", "compile, dynamic", "FlagGems", "Liger", "gemsgen")
_FLAG_GEMS_NAMES = {"div": "div_mode", "swiglu": "silu_and_mul", "where": "where_self"}


def our_call(ops: ModuleType, op: Entry, named: dict[str, Any]) -> Step:
    return _bound(getattr(ops, op.name), op, named)


def implementations(case: Case, ops: ModuleType, oracle: Oracle, named: dict[str, Any]) -> dict[str, Step]:
    """Returns each implementation's forward call, bound to its arguments."""
    op, arguments = oracle.op, list(named.values())
    ours = {"gemsgen": our_call(ops, op, named)}
    if case.group == WIDTHS:
        return _from_liger(op.name, arguments) | ours
    traced = (case.eager, arguments) if case.eager else _traced(oracle, named)
    if traced is None:
        return {"eager": partial(oracle.in_eager, named)} | ours
    eager, inputs = traced
    found: dict[str, Step] = {"eager": partial(eager, *inputs)}
    if case.group == SURVEY:
        return found | ours
    torch.compiler.reset()  # or a later shape would be compiled as dynamic
    found["compile"] = partial(torch.compile(lambda *values: eager(*values), dynamic=False), *inputs)
    if case.group == ROWS:
        return found | _from_liger(op.name, arguments) | ours
    if case.group == TRAINING:
        found["compile, dynamic"] = partial(
            torch.compile(lambda *values: eager(*values), dynamic=True), *inputs
        )
    # A user's op may share its name with one of FlagGems' and mean something else; the check shows it.
    recorded = any(torch.is_tensor(value) and value.requires_grad for value in arguments)
    if not recorded and case.group not in (INDEXED, LAYERS, LOSSES, UNTUNED):
        if theirs := _flag_gems_function(op.name, arguments):
            found["FlagGems"] = _bound(theirs, op, named)
    return found | ours


def as_eager_takes(oracle: Oracle, named: dict[str, Any]) -> dict[str, Any]:
    """The arguments, in float32 if eager has no kernel for their half type."""
    try:
        oracle.expected(named)
    except RuntimeError as error:
        if "not implemented for" in str(error):
            return {name: widen(value, torch.float32) for name, value in named.items()}
    return named


def versions(tried: Collection[str]) -> dict[str, str]:
    """Names the GPU, and the versions of torch, Triton and the optional peers that were tried."""
    found = {"GPU": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    found["triton"] = importlib.import_module("triton").__version__
    if "FlagGems" in tried and (gems := optional("flag_gems", "FlagGems")):
        found["FlagGems"] = getattr(gems, "__version__", "of an unknown version")
    if "Liger" in tried:
        installed = (each.version for each in importlib.metadata.distributions(name="liger_kernel"))
        found["Liger"] = next(installed, "of an unknown version")
    return found


def _bound(function: Callable[..., Any], op: Entry, named: dict[str, Any]) -> Step:
    positional = [named[p.name] for p in op.parameters if p.name in named and not p.keyword_only]
    keywords = {p.name: named[p.name] for p in op.parameters if p.name in named and p.keyword_only}
    return partial(function, *positional, **keywords)


def _traced(oracle: Oracle, named: dict[str, Any]) -> tuple[Callable[..., Any], list[Any]] | None:
    """The reference as a plain graph of torch ops over the tensors, which torch.compile can take.

    It is None if the reference reads a tensor's value on the host, as `item()` and some checks of inputs do.
    """
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}

    copies = {
        name: value.detach().clone() if name in oracle.op.mutates else value
        for name, value in tensors.items()
    }
    taken = as_eager_takes(oracle, named)
    widened = {name: value.dtype for name, value in tensors.items() if taken[name] is not value}

    def run(*values: torch.Tensor) -> Any:
        given = {n: v.float() if n in widened else v for n, v in zip(tensors, values, strict=True)}
        results = oracle.in_eager(named | given)[: oracle.op.outputs]
        return [result.to(next(iter(widened.values()))) for result in results] if widened else results

    def has_effect(node: Any) -> bool:
        return node.op != "call_function" or (
            hasattr(node.target, "_schema") and node.target._schema.is_mutable
        )

    try:
        graph = make_fx(run)(*copies.values())
    except RuntimeError as error:
        if "get value out of a tracing tensor" in str(error):
            return None
        raise
    graph.graph.eliminate_dead_code(has_effect)
    graph.recompile()
    return graph.forward, list(tensors.values())


def _flag_gems_function(name: str, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    if name == "pow":
        name = "pow_tensor_tensor" if torch.is_tensor(arguments[1]) else "pow_tensor_scalar"
    return getattr(optional("flag_gems", "FlagGems"), _FLAG_GEMS_NAMES.get(name, name), None)


def _from_liger(name: str, arguments: Sequence[Any]) -> dict[str, Step]:
    if name in liger.CALLS and (module := optional("liger_kernel.transformers.functional", "Liger-Kernel")):
        return {"Liger": liger.CALLS[name](module, *arguments)}
    return {}


@cache
def optional(module: str, title: str) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == module.partition(".")[0]):
            warnings.warn(f"{title} is installed but fails to import: {error!r}", stacklevel=1)
        return None
