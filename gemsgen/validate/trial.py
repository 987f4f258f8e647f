"""Runs one case on an op, and says what went wrong with the smallest input that shows it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from types import ModuleType
from typing import Any, Literal

import torch

from . import compare, samples, true_values, undefined
from .case import FORMS, Case, is_defined
from .eager_formula import Broken, why_not_in_place
from .oracle import Arguments, Oracle, Results, call
from .twins import as_tensor


@dataclass(frozen=True)
class Outcome:
    # "refused" means that the op raised, as it should have.
    verdict: Literal["passed", "refused", "not compared", "warned", "failed"]
    case: str
    detail: str = ""
    input: str = ""
    size: int = 0  # in elements: of a failing input, or of the forward results that passed
    matches_formula: bool = False  # the op fails against its reference, but matches its formula
    avoided_by: tuple[str, ...] = ()  # the keys of a spec that could keep this failing call from the op


class Fault(Exception):
    def __init__(self, detail: str, smaller: Arguments | None = None) -> None:
        super().__init__(detail)
        self.smaller = smaller


class Trial:
    def __init__(self, ops: ModuleType, oracle: Oracle, device: torch.device) -> None:
        self._ops, self._oracle, self._op, self._device = ops, oracle, oracle.op, device

    def run(self, case: Case) -> Outcome:
        arguments = case.build(self._op, self._device)
        try:
            expected = self._oracle.expected(arguments)
        except Broken as broken:
            try:
                self._expect_error(broken.exception, str(broken), self._op.name, arguments)
            except Fault as fault:
                return _failure(case, fault, arguments)
            return Outcome("refused", case.describe())
        except Exception as error:
            return Outcome("not compared", case.describe(), f"{type(error).__name__}: {error}")
        # Build the inputs again, as the reference may have returned one of them as its result.
        outcome = self.judge(case, case.build(self._op, self._device), expected)
        if outcome.verdict == "failed" and self._op.reference:
            own = Trial(self._ops, Oracle(replace(self._op, reference=""), self._oracle.ops), self._device)
            outcome = replace(outcome, matches_formula=own.run(case).verdict == "passed")
            # Some of torch's CPU kernels give a contiguous result where CUDA's keep the input's order.
            if (
                outcome.matches_formula
                and "strides" in outcome.detail
                and expected[0].is_cpu
                and expected[0].is_contiguous()
            ):
                return Outcome("not compared", case.describe(), "the CPU's result is always contiguous")
        return outcome

    def judge(self, case: Case, arguments: Arguments, expected: Results) -> Outcome:
        try:
            results = self._check_results(arguments, expected, shrink=True)
            if case.form in FORMS:
                self._check_form(case, results)
        except Fault as fault:
            return _failure(case, fault, arguments)
        except undefined.Undefined as reason:
            return Outcome("not compared", case.describe(), str(reason))
        size = 0 if self._oracle.is_gradient else sum(each.numel() for each in results)
        return Outcome("passed", case.describe(), size=size)

    def check(self, arguments: Arguments) -> str | None:
        """What is wrong with the op's results for these arguments, if anything."""
        try:
            with suppress(undefined.Undefined):
                self._check_results(arguments, self._oracle.expected(arguments), shrink=True)
        except Fault as fault:
            return f"{fault}, for {show(fault.smaller or arguments)}"
        return None

    def wrong_elements(
        self, arguments: Arguments, index: int, got: torch.Tensor, eager: torch.Tensor
    ) -> torch.Tensor:
        """Returns a mask of the wrong elements in the result at `index`."""
        oracle = self._oracle
        judge = partial(
            compare.wrong_elements,
            got,
            eager,
            noise=cache(lambda seed: oracle.noise(arguments, seed)[index]),
            tolerance=self._op.tolerance,
            is_gradient=oracle.is_gradient,
            is_sum=self._oracle.has_sums,
        )
        wrong = judge(lambda: oracle.exact(arguments, got.dtype)[index])
        # Some of torch's special functions are far from right even in float64.
        if true_values.is_known(self._op, oracle.is_gradient) and wrong.any():
            asked, true = true_values.at(self._op, arguments, wrong, got, eager)
            wrong = asked & judge(lambda: true)
        if self._oracle.has_sums and wrong.any():
            wrong &= ~self._is_another_rounding(arguments, index, got)
        if oracle.runs_formula and wrong.any() and not (got.is_floating_point() or got.dtype is torch.bool):
            wrong &= ~self._is_between_roundings(arguments, index, got)
        return wrong

    def _is_between_roundings(self, arguments: Arguments, index: int, got: torch.Tensor) -> torch.Tensor:
        """Judges an integer that is cast from a float, and so has that float's error.

        An index that lies between two right ones is wrong, so any value that could be an index is left out.
        """
        seeds = range(compare.NOISE_SEEDS)
        runs = [results[index] for seed in seeds for results in self._oracle.rerounded(arguments, seed)]
        if not runs:
            return torch.zeros_like(got, dtype=torch.bool)
        others = torch.stack(runs).to(got.device)
        indices = (
            max(v.numel() for v in arguments.values() if torch.is_tensor(v)) if self._oracle.has_sums else 0
        )
        return (others.amin(0) <= got) & (got <= others.amax(0)) & ((got < 0) | (got.long() >= indices))

    def _is_another_rounding(self, arguments: Arguments, index: int, got: torch.Tensor) -> torch.Tensor:
        """Judges what no distance can: an index, an infinity or a NaN is right if another rounding gives it.

        At a pole that another rounding misses, as where a divisor's terms cancel exactly, any value is right.
        """
        is_pole = ~self._oracle.exact(arguments, got.dtype)[index].to(got.device).double().isfinite()
        right = torch.zeros_like(got, dtype=torch.bool)
        for seed in range(compare.NOISE_SEEDS):
            for results in self._oracle.rerounded(arguments, seed):
                other = results[index].to(got.device)
                right |= compare.same(got, other.to(got.dtype), zero_sign=False)
                right |= is_pole & other.double().isfinite()
        return right

    def _subject(self, index: int) -> str:
        return "it" if self._op.outputs == 1 else f"output {index}"

    def call(self, name: str, arguments: Arguments, *last: Any, **extra: Any) -> Results:
        """Calls the op, and returns its results and then the arguments that it updates, which are copies."""
        updated = samples.copies_of(arguments, self._op.mutates)
        try:
            results = call(getattr(self._ops, name), self._op, {**arguments, **updated}, *last, **extra)
        except Exception as error:
            raise Fault(f"it raised {type(error).__name__}: {error}") from error
        for key, new in updated.items():
            if not (new.requires_grad or samples.overlaps_itself(new)):
                outside = samples.copied(new).copy_(arguments[key])
                _check_untouched({key: samples.storage(outside)}, arguments, "it wrote outside the view of")
        if self._op.answers and not torch.is_tensor(results):
            results = as_tensor(results)
        return (*(results if isinstance(results, tuple) else (results,)), *updated.values())

    def _expect_error(self, kind: type[Exception], reason: str, name: str, arguments: Arguments) -> None:
        try:
            self.call(name, arguments)
        except Fault as fault:
            if isinstance(fault.__cause__, kind):
                return
            raise Fault(f"{fault}, where {kind.__name__} was due: {reason}") from None
        raise Fault(f"it did not raise {kind.__name__}: {reason}")

    def _check_results(self, arguments: Arguments, expected: Results, shrink: bool) -> Results:
        before = _snapshot(arguments)
        results = self.call(self._op.name, arguments)
        _check_untouched(before, arguments)
        if len(results) != len(expected):
            raise Fault(f"there are {len(results)} results, not {len(expected)}")
        unanswered = 0  # the number of results that have no defined element
        for index, (got, eager) in enumerate(zip(results, expected, strict=True)):
            if fault := compare.layout_fault(got, eager, strides_too=not self._oracle.is_gradient):
                raise Fault(fault)
            wrong = self.wrong_elements(arguments, index, got, eager)
            if wrong.any():
                is_open = undefined.by_casts(self._oracle, arguments, index).to(wrong.device)
                wrong, unanswered = wrong & ~is_open, unanswered + bool(is_open.all())
            if wrong.any():
                at = _simplest(wrong, arguments)
                if shrink and got.numel() > 1 and not self._may_index(arguments):
                    self._check_one_element(arguments, got.shape, at)
                exact = self._oracle.exact(arguments, got.dtype)[index]
                place = f" at {list(at)}" if got.numel() > 1 else ""
                raise Fault(
                    f"{self._subject(index)} gives {got[at].item()!r}{place},"
                    f" where eager gives {eager[at].item()!r}"
                    + (f" and float64 {exact[at].item()!r}" if got.is_floating_point() else "")
                )
        if unanswered == len(results):
            raise undefined.Undefined("a float does not fit the integer dtype that it is cast to")
        return results

    def _may_index(self, arguments: Arguments) -> bool:
        """Whether the call may have an index, which would be out of range in a smaller call."""
        has_integers = any(torch.is_tensor(v) and not v.is_floating_point() for v in arguments.values())
        return self._oracle.is_indexing or (self._op.summed and has_integers)

    def _check_one_element(self, arguments: Arguments, shape: torch.Size, at: tuple[int, ...]) -> None:
        """Raises if the element fails by itself too. If it does not, the layout is to blame."""
        try:
            alone = {
                name: v.expand(shape)[at].reshape([1] * v.ndim).clone() if torch.is_tensor(v) else v
                for name, v in arguments.items()
            }
            expected = self._oracle.expected(alone)
        except Exception:
            return
        try:
            with suppress(undefined.Undefined):
                self._check_results(alone, expected, shrink=False)
        except Fault as fault:
            raise Fault(str(fault), alone) from None

    def _check_form(self, case: Case, results: Results) -> None:
        """Checks that out=, in place or foreach writes exactly what the plain call returns, and no more."""
        arguments, name = case.build(self._op, self._device), self._op.name
        if case.form == "foreach":
            return self._check_lists(case)
        if case.form == "in place":
            target = arguments[self._op.target]
            if reason := why_not_in_place(target, results[0]):
                return self._expect_error(RuntimeError, reason, f"{name}_", arguments)
            outs: Results = (target,)
        else:
            outs = tuple(_out_for(result, case.form) for result in results)
        wanted = [samples.storage(out).clone() for out in outs]
        out = outs if len(outs) > 1 else outs[0]
        with warnings.catch_warnings(action="error"):
            if case.form == "in place":
                returned = self.call(f"{name}_", arguments)
            elif case.form == "_out":
                returned = self.call(f"{name}_out", arguments, out)
            else:
                returned = self.call(name, arguments, out=out)
        for got, target, result, storage in zip(returned, outs, results, wanted, strict=True):
            if got is not target:
                raise Fault("it does not return the tensor that it was to write to")
            if case.form == "out= resized":
                if fault := compare.layout_fault(got, result):
                    raise Fault(fault)
            else:
                storage.as_strided(got.shape, got.stride(), got.storage_offset()).copy_(result)
                got, result = samples.storage(got), storage
            if not compare.same(got, result).all():
                raise Fault("what it writes is not what the plain call returns")
        return None

    def _check_lists(self, case: Case) -> None:
        layouts = samples.SHAPED if case.shapes else ("contiguous", "one element", "misaligned", "with a row")
        each_layout = (replace(case, layout=layout) for layout in (*layouts, case.layout))
        items = [each.build(self._op, self._device) for each in each_layout if is_defined(self._oracle, each)]
        pairs = []
        for item in items:
            with suppress(Fault):
                pairs.append((item, self.call(self._op.name, item)))
        lists = {
            name: [item[name] for item, _ in pairs] if torch.is_tensor(value) else value
            for name, value in items[0].items()
        }
        try:
            results = call(getattr(self._ops, f"{self._op.name}_foreach"), self._op, lists)
        except Exception as error:
            raise Fault(f"its foreach form raised {type(error).__name__}: {error}") from error
        columns = (*(results if self._op.outputs > 1 else (results,)), *(lists[n] for n in self._op.mutates))
        for (_, expected), got in zip(pairs, zip(*columns, strict=True), strict=True):
            for ours, plain in zip(got, expected, strict=True):
                if compare.layout_fault(ours, plain) or not compare.same(ours, plain).all():
                    raise Fault("its foreach form does not give what the plain call does")


def _failure(case: Case, fault: Fault, arguments: Arguments) -> Outcome:
    shown = fault.smaller or arguments
    size = sum(value.numel() for value in shown.values() if isinstance(value, torch.Tensor))
    return Outcome("failed", case.describe(), str(fault), show(shown), size)


def _out_for(result: torch.Tensor, form: str) -> torch.Tensor:
    if form == "out= resized":
        return result.new_empty(0)
    view, dtype = samples.dense(*result.shape), result.dtype
    if form == "out= strided":  # in the opposite order, with gaps, and of a wider dtype
        order = tuple(reversed(range(result.ndim)))
        view = samples.dense(*result.shape, order=order, pitch=max(result.shape[:1], default=0) + 3, offset=1)
        dtype = torch.float64 if dtype.is_floating_point else torch.int64
    return samples.laid_out(view, samples.random_values(dtype, None, view.extent, 99), result.device)


def _snapshot(arguments: Arguments) -> dict[str, torch.Tensor]:
    return {
        name: samples.storage(value).clone() for name, value in arguments.items() if torch.is_tensor(value)
    }


def _check_untouched(
    before: Mapping[str, torch.Tensor], arguments: Arguments, fault: str = "it changed its input"
) -> None:
    for name, storage in before.items():
        if not compare.same(storage, samples.storage(arguments[name])).all():
            raise Fault(f"{fault} {name}")


def _simplest(wrong: torch.Tensor, arguments: Arguments) -> tuple[int, ...]:
    """The index of the wrong element whose inputs are closest to 1 in size."""
    oddness = torch.zeros(wrong.shape, dtype=torch.float64, device=wrong.device)
    for value in filter(torch.is_tensor, arguments.values()):
        fits = value.ndim <= wrong.ndim and all(
            size in (1, whole) for size, whole in zip(value.shape[::-1], wrong.shape[::-1], strict=False)
        )
        if fits:
            oddness += value.double().abs().log2().abs().nan_to_num(2000, 2000).to(wrong.device)
    best = oddness.masked_fill(~wrong, torch.inf).argmin()
    return tuple(int(index) for index in torch.unravel_index(best, wrong.shape))


def show(arguments: Arguments) -> str:
    def shown(value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            return repr(value)
        if value.numel() <= 8:
            return f"tensor({value.tolist()}, dtype={value.dtype})"
        layout = f"shape={tuple(value.shape)}, strides={value.stride()}, offset={value.storage_offset()}"
        return f"tensor({layout}, dtype={value.dtype})"

    return ", ".join(f"{name}={shown(value)}" for name, value in arguments.items())
