"""The checks of one op and dtype: reference inputs, out= and in place, gradients; and error inputs."""

from __future__ import annotations

import os
import random
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from ..package.manifest import Entry
from ..validate import compare, samples, true_values
from ..validate.gradients import GradientOracle, GradientTrial
from ..validate.oracle import Arguments, Oracle, Results
from ..validate.trial import Fault, Trial, show
from .database import SampleOracle
from .results import CANCELS, CHECKS, CLOSER, DIFFERS, FALLS_BACK, LENIENT, NOT_RUN, REFUSED, ROUNDING, Pair

REFERENCE, ERRORS, OUT, GRADIENTS = CHECKS
# The defaults of torch.testing.assert_close, as (rtol, atol).
TORCH_TOLERANCE = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
HIGHEST_DEGREE = 2000  # a polynomial's degree is capped, as eager loops that often, up to 2**63 times
_INTERPRETED_ELEMENTS = 2500

Verdict = tuple[str | None, str]  # the kind of finding, if any, and an example


@dataclass
class Checker:
    ops: ModuleType
    info: Any
    op: Entry
    device: torch.device
    pair: Pair
    share: int = 0  # if not 0, each check runs only this many small samples, drawn with a fixed seed

    def run(self, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        random.seed(0)  # from which the database draws options, such as a margin
        info, device = self.info, str(self.device)
        self._reference_inputs(self._oracles(REFERENCE, info.reference_inputs(device, dtype, set_seed=False)))
        for oracle in self._oracles(OUT, info.sample_inputs(device, dtype, set_seed=False), 4):
            if "_out" in self.op.forms and (info.supports_out or info.inplace_variant):
                self.pair.note(OUT, *self._written(oracle))
        if info.supports_autograd and dtype in info.supported_backward_dtypes(self.device.type):
            given = info.sample_inputs(device, dtype, requires_grad=True, set_seed=False)
            for oracle in self._oracles(GRADIENTS, given, 4) if dtype.is_floating_point else ():
                self.pair.note(GRADIENTS, *self._gradients(oracle))

    def error_inputs(self) -> None:
        for error in self.info.error_inputs(str(self.device)) if self.info.error_inputs_func else ():
            sample = error.sample_input
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                self.info.op(sample.input, *sample.args, **sample.kwargs)
                continue  # the database expects an error that torch itself does not raise
            try:
                oracle = SampleOracle(self.info, self.op, self._function, sample)
                out = {} if oracle.out is None else {"out": oracle.out}
                Trial(self.ops, oracle, self.device).call(self.op.name, oracle.arguments, **out)
                raised = None
            except (Fault, TypeError) as fault:
                raised = fault.__cause__ or fault
            kind = None if isinstance(raised, error.error_type) else LENIENT
            self.pair.note(ERRORS, kind, f"{raised!r}, not {error.error_type.__name__}: {error.error_regex}")

    @property
    def _function(self) -> Any:
        return getattr(self.ops, self.op.name)

    def _oracles(self, check: str, given: Iterable[Any], thinning: int = 1) -> Iterator[SampleOracle]:
        if self.share:
            small = [s for s in given if _elements(s) <= _INTERPRETED_ELEMENTS]
            count = min(len(small), max(1, self.share // thinning))
            given = random.Random(f"{self.pair.entry} {self.pair.dtype}").sample(small, count)
        for sample in given:
            try:
                oracle = SampleOracle(self.info, self.op, self._function, sample)
            except TypeError as error:
                self.pair.note(check, DIFFERS, f"it does not take torch's arguments: {error}")
                continue
            if (
                self.op.random
                and oracle.arguments.get("training")
                and oracle.arguments.get("p") not in (0, 1)
            ):
                self.pair.note(check, NOT_RUN, "the result is random")
                continue
            if self._needs_fallback(oracle.arguments):
                self.pair.note(check, *self._in_eager(oracle))
                continue
            degree = oracle.arguments.get("n")
            if "polynomial" in self.op.name and torch.is_tensor(degree) and degree.itemsize > 1:
                if (samples.storage(degree) > HIGHEST_DEGREE).any():
                    samples.storage(degree).clamp_(max=HIGHEST_DEGREE)
                    self.pair.note(check, NOT_RUN, f"degrees above {HIGHEST_DEGREE} were lowered to that")
            yield oracle

    def _needs_fallback(self, arguments: Arguments) -> bool:
        tensors = [value for value in arguments.values() if torch.is_tensor(value)]
        is_complex = any(t.is_complex() for t in tensors) or complex in map(type, arguments.values())
        return is_complex or all(tensor.device.type != self.device.type for tensor in tensors)

    def _in_eager(self, oracle: SampleOracle) -> Verdict:
        """Judges a sample that no kernel takes, such as a complex one. Even a right answer is a finding."""
        with patch.dict(os.environ, GEMSGEN_BACKEND="auto"):
            try:
                expected = oracle.expected(oracle.arguments)
            except Exception as error:
                return self._refusal(oracle, error)
            try:
                got = Trial(self.ops, oracle, self.device).call(self.op.name, oracle.arguments)
                torch.testing.assert_close(got, expected, equal_nan=True)
            except (AssertionError, Fault) as fault:
                return DIFFERS, f"in eager, {fault}, for {show(oracle.arguments)}"
        return FALLS_BACK, show(oracle.arguments)

    def _reference_inputs(self, oracles: Iterable[SampleOracle]) -> None:
        """Compares all the samples with one wait for the GPU, as nearly all are equal to the bit."""
        pending = []
        for oracle in oracles:
            try:
                expected = oracle.expected(oracle.arguments)
            except Exception as error:
                self.pair.note(REFERENCE, *self._refusal(oracle, error))
                continue
            try:
                got = Trial(self.ops, oracle, self.device).call(self.op.name, oracle.arguments)
            except Fault as fault:
                self.pair.note(REFERENCE, *_raised(fault, oracle.arguments))
                continue
            alike = not any(map(compare.layout_fault, got, expected))
            pairs = zip(got, expected, strict=True)
            flags = [compare.same(a, b).all().to(self.device) for a, b in pairs] if alike else []
            pending.append((oracle, got, expected, flags))
        answers = iter(
            torch.stack(every).tolist() if (every := [f for *_, fs in pending for f in fs]) else ()
        )
        for oracle, got, expected, flags in pending:
            if flags and all([next(answers) for _ in flags]):
                self.pair.note(REFERENCE)
            else:
                self.pair.note(
                    REFERENCE,
                    *_judge(Trial(self.ops, oracle, self.device), oracle, oracle.arguments, got, expected),
                )

    def _refusal(self, oracle: SampleOracle, error: Exception) -> Verdict:
        if "ZeroDivisionError" in str(error):  # on a CPU; on a GPU the result is arbitrary
            return None, ""
        try:
            Trial(self.ops, oracle, self.device).call(self.op.name, oracle.arguments)
        except Fault as fault:
            if isinstance(fault.__cause__, RuntimeError if isinstance(error, RuntimeError) else type(error)):
                return None, ""
        return LENIENT, f"{error!r}, for {show(oracle.arguments)}"

    def _written(self, oracle: SampleOracle) -> Verdict:
        """Checks that out= and in place write what the plain call returns, and refuse what torch refuses."""
        trial, name, arguments = Trial(self.ops, oracle, self.device), self.op.name, oracle.arguments
        try:
            results = trial.call(name, arguments)
        except Fault:
            return None, ""  # the check of the reference inputs reports a plain call that fails

        def raises(form: str, given: Arguments, **out: Any) -> bool:
            try:
                trial.call(name + form, given, **out)
            except Fault as fault:
                return isinstance(fault.__cause__, RuntimeError)
            return False

        def packed(tensors: Iterable[torch.Tensor]) -> Any:
            return outs if len(outs := tuple(tensors)) > 1 else outs[0]

        try:
            written = [trial.call(name, arguments, out=packed(map(torch.empty_like, results)))]
            with warnings.catch_warnings(action="ignore"):
                written.append(
                    trial.call(name, arguments, out=packed(r.new_empty(r.numel() + 1) for r in results))
                )
            if results[0].is_floating_point():
                if not raises(
                    "", arguments, out=packed(torch.empty_like(r, dtype=torch.int64) for r in results)
                ):
                    return LENIENT, f"it writes floats to an int64 out=, for {show(arguments)}"
            first, target = self.op.target, arguments[self.op.target]
            if self.op.in_place and self.info.inplace_variant and torch.is_tensor(target) and name != "where":
                own = {**arguments, first: target.clone()}
                if target.shape == results[0].shape and torch.can_cast(results[0].dtype, target.dtype):
                    if not compare.same(trial.call(f"{name}_", own)[0], results[0].to(target.dtype)).all():
                        return DIFFERS, f"in place, for {show(arguments)}"
                elif not raises("_", own):
                    return LENIENT, f"in place, for {show(arguments)}"
        except Fault as fault:
            return DIFFERS, f"{fault}, for {show(arguments)}"
        for got, result in (pair for each in written for pair in zip(each, results, strict=True)):
            if compare.layout_fault(got, result, strides_too=False) or not compare.same(got, result).all():
                return DIFFERS, f"with out=, for {show(arguments)}"
        return None, ""

    def _gradients(self, forward: SampleOracle) -> Verdict:
        names = [name for name, value in forward.arguments.items() if getattr(value, "requires_grad", False)]
        arguments = {name: v.detach() if torch.is_tensor(v) else v for name, v in forward.arguments.items()}
        oracle = GradientOracle(forward, names)
        try:
            for index, result in enumerate(forward.expected(arguments)):
                arguments[f"grad {index}"] = torch.testing.make_tensor(
                    result.shape, dtype=result.dtype, device=result.device, low=-2, high=2
                )
            expected = oracle.expected(arguments)
        except Exception:
            return None, ""  # torch has no gradient here
        trial = GradientTrial(self.ops, oracle, self.device)
        try:
            return _judge(trial, oracle, arguments, trial.call(self.op.name, arguments), expected)
        except Fault as fault:
            return _raised(fault, arguments)


def _raised(fault: Fault, arguments: Arguments) -> Verdict:
    """A refusal is a kind of its own, so that to list it hides no wrong result of the same op."""
    kind = REFUSED if isinstance(fault.__cause__, NotImplementedError) else DIFFERS
    return kind, f"{fault}, for {show(arguments)}"


def _judge(trial: Trial, oracle: Oracle, arguments: Arguments, got: Results, expected: Results) -> Verdict:
    """A result has to be within torch's tolerance of eager's, and also right by the validator's rule."""
    for index, (ours, eager) in enumerate(zip(got, expected, strict=True)):
        # Some of torch's functions return their argument itself, with its gaps.
        aliased = any(eager is value for value in arguments.values())
        if fault := compare.layout_fault(ours, eager, strides_too=not (oracle.is_gradient or aliased)):
            return DIFFERS, f"{fault}, for {show(arguments)}"
        if compare.same(ours, eager).all():
            continue
        rtol, atol = TORCH_TOLERANCE.get(ours.dtype, (0, 0))
        apart = ~torch.isclose(ours, eager, rtol, atol, equal_nan=True) if rtol else ours != eager
        if apart.any():
            kind, example = _apart(oracle, arguments, index, ours, eager, apart)
            if kind == DIFFERS and oracle.is_gradient:
                kind = DIFFERS if trial.wrong_elements(arguments, index, ours, eager).any() else CANCELS
            return kind, example
        if (wrong := trial.wrong_elements(arguments, index, ours, eager)).any():
            return ROUNDING, _example(
                arguments, wrong, ours, eager, oracle.exact(arguments, ours.dtype)[index]
            )
    return None, ""


def _apart(
    oracle: Oracle,
    arguments: Arguments,
    index: int,
    ours: torch.Tensor,
    eager: torch.Tensor,
    apart: torch.Tensor,
) -> Verdict:
    true = oracle.exact(arguments, ours.dtype)[index].to(ours.device, torch.float64)

    def not_closer(true: torch.Tensor) -> torch.Tensor:
        errors = [(each.double() - true).abs().nan_to_num(torch.inf, torch.inf) for each in (ours, eager)]
        return ~(compare.same(ours, true.to(ours.dtype), zero_sign=False) | (errors[0] < errors[1]))

    worse = apart & not_closer(true)
    if worse.any() and true_values.is_known(oracle.op, oracle.is_gradient):
        apart, true = true_values.at(oracle.op, arguments, worse, ours, eager)
        worse = apart & not_closer(true)
    return (
        (DIFFERS, _example(arguments, worse, ours, eager, true))
        if worse.any()
        else (CLOSER, _example(arguments, apart, ours, eager, true))
    )


def _example(arguments: Arguments, mask: torch.Tensor, *results: torch.Tensor) -> str:
    at = tuple(mask.nonzero()[0].tolist())

    def element(value: Any) -> Any:
        try:
            return value.expand(mask.shape)[at].item() if torch.is_tensor(value) else value
        except RuntimeError:
            return f"a tensor of shape {list(value.shape)}"

    inputs = ", ".join(f"{name}={element(value)}" for name, value in arguments.items())
    ours, eager, true = (result[at].item() for result in results)
    return f"{inputs}: ours {ours}, eager {eager}, true {true} ({int(mask.sum())} of {mask.numel()} elements)"


def _elements(sample: Any) -> int:
    values = (sample.input, *sample.args, *sample.kwargs.values())
    return max((value.numel() for value in values if torch.is_tensor(value)), default=0)
