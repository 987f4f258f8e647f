"""The entry point of every call of an op, and the cache in which a call finds its plan."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import torch

from ..planning.definition import Definition, naming_errors
from ..planning.plan import LOW_ADDRESS, Plan, backend, has_memory
from ..shapes import amp
from ..torch_private import dual_level, guard
from . import batching, early, routing, saving
from .autograd import Autograd, backward_definition
from .library import LibraryOp
from .routing import PLAIN, Router

# Limits on the cached plans of one op on one thread. The oldest are dropped first.
MAX_KEYS = 512  # a key is mainly the shapes of the arguments
MAX_PLANS_PER_KEY = 12  # plans with the same key differ in dtypes, strides or devices

_making_variants = threading.Lock()
_is_compiling = torch.compiler.is_dynamo_compiling
_grad_enabled = torch.is_grad_enabled
_default_dtype = torch.get_default_dtype


class Mode(Enum):
    """What can be passed as `out` besides tensors."""

    IN_PLACE = auto()  # write to the first tensor parameter, or to those that the op mutates
    DIRECT = auto()  # just launch: autograd, modes and tracers have seen this call already


class _Plans(threading.local):
    """The cache of plans. Each thread has its own, so a plan's packed kernel parameters need no lock."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[Any, ...], tuple[Plan, ...]] = {}


class Op:
    IN_PLACE = Mode.IN_PLACE
    autocast = staticmethod(amp.state)

    def __init__(self, definition: Definition, module: str, digest: int) -> None:
        """`digest` changes with the op's code, so that torch.compile's caches can tell versions apart."""
        self.definition, self._module, self._digest = definition, module, digest
        self._for_batches: dict[bool, Op] = {}
        self._plans = _Plans()
        autograd = Autograd(definition, lambda own: Op(own, module, digest).run)
        self.library_op = LibraryOp(definition, self.run_directly, autograd, module, digest)
        recorded = _recorded_variant(definition)
        variant = Op(recorded, module, digest)._router if recorded else None
        self._router: Router = Router(
            definition,
            self.run,
            self.run_directly,
            autograd,
            self.library_op,
            self._batched,
            variant,
        )

    def run(self, arguments: tuple[Any, ...], out: Any = None) -> Any:
        """Runs a call. Every call takes this path, so it is written for speed: a line here costs 1%."""
        own, mode = arguments, None
        if out is not None:
            mode = out if isinstance(out, Mode) else None
            arguments += (out,) if type(out) is torch.Tensor else self._outs(arguments, out)
        if _is_compiling() and mode is not Mode.DIRECT:
            return self._router.call_traced(own, arguments[len(own) :], mode is Mode.IN_PLACE)
        # The key holds what `plan.fits` does not check, and also the shapes, so that few plans share a key.
        key: tuple[Any, ...] = (mode, _grad_enabled(), _default_dtype(), dual_level())
        tensors, addresses, scalars = [], [], []
        plan: Plan | None = None
        try:
            for x in arguments:
                if type(x) in PLAIN:
                    tensors.append(x)
                    addresses.append(address := x.data_ptr())
                    key += (x.shape, address & 15 if address >= LOW_ADDRESS or has_memory(x) else None)
                else:
                    scalars.append(x)
                    key += (type(x),)
        except RuntimeError:  # a tensor with no memory of its own
            pass
        else:
            for plan in self._plans.by_key.get(key, ()):
                if plan.fits(*tensors) and (plan.gpu is not None or plan.backend == backend()):
                    break
            else:
                plan = self._new_plan(key, arguments, mode)
        if plan is None or plan.needs_routing:
            return self._router.call(own, arguments[len(own) :], mode is Mode.IN_PLACE)
        if plan.stale or scalars != plan.scalars:
            with naming_errors(self.definition.name):
                plan.set_up(arguments, scalars)
        return plan.run(arguments, addresses)

    def run_directly(self, arguments: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        """Runs a call on plain tensors, unseen by autograd, modes and tracers."""
        results = self.run(tuple(arguments), Mode.DIRECT)
        return results if isinstance(results, tuple) else (results,)

    def _batched(self, draws_apart: bool) -> Callable[..., Any]:
        """The `run` of the variant for `vmap`, which is made when it is first needed."""
        with _making_variants:
            if draws_apart not in self._for_batches:
                variant = batching.definition(self.definition, draws_apart)
                self._for_batches[draws_apart] = Op(variant, self._module, self._digest)
        return self._for_batches[draws_apart].run

    def _new_plan(self, key: tuple[Any, ...], arguments: Sequence[Any], mode: Mode | None) -> Plan | None:
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        if any(type(tensor) not in PLAIN for tensor in tensors) or (
            self.definition.takes_numbers and not tensors
        ):
            return None
        with naming_errors(self.definition.name):
            plan = Plan(self.definition, arguments, mode is Mode.IN_PLACE)
        plan.bumps = mode is not Mode.DIRECT
        plan.fits = guard(tensors)
        plan.needs_routing = mode is not Mode.DIRECT and routing.is_needed(tensors)
        plans = self._plans.by_key
        plans[key] = (plan, *plans.pop(key, ()))[:MAX_PLANS_PER_KEY]
        if len(plans) > MAX_KEYS:
            del plans[next(iter(plans))]
        return plan

    def _outs(self, arguments: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        if out is Mode.DIRECT:
            return ()
        targets = [index for index in self.definition.targets if index is not None and out is Mode.IN_PLACE]
        if targets:
            out = [arguments[index] for index in targets]
        outs = tuple(out) if isinstance(out, (tuple, list)) and out else (out,)
        for position, each in enumerate(outs):
            if not isinstance(each, torch.Tensor):
                name = self.definition.parameters[targets[position]].name if targets else "out"
                raise TypeError(
                    f"{self.definition.name}(): argument '{name}' is written to, so it must be a"
                    f" Tensor, not {type(each).__name__}"
                )
        return outs


def _recorded_variant(op: Definition) -> Definition | None:
    """The variant for calls that autograd records, if those can do part of the backward pass's work."""
    if op.is_saving or not op.gradients or not (op.saves or op.projects):
        return None
    variant = saving.definition(op)
    return early.definition(variant, backward_definition(op).bind) if op.projects else variant
