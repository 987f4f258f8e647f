"""Lowers one op to the functions of its module."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from . import simplify
from .interface import interface
from .ir import Node, Program
from .lower_bind import bind_function
from .lower_body import Function, Source, eager_body, triton_body
from .spec import Spec

_GENERAL_DOC = "The same with each promotion spelled out: for integers, mixed widths or scalars."


@dataclass(frozen=True)
class Lowered:
    kernels: tuple[Function, ...]
    in_eager: Function
    bind: Function


def lower(spec: Spec, program: Program) -> Lowered:
    bodies = [f"{spec.name}_kernel", f"{spec.name}_general_kernel"]
    shared = interface(program, [parameter.name for parameter in spec.parameters], bodies)
    outputs = [output.value for output in program.outputs]
    summed = program.outputs[0].terms is not None
    general = Source(outputs, summed, shared, shared.constants, program.given, program.names, program.hints)
    uniform = simplify.uniform(program)
    kernels: tuple[Function, ...]
    if uniform is None:
        kernels = (triton_body(bodies[0], general),)
    else:

        def carried(names: Mapping[Node, str]) -> dict[Node, str]:
            pairs = [(uniform.rewritten[n], name) for n, name in names.items() if n in uniform.rewritten]
            return dict(reversed(pairs))

        plain = replace(
            general,
            outputs=[uniform.rewritten[output] for output in outputs],
            constants={uniform.compute: "COMPUTE"} | shared.constants,
            given=frozenset(uniform.rewritten.get(node, node) for node in program.given),
            names=carried(program.names),
            hints=carried(program.hints),
        )
        kernels = (triton_body(bodies[0], plain), triton_body(bodies[1], general, _GENERAL_DOC))
    return Lowered(kernels, eager_body("in_eager", general), bind_function(program, shared, uniform, bodies))
