"""Reads a node as a call of one of torch's functions, methods or operators, as a formula would spell it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx import Node

from ..live.objects import library_paths
from ..spec.aliases import is_in_place
from . import examples

aten = torch.ops.aten
_OPERATORS = "add and_ floordiv lshift mod mul or_ pow rshift sub truediv xor".split()
IN_PLACE_OPERATORS = {
    getattr(operator, f"i{name.strip('_')}"): getattr(operator, name) for name in _OPERATORS
}
_IGNORED = ("_stacklevel", "inplace")
# The ops that are left between the ops of a backward pass, each with its name as a method.
_METHODS = {
    aten.add.Tensor: "add",
    aten.sum.dim_IntList: "sum",
    aten._to_copy.default: "to",
    aten.threshold_backward.default: "threshold_backward",
    aten.clone.default: "clone",
    aten.view.default: "view",
    aten._unsafe_view.default: "view",
    aten.t.default: "t",
    aten.transpose.int: "transpose",
    aten.permute.default: "permute",
    aten.squeeze.dim: "squeeze",
}


class Call(NamedTuple):
    namespace: str  # "method", "operator", "torch", "F", another of torch's modules, or "" for a spec
    name: str  # without the underscore of a form in place
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    is_in_place: bool = False  # it is spelled as a change of its first argument
    defaults: Mapping[str, Any] = {}  # of the function's optional parameters, where Python knows them


def call_of(node: Node) -> Call | None:
    """Returns None for a node that is no such call."""
    target, args, keywords = node.target, node.args, dict(node.kwargs)
    if node.op == "call_method" and isinstance(target, str):
        return Call("method", target.removesuffix("_"), args, keywords, is_in_place(target))
    if node.op != "call_function" or isinstance(target, str):
        return None
    if isinstance(target, OpOverload):
        is_known = target in _METHODS and examples.BY_AUTOGRAD in node.meta
        keywords.pop("layout", None)
        return Call("method", _METHODS[target], args, keywords) if is_known else None
    if target is getattr or getattr(target, "__module__", "") == "_operator":
        plain = IN_PLACE_OPERATORS.get(target, target)
        return Call(
            "operator", plain.__name__, args, keywords, plain is not target or target is operator.setitem
        )
    path = library_paths().get(id(getattr(target, "__code__", target)), "")
    if not path and inspect.isbuiltin(target) and torch.is_tensor(examples.of(node)):
        path = f"{target.__module__}.{target.__name__}"  # what a function such as `F.pad` calls
        path = path.replace("torch._C._nn.pad", "torch.nn.functional.pad")
    namespace, _, name = path.replace("torch.nn.functional", "F").rpartition(".")
    if not path.startswith("torch"):
        return None
    is_changing, defaults = is_in_place(name), {}
    if inspect.isfunction(target) and "args" not in (signature := _signature(target)).parameters:
        given = signature.bind(*args, **keywords).arguments
        is_changing |= bool(given.get("inplace"))
        defaults = {key: p.default for key, p in signature.parameters.items() if p.default is not p.empty}
        required = [key for key in signature.parameters if key not in defaults]
        args = tuple(given[key] for key in required if key in given)
        keywords = {
            key: value
            for key, value in given.items()
            if key not in (*required, *_IGNORED) and repr(value) != repr(defaults[key])
        }
    return Call(namespace, name.removesuffix("_"), args, keywords, is_changing, defaults)


_signature = cache(inspect.signature)
