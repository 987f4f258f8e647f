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


@dataclass
class Results:
    """A run fills this in as it goes, so that an interrupted one has something to show."""

    versions: dict[str, str] = field(default_factory=dict)
    copy_speed: float = 0  # in GB/s
    rows: list[Row] = field(default_factory=list)
    overheads: list[Overhead] = field(default_factory=list)
