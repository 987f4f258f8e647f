"""Answers the reader's questions about one call, such as the rank of a local, by running Python on that call.

A question is an expression of the formula so far. The question becomes a function of the parameters that it
depends on, which each later call runs too. If that function needs a step on a tensor, it runs on fake
tensors, which have no data.
"""

from __future__ import annotations

import ast
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from ..runtime.shapes import meta, overlap
from ..spec import library
from ..spec.aliases import QUERIES
from ..spec.python.frames import changed_names, names_in
from .reads import Missing, kept

_LIBRARIES = {"torch": torch, "F": torch.nn.functional, "math": math, "np": math}
_FACTS = {*QUERIES, *"is_complex is_contiguous is_cpu is_cuda is_floating_point requires_grad stride".split()}
FACTORIES = {*"arange as_tensor empty full linspace ones rand randint randn tensor zeros".split()}
PLAIN = (torch.Tensor, torch.nn.Parameter)
ARE_APART = "are_apart__"  # the name by which a question calls `are_apart`


def placed(tensor: torch.Tensor) -> meta.Meta:
    """The tensor's type, with its offset in its storage."""
    return meta.describe(tensor, "").selecting(offset=int(tensor.storage_offset()))


def are_apart(*values: Any) -> bool:
    """Whether no two tensors among the values share an element. Dynamo has no storages that could tell."""
    return not torch.compiler.is_compiling() and all(
        a.untyped_storage() is not b.untyped_storage()
        or not (a.numel() and b.numel())
        or (a.itemsize == b.itemsize and overlap.are_disjoint(placed(a), placed(b)))
        for a, b in combinations(filter(torch.is_tensor, tree_leaves(values)), 2)
    )


def needed(statements: Sequence[ast.stmt], names: set[str], keeps_effects: bool = False) -> list[ast.stmt]:
    """The statements that the names' values depend on. The names that they read are added to `names`.

    With `keeps_effects`, the statements that raise or change a tensor are kept too.
    """
    found: list[ast.stmt] = []
    for statement in reversed(statements):
        if isinstance(statement, ast.With):
            body = needed(statement.body, names, keeps_effects)
            found += [ast.copy_location(ast.With(statement.items, body), statement)] if body else []
            continue
        changed, can_raise = changed_names([statement]), isinstance(statement, ast.If | ast.Raise)
        has_effect = changed or can_raise or calls_updating_op(statement)
        if _written(statement) & names or changed & names or (keeps_effects and has_effect):
            found.append(statement)
            names |= names_in([statement])
    return found[::-1]


def calls_updating_op(statement: ast.AST) -> bool:
    names = (node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute))
    return any(op.mutates for op in filter(None, map(library.built_in().get, names)))


def _written(statement: ast.stmt) -> set[str]:
    targets = (each for node in ast.walk(statement) if isinstance(node, ast.Assign) for each in node.targets)
    return names_in(each for each in targets if not isinstance(each, ast.Subscript))


def function_of(
    parameters: Sequence[str], statements: Sequence[ast.stmt], result: ast.expr
) -> Callable[..., Any]:
    """A Python function of statements that the reader has written from the user's own function."""
    header = ast.parse(f"def question({', '.join(parameters)}): pass").body[0]
    assert isinstance(header, ast.FunctionDef)
    header.body = [*statements, ast.Return(result)]
    return _compiled(ast.unparse(ast.fix_missing_locations(header)))


@cache
def _compiled(text: str) -> Callable[..., Any]:
    with warnings.catch_warnings(action="ignore"):  # as of `1.0 is None`, where a constant is filled in
        exec(text, scope := {**_LIBRARIES, ARE_APART: are_apart})
    return scope["question"]  # type: ignore[return-value]


def asking(
    statements: Sequence[ast.stmt], question: ast.expr, parameters: Sequence[str], tensors: Collection[str]
) -> tuple[str, list[str]]:
    """Returns the name in `reads.FUNCTIONS` of a function that answers it, and that function's parameters."""
    steps = needed(statements, names := names_in([question]))
    given = [name for name in parameters if name in names]
    nodes = [node for root in (*steps, question) for node in ast.walk(root)]
    asked = {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in _FACTS}
    asked |= {
        node.args[0] for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "len"
    }
    computes = any(isinstance(node, ast.Name) and node.id in tensors and node not in asked for node in nodes)
    computes |= any(isinstance(node, ast.Attribute) and node.attr in FACTORIES for node in nodes)
    return _answering(function_of(given, steps, question), computes), given


@cache
def _answering(function: Callable[..., Any], computes: bool) -> str:
    @lru_cache(maxsize=1024)
    def on_fakes(_: tuple[Any, ...], *descriptions: Any) -> Any:
        with FakeTensorMode():
            return answer_of(*map(_fake, descriptions))

    def answer_of(*values: Any) -> Any:
        try:
            return function(*values)
        except Exception:  # such as a test of a tensor's values, which the compiler then refuses
            return Missing

    def answer(*values: Any) -> Any:
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        if torch.compiler.is_compiling() or not all([type(each) in PLAIN for each in tensors]):
            return answer_of(*[each.clone() if isinstance(each, torch.Tensor) else each for each in values])
        kinds = {each.device.type for each in tensors} & {"cpu", "cuda"}
        casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds]
        return on_fakes(
            (torch.is_grad_enabled(), torch.get_default_dtype(), *casts), *map(_described, values)
        )

    return kept(answer if computes else answer_of)


def _described(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        layout = value.shape, value.stride(), value.dtype, value.device
        return torch.Tensor, *layout, value.requires_grad, value.is_leaf
    return type(value), tuple(value) if isinstance(value, list) else value


def _fake(description: tuple[Any, ...]) -> Any:
    if description[0] is not torch.Tensor:
        return list(description[1]) if description[0] is list else description[1]
    _, shape, strides, dtype, device, requires_grad, is_leaf = description
    fake = torch.empty_strided(
        shape, strides, dtype=dtype, device=device, requires_grad=requires_grad and is_leaf
    )
    if not is_leaf:  # and so autograd allows a change in place
        with torch.enable_grad():
            fake.add_(fake.new_empty((), requires_grad=True))
    return fake
