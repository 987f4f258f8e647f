"""`roll`, which has two forms.

As a view it can be sliced, and combined with other rolls, as in `x.roll(1, 0) - x.roll(-1, 0)`. But strides
cannot follow a reshape of that view. So in a formula that reshapes what it has rolled, a roll is a cat.
"""

from __future__ import annotations

from ..errors import Mistake
from ..ir.graph import Code, Node, device_nodes, reachable
from ..ir.host_functions import view_function
from . import view_pushdown
from .builder import Builder
from .intrinsics import formatted, row, shape
from .values import Retranslate, Value

_AS_CATS = "rolls are cats"
_ROLL = view_function("roll")


def check_can_reshape(builder: Builder, value: Value) -> None:
    """Has the formula translated again if the value holds a roll that is a view."""
    if value.device is not None and builder.facts.get(_AS_CATS) is False:
        sources = (node.args[0] for node in device_nodes([value.device]) if node.code is Code.LOAD)
        if any(node.value == _ROLL for node in reachable(sources)):
            raise Retranslate({_AS_CATS: True})


def _roll(builder: Builder, value: Value, shifts: Value, dims: Value) -> Value:
    """The result is contiguous, as torch's is on a GPU."""
    return formatted(
        builder, _rolled(builder, value, shifts, dims), builder.constant("torch.contiguous_format")
    )


def _rolled(builder: Builder, value: Value, shifts: Value, dims: Value) -> Value:
    builder.check_shapes_are_own()
    host, by = builder.host, builder.on_host(shifts, "roll()")
    if dims.is_none is host.true:
        flat = _viewed(builder, value, "flatten", host.constant(0), host.constant(-1))
        rolled = _as_cat(builder, flat, by, host.constant(0), 1)
        return _viewed(builder, rolled, "reshape", shape(builder, value).type, keeps_all=True)
    along = builder.on_host(dims, "roll()")
    if builder.facts.setdefault(_AS_CATS, False):
        return _as_cat(builder, value, by, along, len(dims.items) or 1)
    return _viewed(builder, value, "roll", by, along)


def _as_cat(builder: Builder, value: Value, shifts: Node, dims: Node, count: int, done: int = 0) -> Value:
    """Swaps two parts along one of the `count` dimensions, and rolls each part along the rest."""
    if count > 4:
        raise Mistake("a roll that is then reshaped can have at most 4 dimensions")
    if done == count:
        return value
    options = shifts, dims, *map(builder.host.constant, (count, done))
    parts = (_viewed(builder, value, "roll_part", *options, builder.host.constant(i)) for i in (0, 1))
    rolled = [_as_cat(builder, part, shifts, dims, count, done + 1) for part in parts]
    dim = builder.host.item(dims, options[-1]) if dims.code is Code.TUPLE else dims
    return view_pushdown.joined(builder, "cat", rolled, dim)


def _viewed(builder: Builder, value: Value, function: str, *args: Node, keeps_all: bool = False) -> Value:
    view = builder.host.call(view_function(function), value.type, *args)
    return view_pushdown.viewed(builder, value, view, keeps_all, has_dims=not keeps_all)


FUNCTIONS = {"roll": row(_roll, "input", "shifts", dims=None)}
