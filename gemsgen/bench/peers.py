"""The implementations that are timed side by side."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ..validate.eager_formula import widen
from ..validate.oracle import Oracle
from .cases import LAYERS, LOSSES, SURVEY, TRAINING, Case

NAMES = ("eager", "compile", "compile, dynamic", "FlagGems", "gemsgen")
_FLAG_GEMS_NAMES = {"div": "div_mode", "swiglu": "silu_and_mul", "where": "where_self"}
Ready = Callable[[], Any]  # an implementation, bound to its arguments


def implementations(case: Case, ops: ModuleType, oracle: Oracle, named: dict[str, Any]) -> dict[str, Ready]:
    op, arguments = oracle.op, list(named.values())
    positional = [named[p.name] for p in op.parameters if p.name in named and not p.keyword_only]
    keywords = {p.name: named[p.name] for p in op.parameters if p.name in named and p.keyword_only}
    ours: dict[str, Ready] = {"gemsgen": partial(getattr(ops, op.name), *positional, **keywords)}
    if op.answers:  # torch.compile cannot trace an op that ends in item()
        return {"eager": partial(oracle.in_eager, named)} | ours
    eager, inputs = (case.eager, arguments) if case.eager else _traced(oracle, named)
    found: dict[str, Ready] = {"eager": partial(eager, *inputs)}
    if case.group == SURVEY:
        return found | ours
    torch.compiler.reset()  # or a later shape would be compiled as dynamic
    found["compile"] = partial(torch.compile(lambda *values: eager(*values), dynamic=False), *inputs)
    if case.group == TRAINING:
        found["compile, dynamic"] = partial(
            torch.compile(lambda *values: eager(*values), dynamic=True), *inputs
        )
    # A user's op may share its name with one of FlagGems' and mean something else; the check shows it.
    recorded = any(torch.is_tensor(value) and value.requires_grad for value in arguments)
    if not recorded and case.group not in (LAYERS, LOSSES):
        if theirs := _flag_gems_function(op.name, arguments):
            found["FlagGems"] = partial(theirs, *positional, **keywords)
    return found | ours


def as_eager_takes(oracle: Oracle, named: dict[str, Any]) -> dict[str, Any]:
    """The arguments, in float32 if eager has no kernel for their half type."""
    try:
        oracle.expected(named)
    except RuntimeError as error:
        if "not implemented for" in str(error):
            return {name: widen(value, torch.float32) for name, value in named.items()}
    return named


def versions() -> dict[str, str]:
    found = {"GPU": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    found["triton"] = importlib.import_module("triton").__version__
    if gems := _flag_gems():
        found["FlagGems"] = getattr(gems, "__version__", "of an unknown version")
    return found


def _traced(oracle: Oracle, named: dict[str, Any]) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    """The reference as a plain graph of torch ops over the tensors, which torch.compile can take."""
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

    graph = make_fx(run)(*copies.values())
    graph.graph.eliminate_dead_code(has_effect)
    graph.recompile()
    return graph.forward, list(tensors.values())


def _flag_gems_function(name: str, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    if name == "pow":
        name = "pow_tensor_tensor" if torch.is_tensor(arguments[1]) else "pow_tensor_scalar"
    return getattr(_flag_gems(), _FLAG_GEMS_NAMES.get(name, name), None)


@cache
def _flag_gems() -> ModuleType | None:
    try:
        return importlib.import_module("flag_gems")
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "flag_gems"):
            warnings.warn(f"FlagGems is installed but fails to import: {error!r}", stacklevel=1)
        return None
