"""Compiles a spec, and then each side by itself of an option that chooses between two computations.

Cross entropy is one computation for class indices, and another for probabilities. One body for both would
take the parameters of both, and test the option at every step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import SpecError
from ..ir.conditions import ALWAYS, Guard, guards, implies
from ..ir.graph import BOOLEAN, Code, Node, device_nodes
from ..ir.host import exclude_each_other
from ..ir.program import Choice, Gradient, Program
from ..translate.expressions import Holds
from ..translate.translation import Translation
from .reverse import with_backward


def program_of(translation: Translation) -> Program:
    """The op's two passes, with a `choice` if it has such an option."""
    program, facts = with_backward(translation), translation.builder.facts
    if program.draws or program.projects or (condition := _choosing(program)) is None:
        return program
    sides = []
    with suppress(SpecError):  # one side may be no op by itself, as when it always raises
        for truth in (True, False):
            decided = {**facts, Holds(condition.number): truth}
            side = Translation(translation.spec, translation.own, translation.built_in, decided)
            # Any further fact would renumber the nodes, so that `Holds` would name another condition.
            sides += [with_backward(side)] if side.builder.facts == decided else []
    # Both sides take the state of autocast, even if only one has a step that autocast covers.
    sides = [replace(s, parameters=(*s.parameters, *program.parameters[len(s.parameters) :])) for s in sides]
    if len(sides) < 2 or not all(_is_side_of(program, side) for side in sides):
        return program
    program, first, second = _with_shared_edges([program, *sides]) if program.backward else (program, *sides)
    return replace(program, choice=Choice(condition, first, second))


def _with_shared_edges(programs: Sequence[Program]) -> list[Program]:
    """Gives the gradients of the whole op and of its sides the same `reads` and `depends_on_options`."""
    backwards = [each.backward for each in programs if each.backward]
    shared = [
        {
            "reads": tuple(dict.fromkeys(name for each in alike[1:] for name in each.reads)),
            "depends_on_options": any(each.depends_on_options for each in alike),
        }
        for alike in zip(*(each.gradients for each in backwards), strict=True)
    ]
    return [
        replace(program, backward=replace(own, gradients=tuple(map(_told, own.gradients, shared))))
        for program, own in zip(programs, backwards, strict=True)
    ]


def _told(gradient: Gradient, facts: Mapping[str, Any]) -> Gradient:
    return replace(gradient, **facts)


def _choosing(program: Program) -> Node | None:
    """The first two-way option that every call tests, and for which each side has a reduction of its own."""
    needed = guards(((value, ALWAYS) for value in program.forward.values), on_device=True)
    by_statistic: dict[Node, Guard] = {}
    for node in (node for node in needed if node.code is Code.REDUCE):
        by_statistic[node.value.statistic] = by_statistic.get(node.value.statistic, ()) + needed[node]
    tests = {condition for guard in by_statistic.values() for path in guard for condition, _ in path}
    for node in sorted(needed, key=lambda node: node.number):
        if (
            node.code is Code.SELECT
            and needed[node] == ALWAYS
            and (condition := node.args[0]).bounds == BOOLEAN
        ):
            sides = ((((condition, truth),),) for truth in (True, False))
            has_own = all(any(implies(guard, side) for guard in by_statistic.values()) for side in sides)
            if has_own and not any(exclude_each_other(condition, other) for other in tests):
                return condition
    return None


def _is_side_of(program: Program, side: Program) -> bool:
    """A test inside one of the compiler's functions, as of a gather's dtype, leaves both sides whole."""
    whole, own = (sum(n.code is Code.REDUCE for n in device_nodes(p.forward.values)) for p in (program, side))
    return own < whole and _interface(side) == _interface(program)


def _interface(program: Program) -> object:
    """What the two sides have to agree on, since the runtime sees them as one op."""
    backward = program.backward
    return (
        [node.value for node in program.parameters],
        [[bool(piece.view) for piece in result.pieces] for result in program.forward.results],
        backward and list(backward.saved_results),
    )
