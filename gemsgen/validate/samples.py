"""The values and the memory layouts of the validator's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)

Domain = tuple[float, float] | None


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def extent(self) -> int:
        """The storage's length, with room after the last element so that an overrun would show."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + max(reach, 0) + 9


def dense(*shape: int, order: tuple[int, ...] | None = None, pitch: int = 0, offset: int = 0) -> View:
    """`order` lists the dimensions slowest first; `pitch` is the room that the fastest one takes."""
    strides, step = [0] * len(shape), 1
    for position, dim in enumerate(reversed(order or range(len(shape)))):
        strides[dim] = step
        step *= max(shape[dim], pitch if position == 0 else 0, 1)
    return View(shape, tuple(strides), offset)


def _expanded(shape: tuple[int, ...], dim: int) -> View:
    strides = dense(*shape).strides
    return View(shape, tuple(0 if i == dim % len(shape) else each for i, each in enumerate(strides)))


_CHANNELS_LAST = (0, 2, 3, 1)

# The op's first tensor takes a layout's first view, its second tensor the next, and so on in a cycle.
LAYOUTS: dict[str, tuple[View, ...]] = {
    "contiguous": (dense(33, 37),),
    "one element": (dense(1, 1),),
    "0-dim": (dense(),),
    "empty": (dense(0, 3), dense(3)),
    "misaligned": (dense(9, 13, offset=1), dense(9, 13, offset=3)),
    "transposed": (dense(24, 40, order=(1, 0)),),
    "with a transpose": (dense(72, 40), dense(72, 40, order=(1, 0))),
    "with an odd batched transpose": (dense(2, 19, 67, order=(0, 2, 1)), dense(2, 19, 67)),
    "with a row": (dense(11, 48), dense(48)),
    "with an odd row": (dense(21, 7), dense(7)),
    "with a column": (dense(11, 32), dense(11, 1)),
    "with a 0-dim tensor": (dense(7, 9), dense()),
    "outer product": (dense(13, 1), dense(1, 19)),
    "channels last": (dense(2, 16, 3, 5, order=_CHANNELS_LAST), dense(16, 1, 1)),
    "with channels last": (dense(2, 5, 7, 7), dense(2, 5, 7, 7, order=_CHANNELS_LAST)),
    "gapped rows": (dense(9, 32, pitch=64), dense(9, 32, pitch=64, offset=32)),
    "every other element": (View((5, 17), (40, 2), 1), dense(5, 17, pitch=19)),
    "expanded": (View((6, 21), (0, 1)), View((6, 21), (1, 0))),
    "rank 7": (dense(2, 1, 2, 1, 2, 1, 3), dense(2, 3, 1, 2, 1, 2, 1)),
}


# The layouts for an op whose tensors need shapes of their own. Each takes a shape and the tensor's position.
SHAPED: dict[str, Callable[[tuple[int, ...], int], View]] = {
    "in order": lambda shape, _: dense(*shape),
    "off alignment": lambda shape, position: dense(*shape, offset=1 + 2 * position),
    "in reverse order": lambda shape, _: dense(*shape, order=tuple(reversed(range(len(shape))))),
    "in mixed orders": lambda shape, position: dense(
        *shape, order=tuple(range(len(shape)))[:: position % 2 or -1]
    ),
    "with gaps": lambda shape, _: dense(*shape, pitch=max(shape, default=0) + 8),
}
# The same for tensors that are broadcast along one dimension, which is another one for each tensor.
EXPANDED: dict[str, Callable[[tuple[int, ...], int], View]] = {
    "with repeated rows": _expanded,
    "with repeated columns": lambda shape, position: _expanded(shape, position - 1),
}
# The layouts for an op that draws random numbers, whose statistics need many elements.
LARGE: dict[str, tuple[View, ...]] = {
    "large": (dense(64, 128),),
    "large, with an odd row": (dense(61, 131), dense(131)),
    "large, with a row": (dense(64, 128), dense(128)),
    "large and transposed": (dense(64, 128, order=(1, 0)),),
}


def special_values(dtype: torch.dtype, domain: Domain) -> torch.Tensor:
    if dtype is torch.bool:
        return torch.tensor([False, True])
    values: list[float]
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [0.0, 1.0, 0.5, 2.0, 3.0, 2.5, 1e-3, 6.0, 21.0, 88.0, 100.0, 6e4, 1 + info.eps]
        sizes += [info.tiny * info.eps, info.tiny / 4, info.tiny, info.max, math.inf]
        values = [sign * size for size in sizes for sign in (1, -1)] + [math.nan]
    else:
        limits = torch.iinfo(dtype)
        # The lowest value divided by -1 stops the process on a CPU.
        values = [0, 1, -1, 2, -2, 3, -3, 7, -8, 39, 64, 100, 2**25 + 1, limits.max, limits.min + 1]
        values = [value for value in values if limits.min <= value <= limits.max]
    if domain:
        values = [value for value in values if domain[0] <= value <= domain[1]]
        values = [value for value in values if domain[0] < 0 or math.copysign(1, value) > 0]
    return torch.tensor(values, dtype=dtype) if values else random_values(dtype, domain, 2, 0)


def kinks(dtype: torch.dtype, domain: Domain) -> torch.Tensor:
    """Returns the special values at which torch's gradients are well defined: not the tiny or huge ones."""
    values = special_values(dtype, domain)
    usual = values[(values.double().abs() <= 100) & ((values == 0) | (values.double().abs() >= 1e-4))]
    return usual if len(usual) else values


def addable(values: torch.Tensor) -> torch.Tensor:
    """Leaves out the largest floats, since whether their sum overflows depends on its order."""
    if not values.is_floating_point() or values.dtype is torch.float16:  # that is added in float32
        return values
    return values[values.abs() != torch.finfo(values.dtype).max]


def random_values(dtype: torch.dtype, domain: Domain, count: int, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    unit = torch.rand(count, dtype=torch.float64, generator=generator)
    if dtype is torch.bool:
        return unit < 0.5
    if domain:
        values = domain[0] * (1 - unit) + domain[1] * unit
    else:  # mostly of the size of activations, with some much smaller and larger
        powers = torch.randn(count, dtype=torch.float64, generator=generator)
        values = (unit - 0.5) * 10 * (2**powers if dtype.is_floating_point else 4)
    if dtype.is_floating_point:
        return values.to(dtype)
    low, high = max(torch.iinfo(dtype).min, -(2**62)), min(torch.iinfo(dtype).max, 2**62)
    return (values if low else values.abs()).round().clamp(low, high).to(dtype)


def storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and not stride for size, stride in pairs)


def copies_of(arguments: Mapping[str, Any], names: Sequence[str]) -> dict[str, torch.Tensor]:
    """A copy of each of the named arguments that is a tensor."""
    return {name: copied(arguments[name]) for name in names if torch.is_tensor(arguments[name])}


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor with the same gaps and overlaps. A tensor that requires grad is cloned instead."""
    if tensor.requires_grad:
        return tensor.clone()
    return storage(tensor).clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def laid_out(view: View, values: torch.Tensor, device: torch.device) -> torch.Tensor:
    return values.to(device).as_strided(view.shape, view.strides, view.offset)
