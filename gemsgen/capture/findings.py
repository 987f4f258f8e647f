"""The regions of a model, with equal ones taken together, and the steps that are left out."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from torch.fx import Node

from ..package import scaffold
from ..spec import library
from . import examples, naming
from .drafts import Draft, draft_of
from .partition import Fusion, Partition
from .spec_files import SpecFile
from .steps import EAGER_BYTES


@dataclass
class Finding:
    """One formula, and all the regions that have it."""

    name: str
    base_name: str = field(repr=False)  # without the number that tells it from the names of other formulas
    place: naming.Place
    # By the dtypes of the region's inputs, which decide whether a cast is written as one to `x.dtype`.
    drafts: dict[tuple[Any, ...], Draft] = field(default_factory=dict, repr=False)
    count: int = 0
    saved_bytes: int = 0  # of all those regions, forward and backward
    left_out: dict[str, str] = field(default_factory=dict)  # why each neighbouring step is not part of it
    is_lacking: bool = False  # the package has no op for it

    @property
    def spec(self) -> dict[str, Any]:
        """The keys of its spec."""
        return next(iter(self.drafts.values())).keys


@dataclass
class LeftOut:
    """The steps of one name that stay in eager for one reason."""

    step: str
    reason: str
    place: naming.Place  # of the first
    count: int = 0
    bytes: int = 0  # that eager moves for them; 0 for matmuls, whose time the bytes do not decide


class Findings:
    """What `gemsgen.scan` and `gemsgen.report` return. It prints as tables."""

    def __init__(self) -> None:
        self._by_key: dict[str, Finding] = {}
        self._left_out: dict[tuple[str, str], LeftOut] = {}
        self.total_bytes = 0  # that eager moves outside matmuls, convolutions and attention
        self.fused_bytes = 0  # the part of those that is in regions
        self.notes: dict[str, None] = {}  # sentences about whole graphs and ops, in order and each once
        self.excluded: dict[str, bool] = {}  # each name in the option `exclude`, and whether a region had it

    @property
    def regions(self) -> list[Finding]:
        """The one that saves most comes first."""
        return sorted((each for each in self._by_key.values() if each.count), key=lambda e: -e.saved_bytes)

    @property
    def left_out(self) -> list[LeftOut]:
        """The steps that move most come first."""
        return sorted(self._left_out.values(), key=lambda each: -each.bytes)

    @property
    def lacking(self) -> list[Finding]:
        return [each for each in self._by_key.values() if each.is_lacking]

    def _entry(self, key: str, base_name: str, place: naming.Place) -> Finding:
        name = naming.unused(base_name, (each.name for each in self._by_key.values()))
        return self._by_key.setdefault(key, Finding(name, base_name, place))

    def named(self, fusion: Fusion) -> Finding:
        """The entry of a region's formula, whose name is final from now on."""
        region, spelling, _ = fusion
        found = self._by_key.get(spelling.key)
        found = found or self._entry(spelling.key, naming.of_region(region), naming.main_place(region))
        dtypes = tuple(getattr(examples.of(spelling.arguments[i]), "dtype", None) for i in spelling.order)
        if dtypes not in found.drafts:
            found.drafts[dtypes] = draft_of(region, spelling)
        return found

    def add_regions(self, partition: Partition) -> None:
        for fusion in partition.fusions:
            found = self.named(fusion)
            found.count += 1
            found.saved_bytes += max(fusion.region.saved_bytes, 0)
            found.left_out |= dict(_neighbours(partition, fusion))

    def add(self, partition: Partition) -> None:
        """Counts the regions of one of the model's own graphs, and all its other steps."""
        self.add_regions(partition)
        moved = partition.bytes
        self.total_bytes += sum(moved.values())
        self.fused_bytes += sum(moved.get(n, 0) for each in partition.fusions for n in each.region.computing)
        for node, reason in partition.left_out.items():
            if EAGER_BYTES in node.meta and not moved[node]:  # it is a part of a matmul
                continue
            step = partition.steps.name_of(node)
            found = self._left_out.setdefault((step, reason), LeftOut(step, reason, naming.place(node)))
            found.count += 1
            found.bytes += moved.get(node, 0)

    def include(self, other: Findings) -> None:
        """Counts all that another has found."""
        for key, each in other._by_key.items():
            found = self._entry(key, each.base_name, each.place)
            found.count, found.saved_bytes = found.count + each.count, found.saved_bytes + each.saved_bytes
            found.drafts, found.left_out = each.drafts | found.drafts, found.left_out | each.left_out
            found.is_lacking |= each.is_lacking
        for pair, step in other._left_out.items():
            left_out = self._left_out.setdefault(pair, LeftOut(*pair, step.place))
            left_out.count, left_out.bytes = left_out.count + step.count, left_out.bytes + step.bytes
        self.total_bytes += other.total_bytes
        self.fused_bytes += other.fused_bytes
        self.notes |= other.notes

    def to_toml(self) -> str:
        return self._added_to(Path("scan.toml"), "").text

    def write(self, path: str | os.PathLike[str]) -> list[str]:
        """Adds a spec to the file for each region that has none there, and returns the new specs' names."""
        path = Path(path)
        file = self._added_to(path, library.read_text(path) if path.exists() else "")
        if file.added:
            scaffold.save(path, file.text)
        return file.added

    def _added_to(self, path: Path, text: str) -> SpecFile:
        """Adds the formulas that no region is counted for too: tails, and regions that a package lacks."""
        file, ordered = (
            SpecFile(path, text),
            sorted(self._by_key.values(), key=lambda each: -each.saved_bytes),
        )
        for each in ordered:
            for draft in each.drafts.values():
                file.add_if_lacking(draft, each.name, each.base_name)
        return file

    def to_json(self) -> dict[str, Any]:
        regions = [
            {"name": each.name, "file": each.place.file, "line": each.place.line, "count": each.count}
            | {"saved_bytes": each.saved_bytes, "left_out": each.left_out, **each.spec}
            for each in self.regions
        ]
        left_out = [
            {"step": each.step, "reason": each.reason, "file": each.place.file, "line": each.place.line}
            | {"count": each.count, "bytes": each.bytes}
            for each in self.left_out
        ]
        totals = {"total_bytes": self.total_bytes, "fused_bytes": self.fused_bytes}
        return totals | {"regions": regions, "left_out": left_out, "notes": list(self.notes)}

    def __repr__(self) -> str:
        regions = [
            (each.name, each.place, each.count, _bytes(each.saved_bytes), _lines(each.left_out.items()))
            for each in self.regions
        ]
        steps = [
            (each.step, each.place, each.count, _bytes(each.bytes) if each.bytes else "", each.reason)
            for each in self.left_out
        ]
        lines = _table(regions, "region", "saved", "neighbouring steps that are left out")
        lines = (lines or ["No region is fused."]) + _table(steps, "left out", "moves", "why")
        if self.total_bytes:
            saved = _bytes(sum(each.saved_bytes for each in self.regions))
            lines.append(
                f"Eager moves {_bytes(self.total_bytes)} outside matmuls and attention, forward and backward."
                f" The regions hold {self.fused_bytes / self.total_bytes:.0%} of that, and save {saved}."
            )
        unmet = (
            f"No region is named {name}, which is excluded." for name, met in self.excluded.items() if not met
        )
        return "\n".join([*lines, *self.notes, *unmet])


def _table(rows: list[tuple[Any, ...]], first: str, amount: str, last: str) -> list[str]:
    numbers = (Column(header, justify="right") for header in ("count", amount))
    table = Table(Column(first, overflow="fold"), "source", *numbers, last, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(str, row))
    Console(file=(text := io.StringIO()), markup=False, highlight=False, width=200).print(table)
    return [*(line.rstrip() for line in text.getvalue().splitlines() if line.strip()), ""] if rows else []


def _lines(reasons: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{step}: {reason}" for step, reason in reasons)


def _neighbours(partition: Partition, fusion: Fusion) -> Iterator[tuple[str, str]]:
    """The steps just before and after a region, each with the reason why it is not in there."""
    steps, own = partition.steps, set(fusion.region.computing)

    def beyond_views(nodes: Iterable[Node], forward: bool) -> Iterator[Node]:
        for node in nodes:
            further = node.users if forward else node.all_input_nodes[:1]
            yield from beyond_views(further, forward) if node in steps.views else [node]

    users = (user for node in fusion.region.outputs for user in node.users)
    for node in (*beyond_views(fusion.region.inputs, False), *beyond_views(users, True)):
        if node in partition.left_out:
            yield steps.name_of(node), partition.left_out[node]
    for (producer, user), reason in partition.apart.items():
        if (producer in own) != (user in own):
            yield steps.calls[user if producer in own else producer].name, reason


def _bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:,.0f} {unit}"
        count /= 1024
    return f"{count:,.1f} GiB"
