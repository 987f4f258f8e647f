"""Names for a region and its values, from what Dynamo recorded of the model's source."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.fx import Node

from ..live.functions import snake_case
from ..spec import library
from ..spec.op_spec import can_name_op
from ..translate.callees import has_function
from . import examples
from .calls import Call
from .region import Region

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
_TORCH = str(Path(torch.__file__).parent)
_NOT_A_NAME = re.compile(r"forward|_.*|<.*|wrapper|inner|torch_dynamo_resume.*")


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}" if self.file else ""


def places(node: Node) -> list[Place]:
    """The lines of the model that led to a node, from the innermost on, without those of torch itself."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")[::-1]
    return [Place(file, int(line), name) for file, line, name in frames if not file.startswith(f"{_TORCH}/")]


def place(node: Node) -> Place:
    return next(iter(places(node)), Place("", 0, ""))


def variable(node: Node) -> str | None:
    """The variable that the source assigns a node's value to. Dynamo names any other after its function."""
    name = re.sub(r"(_\d+)+$", "", node.name)
    function = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return None if name.strip("_") in (function.strip("_"), f"i{function}") or "." in function else name


def of_step(call: Call | None) -> str:
    return "h" if call is None or call.namespace == "operator" else f"{call.name}_result"


def parameter(node: Node) -> str:
    """`weight` for a layer's weight, and `gate_proj` for the result of `self.gate_proj(x)`."""
    if node.op == "placeholder":
        words = re.split("_(?:parameters|buffers|modules)_", str(node.target))
        return re.sub(r"^[LG]_(kwargs_|self_)?", "", words[-1]).strip("_")
    if name := variable(node):
        return name
    layers = list(node.meta.get("nn_module_stack", {}).values())
    if layers and layers[-1][1].__module__.startswith("torch.nn"):
        return str(re.findall(r"[A-Za-z]\w*", layers[-1][0])[-1])
    sources = [each for each in node.all_input_nodes[:1] if node.op == "call_method"]
    return parameter(sources[0]) if sources else "x"


def of_region(region: Region) -> str:
    """`add_llama_rms_norm`, after a step that comes first, and the owner of most of the others.

    A number may follow, to tell the name from those of other formulas.
    """
    if examples.BY_AUTOGRAD in region.computing[0].meta:  # these steps are autograd's, and not the source's
        return "_".join(["gradient", *dict.fromkeys(map(region.steps.name_of, region.computing))])
    owners, main = _owners(region)
    before = [region.steps.calls[node].name for node in _own(region)[: owners.index(main[0])]]
    calls = [call for node in _own(region) if (call := region.steps.calls[node]).namespace != "operator"]
    main = [each or "_".join(dict.fromkeys(call.name for call in calls[-2:])) for each in main]
    name = "_".join([*dict.fromkeys(each for each in before if each in ("add", "dropout", "mul")), *main])
    return for_op(name)


def of_class(name: str) -> str:
    return name.lower() if has_function(name.lower()) else snake_case(name)  # relu, and not re_lu


def for_op(wish: str) -> str:
    name = re.sub(r"[^a-z0-9_]", "", wish).lstrip("_0123456789")[:80].rstrip("_") or "region"
    # An op that is named after one of torch's functions would claim to be that function.
    return name if can_name_op(name) and not has_function(name) else f"fused_{name}"


def unused(base: str, others: Iterable[str]) -> str:
    """The name, with a number if another op has it, or has a form such as `_out` of that name."""
    taken = {name + form for name in others for form in library.FORMS}
    names = (base, *(f"{base}_{number}" for number in range(2, len(taken) + 3)))
    return next(each for each in names if taken.isdisjoint(each + form for form in library.FORMS))


def main_place(region: Region) -> Place:
    """The first line of the function that the region is named after."""
    owners, main = _owners(region)
    return place(_own(region)[owners.index(main[0])])


def _own(region: Region) -> list[Node]:
    return region.written or region.computing


def _owners(region: Region) -> tuple[list[str], list[str]]:
    """The owner of each step, and the one or two that have the most."""
    owners = [_owner(node) for node in _own(region)]
    (first, _), *others = Counter(owners[::-1]).most_common(2)
    return owners, sorted([first, *(name for name, count in others if count >= 4)], key=owners.index)


def _owner(node: Node) -> str:
    """It is "" for the outermost `forward`, whose class Dynamo does not record."""
    layers, function = list(node.meta.get("nn_module_stack", {}).values()), place(node).function
    is_torchs = bool(layers) and layers[-1][1].__module__.startswith("torch.nn")
    if function and not _NOT_A_NAME.fullmatch(function) and not is_torchs:
        return snake_case(function)
    return of_class(layers[-1][1].__name__ if layers else "")
