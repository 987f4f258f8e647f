"""Runs a model on a small made-up batch, to find out which work it can do without.

A NaN shows exactly what depends on what, even through a weight that is still zero. Comparing two runs then
shows what a NaN cannot, such as a dependence on a token's place.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")

ROWS, LENGTH = 3, 13
# The real tokens of each row: padded on the right, on the left, and not at all.
_REAL = (slice(0, 5), slice(4, LENGTH), slice(0, LENGTH))
# The labelled tokens reach up to the padding, so that a model which shifts its labels otherwise reads the
# padding.
_LABELLED = (slice(2, 5), slice(4, LENGTH - 1), slice(1, LENGTH - 2))


class Unsuited(Exception):
    """The message says why the model cannot skip the work that was probed."""


class Batch(NamedTuple):
    """The made-up batch, which is the same in every process and is on the CPU."""

    tokens: Tensor
    is_real: Tensor
    positions: Tensor  # of packed examples
    is_labelled: Tensor  # whether a token's prediction has a label

    @staticmethod
    def made(vocabulary: int) -> Batch:
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(vocabulary // 8, vocabulary // 2, (ROWS, LENGTH), generator=generator)
        is_real, is_labelled = torch.zeros(2, ROWS, LENGTH, dtype=torch.bool)
        for row in range(ROWS):
            is_real[row, _REAL[row]] = is_labelled[row, _LABELLED[row]] = True
        positions = torch.stack([torch.arange(LENGTH) % period for period in (4, 9, LENGTH)])
        return Batch(tokens, is_real, positions, is_labelled)


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Turns dropout off, and leaves no trace in the model's modules or in the random generators."""
    states = list(map(State, model.modules()))
    gpus = {each.device.index for each in model.parameters() if each.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus), warnings.catch_warnings(action="ignore"):
        try:
            with _WithoutDropout():
                yield
        finally:
            for each in states:
                each.restore()
            torch.clear_autocast_cache()  # the cached casts were made without gradients


class State:
    """A module's own attributes, buffers and hooks, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._holders: list[dict[Any, Any]] = [vars(module), module._buffers, module._forward_hooks]
        self._held = list(map(dict, self._holders))
        self._values = [(each, each.clone()) for each in module.buffers(recurse=False)]

    def has_changed(self) -> bool:
        pairs = zip(self._holders, self._held, strict=True)
        is_replaced = any(value is not old.get(name) for new, old in pairs for name, value in new.items())
        return is_replaced or not all(torch.equal(*each) for each in self._values)

    def restore(self) -> None:
        if self.has_changed():
            for holder, held in zip(self._holders, self._held, strict=True):
                holder.clear()
                holder.update(held)
            for buffer, value in self._values:
                buffer.copy_(value)


class _WithoutDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.dropout, torch.dropout):
            return args[0]
        if func is F.scaled_dot_product_attention:
            args, kwargs = args[:4], dict(zip(("_", "is_causal"), args[4:], strict=False)) | (kwargs or {})
            kwargs = {name: value for name, value in kwargs.items() if name not in ("_", "dropout_p")}
        return func(*args, **kwargs or {})


class Numbering(TorchFunctionMode):
    """Raises if a float is computed from the places in a row, which may matter only once the row is long."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._places = size, WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and (
            len(result) == self._size
            if func is torch.arange
            else any(isinstance(each, Tensor) and each in self._places for each in args[:1])
        ):
            if result.is_floating_point():
                raise Unsuited("it numbers the tokens of a row by itself")
            self._places[result] = True
        return result


def with_nan(values: Tensor, is_chosen: Tensor) -> Tensor:
    """`is_chosen` has an element for each token."""
    return values.masked_fill(is_chosen.to(values.device)[..., None], torch.nan)


def has_nan(tree: Any) -> bool:
    return any(each.isnan().any() for each in tree_leaves(tree) if isinstance(each, Tensor))


def distance(got: Tensor, wanted: Tensor) -> float:
    """The relative error, in units of what rounding can explain. A NaN is infinitely far."""
    dtypes = [
        got.dtype,
        *[torch.get_autocast_dtype(got.device.type)] * torch.is_autocast_enabled(got.device.type),
    ]
    allowed = max(2e-3 if got.is_cuda else 1e-4, *(4 * torch.finfo(each).eps for each in dtypes))
    error = (got.double() - wanted.double()).norm() / wanted.double().norm()
    return error.nan_to_num(torch.inf).item() / allowed


def is_reproduced(run: Callable[[], T], wanted: Tensor, part: Callable[[T], Tensor]) -> tuple[T, bool]:
    """Returns the result of `run`, and whether that `part` is as wanted. With dropout, it need not be."""
    get_state = partial(torch.cuda.get_rng_state, wanted.device) if wanted.is_cuda else torch.get_rng_state
    before, result = get_state(), run()
    got = part(result).detach()
    is_same = torch.equal(got.nan_to_num(), wanted.nan_to_num()) or distance(got, wanted) <= 1
    return result, is_same or not torch.equal(before, get_state())
