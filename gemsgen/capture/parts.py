"""The parts of a region that a user's ops can stand for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from . import matching
from .matching import Pattern
from .region import Region
from .spelling import Spelling
from .terms import Term


class Part(NamedTuple):
    region: Region  # its outputs are the op's results, in the op's order
    op: Pattern
    arguments: tuple[Any, ...]  # a node or a constant for each of the op's parameters


def parts_of(region: Region, spelling: Spelling, patterns: Iterable[Pattern]) -> list[Part]:
    """The part that saves most comes first. Parts can overlap."""
    return sorted(_parts(region, spelling, patterns), key=lambda each: -each.region.saved_bytes)


def is_closed(part: Region) -> bool:
    """Whether the rest of the graph needs none of the part's values but the op's results."""
    return set(part.outputs).issuperset(Region(part.steps, part.computing).outputs)


def _parts(region: Region, spelling: Spelling, patterns: Iterable[Pattern]) -> Iterator[Part]:
    steps, candidates = region.steps, matching.computed_in(spelling.results)
    nodes = {steps.position[node]: node for node in (*region.nodes, *region.inputs)}
    numbers = dict(zip(spelling.parameters, spelling.arguments, strict=True))

    def value_of(term: Term) -> Any:
        if term.seen:
            return nodes[term.seen.position]
        return numbers[term.value] if term.head == matching.PARAMETER else term.value

    for pattern in patterns:
        for match in matching.matches(pattern, candidates):
            part, arguments = (
                Region(steps, map(value_of, match.computed)),
                tuple(map(value_of, match.arguments)),
            )
            allowed = {*part.computing, *steps.views.intersection(region.nodes)}
            allowed -= {each for each in arguments if isinstance(each, Node)}
            part.outputs = list(map(value_of, match.results))
            part.nodes = _needed(part.outputs, allowed, region.nodes)
            yield Part(part, pattern, arguments)


def _needed(outputs: Iterable[Node], allowed: set[Node], nodes: list[Node]) -> list[Node]:
    """Those of the `nodes` that lead to the outputs through `allowed` ones alone."""
    needed = set(outputs)
    for node in reversed(nodes):
        if node in needed:
            needed |= allowed.intersection(node.all_input_nodes)
    return [node for node in nodes if node in needed]
