"""Lays the tokens of a batch out in one row, without padding. All of this is worked out on the CPU."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from .attention import Sequences

# How many sizes a number of tokens can be rounded to, between one power of two and the next. A matmul costs
# the host some time for each new size, and a CUDA graph has to be recorded for each.
SIZES, SIZES_FOR_CUDA_GRAPHS = 32, 8
_LEAST_STEP = 8


class Flat(NamedTuple):
    """The row ends in filler, which forms sequences of its own, so that its size is a round number."""

    tokens: Tensor  # for each token of the row, its place among all those of the batch
    positions: Tensor
    real: int  # how many tokens come before the filler
    sequences: Sequences

    def of(self, values: Tensor) -> Tensor:
        """The row of a tensor that has a value for each token of the batch."""
        return with_varying_size(values.flatten(0, 1).index_select(0, self.tokens)[None], 1)

    def restored(self, row: Tensor, shape: torch.Size) -> Tensor:
        """Puts a row's values back at their places in a batch of that shape. The padding gets zeros."""
        real = row.squeeze(0)[: self.real]
        if self.real == shape.numel():  # a copy, as a CUDA graph overwrites its results
            return real.unflatten(0, shape).clone()
        zeros = row.new_zeros(shape.numel(), *row.shape[2:])
        return zeros.index_copy_(0, self.tokens[: self.real], real).unflatten(0, shape)


class Flattener:
    def __init__(self, uses_cuda_graphs: bool) -> None:
        self._uses_cuda_graphs = uses_cuda_graphs
        self._longest = self._most = 2  # so far: the tokens of a sequence, and the sequences of a batch

    def flat(self, is_real: Tensor, is_first: Tensor, positions: Tensor, device: torch.device) -> Flat:
        """The first three have an element for each token of the batch. `is_first` starts a sequence."""
        tokens = is_real.flatten().nonzero().squeeze(1)
        count = len(tokens)
        size = rounded_up(count, SIZES_FOR_CUDA_GRAPHS if self._uses_cuda_graphs else SIZES)
        starts = [*is_first.flatten()[tokens].nonzero().squeeze(1).tolist(), count]
        longest = max(2, *(end - start for start, end in zip(starts, starts[1:], strict=False)))
        if self._uses_cuda_graphs:  # a graph is recorded for each of these two, so they only ever grow
            self._longest = max(self._longest, _power_of_two(longest))
            longest = min(self._longest, size)
        starts += [*range(count + longest, size, longest), size]
        if self._uses_cuda_graphs:
            self._most = max(self._most, _power_of_two(len(starts)))
            starts += [size] * (self._most - len(starts))
        # Some rotary embeddings depend on the batch's highest position, which the padding may have.
        tokens = torch.cat([tokens, positions.argmax().expand(size - count)])
        bounds = with_varying_size(sent(torch.tensor(starts, dtype=torch.int32), device), 0)
        row = with_varying_size(sent(positions.flatten()[tokens[None]], device), 1)
        return Flat(sent(tokens, device), row, count, Sequences(bounds, DynamicInt(longest)))


def first_of_each_run(is_real: Tensor) -> Tensor:
    """Marks each real token that no real token comes before."""
    return is_real & ~torch.nn.functional.pad(is_real, (1, -1))


def first_of_each_example(positions: Tensor) -> Tensor:
    """Marks each token of a packed batch whose position does not follow the one before it."""
    return positions.diff(prepend=positions[:, :1]) != 1


def rounded_up(count: int, sizes: int = SIZES) -> int:
    """The next round number above `count`."""
    step = max(_LEAST_STEP, _power_of_two(count + 1) // 2 // sizes)
    return (count // step + 1) * step


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on the device, for which the host does not wait."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def with_varying_size(tensor: Tensor, dim: int) -> Tensor:
    """Tells Dynamo at once that `dim` varies, which Dynamo would otherwise learn by compiling twice."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
