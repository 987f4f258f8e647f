"""The entry point of every call of an op."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import torch

from .. import torch_private
from ..planning.definition import Definition
from ..shapes import amp
from . import addends, backward, batching, direct, routing, saving
from .autograd import Autograd
from .library import MAX_SLOTS, LibraryOp
from .routing import Router
from .shortcuts import Shortcuts, can_record

_making_variants = threading.Lock()
_is_compiling = torch.compiler.is_dynamo_compiling


class Mode(Enum):
    """What can be passed as `out` besides tensors."""

    IN_PLACE = auto()  # write to the first tensor parameter, or to those that the op mutates
    DIRECT = auto()  # just launch: autograd, modes and tracers have seen this call already

    __hash__ = object.__hash__  # Enum's own is slow


class Op:
    IN_PLACE = Mode.IN_PLACE
    autocast = staticmethod(amp.state)

    def __init__(self, definition: Definition, module: str, digest: int) -> None:
        """`digest` changes with the op's code, so that torch.compile's caches can tell versions apart."""
        self.definition, self._module, self._digest = definition, module, digest
        self._variants: dict[Hashable, Op] = {}
        self._shortcuts = Shortcuts()
        self._targets = [index for index in definition.targets if index is not None]
        autograd = Autograd(definition, lambda own: Op(own, module, digest).run)
        self.library_op = LibraryOp(definition, self.run_directly, self._new_run, autograd, module, digest)
        # gemsgen's backend asks the ops of stored packages for this, so it has to keep its name and its form.
        self.library_op.overload.with_addend = self._with_addend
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
        if out is None:
            pass
        elif type(out) is torch.Tensor:
            arguments += (out,)
        elif type(out) is not Mode:
            arguments += tuple(out) if isinstance(out, (tuple, list)) and out else (out,)
        elif (mode := out) is self.IN_PLACE:
            arguments += tuple([own[index] for index in self._targets])
        if _is_compiling() and mode is not Mode.DIRECT:
            return self._router.call_traced(own, self._outs(arguments, mode), mode is Mode.IN_PLACE)
        results = self._shortcuts.run(form := (mode, len(arguments)), arguments)
        return self._without_shortcut(form, arguments, mode) if results is None else results

    def run_directly(self, arguments: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        """Runs a call on plain tensors, unseen by autograd, modes and tracers."""
        if (results := self._shortcuts.run(form := (Mode.DIRECT, len(arguments)), arguments)) is None:
            results = self._without_shortcut(form, tuple(arguments), Mode.DIRECT)
        return results if type(results) is tuple else (results,)

    def run_and_update(self, arguments: tuple[Any, ...]) -> Any:
        """Runs a call of an op with `mutates`, if only the call can tell which arguments it updates."""
        return self._router.call_and_update(arguments)

    def _new_run(self) -> Callable[[Sequence[Any]], tuple[torch.Tensor, ...]]:
        """A `run_directly` with shortcuts of its own, for one kind of call in a compiled graph."""
        twin = copy.copy(self)
        twin._shortcuts = Shortcuts(is_compiled=True)
        return twin.run_directly

    def _batched(self, draws_apart: bool) -> Callable[..., Any]:
        return self._variant(batching.definition, draws_apart).run

    def _with_addend(self, position: int) -> Any:
        """The library op of `addends.py`, or None unless `position` is that of an incoming gradient."""
        op = self.definition
        is_gradient = op.is_backward and op.parameters[position].name.startswith("_grad")
        has_room = len(self.library_op.overload._schema.arguments) < MAX_SLOTS
        if is_gradient and has_room and not op.projects:
            return self._variant(addends.definition, position).library_op.overload
        return None

    def _variant(self, define: Callable[[Definition, Any], Definition], option: Hashable) -> Op:
        """A variant is made when it is first needed."""
        with _making_variants:
            if (define, option) not in self._variants:
                self._variants[define, option] = Op(
                    define(self.definition, option), self._module, self._digest
                )
        return self._variants[define, option]

    def _without_shortcut(self, form: Hashable, arguments: tuple[Any, ...], mode: Mode | None) -> Any:
        op, outs, in_place = self.definition, self._outs(arguments, mode), mode is Mode.IN_PLACE
        own = arguments[: len(op.parameters)]
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        if not can_record(tensors) or (op.takes_numbers and not tensors):
            return self._router.call(own, outs, in_place)
        if mode is not Mode.DIRECT and routing.is_needed(tensors):
            if outs or not self._router.is_plainly_recorded(own):
                return self._router.call(own, outs, in_place)
            is_general = not self._router.autograd.edges.depend_on_options
            return self._shortcuts.add(form, arguments, self._router.record, is_general)
        gpu = next((each.get_device() for each in tensors if each.is_cuda), None)
        if gpu is not None and gpu != torch_private.current_device():
            with torch.cuda.device(gpu):
                return self.run(arguments if mode is Mode.DIRECT else own, mode or outs or None)
        bumps = mode is not Mode.DIRECT
        return self._shortcuts.add(form, arguments, partial(direct.record, op, in_place, bumps))

    def _outs(self, arguments: tuple[Any, ...], mode: Mode | None) -> tuple[Any, ...]:
        op = self.definition
        outs = arguments[len(op.parameters) :]
        for changed, read in op.read_after:
            if isinstance(arguments[read], torch.Tensor) and arguments[changed] is arguments[read]:
                first, second = op.parameters[changed].name, op.parameters[read].name
                raise RuntimeError(
                    f"{op.name}(): '{first}' and '{second}' are one tensor, and the formula reads the second"
                    " after it has changed the first; clone() one of them"
                )
        for position, each in enumerate(outs):
            name = op.parameters[self._targets[position]].name if mode is Mode.IN_PLACE else "out"
            routing.check_is_tensor(op, name, each)
        return outs


def _recorded_variant(op: Definition) -> Definition | None:
    """The variant for calls that autograd records, if those can do part of the backward pass's work."""
    if op.is_saving or not op.gradients or not (op.saves or op.projects):
        return None
    variant = saving.definition(op)
    if not op.projects:
        return variant
    from . import early

    return early.definition(variant, backward.definition(op).bind)
