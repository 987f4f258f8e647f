"""Tells from an expression's source whose memory its value may share, as a view's or a cast's does."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeGuard

CASTS = frozenset("bfloat16 double float half int long to type type_as".split())
# These methods return their tensor itself if they have nothing to do, and otherwise a copy.
MAY_COPY = CASTS | {*"as_tensor bool byte char conj conj_physical contiguous dropout short".split()}
MAY_STAY_EXPANDED = MAY_COPY - {"contiguous"}
QUERIES = frozenset("device dim dtype ndim numel shape size".split())  # these read no elements
_MODULES = ("torch", "F", "prims", "nn.functional", "torch.nn.functional", "torch.special")
_SPLITS = ("chunk", "split", "tensor_split", "unbind")
PAIR = ("values", "indices")  # the fields of the result of `max`, `min` or `topk`
# The functions whose result can share memory with their first argument.
_SHARING = frozenset(
    """
    broadcast_to chunk detach diagonal expand expand_as flatten moveaxis movedim narrow permute
    positive reshape reshape_as select split squeeze swapaxes swapdims t tensor_split transpose unbind
    unflatten unsqueeze view view_as view_as_complex view_as_real
    """.split()
)
# A piece of memory: an argument by its name, an expression's result, or a field of that result.
Held = str | ast.expr | tuple[ast.expr, str]
Memory = Mapping[str, set[Held]]


def sources_of(expression: ast.expr) -> Iterator[ast.expr]:
    """The expressions that a value may be a view of. A value that is no view is its own source."""
    pending = [expression]
    while pending:
        match node := pending.pop():
            case (
                ast.Subscript(value=owner)
                | ast.Attribute(value=owner, attr="T" | "mT" | "data" | "real" | "imag")
                | ast.UnaryOp(op=ast.UAdd(), operand=owner)
            ):
                pending.append(owner)
            case ast.IfExp(body=body, orelse=orelse):
                pending += body, orelse
            case ast.Tuple(elts=items) | ast.List(elts=items):
                pending += items
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(ast.Name(id="torch"), name)) as call:
                named = [each.value for each in call.keywords if each.arg in ("input", "tensor")]
                pending += (call.args or named)[:1] if name in _SHARING else ()
                yield from () if name in _SHARING else [node]
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _SHARING or is_in_place(
                name
            ):
                pending.append(owner)
            case _:
                yield node


def names_behind(expression: ast.expr, through_casts: bool = False) -> Iterator[str]:
    """The names whose memory a value may share."""
    return (each.id for each in _behind(expression, through_casts) if isinstance(each, ast.Name))


def steps_to(value: ast.expr, past: Container[str]) -> list[ast.expr]:
    """The calls and names in an expression that lead to its memory, if the methods in `past` copy nothing."""
    sources = set(sources_of(value))
    nodes = (node for node in ast.walk(value) if isinstance(node, ast.Call | ast.Name))
    found: list[ast.expr] = [node for node in nodes if sources.intersection(sources_of(node))]
    calls = (each for each in sources if may_copy(each) and method_of(each) in past)
    return found + [step for each in calls for step in steps_to(operand_of(each), past)]


def used_names(root: ast.AST, through_casts: bool) -> list[ast.Name]:
    """The names whose elements an expression has read. To take a view or a method reads none.

    `through_casts` says that a call in `MAY_COPY` reads none either.
    """
    value: Any = root
    if isinstance(root, ast.keyword | ast.Starred) or (
        isinstance(root, ast.Attribute) and root.attr not in QUERIES
    ):
        value = root.value
    sources = _behind(value, through_casts) if through_casts else sources_of(value)
    held = {getattr(each, "value", each) for each in sources}
    return [node for node in ast.walk(root) if isinstance(node, ast.Name) and node not in held]


def elements_read(root: ast.AST) -> list[ast.Name]:
    """The names in a step, but for those that it only views, or asks for their shape or dtype."""
    unread = [root] if isinstance(root, ast.expr) else []
    for node in ast.walk(root):
        match node:
            case ast.Assign(targets=targets, value=value):
                unread += *targets, value
            case ast.Attribute(value=owner, attr=name) if name in QUERIES:
                unread.append(owner)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args):
                unread += args if name in ("len", "to") or name.endswith("_as") else ()
    held = {_pair_of(source) for each in unread for source in _behind(each, True)}
    return [node for node in ast.walk(root) if isinstance(node, ast.Name) and node not in held]


def _pair_of(source: ast.expr) -> ast.expr:
    return source.value if isinstance(source, ast.Attribute) and source.attr in PAIR else source


def is_view_or_copy(node: ast.AST) -> TypeGuard[ast.expr]:
    """Whether only a call can tell which of the two a step gives, as for `x[i]` and `x.reshape(-1)`."""
    match node:
        case ast.Subscript(slice=key):
            return not all(map(_is_plain_key, key.elts if isinstance(key, ast.Tuple) else [key]))
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name in ("flatten", "reshape", "reshape_as")
    return False


def _is_plain_key(item: ast.expr) -> bool:
    item = getattr(item, "operand", item)
    return isinstance(item, ast.Slice) or (
        isinstance(item, ast.Constant) and not isinstance(item.value, bool)
    )


def _behind(expression: ast.expr, through_casts: bool) -> Iterator[ast.expr]:
    """As `sources_of`, but past `contiguous`, and with `through_casts` past each call in `MAY_COPY`."""
    for source in sources_of(expression):
        match source:
            case ast.Call(func=ast.Attribute(attr=name)) if may_copy(source):
                if through_casts or name == "contiguous":
                    yield from _behind(operand_of(source), through_casts)
            case _:
                yield source


def held_by(memory: Memory, value: ast.expr, through_casts: bool) -> set[Held]:
    found: set[Held] = set()
    for source in _behind(value, through_casts):
        if isinstance(source, ast.Name):
            found |= memory.get(source.id, {source.id})
        elif isinstance(source, ast.Attribute) and source.attr in PAIR:
            whole = held_by(memory, source.value, through_casts)
            found |= {each for each in whole if isinstance(each, tuple) and each[1] == source.attr}
    field = field_of(value)  # `best[0]` has only that one of the two fields of `best`
    pairs = {each[0] for each in found if isinstance(each, tuple) and each[1] == field} & found
    return found - {(each, other) for each in pairs for other in PAIR if other != field}


def has_argument(memory: set[Held]) -> bool:
    return any(isinstance(each, str) for each in memory)


def new_memory(value: ast.expr) -> set[Held]:
    return {value, *((value, field) for field in PAIR)}


def field_of(node: ast.AST) -> str | None:
    """The field that an expression reads, if what it reads from is a pair."""
    match node:
        case ast.Attribute(attr=name) if name in PAIR:
            return name
        case ast.Subscript(value=ast.Name(), slice=ast.Constant(value=0 | 1 as position)):
            return PAIR[position == 1]
    return None


def method_of(node: ast.AST) -> str:
    """The name of the method that a node calls, or "" for any other node."""
    return getattr(getattr(node, "func", None), "attr", "")


def is_split(node: ast.expr) -> bool:
    return method_of(node) in _SPLITS


def is_expansion(node: ast.AST) -> bool:
    """Whether a node gives a view in which several elements can lie in one place."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name in ("broadcast_to", "expand", "expand_as")
    return False


def may_overlap(node: ast.AST) -> bool:
    """Whether parts that are split off at this step, or after it, can have elements in common."""
    if isinstance(node, ast.Call) and method_of(node) == "tensor_split":
        return not any(isinstance(count, ast.Constant) for count in positional_arguments(node)[1:2])
    return is_expansion(node)


def may_copy(node: ast.expr) -> bool:
    return method_of(node) in MAY_COPY and bool(operand_of(node))


def operand_of(call: Any) -> Any:
    """The tensor that a call of a method, or of one of torch's functions, is about."""
    return [*positional_arguments(call), *(each.value for each in call.keywords), None][0]


def positional_arguments(call: ast.Call) -> list[ast.expr]:
    """The arguments without a keyword. The first is the object of a method."""
    owner = getattr(call.func, "value", None)
    return [owner, *call.args] if owner and ast.unparse(owner) not in _MODULES else call.args


def is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.startswith("_")
