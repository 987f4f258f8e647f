"""What an op should give: by its named reference, or else by its formula in eager PyTorch."""

from __future__ import annotations

import itertools
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ..errors import GemsgenError
from ..package.manifest import Entry
from ..spec.signature import REQUIRED
from . import compare, indexing, samples
from .eager_formula import REMAINDERS, Broken, EagerFormulas, unvectorized
from .eager_functions import AS_ON_CUDA, default_dtype, with_held_bounds
from .eager_reductions import Reduction
from .roundoff import Roundoff
from .twins import Twin, as_tensor, rounded_like, widen

Arguments = Mapping[str, Any]
Results = tuple[torch.Tensor, ...]
_JITTERS = (2**-10,) * 10 + (2**-5,) * 6  # the relative amounts by which `noise` moves the inputs
_REROUNDINGS = 8  # for each seed


class Oracle:
    is_gradient = False

    def __init__(self, op: Entry, ops: Mapping[str, Entry], rounded: frozenset[int] = frozenset()) -> None:
        """`rounded` has the numbers of the formula's steps that are rounded, although no cast says so."""
        self.op, self.ops, self._rounded = op, ops, rounded
        self._reference = _resolve(op) if op.reference else None

    @property
    def runs_formula(self) -> bool:
        """Whether the op is compared with its own formula, and not with another function."""
        return self._reference is None

    @cached_property
    def is_indexing(self) -> bool:
        """Whether the formula indexes by a tensor, itself or through the ops that it calls."""
        return any(indexing.uses(each).is_indexing for each in indexing.with_callees(self.op, self.ops))

    @property
    def has_sums(self) -> bool:
        """Whether the op reduces, or else indexes, so that its gradient is a sum."""
        return self.op.summed or self.is_indexing

    def expected(self, arguments: Arguments) -> Results:
        """Eager's results, with its strides. Raises `Broken`, or whatever eager raises."""
        formulas = EagerFormulas(self.ops, torch.float32)
        with warnings.catch_warnings(action="ignore"):
            if self._reference is None:
                twins = formulas.apply(self.op, formulas.twins(arguments))
                return tuple(_stored_like(twin.real, twin.wide, twin.updated) for twin in twins)
            formulas.check(self.op, formulas.twins(arguments))
            results = self._call_reference(arguments, AS_ON_CUDA.get(self._reference))
            if self._reference in REMAINDERS and results[0].is_cpu and not results[0].requires_grad:
                results[0].copy_(self._call_reference({n: unvectorized(v) for n, v in arguments.items()})[0])
            return results

    def widened(
        self, arguments: Arguments, least: torch.dtype, dtypes: Mapping[str, torch.dtype] | None = None
    ) -> Results:
        """Returns the results with every float computed in `least` or wider.

        `dtypes` gives the real dtypes of any arguments that are already widened.
        """
        with warnings.catch_warnings(action="ignore"):
            if self._reference is None:
                formulas = EagerFormulas(self.ops, least, self._rounded)
                return tuple(twin.wide for twin in formulas.apply(self.op, formulas.twins(arguments, dtypes)))
            given = [(dtypes or {}).get(n, v.dtype) for n, v in arguments.items() if torch.is_tensor(v)]
            _, held = with_held_bounds(self.op.reference.rpartition(".")[2], given, (), arguments)
            arguments = self._with_wide_dtype({name: held[name] for name in arguments}, least)
            with default_dtype(least):
                return self._call_reference(
                    {
                        name: widen(v, least) if least is torch.float32 else unvectorized(widen(v, least))
                        for name, v in arguments.items()
                    }
                )

    def _with_wide_dtype(self, arguments: Arguments, least: torch.dtype) -> Arguments:
        """A reference casts its input to `dtype`, and computes in that dtype. Only the cast is kept."""
        name = next((p.name for p in self.op.parameters if "dtype" in p.types), "")
        dtype, input = arguments[name] if name else torch.float64, arguments[self.op.target]
        if dtype not in samples.FLOATS or dtype.itemsize >= least.itemsize or not torch.is_tensor(input):
            return arguments
        cast = rounded_like(input, dtype) if input.is_floating_point() else input.to(dtype)
        return {**arguments, self.op.target: cast, name: least}

    def exact(self, arguments: Arguments, dtype: torch.dtype) -> Results:
        """The float64 results that results of `dtype` are measured against.

        For float64 results the exact values come from the CPU, as a second opinion: CUDA's hardswish, for
        one, multiplies by a float32 sixth.
        """
        if dtype is torch.float64:
            arguments = {name: v.cpu() if torch.is_tensor(v) else v for name, v in arguments.items()}
        return self.widened(arguments, torch.float64)

    def noise(self, arguments: Arguments, seed: int) -> Results:
        """Returns eager's largest error, for each element, on random inputs close to these.

        Where a formula cancels, the error at a single input is luck, so many inputs are sampled. A sum can be
        added in any order (a CPU adds in float64), and a gradient can be written in several ways, so for sums
        and gradients the error is at least the effect of changing each input's last bit. Nothing is wider
        than float64, so float64's error is float32's scaled down, and doubled because there the reference
        errs as well.

        Where close inputs cannot bring the error out, it is also at least the error of the results of
        `rerounded`.
        """
        generator = torch.Generator().manual_seed(seed)

        def jitter(name: str, value: Any, share: float, integers: bool) -> Any:
            if not isinstance(value, torch.Tensor) or value.dtype is torch.bool:
                return value
            if not (integers or value.is_floating_point()):
                return value
            noise = torch.rand(value.shape, generator=generator, device="cpu").to(value.device)
            near = widen(value, torch.float32) * (1 + (noise - 0.5) * share)
            return near.clamp(*self.op.domain[name]) if name in self.op.domain else near

        def errors(share: float, integers: bool) -> list[torch.Tensor]:
            near = {name: jitter(name, value, share, integers) for name, value in arguments.items()}
            single = {name: v.float() if _is_float64(v) else v for name, v in near.items()}
            exact = self.widened(single, torch.float64)
            found = list(map(_distance, self.widened(single, torch.float32), exact))
            if (self.has_sums or self.is_gradient) and share == min(_JITTERS):
                moved = map(_distance, here, exact)
                found = [error + step * 2**-22 / share for error, step in zip(found, moved, strict=True)]
            if not any(map(_is_float64, near.values())):
                return found
            own = zip(
                found, self.widened(near, torch.float32), self.widened(near, torch.float64), strict=True
            )
            return [
                e * 2**-28 + _distance(eager, wide) if _is_float64(eager) else e for e, eager, wide in own
            ]

        here = self.widened(arguments, torch.float64)
        rounds = [[torch.zeros_like(each, dtype=torch.float64) for each in here]]
        for integers in (False,) if self.has_sums else (True, False):
            # The op may need its integers as they are, or refuse even the other floats, as lerp can.
            with suppress(Exception):
                rounds = [errors(share, integers) for share in _JITTERS]
                break
        rounds += self._unsampled_errors(arguments, here)
        if self._needs_rerounding(arguments):
            rounds += [list(map(_distance, each, here)) for each in self.rerounded(arguments, seed)]
        worst = [torch.stack(each).amax(0) for each in zip(*rounds, strict=True)]
        if self.has_sums:
            return tuple(worst)
        # A value close to halfway can go either way at a cast that the formula spells out.
        formulas = EagerFormulas(self.ops, torch.float64)
        if self._reference is None:
            formulas.apply(self.op, formulas.twins({p.name: arguments[p.name] for p in self.op.parameters}))
        for dtype in formulas.rounded_to - {torch.float64}:
            if dtype.is_floating_point:
                sizes = (
                    exact.double().abs().nan_to_num(0, 0).clamp(min=torch.finfo(dtype).tiny * 64)
                    for exact in here
                )
                worst = [
                    error + torch.finfo(dtype).eps * size for error, size in zip(worst, sizes, strict=True)
                ]
        return tuple(worst)

    def _needs_rerounding(self, arguments: Arguments) -> bool:
        """Whether the call has a sum, whose order is free, or integers, which have no values close by.

        The gradient of a tensor that is broadcast is such a sum.
        """
        tensors = [value for value in arguments.values() if torch.is_tensor(value)]
        has_integers = any(not each.is_floating_point() and each.dtype is not torch.bool for each in tensors)
        sums_gradients = self.is_gradient and len({each.shape for each in tensors}) > 1
        return self.has_sums or (self.runs_formula and (has_integers or sums_gradients))

    def rerounded(self, arguments: Arguments, seed: int) -> Iterator[Results]:
        """Yields results that are as right as eager's, with the errors that `roundoff.py` describes."""
        is_cheap = not self.is_gradient and all(each.itemsize <= 2 for each in self.expected(arguments))
        for index in range(_REROUNDINGS):
            with suppress(RuntimeError):  # a step may refuse a value that has moved out of its range
                with Roundoff(seed * _REROUNDINGS + index, is_cheap):
                    results = self.widened(arguments, torch.float32)
                yield results

    def reductions(self, arguments: Arguments) -> list[Reduction]:
        """The reductions that the formula makes in this call, in order."""
        return self._walked(arguments)[0].reductions

    def shapes_of_steps(self, arguments: Arguments) -> list[tuple[int, ...]]:
        """The shapes of the tensors that the formula computes in this call."""
        return [tuple(step.real.shape) for step in self._walked(arguments)[0].steps]

    def writes_twice(self, arguments: Arguments) -> bool:
        """Whether the formula replaces an element twice in this call, which so has no defined result."""
        return self._walked(arguments)[0].wrote_twice

    def reading_results(self, arguments: Arguments) -> Iterator[Oracle]:
        """Yields oracles in which the formula goes on from some of its results as they were stored."""
        if self._reference is not None or self.op.outputs + len(self.op.mutates) < 2:
            return
        formulas, results = self._walked(arguments)

        def are_alike(a: Twin, b: Twin) -> bool:
            alike = (a.real.dtype, a.wide.shape) == (b.real.dtype, b.wide.shape)
            return alike and bool(compare.same(a.wide, b.wide).all())

        stored = dict.fromkeys(
            frozenset(index for index, step in enumerate(formulas.steps) if are_alike(step, result))
            for result in results
            if result.real.dtype != result.wide.dtype
        )
        for count in range(1, len(stored) + 1):
            for some in itertools.combinations(filter(None, stored), count):
                yield Oracle(self.op, self.ops, frozenset().union(*some))

    def _walked(self, arguments: Arguments) -> tuple[EagerFormulas, tuple[Twin, ...]]:
        formulas = EagerFormulas(self.ops, torch.float32)
        own = {p.name: arguments[p.name] for p in self.op.parameters}
        with warnings.catch_warnings(action="ignore"):
            return formulas, formulas.apply(self.op, formulas.twins(own))

    def _unsampled_errors(self, arguments: Arguments, exact: Results) -> list[list[torch.Tensor]]:
        """Returns errors that eager makes too, but that moving the tensors' values does not bring out.

        A Python float in a tensor's place is rounded to float32, unless the op is computed in float64.
        """
        names = (p.name for p in self.op.parameters if p.can_be_tensor and type(arguments[p.name]) is float)
        rounded = {name: torch.tensor(arguments[name], dtype=torch.float32).item() for name in names}
        if not rounded or any(map(_is_float64, arguments.values())):
            return []
        return [list(map(_distance, self.widened({**arguments, **rounded}, torch.float64), exact))]

    def in_eager(self, arguments: Arguments) -> Results:
        """Runs what a user would run without the op: its reference, or else its formula in eager PyTorch."""
        if self._reference is None:
            return EagerFormulas(self.ops, torch.float32).plain(self.op, arguments)
        return self._call_reference(arguments)

    def _call_reference(self, arguments: Arguments, reference: Callable[..., Any] | None = None) -> Results:
        assert self._reference is not None
        updated = samples.copies_of(arguments, self.op.mutates)
        before, arguments = arguments, {**arguments, **updated}
        reference = reference or self._reference
        # In F.softmax, another parameter stands before `dtype`.
        usual = tuple(replace(p, keyword_only=True) if "dtype" in p.types else p for p in self.op.parameters)
        try:
            results = call(reference, replace(self.op, parameters=usual), arguments)
        except TypeError:  # torch makes some options keyword-only
            named = tuple(replace(p, keyword_only=p.default is not REQUIRED) for p in self.op.parameters)
            results = call(reference, replace(self.op, parameters=named), arguments)
        results = as_tensor(results) if self.op.answers else results
        results = tuple(results) if isinstance(results, tuple | list) else (results,)
        if not all(map(torch.is_tensor, results)):
            raise TypeError(f"{self.op.reference} returns no tensor; name a function, such as F.silu")
        for name, new in updated.items():  # torch's batch norm does not check this
            if samples.overlaps_itself(new) and not compare.same(new, before[name]).all():
                raise Broken(RuntimeError, "the argument that is written to overlaps itself")
        return (*results, *updated.values())


def call(function: Callable[..., Any], op: Entry, arguments: Arguments, *last: Any, **extra: Any) -> Any:
    """Calls by position where the op's signature allows it. `last` follows the positional arguments."""
    positional = [arguments[p.name] for p in op.parameters if not p.keyword_only]
    keywords = {p.name: arguments[p.name] for p in op.parameters if p.keyword_only}
    return function(*positional, *last, **keywords, **extra)


def _is_float64(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype is torch.float64


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.double() - b.double()).abs().nan_to_num(0, 0)


def _resolve(op: Entry) -> Callable[..., Any]:
    try:
        reference = pkgutil.resolve_name(op.reference)
    except (AttributeError, ImportError, ValueError) as error:
        raise GemsgenError(f"{op.name}: the reference {op.reference} cannot be found: {error}") from None
    if not callable(reference):
        raise GemsgenError(f"{op.name}: the reference {op.reference} is not a function")
    return reference


def _stored_like(real: torch.Tensor, wide: torch.Tensor, updated: bool) -> torch.Tensor:
    # If a formula just returns its input, empty_like keeps that input's memory order but closes its gaps.
    return (samples.copied(real) if updated else torch.empty_like(real)).copy_(wide)
