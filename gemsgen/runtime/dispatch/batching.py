"""Runs an op on a whole batch of `torch.func.vmap` at once, as a variant of the op.

The variant binds the op to one sample, so the formula sees a sample's ranks, sizes and dtypes. It then gives
every tensor of that `Call` one more dimension, in front of all the others. View steps count dimensions from
the end, so they hold for the batch as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..planning.call import Call, Result
from ..planning.definition import KEY, Definition, naming_errors
from ..planning.plan import Plan
from ..shapes import view_steps
from ..shapes.meta import Meta
from ..shapes.origins import Noise
from ..shapes.selection import Dimension

_NOISE_APART = 2**32  # how far apart the random numbers of two samples are in their stream


def mapped(
    op: Definition,
    variant: Callable[[bool], Callable[..., Any]],
    arguments: Sequence[Any],
    dims: Sequence[int | None],
    size: int,
) -> tuple[torch.Tensor, ...]:
    """The results for a batch of `size`, with the batch first. `dims` has each input's batch dimension.

    `variant(draws_apart)` gives the function that runs the op's `definition(op, draws_apart)`.
    """
    with naming_errors(op.name):
        sample = [
            v.new_empty(()) if _is_single(v, dim) else v for v, dim in zip(arguments, dims, strict=True)
        ]
        device = Plan(op, sample).device
    batched, draws_apart = [], False
    for parameter, value, dim in zip(op.parameters, arguments, dims, strict=True):
        if isinstance(value, torch.Tensor):
            if parameter.name == KEY:
                draws_apart = dim is not None
                value = value if dim is None else value.sum(dim)  # any one key will do for all samples
            elif "Tensor" in parameter.types:
                # An unbatched tensor is expanded too, so that it gets a gradient for each sample.
                value = value.to(device)
                value = value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)
            elif dim is not None:
                raise TypeError(
                    f"{op.name}(): argument '{parameter.name}' is a number, so vmap cannot give each sample"
                    " its own; the op's signature would have to declare it a Tensor"
                )
        batched.append(value)
    results = variant(draws_apart)(tuple(batched))
    return results if isinstance(results, tuple) else (results,)


def one_by_one(
    run: Callable[..., Any], arguments: Sequence[Any], dims: Sequence[int | None], size: int
) -> tuple[torch.Tensor, ...]:
    """The same results from a call for each sample. A matrix product has no place for a batch of weights."""
    samples = []
    for index in range(max(size, 1)):  # an empty batch takes a sample of zeros, for the results' shapes
        pairs = zip(arguments, dims, strict=True)
        own = (v if d is None else v.select(d, index) if size else v.sum(d, dtype=v.dtype) for v, d in pairs)
        results = run(tuple(own))
        samples.append(results if isinstance(results, tuple) else (results,))
    return tuple(torch.stack(each)[:size] for each in zip(*samples, strict=True))


def definition(op: Definition, draws_apart: bool) -> Definition:
    """The variant whose tensors have a batch in front. `draws_apart` gives each sample its own noise."""

    def bind(*arguments: Any) -> Call:
        batches = {each.name: each for each in arguments if type(each) is Meta and each.name != KEY}
        samples = (
            _sample(each, ndim=len(each.shape) - 1) if _is_in(each, batches) else each for each in arguments
        )
        return _Batch(batches, draws_apart).call(op.bind(*samples))

    variant = f"_{'random_' * draws_apart}batched_{op.variant}"
    return op._replace(bind=bind, reads_shapes=True, variant=variant)


class _Batch:
    """Turns the `Call` for one sample into that for a batch. `batches` are the batched arguments, by name."""

    def __init__(self, batches: Mapping[str, Meta], draws_apart: bool) -> None:
        self._batches, self._draws_apart = batches, draws_apart
        self._size = next(iter(batches.values())).shape[0]

    def call(self, call: Call) -> Call:
        statistics = {each.meta.name: self._stacked(each.meta) for each in call.statistics if each.meta}
        wholes = {**self._batches, **statistics}
        tensors: list[Any] = [*call.tensors().values(), call.terms]
        tensors += [view for each in call.computed for view in (each.meta, *each.pieces, *each.terms)]
        rank = max(len(each.shape) for each in tensors if type(each) is Meta)

        def terms(each: Meta | None) -> Meta | None:
            return each and _aligned(self._stacked(each), len(each.shape), rank)

        def loaded(source: Meta) -> Meta:
            if isinstance(source.origin, Noise) and self._draws_apart:
                return _aligned(self._noise(source), len(source.shape), rank)
            return _viewed(wholes[source.name], source, rank) if _is_in(source, wholes) else source

        def result(each: Result) -> Result:
            if type(each.meta) is not Meta:
                return each
            whole, pieces = (
                self._stacked(each.meta),
                each.pieces or [each.meta.selecting(steps=())] * each.value_count,
            )
            views = tuple(_viewed(whole, piece, rank) if type(piece) is Meta else None for piece in pieces)
            return each._replace(meta=whole, pieces=views, terms=tuple(map(terms, each.terms)))

        return call.loading({name: loaded(each) for name, each in call.tensors().items()})._replace(
            results=list(map(result, call.results)),
            statistics=list(map(result, call.statistics)),
            terms=terms(call.terms),
            backward=call.backward and self._backward(call, statistics),
        )

    def _backward(self, forward: Call, statistics: Mapping[str, Meta]) -> Callable[..., Call]:
        """The backward pass takes a gradient for each piece of a result, and then any saved results."""

        def backward(*tensors: Meta | None) -> Call:
            assert forward.backward is not None
            batches = {each.name: each for each in tensors if each}
            ranks = [len((piece or r.meta).shape) for r in forward.results for piece in r.pieces or [r.meta]]
            samples = (
                each and _sample(each, ranks[i] if i < len(ranks) else len(each.shape) - 1)
                for i, each in enumerate(tensors)
            )
            return _Batch({**self._batches, **statistics, **batches}, self._draws_apart).call(
                forward.backward(*samples)
            )

        return backward

    def _stacked(self, sample: Meta) -> Meta:
        """A new tensor that holds one like `sample` for each of the batch."""
        extent = max((n * stride for n, stride in zip(sample.shape, sample.strides, strict=True)), default=1)
        return Meta(sample.dtype, (self._size, *sample.shape), (max(extent, 1), *sample.strides), sample.name)

    def _noise(self, sample: Meta) -> Meta:
        """The random numbers of all the samples. A sample may itself be the batch of an inner vmap."""
        apart = max([_NOISE_APART, *(n * s for n, s in zip(sample.shape, sample.strides, strict=True))])
        parts = sample.selection.subdimensions and (Dimension(((self._size, apart),)), *sample.dimensions)
        batch = sample._replace(shape=(self._size, *sample.shape), strides=(apart, *sample.strides))
        return batch.selecting(subdimensions=parts)


def _is_single(value: Any, dim: int | None) -> bool:
    """Whether each sample is a 0-dim tensor, which can be on the CPU in a call on another device."""
    return isinstance(value, torch.Tensor) and dim is not None and value.ndim == 1


def _is_in(value: Any, wholes: Mapping[str, Meta]) -> bool:
    return type(value) is Meta and value.takes_memory and value.name in wholes


def _sample(batch: Meta, ndim: int) -> Meta:
    first = len(batch.shape) - ndim
    return Meta(batch.dtype, batch.shape[first:], batch.strides[first:], batch.name, device=batch.device)


def _viewed(whole: Meta, view: Meta, rank: int) -> Meta:
    """The view of a batched tensor that is `view` in each sample."""
    return _aligned(
        view_steps.replayed(whole._replace(dtype=view.dtype), view.selection.steps), len(view.shape), rank
    )


def _aligned(batch: Meta, ndim: int, rank: int) -> Meta:
    """Puts sizes of 1 between the batch and a sample's `ndim` dimensions, so that all batches line up."""
    ones, wanted = batch.shape[1 : len(batch.shape) - ndim], (1,) * (rank - ndim)
    return (
        batch
        if len(ones) == len(wanted)
        else view_steps.stepped(batch, view_steps.Regroup(ndim, ones, wanted))
    )
