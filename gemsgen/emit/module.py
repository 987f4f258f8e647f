"""Writes the module of one op: its kernels, its `bind` function, its definition and its public function."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..errors import Mistake
from ..ir.conditions import ALWAYS, Guard
from ..ir.graph import Code, Node, device_nodes
from ..ir.program import AUTOCAST, KEY, Gradient, Program, imaginary
from ..limits import MAX_SLOTS
from ..spec import signature
from ..spec.op_spec import Spec
from ..spec.signature import Parameter
from . import imports, templates, text
from .bind import HostCode
from .inputs import Inputs
from .kernel import Body
from .naming import Describer
from .text import INDENT, Text, literal

_TEMPLATE = "kernel.py.jinja"


class _Names(NamedTuple):
    """The module's names for one computation."""

    forward: str
    values: str
    backward: str
    gradients: str
    bind: str

    @staticmethod
    def of(op: str, label: str) -> _Names:
        """`label` names the side of the op's choice, if the op has one."""
        stem, title = f"{op}_{label}" if label else op, label.title().replace("_", "")
        bind = f"bind_{label}" if label else "bind"
        return _Names(
            f"{stem}_kernel", f"{title}Values", f"{stem}_backward_kernel", f"{title}Gradients", bind
        )


def emit_module(spec: Spec, program: Program) -> str:
    parts = [
        replace(each, name=imaginary(each.name)) for each in spec.parameters if each.name in program.pairs
    ]
    parameters = (*spec.parameters, *parts, *([Parameter(KEY, ("Tensor", "None"))] if program.draws else []))
    _check_slots(parameters, program)
    parameters += (Parameter(AUTOCAST, ("str", "None")),) * program.autocasts
    used = {"Definition", "Op", "Parameter", *["Gradient"] * bool(program.backward)}
    used.update("math" for each in parameters if text.needs_math((each.default, *each.choices)))
    used.update("torch" for each in parameters if each.has_default_dtype)
    used.update(["_complex"] if program.pairs else [])
    functions, reads_shapes = _functions(spec, program, used)
    code = "\n".join(line for lines in functions for line in lines)
    definition = _definition(spec, parameters, program, reads_shapes)
    digest = Text(f"0x{zlib.crc32(code.encode()):08X}")
    op = text.call("_op = Op", Text("_definition"), module=Text("__name__"), digest=digest)
    public = signature.spelled(
        spec.parameters, *([] if spec.mutates or spec.answer else ["out=None"]), annotated=False
    )
    formula = "".join(
        f"{each}\n"
        for line in spec.formula.lines
        for each in text.folded(line, INDENT, 2 * INDENT + _indent(line))
    )
    return templates.render(
        _TEMPLATE,
        origin=_origin(spec),
        formula=text.docstring(f"{spec.name}:\n\n{formula}"),
        imports=imports.import_groups(used),
        reduces="reduced" in used,
        functions=functions,
        definition=[*definition.affixed("_definition = ").lines(), *op.lines()],
        header=text.bracketed("def call(", map(Text, public), "):").lines(),
        doc=text.docstring(spec.doc or f"{spec.name}({signature.spell(spec.parameters)})"),
        run=_run(spec, program).affixed("return ").lines(INDENT),
    )


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())][: 8 * len(INDENT)]


def _functions(spec: Spec, program: Program, used: set[str]) -> tuple[list[list[str]], bool]:
    """The lines of each statement before the definition, and whether the op reads its tensors' shapes."""
    describer, choice = Describer(program.names), program.choice
    sides = dict(zip(describer.sides(choice.condition), choice[1:], strict=True)) if choice else {"": program}
    names = {label: _Names.of(spec.name, label) for label in sides}
    reserved = [*imports.RESERVED, *(name for own in names.values() for name in own if name != "bind")]
    host = HostCode(program, describer, reserved, used)
    # The checks from before the option are the same on both sides, and are made once.
    first_own = choice.condition.number if choice else -1
    functions, reads_shapes = [], False
    for label, side in sides.items():
        own, words = names[label], Describer(side.names)
        inputs = Inputs(side, words, [*reserved, "at"])
        bodies = [
            Body(own[:2], side, side.forward, inputs, _certain_loads(spec, side, side.forward.values, inputs))
        ]
        inputs.declare(bodies[0].needs, bodies[0].read_names())
        if side.backward:
            # Whatever the forward body evaluates, the backward body can evaluate under the same conditions.
            safe = bodies[0].guards | _certain_loads(spec, side, side.backward.kernel.values, inputs)
            bodies.append(Body(own[2:4], side, side.backward.kernel, inputs, safe))
            inputs.declare(bodies[1].needs, bodies[1].read_names())
        functions += [lines for body in bodies for lines in body.lines(words, used)]
        code, checks = (
            HostCode(side, words, reserved, used),
            [c for c in side.checks if c.position > first_own],
        )
        functions.append(code.bind(own.bind, checks, bodies, inputs))
        reads_shapes |= code.reads_shapes
    if choice:
        checks = [check for check in program.checks if check.position <= first_own]
        functions.append(host.choosing_bind(checks, choice.condition, *(own.bind for own in names.values())))
    functions += [host.draw_key()] if program.draws else []
    return functions, reads_shapes or host.reads_shapes


def _certain_loads(spec: Spec, program: Program, values: Iterable[Node], inputs: Inputs) -> dict[Node, Guard]:
    """Returns the loads that are safe in every call, which can go at the top and not under several `if`s."""
    optional = {KEY, *(parameter.name for parameter in spec.parameters if parameter.optional)}
    optional |= set(map(imaginary, optional))
    loads = (
        node
        for node in device_nodes(values)
        if node.code is Code.LOAD and node.args[0].code is Code.PARAMETER
    )
    return {
        load: ALWAYS
        for load in loads
        if load.args[0].value not in optional and inputs.of(load).step in (None, *program.certain_nodes)
    }


def _definition(spec: Spec, parameters: Iterable[Parameter], program: Program, reads_shapes: bool) -> Text:
    """Writes the `Definition(...)` call, leaving out the fields that have the runtime's default value."""
    names = [parameter.name for parameter in spec.parameters]
    first = [parameter.can_be_tensor for parameter in spec.parameters].index(True)
    results = program.forward.results
    tensors = {parameter.name for parameter in spec.parameters if parameter.can_be_tensor}
    read_after = (pair for pair in spec.formula.read_after if tensors.issuperset(pair))
    deciding = program.shaped_by()
    facts = {
        "results": (len(results), 1),
        "pieces": (tuple(len(result.pieces) for result in results) if program.forward.has_cat else (), ()),
        "reads_shapes": (reads_shapes, False),
        "takes_numbers": (spec.takes_numbers, False),
        "targets": (tuple(name and names.index(name) for name in spec.mutates) or (first,), (0,)),
        "unrecorded": (
            tuple(i for i, name in enumerate(spec.mutates) if name in spec.formula.unrecorded),
            (),
        ),
        "read_after": (tuple(sorted((names.index(a), names.index(b)) for a, b in read_after)), ()),
        "returned": (spec.returned, 0),
        "shaped_by": (
            tuple(
                p.name for p in spec.parameters if p.name in deciding and {"float", "Scalar"} & set(p.types)
            ),
            (),
        ),
        "has_spaces": (bool(program.backward and not program.backward.kernel.terms), False),
        "projects": (program.projects, False),
        "saves": (program.most_saved, 0),
        "saves_results": (tuple(program.backward.saved_results) if program.backward else (), ()),
    }
    fields = {"parameters": text.bracketed("[", map(_parameter, parameters), "]"), "bind": Text("bind")}
    if program.backward:
        fields["gradients"] = text.bracketed("[", map(_gradient, program.backward.gradients), "]")
    return text.call("Definition", literal(spec.name), **fields, **_unusual(facts))


def _parameter(parameter: Parameter) -> Text:
    choices = {"choices": literal(parameter.choices)} if parameter.choices else {}
    types = [literal(parameter.types)] if parameter.types else []
    return text.call("Parameter", literal(parameter.name), *types, **choices)


def _gradient(gradient: Gradient) -> Text:
    facts = {
        "reads": (gradient.reads, ()),
        "fed_by": (gradient.fed_by, (0,)),
        "lacking": (gradient.lacking, ""),
        "depends_on_options": (gradient.depends_on_options, False),
        "same_as": (gradient.same_as, ""),
    }
    return text.call("Gradient", literal(gradient.of), **_unusual(facts))


def _unusual(facts: Mapping[str, tuple[object, object]]) -> dict[str, Text]:
    """Given each field's value and its default, returns the fields in which the two differ."""
    return {key: literal(value) for key, (value, default) in facts.items() if value != default}


def _run(spec: Spec, program: Program) -> Text:
    """Writes what the public function returns. It uses names such as `_op`, which no parameter can hide."""
    names = [_passed(spec, program, parameter) for parameter in spec.parameters]
    names += [Text(f"_complex.imag({name})") for name in program.pairs]
    tensors = (Text(parameter.name) for parameter in spec.parameters if parameter.can_be_tensor)
    hidden = [text.call("_draw_key", *names)] if program.draws else []
    hidden += [text.call("_op.autocast", *tensors)] if program.autocasts else []
    arguments = text.tuple_of([*names, *hidden])
    if spec.answer:
        if len(program.forward.results) > 1 or spec.mutates or spec.foreach:
            raise Mistake("item() needs an op with one result, and without `mutates` or `foreach`")
        return text.call("_op.run", arguments).affixed(*spec.answer.split("{0}"))
    if not spec.mutates:
        return text.call("_op.run", arguments, Text("out"))
    shown = (
        "" if spec.returned == len(spec.mutates) else "[0]" if spec.returned == 1 else f"[:{spec.returned}]"
    )
    if spec.may_skip_updates:
        return text.call("_op.run_and_update", arguments).affixed("", shown)
    return text.call("_op.run", arguments, Text("_op.IN_PLACE")).affixed("", shown)


def _passed(spec: Spec, program: Program, parameter: Parameter) -> Text:
    if parameter.name not in program.pairs:
        return Text(parameter.name)
    is_target = parameter is next(each for each in spec.parameters if each.can_be_tensor) and not spec.answer
    return Text(f"_complex.real({parameter.name}{', out' * is_target})")


def _check_slots(parameters: Iterable[Parameter], program: Program) -> None:
    """Raises if the op's `torch.library` schema would have more arguments than PyTorch allows.

    This counts as the runtime's `LibraryOp` does: a slot for each kind of value that a parameter takes, and
    one for the digest. The backward op adds one for each incoming gradient and for each tensor that is saved,
    and two for `wide` and `wanted`.
    """
    slots = 1 + (len(backward.parameters) + program.most_saved + 2 if (backward := program.backward) else 0)
    for parameter in parameters:
        kinds = {
            name if name in ("Tensor", "Sequence[int]", "dtype") else "Scalar"
            for name in parameter.types
            if name != "None"
        }
        kinds |= {"str" if isinstance(c, str) else "Scalar" for c in parameter.choices if c is not None}
        slots += len(kinds)
    if slots <= MAX_SLOTS:
        return
    pieces = len(backward.parameters) if backward else 0
    if 2 * pieces > slots:
        cause = f"its {pieces} outputs and parts of a cat each take one for a gradient, so join fewer"
    elif any(parameter.can_be_tensor and parameter.can_be_number for parameter in parameters):
        cause = "a `Tensor | Scalar` takes two, so give each parameter one type"
    else:
        cause = "pass fewer"
    raise Mistake(
        f"the op would need {slots} of the {MAX_SLOTS} arguments that PyTorch allows: {cause}, or split it"
    )


def _origin(spec: Spec) -> list[str]:
    """Returns a module's first comment, with any `coding=` broken up so that it declares no encoding."""
    file = re.sub(r"coding(?=[:=])", "coding ", text.quoted(Path(spec.origin.path).name)[1:-1])
    origin = f"Generated by gemsgen from [{spec.name}] in {file} and {_TEMPLATE}. Do not edit."
    return text.folded(origin, "# ", "# ")
