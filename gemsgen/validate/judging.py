"""Gives each case to the check for its kind, and looks into a failure before it counts as one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import ModuleType

import torch

from ..package.manifest import Entry
from . import advice, known_differences, undefined
from .case import GRADIENT, Case
from .gradients import check_gradients
from .oracle import Oracle
from .randomness import check_random
from .trial import Outcome, Trial


def outcomes_of(
    ops: ModuleType, oracle: Oracle, device: torch.device, cases: Iterable[Case]
) -> Iterator[Outcome]:
    """Runs the cases. Each failure comes with the keys of a spec that could avoid it, until one has none."""

    def passes(op: Entry, case: Case) -> bool:
        return _outcome(ops, Oracle(op, oracle.ops), device, case).verdict == "passed"

    can_be_settled = True
    for case in cases:
        outcome = _outcome(ops, oracle, device, case)
        if outcome.verdict == "failed" and can_be_settled:
            outcome = replace(outcome, avoided_by=tuple(advice.keys_that_avoid(oracle.op, case, passes)))
            can_be_settled = bool(outcome.avoided_by)
        yield outcome


def _outcome(ops: ModuleType, oracle: Oracle, device: torch.device, case: Case) -> Outcome:
    op = oracle.op
    if (outcome := _checked(ops, oracle, device, case)).verdict != "failed":
        return outcome
    arguments = case.build(op, device)
    if undefined.turns_complex(oracle, arguments):
        return Outcome("not compared", case.describe(), "Python's arithmetic gives a complex number")
    if op.reference or op.random or not known_differences.could_matter(oracle, arguments):
        return outcome
    second = _checked(ops, known_differences.OracleWithDifferences(op, oracle.ops), device, case)
    return second if second.verdict == "passed" else outcome


def _checked(ops: ModuleType, oracle: Oracle, device: torch.device, case: Case) -> Outcome:
    if oracle.op.random:
        return check_random(ops, oracle, device, case)
    if case.form == GRADIENT:
        return check_gradients(ops, oracle, device, case)
    return Trial(ops, oracle, device).run(case)
