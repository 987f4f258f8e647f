"""Reads from a formula's syntax tree whether it indexes by a tensor, and which parameters take part."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from ..package.manifest import Entry
from ..spec.aliases import QUERIES, positional_arguments
from .eager_formula import parsed
from .eager_indexing import INDEXING, REPLACING

# These make integers out of floats, so their operand is no index.
_CONVERTING = frozenset("argmax argmin cummax cummin int long max min to topk".split())
_READING = ("", "embedding", "index_select", "take")  # "" stands for a subscript


class Uses(NamedTuple):
    is_indexing: bool
    indices: frozenset[str]  # the parameters from whose integers an index is computed
    tables: frozenset[str]  # the parameters that are looked up by an index, whose shape need not suit theirs
    is_replacing: bool  # the formula writes over elements by an index


def with_callees(op: Entry, ops: Mapping[str, Entry]) -> list[Entry]:
    """The op, and those that it calls, directly or not."""
    found = [op]
    for each in found:
        calls = (node for node in parsed(each.formula).nodes() if isinstance(node, ast.Call))
        found += [ops[name] for name in dict.fromkeys(map(_name, calls)) if ops.get(name, op) not in found]
    return found


def functions_called(op: Entry, ops: Mapping[str, Entry]) -> set[str]:
    """The names of all that the op calls, directly or not, without the `_` of a method in place."""
    nodes = [node for each in with_callees(op, ops) for node in parsed(each.formula).nodes()]
    names = {_name(node).removesuffix("_") for node in nodes if isinstance(node, ast.Call)}
    return names | {"matmul" for node in nodes if isinstance(getattr(node, "op", None), ast.MatMult)}


def uses(op: Entry) -> Uses:
    return _uses(op.formula, frozenset(p.name for p in op.parameters if p.can_be_tensor))


@cache
def _uses(text: str, tensors: frozenset[str]) -> Uses:
    formula = parsed(text)
    # For each name that may be a tensor, the parameters whose integers go into it.
    sources = {name: {name} for name in tensors}

    def sources_of(node: ast.AST) -> set[str] | None:
        """None stands for a value that is no tensor."""
        if isinstance(node, ast.Slice) or _name(node) in (*QUERIES, "len"):
            return None
        if isinstance(node, ast.Name):
            return sources.get(node.id)
        parts = [each for each in map(sources_of, ast.iter_child_nodes(node)) if each is not None]
        if not (parts or _name(node) in ("arange", "tensor")):
            return None
        is_converted = isinstance(node, ast.Compare) or _name(node) in _CONVERTING
        return set() if is_converted else set().union(*parts)

    targets: list[ast.expr] = []
    for statement in formula.statements():
        if isinstance(statement, ast.Assign):
            targets.append(target := statement.targets[0])
            if (found := sources_of(statement.value)) is not None:
                for each in getattr(target, "elts", [target]):
                    sources[ast.unparse(each)] = found
    sites = [site for site in _sites(formula.nodes()) if sources_of(site[2]) is not None]
    return Uses(
        bool(sites),
        tensors & {name for *_, index in sites for name in sources_of(index) or ()},
        tensors
        & {ast.unparse(table) for node, table, _ in sites if node not in targets and _name(node) in _READING},
        any(node in targets or _name(node).removesuffix("_") in REPLACING for node, *_ in sites),
    )


def _sites(nodes: Iterator[ast.expr]) -> Iterator[tuple[ast.expr, ast.expr, ast.expr]]:
    """Yields each subscript and each call that takes an index, with what it indexes and with that index."""
    for node in nodes:
        if isinstance(node, ast.Subscript):
            yield node, node.value, node.slice
        elif isinstance(node, ast.Call) and (names := INDEXING.get(_name(node).removesuffix("_"))):
            given = dict(zip(names, positional_arguments(node), strict=False))
            given |= {word.arg or "": word.value for word in node.keywords}
            if names[-1] in given and names[0] in given:
                first, last = given[names[0]], given[names[-1]]
                yield (node, last, first) if _name(node) == "embedding" else (node, first, last)


def _name(node: ast.AST) -> str:
    """The name of the function that a node calls, or of the attribute that it reads."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) | ast.Attribute(attr=name):
            return name
    return ""
