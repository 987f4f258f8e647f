"""Has Dynamo compile a function again once a condition of the backend's own no longer holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource


def require(reason: str, holds: Callable[..., bool], sizes: Sequence[torch.SymInt] = ()) -> None:
    """Before each call of the graph, `holds` gets the values that `sizes` have in that call."""
    expressions = [size.node.expr for size in sizes]
    sources = {
        symbol: size.node.shape_env.var_to_sources[symbol][0].name
        for size in sizes
        for symbol in size.node.expr.free_symbols
    }

    def check(*values: int) -> bool:
        known = dict(zip(sources, values, strict=True))
        return holds(*(int(each.xreplace(known)) for each in expressions))

    def add_to(builder: Any, guard: Any) -> None:
        code = f"___gemsgen_check({', '.join(sources.values())})"
        builder.add_python_lambda_leaf_guard_to_root(
            [code], [f"{code}  # {reason}"], {**_get_closure_vars(), "___gemsgen_check": check}
        )

    install_guard(GlobalStateSource().make_guard(add_to))
