"""The values that an op is tried with for its parameters other than tensors."""

from __future__ import annotations

import ast
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..ir import dtypes
from ..package.manifest import Entry
from ..spec.signature import MEMORY_FORMATS, REQUIRED, Parameter
from .case import tensor_names
from .eager_formula import parsed
from .indexing import uses

_TORCHS = [f"torch.{name}" for name in (*MEMORY_FORMATS, *dtypes.BY_NAME)]  # a manifest has these as text
_DTYPES = (torch.float32, torch.bfloat16, torch.float64, torch.int32)
_ORDERS = (1, 0, float("inf"))  # of a norm


def options(op: Entry, base: Mapping[str, Any], quick: bool) -> Iterator[dict[str, Any]]:
    """Yields the base call with one argument changed at a time, and then with several changed."""
    choices = {parameter.name: scalars(op, parameter) for parameter in op.parameters}
    changes = [{name: value} for name, values in choices.items() for value in values]
    generator = random.Random(0)
    varying = [name for name, values in choices.items() if values]
    for _ in range((4 if quick else 12) if len(varying) > 1 else 0):
        names = generator.sample(varying, generator.randint(2, len(varying)))
        changes.append({name: generator.choice(choices[name]) for name in names})
    for change in changes:
        arguments = {**base, **change}
        if tensor_names(op, arguments):
            yield arguments


def scalars(op: Entry, parameter: Parameter) -> list[Any]:
    """The values other than tensors to try for a parameter, the most ordinary first."""
    numbers: list[Any] = []
    position = op.parameters.index(parameter)
    if {"Scalar", "float"} & set(parameter.types):
        numbers += [round(0.3 + 0.05 * (position % 12), 2), -1.75]
    if (op.summed or uses(op).is_indexing) and "int" in parameter.types and names_dims(parameter):
        numbers += [-1, 0, 1, -2]
    elif {"Scalar", "int"} & set(parameter.types):
        numbers += [3, -2]
        numbers += [2, 1, 16] if op.summed and "group" in parameter.name else []
    if op.summed and parameter.name in ("p", "ord") and parameter.can_be_number and not op.random:
        numbers += [3, *(_ORDERS if {"Scalar", "float"} & set(parameter.types) else _ORDERS[:2])]
    if parameter.can_be_number:
        numbers += _tested_values(op, parameter.name)
        if domain := op.domain.get(parameter.name):
            inside = [number for number in numbers if domain[0] <= number <= domain[1]]
            numbers = [*inside, (domain[0] + domain[1]) / 2, *domain]
        if "Scalar" not in parameter.types:
            numbers = list(map(float if "float" in parameter.types else int, numbers))
    values = [] if parameter.default in (REQUIRED, None) else [parameter.default]
    values += [*numbers, *parameter.choices, *([False, True] if "bool" in parameter.types else [])]
    values += _DTYPES if "dtype" in parameter.types else []
    values += _strings(op) if "str" in parameter.types else []
    if "Sequence[int]" in parameter.types and names_dims(parameter):
        values += [(-1,), (0, -1), (0,)]
    if parameter.optional:
        values.insert(0 if parameter.default is None and not parameter.can_be_number else len(values), None)
    values = [getattr(torch, v[6:]) if v in _TORCHS else v for v in values]
    return list({repr(value): value for value in values}.values())


def _strings(op: Entry) -> list[str]:
    """Each string in the formula, the strings that torch's functions take, and one unknown string."""
    nodes = parsed(op.formula).nodes()
    own = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return [*own, "none", "mean", "tanh", "other"]


def _tested_values(op: Entry, name: str) -> Iterator[float]:
    """The numbers that the formula's conditionals compare a parameter with."""
    for test in parsed(op.formula).tests():
        nodes = list(ast.walk(test))
        if any(isinstance(node, ast.Name) and node.id == name for node in nodes):
            for node in nodes:
                for operand in node.comparators if isinstance(node, ast.Compare) else ():
                    match operand:
                        case ast.Constant(value=int() | float() as number):
                            yield number
                        case ast.UnaryOp(
                            op=ast.USub(), operand=ast.Constant(value=int() | float() as number)
                        ):
                            yield -number


def names_dims(parameter: Parameter) -> bool:
    return parameter.name.endswith(("dim", "dims", "axis", "axes"))


def names_sizes(parameter: Parameter) -> bool:
    """Whether the parameter is a shape, as `normalized_shape` is. Its values follow from the tensors."""
    return "Sequence[int]" in parameter.types and not names_dims(parameter)
