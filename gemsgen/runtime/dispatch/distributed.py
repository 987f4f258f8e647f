"""Runs an op on DTensors, as a plain call on each rank's shards.

For each axis of the mesh it takes that one of the op's cuts (`sharding.py`) which leaves the most data where
it is. Autograd records the plain call, so the backward pass has the same cut and the same random numbers.

Importing DTensor takes a second, so this module is imported only once a call has one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from .. import torch_private
from ..planning.definition import KEY, Definition, naming_errors
from ..planning.lists import Columns
from ..planning.plan import Plan
from ..shapes import strides
from ..shapes.meta import Meta
from . import sharding
from .sharding import Cut

Placements = tuple[Placement, ...]
MAX_KNOWN = 4096  # how many kinds of call it keeps the cuts of
_known: dict[tuple[Any, str], tuple[dict[int, Meta], list[Cut]]] = {}


class _Axis(NamedTuple):
    """How a call is cut along one axis of the mesh."""

    cut: Cut = Cut({}, {})
    like: Any = None  # the placement, plain or strided, that all the cut tensors follow; None for no cut

    def of_argument(self, name: str) -> Placement:
        return self._along(self.cut.inputs.get(name))

    def of_gradient(self, name: str) -> Placement:
        """Each rank has only its part of the gradient of a tensor that all the shards read."""
        return Partial() if self.like and name not in self.cut.inputs else self.of_argument(name)

    def of_result(self, index: int) -> Placement:
        return Partial() if index in self.cut.partial else self._along(self.cut.results.get(index))

    def _along(self, dim: int | None) -> Placement:
        if dim is None:
            return Replicate()
        strided = {"split_factor": self.like.split_factor} if hasattr(self.like, "split_factor") else {}
        return type(self.like)(dim, **strided)


def call(
    op: Definition, run: Callable[..., Any], arguments: Sequence[Any], is_recorded_here: bool = True
) -> tuple[torch.Tensor, ...]:
    """Returns the results as DTensors. `run` makes a call of the op.

    Without `is_recorded_here`, autograd has seen the DTensors, and the backward pass will choose its own cut.
    """
    with naming_errors(op.name):
        mesh, given = _on_one_mesh(op, arguments)
        results, cuts = _cuts(op, list(given.values()))
    spread = {name: value for name, value in given.items() if isinstance(value, DTensor)}
    cuts = [cut for cut in cuts if is_recorded_here or not cut.draws_apart]
    axes = [_best(cuts, spread, axis) for axis in range(mesh.ndim)]
    for name, tensor in spread.items():
        wanted, of_gradient = zip(*((a.of_argument(name), a.of_gradient(name)) for a in axes), strict=True)
        given[name] = _ToShard.apply(tensor, wanted, of_gradient)
    if given.get(KEY) is not None:
        given[KEY] = _key_here(given[KEY], mesh, axes)
    shards = run(tuple(given.values()))

    def spread_out(index: int, shard: torch.Tensor) -> torch.Tensor:
        placements = tuple(axis.of_result(index) for axis in axes)
        repeated = (i for i, axis in enumerate(axes) if axis.like and placements[i] == Replicate())
        return _FromShard.apply(shard, mesh, placements, results[index], math.prod(map(mesh.size, repeated)))

    return tuple(map(spread_out, results, shards if isinstance(shards, tuple) else (shards,)))


def over_lists(op: Definition, columns: Columns, run: Callable[[Columns], dict[int, Any]]) -> dict[int, Any]:
    """Runs a list op on the shards of the items whose tensors are all spread alike, with no gradient.

    `run` takes columns of plain tensors. As it does, this returns the results of the items that it has run.
    """
    items = {index: item for index, item in enumerate(zip(*columns, strict=True)) if _is_spread_alike(item)}
    with torch.no_grad():
        shards = [[v.to_local() if isinstance(v, DTensor) else v for v in item] for item in items.values()]
        found = run(list(zip(*shards, strict=True))) if items else {}

    def spread_out(item: Sequence[Any], shard: torch.Tensor, target: int | None) -> torch.Tensor:
        if target is not None:
            torch_private.bump_versions([item[target]])
            return item[target]
        like = next(each for each in item if isinstance(each, DTensor))
        return _spread(shard, like.device_mesh, like.placements, like.shape, like.stride())

    targets = op.targets if op.returned else (None,) * op.results
    return {
        index: tuple(spread_out(item, *pair) for pair in zip(found[position], targets, strict=True))
        for position, (index, item) in enumerate(items.items())
        if position in found
    }


def _is_spread_alike(item: Sequence[Any]) -> bool:
    tensors = [each for each in item if isinstance(each, torch.Tensor)]
    spread = [each for each in tensors if isinstance(each, DTensor)]
    if not spread or any(each.ndim and not isinstance(each, DTensor) for each in tensors):
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    first, *others = ((each.device_mesh, each.placements, each.shape) for each in spread)
    return all(each == first for each in others) and not any(each.is_partial() for each in first[1])


def _on_one_mesh(op: Definition, arguments: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
    """The mesh, and the arguments by name. Those that stay plain tensors are the same on every rank."""
    named = {parameter.name: value for parameter, value in zip(op.parameters, arguments, strict=True)}
    first, mesh = next((name, v.device_mesh) for name, v in named.items() if isinstance(v, DTensor))
    for parameter, value in zip(op.parameters, arguments, strict=True):
        name = parameter.name
        if isinstance(value, DTensor):
            if value.device_mesh != mesh:
                raise ValueError(f"'{first}' and '{name}' are DTensors on different meshes")
            named[name] = value if "Tensor" in parameter.types else value.full_tensor()
        elif isinstance(value, torch.Tensor) and (value.ndim or value.requires_grad):
            if value.numel() != 1 and not torch_private.replicates_implicitly(DTensor):
                raise RuntimeError(
                    f"mixed torch.Tensor and DTensor: '{first}' is a DTensor, and '{name}' is not"
                )
            named[name] = DTensor.from_local(value, mesh)
    return mesh, named


def _cuts(op: Definition, arguments: Sequence[Any]) -> tuple[dict[int, Meta], list[Cut]]:
    """The results of the whole call, and the ways to cut it."""
    plan, others = Plan(op, arguments), [each for each in arguments if not isinstance(each, torch.Tensor)]
    key = op.bind, repr([plan.metas, others, torch.get_default_dtype()])
    found = _known.get(key) or (plan.results(arguments).metas(), sharding.cuts(plan, arguments))
    if len(_known) >= MAX_KNOWN:
        _known.clear()
    if not (plan.numbers or torch_private.is_observed()):  # a tracer's symbols last only for its trace
        _known[key] = found
    return found


def _best(cuts: Sequence[Cut], spread: Mapping[str, DTensor], axis: int) -> _Axis:
    def kept(choice: _Axis) -> list[int]:
        """The bytes of each sharded tensor that can stay where it is."""
        cut = {name: tensor for name, tensor in spread.items() if name in choice.cut.inputs}
        return [
            t.numel() * t.itemsize
            for name, t in cut.items()
            if t.placements[axis] == choice.of_argument(name)
        ]

    likes = [each.placements[axis] for each in spread.values() if hasattr(each.placements[axis], "dim")]
    choices = (_Axis(cut, like) for cut in cuts for like in dict.fromkeys(likes))
    return max(filter(kept, choices), key=lambda choice: sum(kept(choice)), default=_Axis())


def _key_here(key: torch.Tensor, mesh: Any, axes: Sequence[_Axis]) -> torch.Tensor:
    """This rank's key. Each shard gets its own, and its copies the same, whatever the ranks' seeds."""
    shard = 0
    for index, axis in enumerate(axes):
        if axis.cut.draws_apart:
            shard = shard * mesh.size(index) + mesh.get_local_rank(index)
        elif mesh.size(index) > 1:
            key = torch_private.broadcast(key, mesh, index)
    return key + shard


def _spread(shard: torch.Tensor, mesh: Any, placements: Placements, shape: Any, stride: Any) -> DTensor:
    return DTensor.from_local(shard, mesh, placements, shape=torch.Size(shape), stride=stride)


def _shard(tensor: DTensor, placements: Placements) -> torch.Tensor:
    is_there = tensor.placements == placements
    return (tensor if is_there else tensor.redistribute(placements=placements)).to_local()


class _ToShard(torch.autograd.Function):
    """This rank's shard of an argument. As with torch's ops, its gradient is not moved back."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, placements: Placements, of_gradient: Placements) -> torch.Tensor:
        ctx.mesh, ctx.placements, ctx.shape = tensor.device_mesh, of_gradient, tensor.shape
        ctx.set_materialize_grads(False)
        shard = _shard(tensor, placements)
        return shard.view_as(shard)  # so that autograd marks a new tensor, and not the DTensor's own

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if grad is None:
            return None, None, None
        whole = strides.dense_like(tuple(ctx.shape), grad.stride())
        return _spread(grad, ctx.mesh, ctx.placements, ctx.shape, whole), None, None


class _FromShard(torch.autograd.Function):
    """A result, from this rank's shard of it. `copies` of the ranks have all computed the same values."""

    @staticmethod
    def forward(
        ctx: Any, shard: torch.Tensor, mesh: Any, placements: Placements, whole: Meta, copies: int
    ) -> Any:
        ctx.placements = tuple(Replicate() if each.is_partial() else each for each in placements)
        ctx.copies = copies
        ctx.set_materialize_grads(False)
        return _spread(shard, mesh, placements, whole.shape, whole.strides)

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[torch.Tensor | None, ...]:
        shard = None if grad is None else _shard(grad, ctx.placements)
        # The ranks' gradients of the arguments are added up, and in that sum this one has to count only once.
        return shard if shard is None or ctx.copies == 1 else shard / ctx.copies, None, None, None, None
