"""Parses a spec's `signature` into parameters."""

from __future__ import annotations

import ast
import keyword
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import Mistake, Origin, unknown
from ..ir import dtypes
from ..limits import MAX_PARAMETERS
from .syntax import NAMESPACES, parse_python, stripped_lines

TYPES = ("Tensor", "Scalar", "float", "int", "bool", "Sequence[int]", "dtype", "str", "None")
REQUIRED: Any = ...  # the default of a parameter that has none
_DEFAULT_TYPES = {
    "Scalar": (bool, int, float),
    "float": (int, float),
    "int": (int,),
    "bool": (bool,),
    "str": (str,),
    "None": (type(None),),
}
# Other spellings of the types, once any module's name is taken off them.
_SPELLINGS = {
    "Sequence[int]": re.compile(r"Size|([Ll]ist|[Tt]uple)\[int(, int)*(, \.\.\.)?\]"),
    "Tensor": re.compile(r"Parameter|(Bool|Byte|Double|Float|Half|Int|Long)Tensor"),
}
MEMORY_FORMATS = ("preserve_format", "contiguous_format", "channels_last", "channels_last_3d")
_WHOLE_HEADER = re.compile(r"(?:def +)?\w*+ *\((.*)\) *(?:->[^()\n]*|:)?", re.DOTALL)


@dataclass(frozen=True)
class Parameter:
    name: str
    types: tuple[str, ...] = ("Tensor", "Scalar")
    choices: tuple[Any, ...] = ()  # the values that its Literal lists
    default: Any = REQUIRED
    keyword_only: bool = False

    @property
    def can_be_tensor(self) -> bool:
        return "Tensor" in self.types

    @property
    def can_be_number(self) -> bool:
        return any(name in self.types for name in ("Scalar", "float", "int"))

    @property
    def optional(self) -> bool:
        return "None" in self.types or None in self.choices

    @property
    def has_default_dtype(self) -> bool:
        """A default dtype is kept as its name, like "torch.float32", since the compiler has no torch."""
        return "dtype" in self.types and isinstance(self.default, str)

    @property
    def options(self) -> tuple[Any, ...]:
        """All the values that the parameter can have if a Literal lists them, and otherwise ()."""
        is_listed = self.choices and set(self.types) <= {"None"}
        return (*self.choices, *([None] if self.types else [])) if is_listed else ()

    @property
    def annotation(self) -> str:
        literal = [f"Literal[{', '.join(map(repr, self.choices))}]"] if self.choices else []
        return " | ".join([*literal, *self.types])


def check_name(name: str) -> None:
    """Raises if a parameter cannot have this name."""
    if name == "out" or name.startswith("_"):
        reason = "every op has its own `out`" if name == "out" else "it starts with an underscore"
        raise Mistake(f"a parameter cannot be named {name}, as {reason}; rename it")
    if keyword.iskeyword(name):  # Python normalizes styled Unicode letters, so they can spell one
        raise Mistake(f"a parameter cannot be named {name}, as that is one of Python's keywords; rename it")


def check_count(count: int, origin: Origin) -> None:
    if count > MAX_PARAMETERS:
        raise origin.error(f"the op has {count} parameters, and the limit is {MAX_PARAMETERS}; split the op")


def spell_default(parameter: Parameter) -> str:
    value = parameter.default
    if parameter.has_default_dtype:
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value).replace("inf", "math.inf").replace("nan", "math.nan")
    return repr(value)


def spell(parameters: tuple[Parameter, ...]) -> str:
    """The parameters as they stand between a `def`'s parentheses."""
    return ", ".join(spelled(parameters))


def spelled(parameters: tuple[Parameter, ...], *extra_keywords: str, annotated: bool = True) -> list[str]:
    """The text of each parameter, with a `*` before the keyword-only ones."""
    parts: dict[bool, list[str]] = {False: [], True: []}
    for parameter in parameters:
        text = f"{parameter.name}: {parameter.annotation}" if annotated else parameter.name
        if parameter.default is not REQUIRED:
            text += (" = " if annotated else "=") + spell_default(parameter)
        parts[parameter.keyword_only].append(text)
    keywords = [*parts[True], *extra_keywords]
    return [*parts[False], *(["*", *keywords] if keywords else [])]


def parse_signature(text: str, origin: Origin) -> tuple[Parameter, ...]:
    text = "\n".join(stripped_lines(text, origin))
    if header := _WHOLE_HEADER.fullmatch(text):
        text = header[1]
    match parse_python(text, origin, "def f(\n", "\n): ...").body:
        case [ast.FunctionDef(args=arguments, body=[ast.Expr()], returns=None)]:
            pass
        case _:
            raise origin.error("expected parameters only, such as `x: Tensor, alpha: float = 1.0`")
    if arguments.vararg or arguments.kwarg or arguments.posonlyargs:
        raise origin.error("*args, **kwargs and / are not supported; name each parameter")
    if not arguments.args + arguments.kwonlyargs:
        raise origin.error("the signature is empty; leave the key out to take it from the formula")
    check_count(len(arguments.args + arguments.kwonlyargs), origin)
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    nodes = zip(arguments.args + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True)
    parameters: dict[str, Parameter] = {}
    for node, default in nodes:
        try:
            if node.arg in parameters:
                raise Mistake(f"{node.arg} is declared twice")
            parameters[node.arg] = _parameter(node, default, node in arguments.kwonlyargs)
        except Mistake as mistake:
            line = text.split("\n")[node.lineno - 1]
            raise origin.error(str(mistake), line, len(line.encode()[: node.col_offset].decode())) from None
    return tuple(parameters.values())


def _parameter(node: ast.arg, default_node: ast.expr | None, keyword_only: bool) -> Parameter:
    check_name(node.arg)
    types, choices = annotated(node.annotation) if node.annotation else (["Tensor", "Scalar"], [])
    default = REQUIRED if default_node is None else constant(default_node)
    if default is None and None not in choices:
        types.append("None")
    if "dtype" in types and ("str" in types or choices):
        raise Mistake("a parameter cannot be both a dtype and a string or a Literal")
    if "Tensor" in types and choices:
        raise Mistake("a parameter cannot be both a Tensor and a Literal")
    allowed = [kind for name in types for kind in _DEFAULT_TYPES.get(name, ())]
    is_dtype = "dtype" in types and default in (f"torch.{name}" for name in dtypes.BY_NAME)
    if default is not REQUIRED and not (type(default) in allowed or default in choices or is_dtype):
        raise Mistake(f"the default of {node.arg}, {default!r}, is not of its type")
    if type(default) is int and not -(2**63) <= default < 2**64:
        raise Mistake(f"the default of {node.arg} is too big for a 64-bit integer; write it as a float")
    if type(default) is int and "float" in types and not {"int", "Scalar"} & set(types):
        default = float(default)
    ordered = tuple(name for name in TYPES if name in types)
    return Parameter(node.arg, ordered, tuple(choices), default, keyword_only)


def annotated(node: ast.expr) -> tuple[list[str], list[Any]]:
    """The types that an annotation names, and the values that its Literals list."""
    parts: list[ast.expr] = []
    match node:
        case ast.Constant(value=str(text)):
            with suppress(SyntaxError, ValueError):
                parts = [ast.parse(text, mode="eval").body]
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            parts = [left, right]
        case ast.Subscript(value=ast.Name(id=kind) | ast.Attribute(attr=kind), slice=inner):
            elements = inner.elts if isinstance(inner, ast.Tuple) and inner.elts else [inner]
            if kind == "Literal":
                return [], [constant(element) for element in elements]
            parts = {"Optional": [inner, ast.Constant(None)], "Union": elements}.get(kind, [])
    if found := list(map(annotated, parts)):
        return [t for types, _ in found for t in types], [c for _, choices in found for c in choices]
    name = re.sub(r"^(torch\.|nn\.|typing\.)+", "", ast.unparse(node))
    name = next((plain for plain, spelling in _SPELLINGS.items() if spelling.fullmatch(name)), name)
    if name not in TYPES:
        raise Mistake(unknown("type", name, [*TYPES, "Literal"]))
    return [name], []


def constant(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=bool() | int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand) if type(number := constant(operand)) in (
            int,
            float,
        ):
            return -number
        case ast.Attribute(value=ast.Name(id=space), attr="inf" | "nan" | "pi" | "e" as name) if (
            space in NAMESPACES
        ):
            return getattr(math, name)
        case ast.Attribute(value=ast.Name(id="torch"), attr=name) if name in MEMORY_FORMATS:
            return f"torch.{name}"
        case ast.Attribute(value=ast.Name(id="torch"), attr=name) if name in dtypes.BY_NAME:
            return f"torch.{dtypes.BY_NAME[name].name}"
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value="inf" | "-inf" | "nan" as word)]):
            return float(word)
    raise Mistake(f"{ast.unparse(node)} must be a number, a string, a dtype, True, False or None")
