"""The contexts that a formula's `with` can enter. The reader gives each of them one spelling."""

from __future__ import annotations

import ast
from collections.abc import Sequence

NO_GRAD = "torch.no_grad()"
NO_AUTOCAST = "torch.autocast('cuda', enabled=False)"  # an op reads 'cuda' as its own device


def within(context: str, body: Sequence[ast.stmt]) -> ast.With:
    return ast.With([ast.withitem(ast.parse(context, mode="eval").body)], list(body))


def context_of(statement: ast.With) -> str:
    return ast.unparse(statement.items[0].context_expr)
