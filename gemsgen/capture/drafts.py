"""Writes the spec of a region as a person would, so that it also suits other dtypes and settings.

An epsilon becomes a parameter, and a cast goes to an input's dtype. Steps that are the whole `forward` of a
module get a spec of their own, from that module's source, which the region's spec calls.
"""

from __future__ import annotations

import ast
import linecache
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..errors import GemsgenError, Origin
from ..spec.from_file import keys_from
from ..spec.op_spec import parse_spec
from ..spec.signature import REQUIRED, Parameter, spell
from . import examples, matching, naming
from .calls import Call
from .matching import Pattern
from .parts import Part, is_closed, parts_of
from .region import Region
from .sizes import Given
from .spelling import Calls, DtypeOf, Spelling, calls_in, nodes_in, spelled
from .terms import Term

Keys = dict[str, Any]
LARGEST_EPSILON = 1e-3  # a constant up to this that is added, or is a lower bound, counts as an epsilon
_REDUCTIONS = ("mean", "sum")  # those that give a loss the same shape
_given = lru_cache(typed=True)(Given)  # so that equal settings of one region share a parameter


class Draft(NamedTuple):
    keys: Keys
    callees: dict[str, Keys]  # the specs that its formula calls, by their names
    literal: Keys  # with the dtypes and constants that were seen, in case `keys` do not serve the region
    results: tuple[Term, ...]  # the region's own, which tell whether another spec serves the region already


class _Forward(NamedTuple):
    """A module's `forward`, as a spec."""

    keys: Keys
    pattern: Pattern


def draft_of(region: Region, spelling: Spelling) -> Draft:
    calls, callees, covered = calls_in(region), dict[str, Keys](), set[Node]()
    literal = _keys_of(spelling, region)
    forwards = {each.pattern.name: each for each in _forwards_in(region)}
    for part in parts_of(region, spelling, [each.pattern for each in forwards.values()]):
        own, forward = part.region, forwards[part.op.name]
        parameters = [each.value for each in part.op.parameters]
        keys = forward.keys | _facts(parameters, part.arguments, naming.main_place(own))
        if own.computing == region.computing and set(own.outputs) == set(region.outputs):
            return Draft(keys, {}, literal, spelling.results)
        if own.computing[1:] and not own.outputs[1:] and is_closed(own) and covered.isdisjoint(own.computing):
            covered.update(own.computing)
            callees.setdefault(part.op.name, keys)
            calls[own.outputs[0]] = _call_of(part, parameters)
            if part.op.ends_in_cast:  # which may do nothing to this dtype, and so be no step of the part
                calls |= {
                    user: None
                    for user in own.outputs[0].users
                    if user in calls and _is_idle_cast(region, user)
                }
    calls = _with_idle_casts(region, _needed(calls, region.outputs))
    general = spelled(
        region, {node: call and _generalized(node, call, calls) for node, call in calls.items()}
    )
    return Draft(_keys_of(general, region), callees, literal, spelling.results)


def _keys_of(spelling: Spelling, region: Region) -> Keys:
    facts = _facts(spelling.parameters, spelling.arguments, naming.main_place(region))
    return {"signature": "", "formula": spelling.formula} | facts


def _facts(parameters: Sequence[Parameter], arguments: Sequence[Any], place: naming.Place) -> Keys:
    """The keys that follow from a call, whose values become the defaults of the last parameters."""
    values = {each.name: examples.of(given) for each, given in zip(parameters, arguments, strict=True)}
    tensors = {name: value for name, value in values.items() if torch.is_tensor(value)}
    last = list(
        takewhile(lambda each: not isinstance(values[each.name], torch.Tensor | tuple), parameters[::-1])
    )
    with_defaults = (
        replace(each, default=_default(values[each.name]))
        if each in last and each.default is REQUIRED
        else each
        for each in parameters
    )
    keys: Keys = {"signature": spell(tuple(with_defaults))}
    if any(each.is_floating_point() and each.ndim for each in tensors.values()):
        keys["dtypes"] = ["floating"]
    keys["shapes"] = {name: list(examples.seen(each.shape)) for name, each in tensors.items()}
    return keys | ({"doc": f"From {place}."} if place.file else {})


def _default(value: Any) -> Any:
    return str(value) if isinstance(value, torch.dtype) else examples.seen(value)


# Modules


def _forwards_in(region: Region) -> Iterator[_Forward]:
    """For each step, the innermost `forward` of the user's that it comes from, if that can be a spec."""
    for node in region.written:
        place = next((each for each in naming.places(node) if each.function == "forward"), None)
        if place and (forward := _forward_at(place.file, place.line)):
            yield forward


@cache
def _forward_at(file: str, line: int) -> _Forward | None:
    return next((_forward_of(file, name) for name, lines in _classes_in(file) if line in lines), None)


@cache
def _classes_in(file: str) -> list[tuple[str, range]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse("".join(linecache.getlines(file))).body
    except SyntaxError:  # the file has been edited since its import
        return []
    classes = (each for each in statements if isinstance(each, ast.ClassDef))
    return [(each.name, range(each.lineno, (each.end_lineno or 0) + 1)) for each in classes]


@cache
def _forward_of(file: str, owner: str) -> _Forward | None:
    name = naming.for_op(naming.of_class(owner))
    try:
        with warnings.catch_warnings(action="ignore"):
            keys, _ = keys_from(f"{file}:{owner}.forward", name)
            parameters = parse_spec(keys, Origin("", "", name)).parameters
            # The numbers that the layer reads from `self` come last, so that they can have defaults.
            numbers = [p for p in parameters if p.name in keys.get("attributes", ()) and not p.can_be_tensor]
            keys["signature"] = spell(tuple(sorted(parameters, key=lambda p: (p.keyword_only, p in numbers))))
            spec = parse_spec(keys, Origin("", "", name))
    except (GemsgenError, OSError):  # most such methods call other modules
        return None
    return next((_Forward(keys, each) for each in matching.patterns_of([(spec, spec.formula)])), None)


def _call_of(part: Part, parameters: Sequence[Parameter]) -> Call:
    def passed(parameter: Parameter, argument: Any) -> Any:
        return _given(parameter.name, argument) if type(argument) in (int, float) else argument

    given = {each: passed(each, argument) for each, argument in zip(parameters, part.arguments, strict=True)}
    args = tuple(value for each, value in given.items() if not each.keyword_only)
    return Call(
        "", part.op.name, args, {each.name: value for each, value in given.items() if each.keyword_only}
    )


def _needed(calls: Calls, outputs: Sequence[Node]) -> Calls:
    needed = set(outputs)
    for node, call in reversed(calls.items()):
        if node in needed:
            needed.update(nodes_in(node, call))
    return {node: call for node, call in calls.items() if node in needed}


# Casts and constants


def _with_idle_casts(region: Region, calls: Calls) -> Calls:
    """Adds the casts of inputs that do nothing to this dtype, such as `x.float()` in float32."""
    read = (each for node, call in calls.items() if call and call.namespace for each in nodes_in(node, call))
    casts = [
        each
        for each in read
        if each not in calls and _is_idle_cast(region, each) and not each.all_input_nodes[1:]
    ]
    return {node: region.steps.calls[node] for node in casts} | calls


def _is_idle_cast(region: Region, node: Node) -> bool:
    call = region.steps.calls[node] if node in region.steps.views else None
    return bool(
        call and call.namespace == "method" and (call.name in ("float", "type_as") or _dtype_in(call))
    )


def _dtype_in(call: Call) -> torch.dtype | None:
    match call.namespace, call.name, [*call.args[1:], *call.keywords.values()]:
        case "method", "to", [torch.dtype() as dtype]:
            return dtype
    return None


def _generalized(node: Node, call: Call, calls: Calls) -> Call:
    if dtype := _dtype_in(call):
        return call._replace(args=(call.args[0], _target_of_cast(node, dtype, calls)), keywords={})
    if call.name in ("add", "clamp", "clamp_min"):
        keywords = {key: _as_epsilon(each) if key == "min" else each for key, each in call.keywords.items()}
        return call._replace(args=(*map(_as_epsilon, call.args[:2]), *call.args[2:]), keywords=keywords)
    given: Mapping[str, Any] = {**call.defaults, **call.keywords}
    settings = {
        key: _given(key, value, _REDUCTIONS if key == "reduction" else ())
        for key, value in given.items()
        if (key == "eps" and type(value) is float)
        or (key == "p" and call.name == "dropout")
        or (key == "reduction" and value in _REDUCTIONS)
    }
    return call._replace(keywords=call.keywords | settings)


def _as_epsilon(value: Any) -> Any:
    return _given("eps", value) if type(value) is float and 0 < value <= LARGEST_EPSILON else value


def _target_of_cast(node: Node, dtype: torch.dtype, calls: Calls) -> Any:
    """Only the source can tell whether a cast to float32 widens, or goes back to the model's dtype."""
    place = naming.place(node)
    is_named = re.search(r"float32|torch\.float\b", linecache.getline(place.file, place.line))
    if not dtype.is_floating_point or (dtype.itemsize > 2 and (is_named or not place.file)):
        return dtype
    inputs = (each for own, call in calls.items() for each in nodes_in(own, call) if each not in calls)
    alike = [each for each in inputs if getattr(examples.of(each), "dtype", None) == dtype]
    source = max(alike, key=examples.element_count, default=None)
    is_as_large = source and examples.element_count(source) * 2 >= examples.element_count(node)
    return DtypeOf(source) if source and is_as_large else _given("dtype", dtype)
