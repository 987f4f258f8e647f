"""Names a kernel's variables. A name is used again once its old value is dead, as in `x = x + bias`."""

from __future__ import annotations

import keyword
from collections import defaultdict
from collections.abc import Collection, Mapping

from ..ir.conditions import Path, are_compatible
from ..ir.graph import Code, Node
from ..ir.program import Names
from .naming import Describer, candidates
from .statements import Block, Statement, in_order
from .terms import Term, Variable, walk

_RETRIED = 16  # of the numbered names in use; trying them all would be quadratic for a long formula


def name_locals(
    block: Block,
    returned: Term,
    inherited: Mapping[Node, str],
    reserved: Collection[str],
    describer: Describer,
    names: Names,
) -> None:
    """Sets the name of each variable that the block assigns.

    `inherited` gives the variables that take over the name of a parameter, as in `x = load(x, at)`.
    """
    statements = [*in_order(block), Statement((), (), [], value=returned)]
    assignments: dict[Variable, list[tuple[int, Statement]]] = defaultdict(list)
    mentions: dict[Variable, list[tuple[int, Path]]] = defaultdict(list)
    for line, statement in enumerate(statements):
        assert statement.value is not None
        for term in (*walk(statement.value), statement.target):
            if isinstance(term, Variable):
                mentions[term].append((line, statement.path))
        if statement.target:
            assignments[statement.target].append((line, statement))

    def overwrites(new: Variable, old: Variable) -> bool:
        """Whether `new` can be assigned while `old` is still needed. A copy of `old` does no harm."""
        return mentions[old][-1][0] > assignments[new][0][0] and any(
            statement.value is not old
            and any(later > line and are_compatible(path, statement.path) for later, path in mentions[old])
            and (old.node in inherited or is_assigned(old, line, statement.path))
            for line, statement in assignments[new]
        )

    def is_assigned(variable: Variable, before: int, path: Path) -> bool:
        return any(line < before and are_compatible(each.path, path) for line, each in assignments[variable])

    holders: dict[str, list[Variable]] = defaultdict(list)
    for variable in assignments:
        if variable.node in inherited:
            variable.name = inherited[variable.node]
            holders[variable.name].append(variable)
    highest: dict[str, int] = defaultdict(int)  # for `x`, it is 7 once `x_7` is in use
    for variable in (each for each in assignments if not each.name):
        wanted, *_ = unnumbered = describer.choices(variable.node, _second_choice(variable.node, names))
        first_number = max(2, highest[wanted] - _RETRIED)
        choices = candidates(*unnumbered, first_number=first_number)
        for number, name in enumerate(choices, first_number - len(unnumbered)):
            is_allowed = name not in reserved and name != "__debug__" and not keyword.iskeyword(name)
            if is_allowed and not any(
                overwrites(variable, o) or overwrites(o, variable) for o in holders[name]
            ):
                variable.name, highest[wanted] = name, max(number, highest[wanted])
                holders[name].append(variable)
                break


def _second_choice(node: Node, names: Names) -> str:
    """How to change a variable's name if that name still holds a live value."""
    if node in names.gradient_of and not names.of(node):
        return "{}_term"
    return "promoted_{}" if node.code is Code.CONVERT and not names.of(node) else ""
