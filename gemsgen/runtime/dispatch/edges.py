"""Decides which inputs of a call each result is linked to in autograd's graph.

As in eager, those are the inputs that reach the result through differentiable steps, in this call. Any other
edge would take a backward pass into a graph that it has no business in, or give a weight a gradient of zeros.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from ..planning.call import Call
from ..planning.definition import Definition, naming_errors
from ..planning.plan import Plan
from . import backward

Links = tuple[frozenset[int], ...]  # for each result: the positions of the arguments that it is linked to


class Edges:
    def __init__(self, op: Definition) -> None:
        self._op, self._positions = op, {each.name: index for index, each in enumerate(op.parameters)}
        owners = backward.owners(op)
        self.possible: Links = tuple(
            frozenset(
                self._positions[each.of]
                for each in op.gradients
                if any(owners[v] == result for v in each.fed_by)
            )
            for result in range(op.results)
        )
        if not op.gradients:  # its derivatives, if it has any, come from eager PyTorch
            self.possible = (frozenset(self._positions.values()),) * op.results
        self.can_be_linked = tuple(sorted(frozenset().union(*self.possible)))
        self.depend_on_options = any(each.depends_on_options for each in op.gradients)

    def of(self, arguments: Sequence[Any], needs: Sequence[bool], call: Call | None = None) -> Links:
        """The links to the arguments that need a gradient. `call` can be what the arguments are bound to."""
        links = tuple(frozenset(index for index in each if needs[index]) for each in self.possible)
        if not (self.depend_on_options and any(links)):
            return links
        with naming_errors(self._op.name):
            calls = [call] if call else Plan(self._op, arguments).possible_calls(arguments)

        def reaches(index: int, result: int) -> bool:
            name = self._op.parameters[index].name
            return any(name not in each.reaches or each.reaches[name][result] for each in calls)

        return tuple(frozenset(i for i in each if reaches(i, result)) for result, each in enumerate(links))


def apart(links: Links) -> list[Links]:
    """Sorts the results into groups that share no argument. Each keeps the links of its own results only."""
    groups: list[frozenset[int]] = []
    for own in filter(None, links):
        met = [group for group in groups if group & own]
        groups = [*(group for group in groups if not group & own), own.union(*met)]
    return [tuple(own & group for own in links) for group in groups] or [links]


def needs_of(arguments: Sequence[Any]) -> list[bool]:
    return [isinstance(value, torch.Tensor) and value.requires_grad for value in arguments]


def only(positions: Collection[int], arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with each tensor detached that is not at one of the positions."""
    return [
        value.detach()
        if index not in positions and isinstance(value, torch.Tensor) and value.requires_grad
        else value
        for index, value in enumerate(arguments)
    ]
