"""What the tracer knows about each node's value: a fake tensor or a number, whose sizes may be symbols."""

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
BY_DYNAMO, BY_AUTOGRAD = "example_value", "val"  # the keys under which each tracer leaves a node's example


def of(node: Any) -> Any:
    """The example of a node. Any other argument is its own."""
    return node.meta.get(BY_DYNAMO, node.meta.get(BY_AUTOGRAD)) if isinstance(node, Node) else node


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple | list):
        yield from (tensor for item in value for tensor in tensors_in(item))
    elif isinstance(value, torch.Tensor):
        yield value


def has_tensors(node: Node) -> bool:
    return next(tensors_in(of(node)), None) is not None


def tensor_inputs(node: Node) -> list[Node]:
    return list(filter(has_tensors, node.all_input_nodes))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor, and not a subclass, a sparse or conjugated one, or one in `vmap`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    is_lazy = tensor.is_conj() or tensor.is_neg()
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return type(tensor) is FakeTensor and is_dense and not (is_wrapped or is_lazy)


def why_no_kernel(value: Any) -> str | None:
    """The reason why no kernel can take or give this value, if there is one."""
    for tensor in tensors_in(value):
        if not is_plain(tensor):
            return "it has a tensor that is not a plain dense one"
        if tensor.dtype not in _DTYPES:
            return f"there is no kernel for {tensor.dtype}"
    return "a size or a number depends on data" if depends_on_data(value) else None


def depends_on_data(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(depends_on_data, value))
    if isinstance(value, torch.Tensor) and not value._has_symbolic_sizes_strides:
        return False
    return isinstance(value, (torch.Tensor, *SYMBOLS)) and bool(free_unbacked_symbols(value))


def storages(value: Any) -> set[int]:
    """Numbers for the storages of a value's tensors. A view has that of its base."""
    return {each.untyped_storage()._cdata for each in tensors_in(value) if torch._C._has_storage(each)}


def seen(value: Any) -> Any:
    """The value that a symbol had in the call that was traced. Asking for that adds no guard."""
    if isinstance(value, tuple | list):
        return tuple(map(seen, value))
    return value.node.hint if isinstance(value, SYMBOLS) else value


def looks(value: Any) -> Any:
    """An example as plain numbers, which are equal for tensors that a kernel would treat alike."""
    if isinstance(value, tuple | list):
        return tuple(map(looks, value))
    if not isinstance(value, torch.Tensor):
        return seen(value)
    return *seen((value.shape, value.stride(), value.storage_offset() % 16)), value.dtype, value.device


def stand_in(value: Any) -> Any:
    """An example with a new tensor in the place of each fake one. The tensor's elements are undefined."""
    if isinstance(value, tuple | list):
        return type(value)(list(map(stand_in, value)))
    if not isinstance(value, torch.Tensor):
        return seen(value)
    shape, strides, offset, dtype, device = looks(value)
    last = offset + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(last + 1, dtype=dtype, device=device).as_strided(shape, strides, offset)


def are_equal(a: Any, b: Any) -> bool:
    """Whether two sizes, or two shapes, are equal in every call of the graph."""
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(are_equal, a, b))
    return bool(statically_known_true(a == b))


def order_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """The tensor's dimensions, from the slowest in memory to the fastest."""
    strides = seen(tensor.stride())
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def have_same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors have one shape, and the same strides wherever a size is not 1."""
    triples = zip(seen(a.shape), seen(a.stride()), seen(b.stride()), strict=False)
    return are_equal(a.shape, b.shape) and all(size == 1 or m == n for size, m, n in triples)


def are_alike(a: Any, b: Any) -> bool:
    """Whether two values are tensors that a kernel can take, with one dtype, one device and one layout."""
    if not (torch.is_tensor(a) and torch.is_tensor(b)) or why_no_kernel([a, b]):
        return False
    return (a.dtype, a.device) == (b.dtype, b.device) and have_same_layout(a, b)


def is_dense(tensor: torch.Tensor, order: tuple[int, ...] | None = None) -> bool:
    """Whether the tensor has no gaps and no overlaps, with its dimensions in this `order` if one is given."""
    shape, strides, expected = seen(tensor.shape), seen(tensor.stride()), 1
    for dim in reversed(order or order_of(tensor)):
        if shape[dim] != 1 and strides[dim] != expected:
            return False
        expected *= shape[dim]
    return True


def is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 4 and is_dense(tensor, (0, 2, 3, 1))


def element_count(node: Node) -> int:
    return sum(math.prod(seen(tensor.shape)) for tensor in tensors_in(of(node)))


def byte_count(node: Node) -> int:
    """An element that is broadcast counts once. A tensor whose size is not known counts for nothing."""
    return sum(
        each.itemsize
        * math.prod(n for n, step in zip(seen(each.shape), seen(each.stride()), strict=True) if step)
        for each in tensors_in(of(node))
        if is_plain(each) and not depends_on_data(each)
    )


def needs_gradient(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(of(node)))
