"""One op's TOML table, checked and turned into frozen data."""

from __future__ import annotations

import ast
import keyword
import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from ..errors import Mistake, Origin, unknown
from ..ir import dtypes
from .formula import Formula, parse_formula
from .layer import Layer, check_layer_name, check_path, layer_of
from .signature import Parameter, check_count, check_name, parse_signature

PROMOTIONS = (
    "default",
    "int_to_float",
    "always_bool",
    "bool_to_long",
    "no_opmath",
    "complex_to_float",
)
EXCEPTIONS = ("RuntimeError", "ValueError", "TypeError", "IndexError", "NotImplementedError")
# The operator methods that an alias can name.
OPERATORS = ("__and__", "__or__", "__xor__", "__lshift__", "__rshift__")
KEYS = tuple(
    "formula signature promotion dtypes reference grad requires mutates foreach aliases doc domain"
    " shapes takes_numbers tolerance layer attributes".split()
)

NEVER_ASSIGNED = "the formula never assigns to {0}; give its new value as `{0} = ...`"

T = TypeVar("T")


@dataclass(frozen=True)
class Promotion:
    kind: str
    arguments: tuple[str, ...]  # the parameters that decide the common dtype


@dataclass(frozen=True)
class Requirement:
    condition: Formula
    exception: str
    message: str


@dataclass(frozen=True)
class Tolerance:
    """What the validator allows beyond eager's own error."""

    ulps: float | None = None
    rtol: float = 0.0
    atol: float = 0.0


@dataclass(frozen=True, eq=False)
class Spec:
    name: str
    origin: Origin
    formula: Formula
    parameters: tuple[Parameter, ...]
    promotion: tuple[Promotion, ...]  # none, one for all outputs, or one for each
    dtypes: tuple[str, ...]  # names of dtypes and classes; empty for all
    reference: str
    grad: Mapping[str, Formula]
    requires: tuple[Requirement, ...]
    aliases: tuple[str, ...]
    doc: str
    domain: Mapping[str, tuple[float, float]]
    tolerance: Tolerance
    # For each output of `formula`, the parameter that it is written to, or None. An updated parameter that
    # the user's formula does not return is added as an output, so the op returns only the first `returned`.
    # Without the `mutates` key these are () and 0.
    mutates: tuple[str | None, ...] = ()
    returned: int = 0
    passed: tuple[str, ...] = ()  # those of `mutates` that are updated by ops which the formula calls
    foreach: bool = False
    takes_numbers: bool = False
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()  # the shapes that tensors are validated on
    answer: str = ""  # if the formula ends in item(): the code that gives the Python value, as "{0}.item()"
    layer: Layer | None = None

    @property
    def as_written(self) -> Formula:
        """The formula without the outputs that `mutates` has added."""
        if self.returned == len(self.mutates):
            return self.formula
        assert isinstance(whole := self.formula.result, ast.Tuple)
        first, *others = outputs = whole.elts[: self.returned]
        return replace(self.formula, result=ast.copy_location(ast.Tuple(outputs), whole) if others else first)

    @property
    def may_skip_updates(self) -> bool:
        """Whether only a call can tell which arguments it updates, as when one of them can be None."""
        has_optional = any(each.optional and each.name in self.mutates for each in self.parameters)
        return bool(self.passed) or (has_optional and not (self.foreach or self.promotion or self.grad))

    def is_copy_of(self, other: Spec | None) -> bool:
        """Whether both have the same parameters, and the same formula or the same `reference`.

        The reference counts so that a user's copy of a built-in op is still one after a release rewords that
        op. It does not count for an op with `mutates`, whose updates only its own formula can tell.
        """
        if other is None or self.parameters != other.parameters:
            return False
        has_same_reference = "" != self.reference == other.reference and not other.mutates
        return self.formula.text == other.formula.text or has_same_reference


def parse_spec(table: Any, origin: Origin) -> Spec:
    """The table's `formula` is text, or a `Formula` that has been read from a function."""

    def field(key: str, parse: Callable[[Any], T], default: T) -> T:
        try:
            return parse(table[key]) if key in table else default
        except Mistake as mistake:
            raise origin.at(key).error(str(mistake)) from None

    if not isinstance(table, dict):
        raise origin.error("expected a table: put a line such as [my_op] above the op's keys")
    try:
        check_op_name(origin.op)
    except Mistake as mistake:
        raise origin.error(str(mistake)) from None
    for key in table:
        if key not in KEYS:
            raise origin.at(key).error(unknown("key", key, KEYS))
    declared = field("signature", lambda t: parse_signature(_string(t), origin.at("signature")), None)
    formula = field("formula", lambda text: _formula(text, origin.at("formula"), declared or ()), None)
    if formula is None:
        raise origin.error('there is no formula; add one, such as formula = "x * sigmoid(x)"')
    parameters = declared or (formula.parameters if formula.is_function else _free_parameters(formula))
    check_count(len(parameters), formula.origin)
    if not any(parameter.can_be_tensor for parameter in parameters):
        raise origin.at("signature" if declared else "formula").error("the op has no tensor parameter")
    formula, answer = _without_item(formula)
    updating = partial(_mutating, parameters, formula)
    # A function changes its arguments as it would in Python. Any other formula has to say that it means to.
    tensors = [parameter.name for parameter in parameters if parameter.can_be_tensor]
    implied = [name.id for name in formula.changed if formula.is_function and name.id in tensors]
    whole, mutates, returned = field("mutates", updating, updating(implied))
    for name in formula.changed:
        if name.id not in mutates and name.id in tensors:
            fixes = f"list it in `mutates`, or leave it as it is with `{name.id} = ...`"
            raise formula.error(name, f"this changes the argument {name.id} in place; {fixes}")
    for key in formula.outdated.keys() & {*mutates}:
        raise formula.outdated[key]
    for target in formula.rebound:
        if (key := ast.unparse(target)) in mutates:
            raise formula.error(
                target,
                f"{key} was changed in place above, so it is unclear which value it is to keep;"
                f" give this one another name, or write {key}.copy_(...)",
            )
    attributes = field("attributes", lambda value: _attributes(value, parameters), None)
    if attributes is not None and "layer" not in table:
        raise origin.at("attributes").error('only a layer has attributes; name one, as in layer = "RMSNorm"')
    return Spec(
        name=origin.op,
        origin=origin,
        formula=whole,
        parameters=parameters,
        promotion=field("promotion", lambda v: tuple(_promotion(p, parameters) for p in _strings(v)), ()),
        dtypes=field("dtypes", _dtypes, ()),
        reference=field("reference", _reference, ""),
        grad=field("grad", lambda value: _grad(value, parameters, origin), {}),
        requires=field("requires", lambda value: _requires(value, parameters, origin.at("requires")), ()),
        aliases=field("aliases", lambda value: tuple(_alias(name, origin.op) for name in _words(value)), ()),
        doc=field("doc", _string, ""),
        domain=field("domain", lambda value: _domain(value, parameters), {}),
        tolerance=field("tolerance", _tolerance, Tolerance()),
        mutates=mutates,
        returned=returned,
        foreach=field("foreach", _boolean, False),
        takes_numbers=field("takes_numbers", partial(_takes_numbers, parameters), False),
        shapes=field("shapes", lambda value: _shapes(value, parameters), ()),
        answer=answer,
        layer=field("layer", partial(_layer, attributes, parameters, formula), None),
    )


def with_passed(spec: Spec, name: str, is_unrecorded: bool) -> Spec:
    """The spec, once it is known that an op which the formula calls updates this argument."""
    formula = spec.as_written
    formula = replace(formula, unrecorded=formula.unrecorded - {name} | {*[name] * is_unrecorded})
    formula, mutates, returned = _mutating(spec.parameters, formula, [*filter(None, spec.mutates), name])
    return replace(spec, formula=formula, mutates=mutates, returned=returned, passed=(*spec.passed, name))


def _formula(value: Any, origin: Origin, parameters: tuple[Parameter, ...]) -> Formula:
    if isinstance(value, Formula):
        return value
    return parse_formula(_string(value), origin, [parameter.name for parameter in parameters])


def public_name(name: str, form: str) -> str | None:
    """Returns the function name for one form of an op, such as `add_` for the form "_".

    An operator has only a plain and an in-place form (`__and__`, `__iand__`), and gives None for others.
    """
    if name in OPERATORS:
        return {"": name, "_": f"__i{name[2:]}"}.get(form)
    return name + form


def _alias(name: str, op: str) -> str:
    private = name == f"_{op}" and name not in ("_builtins", "_import_module")  # ops.py uses both names
    return name if name in OPERATORS or private else check_op_name(name)


def _without_item(formula: Formula) -> tuple[Formula, str]:
    """Takes a closing `.item()` off the formula, and returns the rest with the template for `Spec.answer`."""
    result, template = formula.result, "{0}.item()"
    if isinstance(result, ast.UnaryOp) and isinstance(result.op, ast.Not):
        result, template = result.operand, f"not {template}"
    match result:
        case ast.Call(func=ast.Attribute(value=tensor, attr="item"), args=[], keywords=[]):
            return replace(formula, result=tensor), template
    return formula, ""


def _mutated(value: Any, parameters: tuple[Parameter, ...], formula: Formula) -> tuple[str, ...]:
    tensors = [parameter.name for parameter in parameters if parameter.can_be_tensor]
    calls = [node for node in formula.nodes() if isinstance(node, ast.Call)]
    # A call may update its argument, which only `translate/` can tell.
    given = [each for call in calls for each in (*call.args, *(word.value for word in call.keywords))]
    given += [call.func.value for call in calls if isinstance(call.func, ast.Attribute)]
    assigned = formula.assigned() | {each.id for each in given if isinstance(each, ast.Name)}
    names = tuple(dict.fromkeys(map(_name, _words(value))))
    for name in names:
        if name not in tensors:
            raise Mistake(unknown("tensor parameter", name, tensors))
        if name not in assigned:
            raise Mistake(NEVER_ASSIGNED.format(name))
    return names


def _mutating(
    parameters: tuple[Parameter, ...], formula: Formula, value: Any
) -> tuple[Formula, tuple[str | None, ...], int]:
    """Returns the formula with an output for each updated parameter, `Spec.mutates` and `Spec.returned`."""
    if not (mutated := _mutated(value, parameters, formula)):
        return formula, (), 0
    result = formula.result
    outputs = result.elts if isinstance(result, ast.Tuple) else [result]
    names = [output.id if isinstance(output, ast.Name) else None for output in outputs]
    targets = [name if name in mutated and name not in names[:i] else None for i, name in enumerate(names)]
    if hidden := [name for name in mutated if name not in targets]:
        more = (ast.copy_location(ast.Name(name), result) for name in hidden)
        result = ast.copy_location(ast.Tuple([*outputs, *more]), result)
    return replace(formula, result=result), (*targets, *hidden), len(outputs)


def _takes_numbers(parameters: tuple[Parameter, ...], value: Any) -> bool:
    if _boolean(value) and not (parameters[0].can_be_tensor and parameters[0].can_be_number):
        raise Mistake(f"the first parameter, {parameters[0].name}, has to be a `Tensor | Scalar` for this")
    return bool(value)


def _boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise Mistake(f"expected true or false, without quotes, not {value!r}")
    return value


def check_op_name(name: str) -> str:
    plain = name.isidentifier() and name.isascii()  # NVIDIA's assembler takes nothing else
    if not plain or keyword.iskeyword(name) or name.startswith("_") or len(name) > 100:
        raise Mistake(
            f"{name!r} cannot name an op: use up to 100 ASCII letters, digits and underscores, start with"
            " a letter, and avoid Python's keywords"
        )
    if re.fullmatch(r"con|prn|aux|nul|com\d|lpt\d", name, re.IGNORECASE):
        raise Mistake(f"{name!r} cannot name an op: Windows allows no file of that name")
    if name in ("name", "Ellipsis", "NoneType"):
        raise Mistake(f"{name!r} cannot name an op: torch.library keeps that name for itself")
    return name


def can_name_op(name: str) -> bool:
    try:
        return bool(check_op_name(name))
    except Mistake:
        return False


def _free_parameters(formula: Formula) -> tuple[Parameter, ...]:
    names = formula.free_names()
    check_count(len(names), formula.origin)
    for name in names:
        try:
            check_name(name.id)
        except Mistake as mistake:
            raise formula.error(name, str(mistake)) from None
    known = {parameter.name: parameter for parameter in formula.parameters}
    return tuple(known.get(name.id) or Parameter(name.id, _free_types(formula, name.id)) for name in names)


def _free_types(formula: Formula, name: str) -> tuple[str, ...]:
    """Infers an undeclared parameter's types: `Tensor | Scalar`, unless a conditional tests it.

    `a if x is None else b` lets `x` be None too, and `a if x else b` makes it a `Scalar`.
    """
    types: tuple[str, ...] = ("Tensor", "Scalar")
    for test in formula.tests():
        match test:
            case ast.Compare(left=ast.Name(id=tested), comparators=[ast.Constant(value=None)]) if (
                tested == name
            ):
                types = ("Tensor", "Scalar", "None")
            case ast.Name(id=tested) if tested == name:
                return ("Scalar",)
    return types


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise Mistake(f"expected a string in quotes, not {value!r}")
    return value


def _strings(value: Any) -> list[str]:
    return [_string(each) for each in (value if isinstance(value, list) else [value])]


def _words(value: Any) -> list[str]:
    """Returns the names in a list of strings, or in one string with commas, such as "float32, float64"."""
    return [word.strip() for text in _strings(value) for word in text.split(",")]


def _name(text: str) -> str:
    """Normalizes a name as Python does in a formula, where the micro sign becomes the Greek mu."""
    return unicodedata.normalize("NFKC", text.strip())


def _table(value: Any, what: str, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Mistake(f"expected a table with the keys {', '.join(keys)}, not {value!r}")
    for key in value:
        if _name(key) not in keys:
            raise Mistake(unknown(what, key, keys))
    return {_name(key): item for key, item in value.items()}


def _promotion(text: str, parameters: tuple[Parameter, ...]) -> Promotion:
    match = re.fullmatch(r"([^(]*+)(?:\((.+)\))?", text.strip(), re.DOTALL)
    kind = (match[1] if match else text).strip().lower()
    if not match or kind not in PROMOTIONS:
        raise Mistake(unknown("promotion", kind, PROMOTIONS))
    numeric = tuple(p.name for p in parameters if p.can_be_tensor or p.can_be_number)
    named = tuple(dict.fromkeys(map(_name, match[2].split(",")))) if match[2] else numeric
    for name in named:
        if name not in numeric:
            raise Mistake(unknown("numeric parameter", name, numeric))
    return Promotion(kind, named)


def _dtypes(value: Any) -> tuple[str, ...]:
    names = []
    for text in _words(value):
        name = text.lower().removeprefix("torch.")
        if name not in dtypes.CLASSES and name not in dtypes.BY_NAME:
            raise Mistake(unknown("dtype", name, [*dtypes.CLASSES, *dtypes.BY_NAME]))
        names.append(name if name in dtypes.CLASSES else dtypes.BY_NAME[name].name)
    if not names:
        raise Mistake("the list is empty; leave the key out to accept every dtype")
    return tuple(dict.fromkeys(names))


def _reference(value: Any) -> str:
    name = _string(value).strip()
    if "." not in name or not all(part.isidentifier() for part in name.split(".")):
        raise Mistake(f"expected a dotted name, such as torch.nn.functional.silu, not {name!r}")
    return f"torch.nn.functional{name[1:]}" if name.startswith("F.") else name


def _grad(value: Any, parameters: tuple[Parameter, ...], origin: Origin) -> dict[str, Formula]:
    tensors = tuple(parameter.name for parameter in parameters if parameter.can_be_tensor)
    return {
        name: _formula(text, origin.at(f"grad.{name}"), parameters)
        for name, text in _table(value, "tensor parameter", tensors).items()
    }


def _requires(value: Any, parameters: tuple[Parameter, ...], origin: Origin) -> tuple[Requirement, ...]:
    requirements = []
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry, str):
            entry = {"condition": entry}
        entry = _table(entry, "key", ("condition", "exception", "message"))
        if "condition" not in entry:
            raise Mistake("each entry needs a `condition`")
        condition = _formula(entry["condition"], origin, parameters)
        exception = _string(entry.get("exception", EXCEPTIONS[0]))
        if exception not in EXCEPTIONS:
            raise Mistake(unknown("exception", exception, EXCEPTIONS))
        message = _string(entry.get("message", f"requires {' '.join(condition.lines)}"))
        requirements.append(Requirement(condition, exception, message))
    return tuple(requirements)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= 1e308 and not math.isnan(value)


def _domain(value: Any, parameters: tuple[Parameter, ...]) -> dict[str, tuple[float, float]]:
    if isinstance(value, list):
        value = {parameter.name: value for parameter in parameters if parameter.can_be_tensor}
    names = tuple(p.name for p in parameters if p.can_be_tensor or p.can_be_number)
    domain = {}
    for name, ends in _table(value, "numeric parameter", names).items():
        match ends:
            case [low, high] if _is_number(low) and _is_number(high) and low <= high:
                domain[name] = (float(low), float(high))
            case _:
                raise Mistake(f"the range of {name} must be [low, high], both finite, not {ends!r}")
    return domain


def _shapes(value: Any, parameters: tuple[Parameter, ...]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    table = _table(value, "tensor parameter", tuple(p.name for p in parameters if p.can_be_tensor))
    for name, sizes in table.items():
        if not isinstance(sizes, list) or not all(type(size) is int and size > 0 for size in sizes):
            raise Mistake(f"the shape of {name} must be a list of positive integers, not {sizes!r}")
    return tuple((name, tuple(sizes)) for name, sizes in table.items())


def _layer(
    attributes: dict[str, str] | None, parameters: tuple[Parameter, ...], formula: Formula, value: Any
) -> Layer:
    return layer_of(check_layer_name(_name(_string(value))), attributes, parameters, formula)


def _attributes(value: Any, parameters: tuple[Parameter, ...]) -> dict[str, str]:
    table = _table(value, "parameter", tuple(parameter.name for parameter in parameters))
    return {name: check_path(_name(_string(path))) for name, path in table.items()}


def _tolerance(value: Any) -> Tolerance:
    table = _table(value, "key", ("ulps", "rtol", "atol"))
    for key, number in table.items():
        if not _is_number(number) or number < 0:
            raise Mistake(f"{key} must be a number that is not negative, not {number!r}")
    return Tolerance(**table)
