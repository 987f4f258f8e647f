"""A spec's `layer` and `attributes`: the class whose `forward` calls the op, and what it reads on `self`."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import Mistake
from .formula import Formula
from .python.frames import parameters_of
from .signature import Parameter

_IMPORTED = ("math", "nn", "ops", "_ops", "torch")  # the names that `layers.py` can import
_INDEX = re.compile(r"0|[1-9][0-9]*")


@dataclass(frozen=True)
class Layer:
    name: str
    attributes: Mapping[str, str]  # the dotted path from `self` of each parameter that `forward` lacks
    # The formula's result is a tuple of one tensor. The op returns that tensor, and the layer the tuple.
    returns_single_tuple: bool = False


def layer_of(
    name: str, given: Mapping[str, str] | None, parameters: tuple[Parameter, ...], formula: Formula
) -> Layer:
    """Makes the layer. `given` is the spec's `attributes`, or None if the spec has no such key."""
    paths = {**attributes_read_by(formula), **(given or {})}
    if given is None and not paths and not _is_method(formula):
        # Nothing says what `forward` takes, so this follows torch's layers, which take one input.
        paths = {parameter.name: parameter.name for parameter in parameters[1:]}
    attributes = {each.name: paths[each.name] for each in parameters if each.name in paths}
    if any(each.name == "self" for each in parameters) and "self" not in attributes:
        raise Mistake(
            "the op has a parameter named self, which is the layer in `forward`; rename the parameter"
        )
    return Layer(name, attributes, isinstance(formula.result, ast.Tuple) and len(formula.result.elts) == 1)


def attributes_read_by(formula: Formula) -> dict[str, str]:
    """The dotted path of each `self.name` in the formula's source, by the parameter that it became."""
    read = formula.source.attributes if formula.source else {}
    return {parameter: ".".join(path) for path, parameter in read.items()}


def _is_method(formula: Formula) -> bool:
    """Whether the formula is a pasted `def` whose first parameter is `self`."""
    match formula.source.statements if formula.source else ():
        case [*_, ast.FunctionDef() as function]:
            return [each.arg for each in parameters_of(function)[:1]] == ["self"]
    return False


def check_layer_name(name: str) -> str:
    if not _is_name(name) or name.startswith("__"):
        raise Mistake(
            f"{name!r} cannot name a class: use a Python identifier, such as RMSNorm, that is no keyword and"
            " does not start with two underscores"
        )
    if name in _IMPORTED:
        raise Mistake(f"{name!r} cannot name a layer: the module `layers` imports that name")
    return name


def check_path(path: str) -> str:
    if not all(_is_name(step) or _INDEX.fullmatch(step) for step in path.split(".")):
        raise Mistake(f"expected a dotted path from self, such as weight or norm.eps, not {path!r}")
    if path.startswith("self."):
        raise Mistake(f"a path starts after self, so write {path.removeprefix('self.')!r} and not {path!r}")
    return path


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)
