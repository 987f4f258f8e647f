"""Checks the compiler's reader, which the validator's own eager formula relies on too.

The kernels are compared with the formula as it was read. Here that formula is compared with what Python
computes from the source. Both run the same steps of torch's, so they have to agree to the last digits.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..spec.aliases import MAY_COPY
from ..spec.python.frames import PythonSource
from . import eager_indexing, python_source
from .case import Case
from .eager_formula import EagerFormulas, parsed
from .oracle import Oracle
from .samples import FLOATS
from .trial import Outcome, show

_Run = Callable[[dict[str, Any]], Any]


def outcomes_of(oracle: Oracle, cases: Iterable[Case], source: PythonSource | None) -> Iterator[Outcome]:
    """Takes the plain ones of the cases. `source` replaces the formula's own text."""
    op = oracle.op
    source = source or parsed(op.formula).source
    if source is None or op.reference or op.answers:  # a reference owes nothing to the reader
        return
    formulas = EagerFormulas(oracle.ops, torch.float32)
    as_read = partial(formulas.plain, op)
    as_written = partial(python_source.run, source, language=partial(formulas.function, op))
    for case in filter(_is_plain, cases):
        described = f"{case.describe()}; as Python runs the source"
        try:
            oracle.expected(case.build(op, torch.device("cpu")))
            ours = _observed(oracle, case, as_read)
        except Exception:  # the other checks see to calls that raise
            continue
        try:
            fault = _difference(ours, _observed(oracle, case, as_written), same_dtypes=not op.mutates)
        except python_source.NotRead as place:
            fault = f"Python comes to {place}, which the compiler left out"
        except Exception as error:  # the language takes more than Python does, such as a method of a number
            if source.target:
                yield Outcome("not compared", described, f"{type(error).__name__}: {error}")
            continue
        if fault:
            detail = f"gemsgen has misread the source: {fault}"
            yield Outcome("failed", described, detail, show(case.build(op, torch.device("cpu"))))
        else:
            yield Outcome("passed", described)


def _is_plain(case: Case) -> bool:
    halves = set(FLOATS) - {torch.float32, torch.float64}
    has_halves = any(isinstance(each, torch.dtype) and each in halves for each in case.arguments.values())
    return case.layout in ("contiguous", "in order", "large") and not (case.form or case.values or has_halves)


def _observed(oracle: Oracle, case: Case, run: _Run) -> dict[str, torch.Tensor | None]:
    """The results of a call, its arguments afterwards, and their gradients."""
    arguments, updated = case.build(oracle.op, torch.device("cpu")), oracle.op.mutates
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    leaves = {} if updated else {name: value for name, value in tensors.items() if value.is_floating_point()}
    tensors |= {name: value.requires_grad_().clone() for name, value in leaves.items()}
    versions = {name: value._version for name, value in tensors.items()}
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=()), _AsInSpecs():
        results = list(_flattened(run(arguments | tensors)))
    seen: dict[str, torch.Tensor | None] = {f"output {i}": each for i, each in enumerate(results)}
    for name, value in tensors.items():
        # In a spec, `x = ...` also updates an argument that is in `mutates`. In Python it does not.
        if name not in updated or value._version > versions[name]:
            seen[f"the argument {name}"] = value
    terms = [_weighted(each) for each in results if each.requires_grad]
    gradients = torch.autograd.grad(terms, [*leaves.values()], allow_unused=True) if terms else ()
    return seen | {f"the gradient of {name}": each for name, each in zip_longest(leaves, gradients)}


def _flattened(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, Sequence):
        yield from (tensor for each in result for tensor in _flattened(each))
    elif result is not None:
        yield torch.as_tensor(result)


def _weighted(result: torch.Tensor) -> torch.Tensor:
    weights = torch.rand(result.shape, generator=torch.Generator().manual_seed(0))
    return (result * weights).sum().real


def _difference(
    ours: dict[str, torch.Tensor | None], pythons: dict[str, torch.Tensor | None], same_dtypes: bool
) -> str:
    for name, theirs in pythons.items():
        # Torch takes no tolerance for float8.
        rtol, atol = (0.0, 0.0) if theirs is not None and theirs.itemsize == 1 else (1e-4, 1e-5)
        try:
            torch.testing.assert_close(
                ours.get(name), theirs, rtol=rtol, atol=atol, equal_nan=True, check_dtype=same_dtypes
            )
        except (AssertionError, TypeError) as error:
            return f"{name} differs from Python's. {' '.join(str(error).split())}"
    return ""


class _AsInSpecs(TorchFunctionMode):
    """Has each cast give a new tensor, and each draw the same numbers however many came before it.

    It also has `topk` take the first of equal terms.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.default_generator.manual_seed(0)
        func = eager_indexing.topk if func in (torch.topk, torch.Tensor.topk) else func
        result = func(*args, **(kwargs or {}))
        is_same = getattr(func, "__name__", "") in MAY_COPY and args and result is args[0]
        return result.clone() if is_same else result
