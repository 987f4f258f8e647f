"""Spells the sizes in a view by the tensor's own shape, where it can.

A static graph has `x.view(8192, 50257)` and `x[..., :64]`. In that graph they mean the same as
`x.flatten(0, 1)` and `x[..., : x.shape[-1] // 2]`, which also suit another sequence length.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..errors import Mistake
from . import examples
from .calls import Call
from .examples import are_equal


class Share(NamedTuple):
    """`tensor.shape[dim] // parts`."""

    tensor: Node
    dim: int
    parts: int


class LastSizes(NamedTuple):
    """`tensor.shape[-rank:]`."""

    tensor: Node
    rank: int


class Given(NamedTuple):
    """A value that the op takes as an argument, even if it is a constant of this graph."""

    name: str
    value: Any
    choices: tuple[str, ...] = ()


def generalized(node: Node, call: Call) -> Call | None:
    """The same call with as few sizes as can be. It is None for a view that changes nothing."""
    source = call.args[0] if call.args else None
    if call.name in ("layer_norm", "rms_norm") and isinstance(source, Node) and call.args[1:]:
        return call._replace(args=(source, LastSizes(source, len(examples.of(call.args[1]))), *call.args[2:]))
    # Torch skips a tensor of shape (0,).
    if call.name in ("cat", "concat") and isinstance(source, tuple | list):
        kept = [each for each in source if examples.seen(examples.of(each).shape) != (0,)]
        return call._replace(args=(kept, *call.args[1:]))
    if not (isinstance(source, Node) and hasattr(examples.of(source), "shape")):
        return call
    if call.name == "getitem":
        return _indexed(call, source)
    if call.name in ("reshape", "view", "unflatten") and examples.of(node).dtype == examples.of(source).dtype:
        return _reshaped(call, source, tuple(examples.of(node).shape))
    if call.name == "expand":
        sizes, old = _sizes_in(call), examples.of(source).shape
        pairs = zip(sizes, [*[None] * (len(sizes) - len(old)), *old], strict=True)
        own = (
            -1 if have is not None and are_equal(examples.of(size), have) else size for size, have in pairs
        )
        return Call("method", "expand", (source, *own), {})
    return call


def _sizes_in(call: Call) -> tuple[Any, ...]:
    """The sizes of a call such as `x.view(2, 3)`, which can also be one tuple, or a node that gives one."""
    _, *sizes = (*call.args, *call.keywords.values())
    if len(sizes) == 1 and isinstance(sizes[0], Node) and isinstance(examples.of(sizes[0]), tuple):
        if sizes[0].target is not torch.Size or not isinstance(sizes[0].args[0], list | tuple):
            raise Mistake("its shape is computed as a whole")
        return tuple(sizes[0].args[0])
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else tuple(sizes)


def _reshaped(call: Call, source: Node, new: tuple[Any, ...]) -> Call | None:
    old, first, after = tuple(examples.of(source).shape), 0, 0
    while first < min(len(old), len(new)) and are_equal(old[first], new[first]):
        first += 1
    while first + after < min(len(old), len(new)) and are_equal(old[-1 - after], new[-1 - after]):
        after += 1
    merged, made = old[first : len(old) - after], new[first : len(new) - after]
    if not (merged or made):
        return None
    if not merged and len(made) == 1:
        return Call("method", "unsqueeze", (source, first), {})
    if not made and len(merged) == 1 and not first and after:  # it is a batch of one, and may grow
        return Call("method", "flatten", (source, 0, -after), {})
    if not made and len(merged) == 1:
        return Call("method", "squeeze", (source, first), {})
    if merged and len(made) == 1:
        return Call("method", "flatten", (source, first, -1 - after), {})
    if len(merged) == 1 and first and all(type(size) is int for size in made[1:]):
        return Call("method", "unflatten", (source, -1 - after, (-1, *made[1:])), {})
    if call.name == "unflatten":
        return call
    sizes = (size if size in (1, -1) else Given("size", size) for size in _sizes_in(call))
    return Call("method", "reshape", (source, *sizes), {})


def _indexed(call: Call, source: Node) -> Call | None:
    shape, key = examples.of(source).shape, call.args[1]
    items = list(key) if isinstance(key, tuple) else [key]
    if not all(item is None or item is ... or isinstance(item, int | slice) for item in items):
        return call
    dim, spelled = 0, []
    for position, item in enumerate(items):
        if item is ...:
            dim = -sum(each is not None for each in items[position + 1 :])
        elif isinstance(item, slice):
            start, stop = (_bound(source, dim, shape[dim], each) for each in (item.start, item.stop))
            is_whole = item.stop is not None and are_equal(examples.of(item.stop), shape[dim])
            item = slice(start or None, None if is_whole else stop, item.step)
        dim += item is not None and item is not ...
        spelled.append(item)
    if all(item is ... or item == slice(None) for item in spelled):
        return None
    return call._replace(args=(source, tuple(spelled) if spelled[1:] else spelled[0]))


def _bound(source: Node, dim: int, size: Any, bound: Any) -> Any:
    value = examples.of(bound)
    if value is None or (type(value) is int and abs(value) <= 1):
        return bound
    shares = (Share(source, dim, parts) for parts in (2, 3, 4) if are_equal(value, size // parts))
    return next(shares, -1 if are_equal(value, size - 1) else Given("index", bound))
