"""Lowers one pass of an op, forward or backward, to the functions of its module."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..ir import simplify
from ..ir.graph import Mark, Node, Program
from .bind import bind_function, key_function
from .interface import interface
from .kernel import Function, Source, eager_body, triton_body

_GENERAL_DOC = "The same with each promotion spelled out: for integers, mixed widths or scalars."


@dataclass(frozen=True)
class Lowered:
    kernels: tuple[Function, ...]
    helpers: tuple[Function, ...]  # in plain Python


def lower(op: str, program: Program, backward: bool = False) -> Lowered:
    suffix = "_backward" if backward else ""
    bodies = [f"{op}{suffix}_kernel", f"{op}{suffix}_general_kernel"]
    program = simplify.settled(program)
    shared = interface(program, bodies)

    def source(nodes: Mapping[Node, Node], constants: Mapping[Node, str]) -> Source:
        def carried(names: Mapping[Node, str]) -> dict[Node, str]:
            return dict(reversed([(nodes[node], name) for node, name in names.items() if node in nodes]))

        return Source(
            outputs=[nodes[output.value] for output in program.outputs],
            returns=program.returns,
            sums=program.terms is not None,
            backward=backward,
            interface=shared,
            constants={**constants, **shared.constants},
            given=frozenset(nodes[node] for node in program.given if node in nodes),
            names=carried(program.names),
            hints=carried(program.hints),
        )

    general, uniform = source(simplify.unmarked(program), {}), simplify.uniform(program)
    kernels = [triton_body(bodies[0], general)]
    if uniform:
        plain = source(uniform.nodes, {uniform.compute: "COMPUTE"})
        kernels = [triton_body(bodies[0], plain), triton_body(bodies[1], general, _GENERAL_DOC)]
    helpers = [
        eager_body(f"in_eager{suffix}", source(simplify.unmarked(program, kept=Mark.DETACH), {})),
        bind_function(program, shared, uniform, bodies, f"bind{suffix}"),
        *([key_function(program, shared)] if program.draws else []),
    ]
    return Lowered(tuple(kernels), tuple(helpers))
