"""The results of one run."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    group: str
    case: str
    floor: float | None  # all times are in microseconds
    times: dict[str, float]
    skipped: dict[str, str]  # why an implementation has no time
    peaks: dict[str, int] = field(default_factory=dict)  # the most bytes that a step adds to those in use


@dataclass(frozen=True)
class Overhead:
    what: str
    value: float
    unit: str


@dataclass(frozen=True)
class Results:
    versions: dict[str, str]
    copy_speed: float  # in GB/s
    rows: list[Row]
    overheads: list[Overhead]
