"""What the backend has done in this process, for `gemsgen.report()`."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .findings import Findings

findings = Findings()
lock = threading.RLock()  # for those and for building ops, as autograd's threads compile the backward passes


def report() -> Findings:
    with lock:
        return copy.deepcopy(findings)


def note(text: str) -> str:
    with lock:
        findings.notes[text] = None
    return text


@contextmanager
def apart() -> Iterator[Findings]:
    """Keeps what is found meanwhile out of the report, and gives it to the caller."""
    global findings
    with lock:
        before, findings = findings, Findings()
        try:
            yield findings
        finally:
            findings = before


@contextmanager
def undone_by_errors() -> Iterator[None]:
    """Forgets the findings of a graph that is then not compiled."""
    before = report()
    try:
        yield
    except Exception:
        vars(findings).update(vars(before))
        raise
