"""Builds the template of the `Call(...)` that `bind` returns for one body."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ..ir import host_functions as functions
from ..ir.conditions import Guard, both
from ..ir.graph import Code, Node
from ..ir.program import Gradient, Program, Result
from . import terms, text
from .inputs import Input, Inputs, Role
from .kernel import Body
from .terms import Brackets, Guarded, Template
from .text import Text


def inputs_of(
    program: Program, body: Body, needs: Mapping[Input, Guard], names: Inputs, opening: str
) -> Brackets:
    """The dictionary of what some of the body's parameters get."""
    backward = program.backward
    optional_grads = backward.grads if backward and backward.grads[1:] else ()

    def entry(given: Input, guard: Guard) -> Template:
        if given.node is None:
            results = (Guarded(result.when, result.type) for result in body.kernel.results)
            return terms.call("meta.gradient_bits" if body.is_backward else "meta.narrowest_bits", *results)
        if given.role is Role.FLAG and given.node.code is Code.IS_NONE:  # the flag HAS_X says the opposite
            return program.types.host.not_(given.node)
        if given.role >= Role.DTYPE:
            return Guarded(guard, given.node, is_plain_if_known=True)
        record = "incoming" if _viewed(given.node) in optional_grads else given.role.name.title()
        rounding = {"rounded_as": text.literal(given.rounded_as)} if given.rounded_as else {}
        return Guarded(guard, terms.call(record, *filter(None, (given.node, given.step)), **rounding))

    return terms.dictionary(
        {names.name(given): entry(given, guard) for given, guard in needs.items()}, opening
    )


def call_of(
    body: Body,
    inputs: Template,
    gradients: Collection[Gradient] = (),
    saved: Collection[int] = (),
    backward: str = "",
) -> Brackets:
    """`gradients` are those of the op if this is its forward call. `saved` is as in `Backward`.

    `backward` is the name of the function that binds the backward call.
    """
    kernel, options = body.kernel, dict[str, Template]()
    if kernel.terms:
        options["terms"] = kernel.terms
    if kernel.statistics:
        statistics = [_statistic(each, index in saved) for index, each in enumerate(kernel.statistics)]
        options["statistics"] = terms.sequence("[]", statistics)
    if votes := body.votes:
        options["votes"] = terms.truth(votes)
    if (cost := body.cost) > 1:  # no rule of the planner's tells 1 from 0
        options["cost"] = Text(str(cost))
    if reaches := {each.of: each.reaches for each in gradients if each.depends_on_options}:
        truths: dict[str, Template] = {
            name: terms.sequence("()", list(map(terms.truth, guards))) for name, guards in reaches.items()
        }
        options["reaches"] = terms.dictionary(truths)
    if backward:
        options["backward"] = Text(backward)
    results = [
        terms.call("Result", Guarded(each.when, each.type), **_pieces(each)) for each in kernel.results
    ]
    return terms.call("Call", Text(body.name), inputs, terms.sequence("[]", results), **options)


def _statistic(result: Result, is_saved: bool) -> Template:
    assert result.reduction is not None
    fields = _pieces(result)
    if result.reduction.combine != "sum":
        fields["combine"] = text.literal(result.reduction.combine)
    if result.reduction.peak:
        fields["peak"] = result.reduction.peak
    if result.reduction.along:
        fields["along"] = result.reduction.along
    if (is_reversed := result.reduction.is_reversed) and (is_reversed.value or not is_reversed.is_constant):
        fields["is_reversed"] = is_reversed
    if is_saved:
        fields["is_saved"] = terms.TRUE
    nones = {"terms": text.literal((None,) * len(result.pieces))} if result.pieces[1:] else {}
    unused = text.call("Result", Text("None"), **nones)
    return Guarded(result.when, terms.call("Result", result.type, **fields), unused)


def _pieces(result: Result) -> dict[str, Template]:
    """The fields of a `Result(...)` that say where each of its values goes."""
    if not result.pieces:
        return {"has_values": terms.FALSE}
    guarded = [(both(result.when, piece.when), piece) for piece in result.pieces]
    fields: dict[str, Template] = {}
    if any(piece.view for piece in result.pieces):
        fields["pieces"] = terms.sequence("()", [Guarded(when, p.view or result.type) for when, p in guarded])
    if shapes := [Guarded(when, piece.terms) for when, piece in guarded if piece.terms]:
        fields["terms"] = terms.sequence("()", shapes)
    return fields


def _viewed(source: Node) -> Node:
    while source.value is functions.VIEW_OF:
        source = source.args[0]
    return source
