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

from ..validate.oracle import Oracle
from .cases import TRAINING, Case

NAMES = ("eager", "compile", "compile, dynamic", "FlagGems", "gemsgen")
Ready = Callable[[], Any]  # an implementation, bound to its arguments


def implementations(
    case: Case, ops: ModuleType, oracle: Oracle, arguments: Sequence[Any]
) -> dict[str, Ready]:
    op = oracle.op
    named = {parameter.name: value for parameter, value in zip(op.parameters, arguments, strict=False)}
    positional = [named[p.name] for p in op.parameters if p.name in named and not p.keyword_only]
    keywords = {p.name: named[p.name] for p in op.parameters if p.name in named and p.keyword_only}
    eager, inputs = (case.eager, arguments) if case.eager else _traced(oracle, named)
    torch.compiler.reset()  # or a later shape would be compiled as dynamic
    found: dict[str, Ready] = {
        "eager": partial(eager, *inputs),
        "compile": partial(torch.compile(lambda *values: eager(*values), dynamic=False), *inputs),
    }
    if case.group == TRAINING:
        found["compile, dynamic"] = partial(
            torch.compile(lambda *values: eager(*values), dynamic=True), *inputs
        )
    # A user's op may share its name with one of FlagGems' and mean something else; the check shows it.
    recorded = any(torch.is_tensor(value) and value.requires_grad for value in arguments)
    if not recorded and (theirs := _flag_gems_function(op.name, arguments)):
        found["FlagGems"] = partial(theirs, *positional, **keywords)
    return found | {"gemsgen": partial(getattr(ops, op.name), *positional, **keywords)}


def versions() -> dict[str, str]:
    found = {"GPU": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    found["triton"] = importlib.import_module("triton").__version__
    if gems := _flag_gems():
        found["FlagGems"] = getattr(gems, "__version__", "of an unknown version")
    return found


def _traced(oracle: Oracle, named: dict[str, Any]) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    """The reference as a plain graph of torch ops over the tensors, which torch.compile can take."""
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}

    def run(*values: torch.Tensor) -> Any:
        return oracle.in_eager(named | dict(zip(tensors, values, strict=True)))

    graph = make_fx(run)(*tensors.values())
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph.forward, list(tensors.values())


def _flag_gems_function(name: str, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    if name == "pow":
        name = "pow_tensor_tensor" if torch.is_tensor(arguments[1]) else "pow_tensor_scalar"
    return getattr(_flag_gems(), {"div": "div_mode", "where": "where_self"}.get(name, name), None)


@cache
def _flag_gems() -> ModuleType | None:
    try:
        return importlib.import_module("flag_gems")
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "flag_gems"):
            warnings.warn(f"FlagGems is installed but fails to import: {error!r}", stacklevel=1)
        return None
