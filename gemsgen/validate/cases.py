"""Which calls an op is validated on: dtypes by layouts, special values, options and call forms."""

from __future__ import annotations

import ast
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..package.manifest import Entry
from ..spec.signature import MEMORY_FORMATS, REQUIRED, Parameter
from . import samples
from .eager_formula import accepts
from .oracle import Oracle
from .samples import DTYPES, LARGE, LAYOUTS, SHAPED

SPECIAL, KINKS = "special values", "kinks"
GRADIENT = "gradient"  # the `Case.form` that checks gradients
FORMS = ("out=", "out= strided", "out= resized", "_out", "in place", "foreach")
_MAX_PROBES = 300
_MEMORY_FORMATS = [f"torch.{name}" for name in MEMORY_FORMATS]
# For an op whose tensors cannot all have one shape: the shapes to try for the first, and for the others.
_FIRST_SHAPES = ((4, 6, 48), (6, 48), (2, 4, 6, 48))
_OTHER_SHAPES = ((4, 6, 24), (6, 24), (48,), (24,), (4, 6), (4, 48), (6,), (4,), (6, 12), (6, 16), (1,), ())

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Case:
    """A description of one call. An argument that is a dtype stands for a tensor, which `build` makes."""

    arguments: Mapping[str, Any]
    layout: str = "contiguous"
    form: str = ""
    nonzero: frozenset[str] = field(default_factory=frozenset)
    shapes: Shapes | None = None  # the tensors' shapes, if the op cannot take the layout's own

    def build(self, op: Entry, device: torch.device) -> dict[str, Any]:
        built = dict(self.arguments)
        names = [name for name, value in built.items() if isinstance(value, torch.dtype)]
        for position, name in enumerate(names):
            dtype, domain = built[name], op.domain.get(name)
            if self.layout in (SPECIAL, KINKS):
                values = samples.special_values if self.layout == SPECIAL else samples.kinks
                view, storage = self._special(values(dtype, domain), position)
                if self.shapes:
                    view = samples.dense(*self.shapes[name])
                    spread = torch.arange(view.extent) * (2 * position + 41) % len(storage)
                    storage = storage[spread]
            else:
                if self.shapes:
                    view = SHAPED.get(self.layout, SHAPED["in order"])(self.shapes[name], position)
                else:
                    views = (LAYOUTS | LARGE)[self.layout]
                    view = views[position % len(views)]
                storage = samples.random_values(dtype, domain, view.extent, position)
            if name in self.nonzero:
                storage = storage.masked_fill(storage == 0, 1)
            built[name] = samples.laid_out(view, storage, device)
        return built

    @staticmethod
    def _special(values: torch.Tensor, position: int) -> tuple[samples.View, torch.Tensor]:
        """Lays out the values in a square, so that the op's first two tensors meet in every pair of them."""
        size = 40
        index = torch.arange(size * size)
        shuffled = torch.randperm(size * size, generator=torch.Generator().manual_seed(position))
        order = (index // size, index % size, shuffled)[min(position, 2)]
        return samples.dense(size, size), values[order % len(values)]

    def describe(self) -> str:
        shown = (f"{name}={str(value).removeprefix('torch.')}" for name, value in self.arguments.items())
        return f"{', '.join(shown)}; {self.layout}" + (f"; {self.form}" if self.form else "")


def cases(oracle: Oracle, quick: bool) -> list[Case]:
    """Lists the calls to check. A quick run takes each dtype, layout and option once, not their products."""
    op = oracle.op
    base = working_arguments(oracle)
    tensors = [name for name, value in base.items() if isinstance(value, torch.dtype)]
    # A mask or a shift count keeps its dtype while the other tensors' dtypes vary.
    varied = [name for name in tensors if base[name] in samples.FLOATS] or tensors
    usual = base[varied[0]]

    def typed(arguments: Mapping[str, Any], *dtypes: torch.dtype) -> dict[str, Any]:
        still = [name for name in varied if isinstance(arguments[name], torch.dtype)]
        return {**arguments, **dict(zip(still, itertools.cycle(dtypes)))}

    accepted = [dtype for dtype in DTYPES if accepts(op, dtype)]
    swept = [usual] if quick else accepted
    options = list(_options(op, base, quick))
    if op.random:
        found = [Case(typed(base, dtype), "large") for dtype in accepted]
        found += [Case(arguments, "large", GRADIENT) for arguments in options]
        return found + [Case(each, layout, GRADIENT) for layout in LARGE for each in (base, *options[-2:])]
    shapes = working_shapes(oracle, base)
    layouts = list(SHAPED if shapes else LAYOUTS)
    found = [Case(typed(base, dtype), layout) for dtype in DTYPES for layout in ("contiguous", SPECIAL)]
    found += [Case(typed(base, dtype), layout) for dtype in swept for layout in layouts]
    found += [
        Case(typed(arguments, dtype), layout)
        for arguments in options
        for dtype in swept
        for layout in ("contiguous", SPECIAL)
    ]
    if len(varied) > 1:
        pairs = list(itertools.permutations(DTYPES, 2))[:: 15 if quick else 1]
        found += [Case(typed(base, *pair)) for pair in pairs]
        found += [Case(typed(base, *pair), "with a 0-dim tensor") for pair in pairs[::4]]
    suffixes = {"in place": "_", "foreach": "_foreach"}
    forms = [form for form in FORMS if suffixes.get(form, "_out") in op.forms]
    found += [Case(typed(base, dtype), form=form) for dtype in swept for form in forms]
    if not quick:
        found += [Case(base, layout, form) for layout in layouts for form in forms[1::3]]
    if usual in samples.FLOATS:
        floats = [dtype for dtype in accepted if dtype in samples.FLOATS]
        both = ("contiguous", KINKS)
        found += [Case(typed(base, dtype), layout, GRADIENT) for dtype in floats for layout in both]
        found += [Case(arguments, layout, GRADIENT) for arguments in options for layout in both]
        found += [
            Case(typed(base, dtype), layout, GRADIENT)
            for dtype in floats[: 1 if quick else 2]
            for layout in layouts[:: 2 if quick else 1]
        ]
        mixed = [
            (torch.bfloat16, torch.float32),
            (torch.float32, torch.float64),
            (torch.float32, torch.int32),
        ]
        found += [Case(typed(base, *pair), "with a row", GRADIENT) for pair in mixed if len(varied) > 1]
    unique = {repr(case): replace(case, shapes=shapes) for case in found}
    return [_without_integer_division_by_zero(oracle, case) for case in unique.values()]


def working_arguments(oracle: Oracle) -> dict[str, Any]:
    """Arguments that eager accepts: every optional tensor present, and as many floats as can be."""
    op = oracle.op
    tensors = [parameter.name for parameter in op.parameters if parameter.can_be_tensor]
    base = {p.name: _scalars(op, p)[0] if p.name not in tensors else None for p in op.parameters}
    kinds = [next((d for d in DTYPES if accepts(op, d)), torch.float32), torch.bool, torch.int64]
    assignments = (
        dict.fromkeys(tensors, kinds[0]) | dict.fromkeys(others, kind)
        for count in range(len(tensors) + 1)
        for others in itertools.combinations(tensors, count)
        for kind in kinds[1:]
    )
    tried = list(itertools.islice(assignments, _MAX_PROBES))
    for shapes in (None, *itertools.islice(_proposals(op, tensors), len(_OTHER_SHAPES) + 1)):
        for assignment in tried:
            case = Case(base | assignment, "one element", nonzero=frozenset(tensors), shapes=shapes)
            if _error_of(oracle, case) is None:
                return base | assignment
    absent = {p.name: None for p in op.parameters if p.can_be_tensor and p.optional}
    if absent and _error_of(oracle, Case(base | tried[0] | absent, "one element")) is None:
        return base | tried[0] | absent
    # Eager may refuse tensors where the op takes either: `x * math.sqrt(s)` with no signature.
    either = [p for p in op.parameters if p.can_be_tensor and p.can_be_number]
    usual = base | dict.fromkeys(tensors, kinds[0])
    subsets = (c for count in range(1, len(tensors)) for c in itertools.combinations(either, count))
    for subset in itertools.islice(subsets, _MAX_PROBES):
        arguments = usual | {p.name: _scalars(op, p)[0] for p in subset}
        if _error_of(oracle, Case(arguments, "one element")) is None:
            return arguments
    return usual


def working_shapes(oracle: Oracle, arguments: Mapping[str, Any]) -> Shapes | None:
    """Finds shapes that eager accepts, or returns None if the op can use the standard layouts."""
    tensors = [name for name, value in arguments.items() if isinstance(value, torch.dtype)]
    usual = Case(arguments, nonzero=frozenset(tensors))
    if not oracle.op.shapes and _error_of(oracle, usual) is None:
        return None
    proposals = itertools.islice(_proposals(oracle.op, tensors), 3 * _MAX_PROBES)
    found = next((each for each in proposals if not _error_of(oracle, replace(usual, shapes=each))), None)
    return next(_proposals(oracle.op, tensors)) if oracle.op.shapes else found


def _proposals(op: Entry, tensors: Sequence[str]) -> Iterator[Shapes]:
    """Yields shapes to try: the spec's `shapes` if it has any, and otherwise a search.

    The search starts with one shape for all tensors, and then gives some of them a second shape.
    """
    if op.shapes:
        yield dict.fromkeys(tensors, max(op.shapes.values(), key=math.prod)) | dict(op.shapes)
        return
    for first in _FIRST_SHAPES:
        yield dict.fromkeys(tensors, first)
        for count in reversed(range(1, len(tensors))):
            for others in itertools.combinations(reversed(tensors), count):
                for shape in _OTHER_SHAPES:
                    yield dict.fromkeys(tensors, first) | dict.fromkeys(others, shape)


def _error_of(oracle: Oracle, case: Case) -> Exception | None:
    try:
        oracle.expected(case.build(oracle.op, torch.device("cpu")))
    except Exception as error:
        return error
    return None


def _without_integer_division_by_zero(oracle: Oracle, case: Case) -> Case:
    """Changes a case that divides integers by zero: eager raises on a CPU, and gives any bits on a GPU."""
    exact = [n for n, v in case.arguments.items() if isinstance(v, torch.dtype) and v not in samples.FLOATS]
    if exact and "ZeroDivisionError" in str(_error_of(oracle, case)):
        case = replace(case, nonzero=frozenset(exact))
        if "ZeroDivisionError" in str(_error_of(oracle, case)):
            return replace(case, layout="empty")
    return case


def _options(op: Entry, base: Mapping[str, Any], quick: bool) -> Iterator[dict[str, Any]]:
    """Yields the base call with one argument changed at a time, and then with several changed."""
    choices = {parameter.name: _scalars(op, parameter) for parameter in op.parameters}
    changes = [{name: value} for name, values in choices.items() for value in values]
    generator = random.Random(0)
    varying = [name for name, values in choices.items() if values]
    for _ in range((4 if quick else 12) if len(varying) > 1 else 0):
        names = generator.sample(varying, generator.randint(2, len(varying)))
        changes.append({name: generator.choice(choices[name]) for name in names})
    for change in changes:
        arguments = {**base, **change}
        if any(isinstance(value, torch.dtype) for value in arguments.values()):
            yield arguments


def _scalars(op: Entry, parameter: Parameter) -> list[Any]:
    """The values other than tensors to try for a parameter, the most ordinary first."""
    numbers: list[Any] = []
    position = op.parameters.index(parameter)
    if {"Scalar", "float"} & set(parameter.types):
        numbers += [round(0.3 + 0.05 * (position % 12), 2), -1.75]
    if {"Scalar", "int"} & set(parameter.types):
        numbers += [3, -2]
    if parameter.can_be_number:
        numbers += _tested_values(op, parameter.name)
        if domain := op.domain.get(parameter.name):
            inside = [number for number in numbers if domain[0] <= number <= domain[1]]
            numbers = [*inside, (domain[0] + domain[1]) / 2, *domain]
        if "Scalar" not in parameter.types:
            numbers = list(map(float if "float" in parameter.types else int, numbers))
    values = [] if parameter.default in (REQUIRED, None) else [parameter.default]
    values += [*numbers, *parameter.choices, *([False, True] if "bool" in parameter.types else [])]
    if parameter.optional:
        values.insert(0 if parameter.default is None and not parameter.can_be_number else len(values), None)
    values = [getattr(torch, v[6:]) if v in _MEMORY_FORMATS else v for v in values]
    return list({repr(value): value for value in values}.values())


def _tested_values(op: Entry, name: str) -> Iterator[float]:
    """The numbers that the formula's conditionals compare a parameter with."""
    tests = (node.test for node in ast.walk(ast.parse(op.formula)) if isinstance(node, ast.IfExp))
    for test in tests:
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
