"""The way into an op: the cache that takes a call to its plan."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .call import Call, Definition, Parameter
from .plan import CALL_ERRORS, Plan, backend
from .private import forward_ad, guard

# For one op on one thread; the oldest go first.
MAX_KEYS = 512  # sets of shapes
MAX_PLANS_PER_KEY = 12  # which differ in dtypes, strides or devices

IN_PLACE: Any = object()  # as `out`: write to the first argument
_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))
_is_compiling = torch.compiler.is_dynamo_compiling
_grad_enabled = torch.is_grad_enabled
_default_dtype = torch.get_default_dtype


class _Plans(threading.local):
    """Each thread has its own, so a plan's packed parameters need no lock."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[Any, ...], tuple[Plan, ...]] = {}


class Op:
    def __init__(
        self,
        name: str,
        parameters: tuple[Parameter, ...],
        bind: Callable[..., Call],
        in_eager: Callable[..., Any],
    ) -> None:
        self.definition = Definition(name, parameters, bind, in_eager)
        self._plans = _Plans()

    def run(self, arguments: tuple[Any, ...], out: Any) -> Any:
        """The path of every call. It is written for speed: a line here costs each call 1%."""
        if _is_compiling():
            return torch.compiler.disable(self.run)(arguments, out)
        if out is not None:
            arguments += (out,) if type(out) is torch.Tensor else self._outs(arguments, out)
        # The key holds what a plan's guard does not check, and the shapes, which spread the plans.
        key: tuple[Any, ...] = (
            out is IN_PLACE,
            _grad_enabled(),
            _default_dtype(),
            forward_ad._current_level,
        )
        tensors, addresses, scalars = [], [], []
        try:
            for x in arguments:
                if type(x) in _PLAIN:
                    tensors.append(x)
                    addresses.append(address := x.data_ptr())
                    key += (x.shape, address & 15)
                else:
                    scalars.append(x)
                    key += (type(x),)
        except RuntimeError:
            return self._run_once(arguments, out is IN_PLACE, "a tensor has no memory of its own")
        for plan in self._plans.by_key.get(key, ()):
            if plan.fits(*tensors) and (plan.gpu is not None or plan.backend == backend()):
                break
        else:
            if any(isinstance(value, torch.Tensor) for value in scalars):
                return self._run_once(arguments, out is IN_PLACE, "an argument is a subclass of Tensor")
            plan = self._new_plan(key, arguments, out is IN_PLACE)
        if plan.stale or scalars != plan.scalars:
            self._named(plan.set_up, arguments, scalars)
        return plan.run(arguments, addresses)

    def _new_plan(self, key: tuple[Any, ...], arguments: Sequence[Any], in_place: bool) -> Plan:
        plan: Plan = self._named(Plan, self.definition, arguments, in_place, None)
        plan.fits = guard([value for value in arguments if type(value) in _PLAIN])
        plans = self._plans.by_key
        plans[key] = (plan, *plans.pop(key, ()))[:MAX_PLANS_PER_KEY]
        if len(plans) > MAX_KEYS:
            del plans[next(iter(plans))]
        return plan

    def _run_once(self, arguments: Sequence[Any], in_place: bool, obstacle: str) -> Any:
        plan = self._named(Plan, self.definition, arguments, in_place, obstacle)
        self._named(plan.set_up, arguments, [])
        return plan.run(arguments, [])

    def _named(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Puts the op's name in front of a complaint about the call."""
        try:
            return function(*arguments)
        except CALL_ERRORS as error:
            error.args = (f"{self.definition.name}(): {error}",)
            raise

    def _outs(self, arguments: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        name = "out"
        if out is IN_PLACE:
            name, out = self.definition.parameters[0].name, arguments[:1]
        outs = tuple(out) if isinstance(out, tuple | list) and out else (out,)
        for each in outs:
            if not isinstance(each, torch.Tensor):
                raise TypeError(
                    f"{self.definition.name}(): argument '{name}' is written to, so it must be a"
                    f" Tensor, not {type(each).__name__}"
                )
        return outs
