"""The variant of a backward op that takes one of its incoming gradients as two tensors, and adds them up.

A result with two readers gets a gradient from each. In a compiled graph their sum then needs no launch.
"""

from __future__ import annotations

from typing import Any

from ..planning.call import ADDEND, Call
from ..planning.definition import Definition, Parameter
from ..shapes import view_steps
from ..shapes.meta import Meta


def definition(op: Definition, position: int) -> Definition:
    """Its first argument is added to the op's argument at `position`, and is freed once it has been read."""

    def bind(addend: Meta, *arguments: Any) -> Call:
        call = op.bind(*arguments)
        loads = {
            name + ADDEND: call.inputs[name]._replace(
                source=view_steps.replayed(addend, each.selection.steps)
            )
            for name, each in call.tensors().items()
            if each.name == arguments[position].name
        }
        return call._replace(inputs={**call.inputs, **loads}, frees=addend.name)

    parameters = (Parameter(f"_addend{len(op.parameters)}", ("Tensor",)), *op.parameters)
    return op._replace(parameters=parameters, bind=bind, variant=f"_adding{position}_{op.variant}")
