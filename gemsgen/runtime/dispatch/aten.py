"""Which of ATen's overloads an op can serve, and how their arguments become the op's."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch

from .. import torch_private
from ..launch.arguments import TYPES
from ..planning.definition import AUTOCAST
from ..planning.plan import Plan
from ..shapes.meta import FLOAT8S
from ..shapes.unknown import ERRORS
from .op import Mode
from .shortcuts import PLAIN

_REDUCTIONS = ("none", "mean", "sum")  # ATen passes a loss's `reduction` as an index into this


class Known(NamedTuple):
    """What a package's index says about an op that can replace one of ATen's, without importing the op."""

    names: tuple[str, ...]  # the op's own name, and then its aliases
    parameters: tuple[str, ...]
    required: int  # how many of the first parameters have no default
    outputs: int


def bridges(package: str, op: Known, key: str) -> Iterator[Bridge]:
    """Yields a `Bridge` for each ATen overload of the op that has a kernel of its own.

    The other overloads decompose into those, and autograd follows the decomposition. An op is left alone if
    only its `out=` form has a kernel, because its plain calls would not be served.
    """
    packets = (getattr(torch.ops.aten, name + form, None) for name in op.names for form in ("", "_"))
    overloads = (getattr(packet, each) for packet in packets if packet for each in packet.overloads())
    found = [
        (overload, sources)
        for overload in overloads
        if torch_private.has_own_kernel(overload, key)
        and (sources := _sources(op, torch_private.schema(overload)))
    ]
    if not all(
        any(each.is_out for each in torch_private.schema(overload).arguments) for overload, _ in found
    ):
        yield from (Bridge(package, op, overload, sources) for overload, sources in found)


def _sources(op: Known, schema: Any) -> dict[str, str] | None:
    """Maps the op's parameters to their names in an ATen schema, or returns None if the two do not match."""
    inputs = [argument for argument in schema.arguments if not argument.is_out]
    found = {argument.name: argument.name for argument in inputs if argument.name in op.parameters}
    unnamed = (a.name for a in inputs if a.name not in found and str(a.type) in ("Tensor", "number"))
    found |= dict(zip([p for p in op.parameters[: op.required] if p not in found], unnamed, strict=False))
    complete = all(name in found for name in op.parameters[: op.required])
    spare = all(argument.has_default_value() for argument in inputs if argument.name not in found.values())
    tensors = [str(result.type) for result in schema.returns] == ["Tensor"] * op.outputs
    return found if complete and spare and tensors else None


class Bridge:
    """Serves the calls of one ATen overload with one of the package's ops."""

    def __init__(self, package: str, op: Known, overload: Any, sources: Mapping[str, str]) -> None:
        self.overload, self.name = overload, op.names[0]
        self._module_name, self._sources = f"{package}._kernels.{self.name}", sources
        self._module: Any = None
        arguments = torch_private.schema(overload).arguments
        self._positional = [argument.name for argument in arguments if not argument.kwarg_only]
        self._defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
        self._written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self._spare = [name for name in self._defaults if name not in sources.values()]
        self._own_defaults: dict[str, Any] = {}
        self._agreed: dict[tuple[Any, ...], bool] = {}

    def serve(self, original: Any, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Runs the op, or writes nothing and returns None if it cannot do just what `original` would."""
        given = {**self._defaults, **dict(zip(self._positional, positional, strict=False)), **keywords}
        kinds = tuple(
            [
                (type(v), v.dtype, not v.ndim) if isinstance(v, torch.Tensor) else type(v)
                for v in given.values()
            ]
        )
        if kinds not in self._agreed:
            self._agreed[kinds] = self._agrees(original, given)
        if not self._agreed[kinds] or any(given[name] != self._defaults[name] for name in self._spare):
            return None
        outs = [given[name] for name in self._written]
        try:
            return self._op.run((*self._arguments(given), *outs), Mode.DIRECT)
        except ERRORS:
            return None  # ATen then runs the bad call, and raises its own error

    @property
    def _op(self) -> Any:
        if self._module is None:
            module: Any = import_module(self._module_name)
            parameters = inspect.signature(module.call).parameters
            self._own_defaults = {
                p.name: parameters[p.name].default if p.name != AUTOCAST else None
                for p in module._op.definition.parameters
            }
            self._module = module
        return self._module._op

    def _arguments(self, given: Mapping[str, Any]) -> list[Any]:
        values = self._own_defaults | {ours: given[theirs] for ours, theirs in self._sources.items()}
        if type(values.get("reduction")) is int:
            values["reduction"] = _REDUCTIONS[values["reduction"]]
        return list(values.values())

    def _agrees(self, original: Any, given: Mapping[str, Any]) -> bool:
        """Whether ATen accepts these dtypes and gives the same result dtypes. Some of our ops accept more."""
        for value in given.values():
            if isinstance(value, torch.Tensor):
                if type(value) not in PLAIN or value.dtype not in TYPES or value.dtype in FLOAT8S:
                    return False
            elif isinstance(value, complex):
                return False
        small = {
            name: v.new_ones([min(size, 2) for size in v.shape]) if isinstance(v, torch.Tensor) else v
            for name, v in given.items()
        }
        try:
            definition, arguments = self._op.definition, self._arguments(small)
            ours = [result.dtype for result in Plan(definition, arguments).bind(arguments).metas().values()]
            positional = [small.pop(name) for name in self._positional]
            theirs = original(*positional, **small)
        except Exception:
            return False
        return ours == [result.dtype for result in (theirs if isinstance(theirs, tuple) else (theirs,))]
