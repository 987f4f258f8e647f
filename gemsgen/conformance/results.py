"""What a conformance run found, and which of that is listed in `exceptions.toml`."""

from __future__ import annotations

import fnmatch
import json
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ..errors import GemsgenError

CHECKS = ("reference inputs", "error inputs", "out=", "gradients")
# How a sample can fail to match.
CLOSER = "eager is further from the true value"  # than we are, and outside torch's tolerance of our result
ROUNDING = "within torch's tolerance, but beyond the validator's"
CANCELS = "a gradient that cancels, within eager's own error at inputs close by"
DIFFERS = "differs"
LENIENT = "does not raise as torch does"
FALLS_BACK = "right, but by the fallback to eager"
REFUSED = "refused with NotImplementedError"
NOT_RUN = "not run as it stands"


@dataclass
class Finding:
    check: str
    kind: str
    example: str
    samples: int = 1


@dataclass
class Pair:
    """One entry of the database with one dtype. An entry's error inputs are a pair whose dtype is ""."""

    entry: str
    op: str
    dtype: str
    samples: dict[str, int] = field(default_factory=dict)  # how many samples each check ran
    findings: list[Finding] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, str]:
        return self.entry, self.dtype

    def note(self, check: str, kind: str | None = None, example: str = "") -> None:
        self.samples[check] = self.samples.get(check, 0) + 1
        if earlier := [each for each in self.findings if (each.check, each.kind) == (check, kind)]:
            earlier[0].samples += 1
        elif kind:
            self.findings.append(Finding(check, kind, example))


@dataclass(frozen=True)
class Run:
    device: str  # "cuda" or "cpu"
    versions: dict[str, str]
    pairs: list[Pair]
    planned: dict[str, int] = field(default_factory=dict)  # how many pairs each op has in all

    def pending(self, op: str) -> int:
        return max(0, self.planned.get(op, 0) - sum(pair.op == op for pair in self.pairs))

    def unlisted(self) -> list[tuple[Pair, Finding]]:
        found = ((pair, finding) for pair in self.pairs for finding in pair.findings)
        return [(pair, finding) for pair, finding in found if not listed(self.device, pair, finding)]

    def write(self, path: Path) -> None:
        """Writes JSON with a line for each pair, in one step so that the file is never half written."""
        ordered = sorted(self.pairs, key=lambda pair: pair.key)
        rows = ",\n".join(json.dumps(vars(pair), separators=(",", ":"), default=vars) for pair in ordered)
        head = json.dumps({"device": self.device, "versions": self.versions, "planned": self.planned})
        text = f'{head[:-1]},"pairs":[\n{rows}\n]}}\n'
        partial = path.with_name(f".{path.name}.partial")
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)


@dataclass(frozen=True)
class Listed:
    """An entry of `exceptions.toml`. The lists hold patterns, and an empty one matches anything."""

    cause: str
    kind: str
    ops: list[str]
    dtypes: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)


@cache
def exceptions() -> list[Listed]:
    text = Path(__file__).with_name("exceptions.toml").read_text(encoding="utf-8")
    return [Listed(**table) for table in tomllib.loads(text)["exception"]]


def listed(device: str, pair: Pair, finding: Finding) -> Listed | None:
    def matches(name: str, patterns: Iterable[str]) -> bool:
        return not patterns or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    for each in exceptions():
        tests = (
            (pair.op, each.ops),
            (pair.dtype, each.dtypes),
            (finding.check, each.checks),
            (device, each.devices),
        )
        if each.kind == finding.kind and all(matches(*test) for test in tests):
            return each
    return None


def read(path: Path) -> Run:
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        pairs = [
            Pair(**pair | {"findings": [Finding(**f) for f in pair["findings"]]}) for pair in data["pairs"]
        ]
        return Run(data["device"], data["versions"], pairs, data["planned"])
    except (KeyError, TypeError, ValueError):
        raise GemsgenError(f"{path} does not hold the results of `gemsgen conform`") from None
