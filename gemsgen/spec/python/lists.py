"""Finds, from a function's source alone, the locals whose items the reader has to keep track of."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from ..aliases import PAIR
from .frames import own_nodes


def changed_list(node: ast.AST) -> str:
    """The name that a statement changes, if that is a list."""
    match node:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method))):
            return name if hasattr(list, method) else ""
        case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=name))]):
            return name
        case ast.AugAssign(target=ast.Name(id=name) | ast.Subscript(value=ast.Name(id=name))):
            return name
    return ""


def own_lists(body: Sequence[ast.stmt]) -> set[str]:
    """The locals that hold only new lists, which are changed and get no second name."""
    nodes = list(own_nodes(body))
    names = set(map(changed_list, nodes)) - {""}
    made, others = set[str](), set[str]()
    for node in nodes:
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                (made if _is_new_list(value) else others).add(name)
                others.update([value.id] if isinstance(value, ast.Name) else ())
    return names & made - others


def looped_over(body: Sequence[ast.stmt]) -> set[str]:
    """The names in the sequences of loops and comprehensions."""
    loops = (node for node in own_nodes(body) if isinstance(node, ast.For | ast.comprehension))
    return {node.id for loop in loops for node in ast.walk(loop.iter) if isinstance(node, ast.Name)}


def read_by_item(body: Sequence[ast.stmt]) -> set[str]:
    """The names of which a field or an item is read, and which may so hold a tuple."""
    found = set()
    for node in own_nodes(body):
        match node:
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant() | ast.UnaryOp()):
                found.add(name)
            case ast.Attribute(value=ast.Name(id=name), attr=field) if field in PAIR:
                found.add(name)
    return found


def lazily_read(sequence: ast.expr) -> set[str]:
    """The names whose items a loop over the sequence takes one by one, as it comes to them."""
    match sequence:
        case ast.Name(id=name):
            return {name}
        case ast.Call(func=ast.Name(id="enumerate" | "reversed" | "zip"), args=args):
            return {name for each in args for name in lazily_read(each)}
    return set()


def is_taken_at_once(target: ast.expr, rest: Sequence[ast.stmt], body: Sequence[ast.stmt]) -> bool:
    """Whether `target` is read just once, by the first of `rest`. Its items can then be made early."""
    name = ast.unparse(target)

    def reads(roots: Sequence[ast.AST]) -> int:
        nodes = (node for root in roots for node in ast.walk(root) if isinstance(node, ast.Name))
        return sum(node.id == name and isinstance(node.ctx, ast.Load) for node in nodes)

    match rest[:1]:
        case [ast.For(iter=value) | ast.Assign(value=value) | ast.Return(value=ast.expr() as value)]:
            loops = [node for node in ast.walk(value) if isinstance(node, ast.comprehension | ast.Lambda)]
            first = [each.iter for each in loops[:1] if isinstance(each, ast.comprehension)]
            return reads(body) == reads(first if loops else [value]) == 1
    return False


def _is_new_list(value: ast.expr) -> bool:
    match value:
        case ast.BinOp(left=left, op=ast.Add() | ast.Mult(), right=right):
            return _is_new_list(left) or _is_new_list(right)
        case ast.Call(func=ast.Name(id="list")):
            return True
    return isinstance(value, ast.List | ast.ListComp)
