"""Checks that a region's op would give what the graph expects, without building or running it.

It compiles the formula, and calls only the op's `bind` function, on the shapes that Dynamo saw.
"""

from __future__ import annotations

import ast
from typing import Any

import torch
from torch.fx import Node

from ..autodiff.reverse import with_backward
from ..emit.module import emit_module
from ..errors import Mistake, Origin, SpecError
from ..ir.program import KEY, Program
from ..ir.simplify import simplified
from ..limits import deep_stack
from ..runtime.shapes.meta import Meta
from ..spec import library
from ..spec.op_spec import parse_spec
from ..translate.translation import Translation, reporting
from . import examples
from .region import Region
from .spelling import Spelling

_HOST_SIDE = ("_runtime.planning", "_runtime.shapes")  # the parts of the runtime that `bind` uses
# By the formula's key. A str is the message of an error.
_compiled: dict[str, tuple[Any, Program, tuple[int, ...]] | str] = {}


def check(region: Region, spelling: Spelling) -> None:
    """Raises a `Mistake` that says why the op cannot take the region's place."""
    if isinstance(found := _compiled_once(spelling), str):
        raise Mistake(found)
    bind, program, order = found
    arguments = arranged(spelling, order)
    for gradient in program.backward.gradients if program.backward else ():
        position = [node.value for node in program.parameters].index(gradient.of)
        if gradient.lacking and examples.needs_gradient(arguments[position]):
            raise Mistake(f"a kernel has no derivative of {gradient.lacking}")
    values = [_described(each, node.value) for each, node in zip(arguments, program.parameters, strict=False)]
    values += [Meta(torch.int64, (), (), KEY)] * bool(program.draws)
    values += [_autocast(region)] * program.autocasts
    try:
        results = [result.meta for result in bind(*values).results][: len(region.outputs)]
    except (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise Mistake(str(error)) from None
    for node, got in zip(region.outputs, results, strict=True):
        _compare(got, _described(node, ""))


def reduces(spelling: Spelling) -> bool:
    found = _compiled_once(spelling)
    return not isinstance(found, str) and found[1].forward.reduces


def arranged(spelling: Spelling, order: tuple[int, ...]) -> list[Any]:
    """A region's arguments, in the order of the parameters of an equal formula whose own `order` is this."""
    by_position = dict(zip(order, (spelling.arguments[index] for index in spelling.order), strict=True))
    return [by_position[position] for position in sorted(by_position)]


def _compiled_once(spelling: Spelling) -> tuple[Any, Program, tuple[int, ...]] | str:
    if spelling.key not in _compiled:
        try:
            _compiled[spelling.key] = (*_bind_of(spelling), spelling.order)
        except SpecError as error:
            _compiled[spelling.key] = error.reason.removeprefix("trial.formula: ")
    return _compiled[spelling.key]


def _bind_of(spelling: Spelling) -> tuple[Any, Program]:
    with deep_stack():
        spec = parse_spec(
            {"signature": spelling.signature, "formula": spelling.formula}, Origin("", "", "trial")
        )
        translation = Translation(spec, {}, library.built_in())
        spec, program = translation.spec, with_backward(translation)
        with reporting(spec):
            program = simplified(program)
            module = ast.parse(emit_module(spec, program))
    kept: list[ast.stmt] = []
    for statement in module.body:
        match statement:
            case ast.ImportFrom(module=str(path)) if path.startswith(_HOST_SIDE):
                statement.module = path.removeprefix("_")  # gemsgen's own runtime, and not a copy of it
                kept.append(statement)
            case ast.Import() | ast.FunctionDef(name="bind"):
                kept.append(statement)
    scope: dict[str, Any] = {"__package__": __package__, "trial_kernel": None, "trial_backward_kernel": None}
    exec(compile(ast.Module(kept, []), "<trial>", "exec"), scope)
    return scope["bind"], program


def _described(argument: Any, name: str) -> Any:
    value = examples.of(argument)
    if isinstance(value, torch.Tensor):
        return Meta(
            value.dtype,
            examples.seen(value.shape),
            examples.seen(value.stride()),
            name,
            device=value.device.type,
        )
    return examples.seen(value)


def _autocast(region: Region) -> str | None:
    node: Node = region.computing[0]
    device = next(examples.tensors_in(examples.of(node))).device.type
    dtype = region.steps.autocast[node].get(device)
    return f"{device} {str(dtype).removeprefix('torch.')}" if dtype else None


def _compare(got: Meta, wanted: Meta) -> None:
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        raise Mistake(
            f"the op would give {got.dtype} {list(got.shape)}, and not {wanted.dtype} {list(wanted.shape)}"
        )
    if any(size > 1 and a != b for size, a, b in zip(got.shape, got.strides, wanted.strides, strict=True)):
        raise Mistake("the op would lay its result out in another order than eager does")
