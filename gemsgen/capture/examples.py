"""What Dynamo knows about each node's value: a fake tensor or a number, whose sizes may be symbols."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from ..ir import dtypes

_DTYPES = {getattr(torch, each.name) for each in dtypes.BY_NAME.values() if each.triton}
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def of(node: Any) -> Any:
    """The example of a node. Any other argument is its own."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple | list):
        yield from (tensor for item in value for tensor in tensors_in(item))
    elif isinstance(value, torch.Tensor):
        yield value


def tensor_inputs(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if any(True for _ in tensors_in(of(each)))]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary dense tensor, and not a subclass, a sparse one, or one inside `vmap`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return (
        type(tensor) is FakeTensor and tensor.layout is torch.strided and not (tensor.is_nested or is_wrapped)
    )


def why_no_kernel(value: Any) -> str | None:
    """The reason why no kernel can take or give this value, if there is one."""
    for tensor in tensors_in(value):
        if not is_plain(tensor):
            return "it has a tensor that is not a plain dense one"
        if tensor.dtype not in _DTYPES:
            return f"there is no kernel for {tensor.dtype}"
    return "a size or a number depends on data" if _depends_on_data(value) else None


def _depends_on_data(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_depends_on_data, value))
    return isinstance(value, (torch.Tensor, *SYMBOLS)) and bool(free_unbacked_symbols(value))


def memory_of(node: Node) -> set[int]:
    """Numbers for the storages of the node's tensors. A view has that of its base."""
    return {each.untyped_storage()._cdata for each in tensors_in(of(node)) if is_plain(each)}


def seen(value: Any) -> Any:
    """The value that a symbol had in the call that was traced. Asking for that adds no guard."""
    if isinstance(value, tuple | list):
        return tuple(map(seen, value))
    return value.node.hint if isinstance(value, SYMBOLS) else value


def are_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call of the graph."""
    return bool(statically_known_true(a == b))


def element_count(node: Node) -> int:
    return sum(math.prod(seen(tensor.shape)) for tensor in tensors_in(of(node)))


def byte_count(node: Node) -> int:
    """An element that is broadcast counts once."""
    return sum(
        each.itemsize
        * math.prod(n for n, step in zip(seen(each.shape), seen(each.stride()), strict=True) if step)
        for each in tensors_in(of(node))
    )


def needs_gradient(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(of(node)))
