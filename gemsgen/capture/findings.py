"""The regions of a model, with equal ones taken together: as a table, and as specs."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from torch.fx import GraphModule, Node

from ..package import scaffold
from ..spec.library import FORMS
from ..spec.op_spec import can_name_op
from ..spec.signature import spell
from ..translate.callees import has_function
from . import attention, examples, naming
from .partition import Fusion, Partition
from .spelling import Spelling

_CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint


def has_subgraphs(module: GraphModule) -> bool:
    return any(isinstance(each, GraphModule) for each in module.children())


def partitions_of(module: GraphModule, is_root: bool = True) -> Iterator[tuple[GraphModule, Partition]]:
    """The graph's partition, and that of each function in it that runs under activation checkpointing."""
    if is_root and not has_subgraphs(module):  # AOTAutograd could not trace the look at a mask's values
        attention.drop_causal_masks(module)
    yield module, Partition(module.graph)
    for node in module.graph.find_nodes(op="call_function", target=_CHECKPOINT):
        yield from partitions_of(getattr(module, node.args[0].target), is_root=False)


@dataclass
class Finding:
    """One formula, and all the regions that have it."""

    name: str
    place: naming.Place
    spelling: Spelling = field(repr=False)
    spec: dict[str, Any]  # its keys
    count: int = 0
    saved_bytes: int = 0  # of all those regions, forward and backward
    left_out: dict[str, str] = field(default_factory=dict)  # why each neighbouring step is not part of it


class Findings:
    """What `gemsgen.scan` returns. It prints as a table."""

    def __init__(self) -> None:
        self._by_key: dict[str, Finding] = {}
        self.total_bytes = 0  # that eager moves in the steps that a formula could compute
        self.fused_bytes = 0  # the part of those that is in regions

    @property
    def regions(self) -> list[Finding]:
        """The one that saves most comes first."""
        return sorted(self._by_key.values(), key=lambda each: -each.saved_bytes)

    def add(self, partition: Partition) -> None:
        self.total_bytes += partition.total_bytes
        for fusion in partition.fusions:
            region, key = fusion.region, fusion.spelling.key
            found = self._by_key.get(key) or self._by_key.setdefault(key, self._new(fusion))
            found.count, found.saved_bytes = found.count + 1, found.saved_bytes + region.saved_bytes
            found.left_out |= dict(_neighbours(partition, fusion))
            self.fused_bytes += region.eager_bytes

    def _new(self, fusion: Fusion) -> Finding:
        base, place = naming.of_region(fusion.region), naming.main_place(fusion.region)
        # An op that is named after one of torch's functions would claim to be that function.
        base = base if can_name_op(base) and not has_function(base) else f"fused_{base}"
        taken = {each.name + form for each in self._by_key.values() for form in FORMS}
        names = (base, *(f"{base}_{number}" for number in range(2, len(taken) + 3)))
        name = next(each for each in names if taken.isdisjoint(each + form for form in FORMS))
        return Finding(name, place, fusion.spelling, _spec_of(fusion.spelling, place))

    def to_toml(self) -> str:
        return "".join(
            scaffold.table_text(each.name, each.spec) + "\n" for each in self.regions
        ).removesuffix("\n")

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes a spec for each region, in place of any file that is there."""
        scaffold.save(Path(path), self.to_toml())

    def to_json(self) -> dict[str, Any]:
        regions = [
            {"name": each.name, "file": each.place.file, "line": each.place.line, "count": each.count}
            | {"saved_bytes": each.saved_bytes, "left_out": each.left_out, **each.spec}
            for each in self.regions
        ]
        return {"total_bytes": self.total_bytes, "fused_bytes": self.fused_bytes, "regions": regions}

    def __repr__(self) -> str:
        if not self._by_key:
            return "No region of the model would save any bytes."
        numbers = (Column(header, justify="right") for header in ("count", "saved"))
        table = Table(
            "region", "source", *numbers, "neighbouring steps that are left out", box=box.SIMPLE_HEAD
        )
        for each in self.regions:
            reasons = "\n".join(f"{step}: {reason}" for step, reason in each.left_out.items())
            table.add_row(each.name, str(each.place), str(each.count), _bytes(each.saved_bytes), reasons)
        console = Console(file=(text := io.StringIO()), markup=False, highlight=False, width=170)
        console.print(table)
        saved = sum(each.saved_bytes for each in self.regions)
        summary = (
            f"Eager moves {_bytes(self.total_bytes)} in the steps that a formula can compute,"
            " forward and backward."
            f" The regions hold {self.fused_bytes / self.total_bytes:.0%} of that, and save {_bytes(saved)}."
        )
        return "\n".join([*(line.rstrip() for line in text.getvalue().splitlines() if line.strip()), summary])


def _spec_of(spelling: Spelling, place: naming.Place) -> dict[str, Any]:
    """A number that the region takes gets the value that was seen as its default."""
    values = {
        p.name: examples.of(each) for p, each in zip(spelling.parameters, spelling.arguments, strict=True)
    }
    tensors = {name: value for name, value in values.items() if torch.is_tensor(value)}
    has_shape = any("Sequence[int]" in each.types for each in spelling.parameters)
    parameters = tuple(
        each if each.name in tensors or has_shape else replace(each, default=examples.seen(values[each.name]))
        for each in spelling.parameters
    )
    spec: dict[str, Any] = {"signature": spell(parameters), "formula": spelling.formula}
    spec |= (
        {"dtypes": ["floating"]}
        if any(each.is_floating_point() and each.ndim for each in tensors.values())
        else {}
    )
    spec["shapes"] = {name: list(examples.seen(each.shape)) for name, each in tensors.items()}
    return spec | ({"doc": f"From {place}."} if place.file else {})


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
            yield steps.calls[node].name, partition.left_out[node]
    for (producer, user), reason in partition.apart.items():
        if (producer in own) != (user in own):
            yield steps.calls[user if producer in own else producer].name, reason


def _bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:,.0f} {unit}"
        count /= 1024
    return f"{count:,.1f} GiB"
