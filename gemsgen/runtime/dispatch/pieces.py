"""Splits the gradients of an op's results into views, one for each value that its forward body returns."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..launch.arguments import Perform
from ..planning.call import Call
from ..planning.definition import Definition
from ..planning.plan import Plan
from ..shapes import view_steps
from . import direct
from .shortcuts import Recording, Shortcuts, can_record, can_stand_in

Optionals = Sequence[torch.Tensor | None]


class Pieces:
    def __init__(self, op: Definition, count: int) -> None:
        """`count` is the number of those values."""
        self._op, self._count, self._shortcuts = op, count, Shortcuts()

    def of(self, arguments: Sequence[Any], grads: Optionals) -> Optionals:
        given = (*arguments, *grads)
        is_traced = torch.compiler.is_compiling()
        if not is_traced and (found := self._shortcuts.run(len(given), given)) is not None:
            return tuple(found)
        plan = Plan(self._op, arguments)
        if is_traced or plan.numbers or not (can_record(given) and can_stand_in(given)):
            return self._cut(plan.results(arguments), grads, operator.call)
        return tuple(self._shortcuts.add(len(given), given, self._record))

    def _record(self, recording: Recording) -> tuple[Optionals, Hashable]:
        count = len(self._op.parameters)
        call = direct.varied(Plan(self._op, recording.arguments), recording).bind(recording.stand_ins())
        recording.require_scalars()
        key = tuple(tuple(map(type, each.steps)) for each in call.destinations())
        return self._cut(call, recording.named(recording.arguments)[count:], recording.tape.perform), key

    def _cut(self, call: Call, grads: Sequence[Any], perform: Perform) -> Optionals:
        found: list[torch.Tensor | None] = [None] * self._count
        for value, result, steps, _ in call.destinations():
            if result < len(grads) and (grad := grads[result]) is not None:
                found[value] = perform(view_steps.in_torch, grad, steps) if steps else grad
        return found
