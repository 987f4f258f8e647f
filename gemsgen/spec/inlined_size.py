"""Refuses an op that inlining would make too big. The check only counts syntax nodes, so it fails fast."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from ..limits import MAX_CALL_DEPTH, MAX_EXPRESSIONS
from .op_spec import Spec


def check_inlined_sizes(own: Mapping[str, Spec], built_in: Mapping[str, Spec]) -> None:
    """Raises for an op that is too big. Cycles and deep calls are left for the translation to report.

    `own` holds the ops of one build, by name and alias.
    """
    sizes: dict[Spec, int] = {}

    def size(spec: Spec, depth: int) -> int:
        if spec not in sizes and depth <= MAX_CALL_DEPTH:
            sizes[spec] = 0
            nodes = list(spec.formula.nodes())
            functions = [node.func for node in nodes if isinstance(node, ast.Call)]
            called = [f.id for f in functions if isinstance(f, ast.Name)]
            called += [f.attr for f in functions if isinstance(f, ast.Attribute) and f.attr not in built_in]
            sizes[spec] = len(nodes) + sum(size(own[name], depth + 1) for name in called if name in own)
            if sizes[spec] > MAX_EXPRESSIONS:
                message = f"the formula has over {MAX_EXPRESSIONS:,} steps after inlining; split the op"
                raise spec.formula.origin.error(message)
        return sizes.get(spec, 0)

    for spec in own.values():
        size(spec, 0)
