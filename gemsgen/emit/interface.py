"""The parameters that pass between an op's `bind` function and its kernel, and their names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..ir.graph import Code, Node, Program, argument_of, device_nodes
from .text import Namer

# The runtime's modules of arithmetic, which the primitives' spellings name.
ARITHMETIC = """
airy bessel error_functions fast gamma_functions incomplete_gamma modified_bessel polynomials powers
trigonometry
""".split()
# What else generated code refers to. A user's name that is one of these gets a suffix.
RESERVED = """
at builtins view_steps eager fn libdevice load math meta philox store tl torch triton views
abs bool complex float int isinstance len
Call COMPUTE FAST UNUSED IndexError NotImplementedError RuntimeError TypeError ValueError
""".split()


@dataclass(frozen=True)
class Interface:
    """Each mapping goes from a node to the name of its parameter."""

    arguments: dict[str, str]  # the op's parameters, by their names in the spec
    outputs: tuple[str, ...]
    operands: dict[Node, str]  # the host node of a load
    scalars: dict[tuple[Node, ...], str]  # the args of a SCALAR node
    constants: dict[Node, str]  # host nodes: compute types, dtypes and flags
    namer: Namer  # has all of these names taken


def is_literal(node: Node) -> bool:
    return node.code is Code.SCALAR and node.args[0].is_constant


def interface(program: Program, functions: Sequence[str]) -> Interface:
    """`functions` are the names that the module itself defines."""
    namer = Namer([*ARITHMETIC, *RESERVED, *functions])
    arguments = {
        name: namer.fresh(name.lstrip("_"))
        for name in sorted(program.parameters, key=lambda name: name[0] == "_")
    }
    arguments = {name: arguments[name] for name in program.parameters}
    nodes = device_nodes(o.value for o in program.outputs)
    outputs = tuple(namer.fresh(output.name) for output in program.outputs)
    unused = dict(arguments)

    def value_name(node: Node, otherwise: str) -> str:
        if node.code is Code.PARAMETER:
            return unused.pop(node.value, None) or namer.fresh(node.value.lstrip("_"))
        return namer.fresh(program.names.get(node) or program.hints.get(node) or otherwise)

    loads = sorted((n.args[0] for n in nodes if n.code is Code.LOAD), key=lambda node: node.number)
    operands = {source: value_name(source, _source_name(source)) for source in loads}
    passed = dict.fromkeys(n.args for n in nodes if n.code is Code.SCALAR and not is_literal(n))
    scalars = {args: value_name(args[0], _slug(args[0]) or "scalar") for args in passed}

    def needed(*codes: Code, position: int) -> list[Node]:
        found = (node.args[position] for node in nodes if node.code in codes)
        return [node for node in dict.fromkeys(found) if not node.is_constant]

    types = needed(Code.CONVERT, Code.SCALAR, position=1)
    constants = {t: "COMPUTE" if len(types) == 1 else namer.fresh(f"T{i}") for i, t in enumerate(types)}
    cast_to = [*needed(Code.CAST, Code.BITCAST, position=1), *needed(Code.BITCAST, position=2)]
    constants |= {dtype: namer.fresh("DTYPE") for dtype in dict.fromkeys(cast_to)}
    for flag in sorted(needed(Code.SELECT, position=0), key=lambda node: node.number):
        constants[flag] = namer.fresh((program.names.get(flag) or _slug(flag) or "option").upper())
    return Interface(arguments, outputs, operands, scalars, constants, namer)


def _source_name(source: Node) -> str:
    name = argument_of(source)
    return "uniform" if name == "_key" else name.lstrip("_")


_WORDS = {"==": "is", "!=": "is_not", "<=": "at_most", ">=": "at_least", "<": "below", ">": "above"}
_WORDS |= {"+": "plus", "-": "minus", "*": "times", "/": "over"}


def _slug(node: Node, depth: int = 2) -> str:
    """A name that says what a short host expression is, or nothing."""
    if node.code is Code.PARAMETER:
        return str(node.value).lstrip("_")
    if node.is_constant:
        words = str(getattr(node.value, "name", node.value)).replace("-", "minus_")
    elif not depth or not all(parts := [_slug(arg, depth - 1) for arg in node.args]):
        return ""
    elif node.code is Code.IS_SCALAR:
        words = "_".join([*parts, "is_scalar" if len(parts) == 1 else "are_scalars"])
    elif node.code is Code.PYTHON:
        template = re.sub(r"^\w+\.", "", node.value)
        words = re.sub(r"[-+*/=!<>]+", lambda m: f" {_WORDS.get(m[0], '')} ", template).format(*parts)
    else:
        return ""
    name = re.sub(r"\W+", "_", words, flags=re.ASCII).strip("_").lower()
    return name if len(name) <= 32 and (depth < 2 or name.isidentifier()) else ""
