"""Runs an op on DTensors, as a plain call on each rank's shards.

For each dimension of the mesh it takes the one of the op's cuts (`sharding.py`) that leaves the most data
where it is. Autograd records the plain call, so the backward pass has the same cut and the same random
numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from .. import torch_private
from ..planning.definition import KEY, Definition, naming_errors
from ..planning.item_groups import Columns
from ..planning.plan import Plan
from ..shapes.meta import Meta
from . import sharding
from .sharding import Cut

Tensors = tuple[torch.Tensor, ...]
MAX_KNOWN = 256  # for one op: how many kinds of call it keeps the cuts of


def is_distributed(value: Any) -> bool:
    """Whether a value is a DTensor. Importing that class would take a second."""
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh") and hasattr(value, "placements")


class Distributed:
    def __init__(self, op: Definition, run: Callable[..., Any]) -> None:
        """`run` makes a call of the op."""
        self._op, self._run = op, run
        self._known: dict[str, tuple[dict[int, Meta], list[Cut]]] = {}

    def call(self, arguments: Sequence[Any], is_recorded_here: bool = True) -> Tensors:
        """Without `is_recorded_here`, autograd has seen the DTensors and will choose a cut of its own."""
        from torch.distributed.tensor import Partial, Replicate

        parameters = self._op.parameters
        arguments = [
            v.full_tensor() if is_distributed(v) and "Tensor" not in p.types else v
            for p, v in zip(parameters, arguments, strict=True)
        ]
        spread = {p.name: v for p, v in zip(parameters, arguments, strict=True) if is_distributed(v)}
        if not spread:
            return _as_tuple(self._run(tuple(arguments)))
        with naming_errors(self._op.name):
            mesh = _common_mesh(spread)
            for parameter, value in zip(parameters, arguments, strict=True):
                if isinstance(value, torch.Tensor) and parameter.name not in spread:
                    arguments = [
                        _replicated(parameter.name, v, mesh, spread) if v is value else v for v in arguments
                    ]
            results, cuts = self._cuts(arguments)
        cuts = [cut for cut in cuts if is_recorded_here or not cut.draws_apart]
        spread = {p.name: v for p, v in zip(parameters, arguments, strict=True) if is_distributed(v)}
        chosen = [_best(cuts, spread, axis) for axis in range(mesh.ndim)]

        def local(name: str, value: Any) -> Any:
            if name not in spread:
                return _key_here(value, mesh, chosen) if name == KEY and value is not None else value
            placements = tuple(_moved(like, cut.inputs.get(name)) for cut, like in chosen)
            # Each rank has only its part of the gradient of a tensor that all the ranks read.
            of_gradient = [
                Partial() if like and p == Replicate() else p
                for p, (_, like) in zip(placements, chosen, strict=True)
            ]
            value = value if value.placements == placements else value.redistribute(mesh, placements)
            return value.to_local(grad_placements=of_gradient)

        def spread_out(index: int, shard: torch.Tensor) -> torch.Tensor:
            placements = [
                Partial() if index in cut.partial else _moved(like, cut.results.get(index))
                for cut, like in chosen
            ]
            pairs = enumerate(zip(placements, chosen, strict=True))
            copies = math.prod(mesh.size(axis) for axis, (p, (_, like)) in pairs if like and p == Replicate())
            return _from_shard().apply(shard, mesh, tuple(placements), results[index], copies)

        shards = self._run(tuple(local(p.name, v) for p, v in zip(parameters, arguments, strict=True)))
        return tuple(map(spread_out, results, _as_tuple(shards)))

    def _cuts(self, arguments: Sequence[Any]) -> tuple[dict[int, Meta], list[Cut]]:
        """The results of the whole call, and the ways to cut it."""
        plan = Plan(self._op, arguments)
        key = repr(
            [plan.metas, torch.get_default_dtype(), [v for v in arguments if not isinstance(v, torch.Tensor)]]
        )
        if key in self._known:
            return self._known[key]
        found = plan.results(arguments).metas(), sharding.cuts(plan, arguments)
        if not (plan.numbers or torch_private.is_observed()):
            self._known = {**self._known, key: found} if len(self._known) < MAX_KNOWN else {}
        return found


def over_lists(op: Definition, columns: Columns, run: Callable[[Columns], dict[int, Any]]) -> dict[int, Any]:
    """Runs a list op on the shards of the items whose tensors are all spread alike, with no gradient.

    `run` takes columns of plain tensors. As it does, this returns the results of the items that it has run.
    """
    from torch.distributed.tensor import DTensor

    def layout(tensor: Any) -> Any:
        if not is_distributed(tensor) or any(each.is_partial() for each in tensor.placements):
            return None
        is_recorded = tensor.requires_grad and torch.is_grad_enabled()
        return None if is_recorded else (tensor.device_mesh, tensor.placements, tensor.shape)

    items = {}
    for index, item in enumerate(zip(*columns, strict=True)):
        first, *others = [
            layout(v) for v in item if is_distributed(v) or (torch.is_tensor(v) and v.ndim)
        ] or [None]
        if first and all(each == first for each in others):
            items[index] = item
    with torch.no_grad():
        shards = [
            [v.to_local() if is_distributed(v) else v for v in column]
            for column in zip(*items.values(), strict=True)
        ]
        found = run(shards) if items else {}

    def spread_out(item: Sequence[Any], shard: torch.Tensor, target: int | None) -> torch.Tensor:
        if target is not None:
            torch_private.bump_versions([item[target]])
            return item[target]
        like = next(filter(is_distributed, item))
        return DTensor.from_local(
            shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )

    targets = op.targets if op.returned else (None,) * op.results
    return {
        index: tuple(spread_out(item, *pair) for pair in zip(found[position], targets, strict=True))
        for position, (index, item) in enumerate(items.items())
        if position in found
    }


def _as_tuple(results: Any) -> Tensors:
    return results if isinstance(results, tuple) else (results,)


def _common_mesh(spread: Mapping[str, Any]) -> Any:
    (first, mesh), *others = ((name, tensor.device_mesh) for name, tensor in spread.items())
    for name, other in others:
        if other != mesh:
            raise ValueError(f"'{first}' and '{name}' are DTensors on different meshes")
    return mesh


def _replicated(name: str, tensor: torch.Tensor, mesh: Any, spread: Mapping[str, Any]) -> torch.Tensor:
    """A plain tensor among DTensors. As in torch it has to be 0-dim, but under `implicit_replication`."""
    from torch.distributed.tensor import DTensor

    if tensor.ndim == 0:
        return tensor
    if tensor.numel() != 1 and not torch_private.replicates_implicitly(DTensor):
        raise RuntimeError(
            f"got mixed torch.Tensor and DTensor: '{next(iter(spread))}' is a DTensor, and '{name}' is not"
        )
    return DTensor.from_local(tensor, mesh)


def _best(cuts: Sequence[Cut], spread: Mapping[str, Any], axis: int) -> tuple[Cut, Any]:
    """The cut for one dimension of the mesh, and a placement that follows it. That is None for no cut."""
    best, most = (Cut({}, {}), None), -1
    for cut in cuts:
        for like in dict.fromkeys(tensor.placements[axis] for tensor in spread.values()):
            kept = [
                tensor.numel() * tensor.itemsize
                for name, tensor in spread.items()
                if hasattr(like, "dim")
                and name in cut.inputs
                and tensor.placements[axis] == _moved(like, cut.inputs[name])
            ]
            if kept and sum(kept) > most:
                best, most = (cut, like), sum(kept)
    return best


def _moved(like: Any, dim: int | None) -> Any:
    """The placement that shards `dim`, if there is one, in the way of `like`, which may be strided."""
    from torch.distributed.tensor import Replicate

    if dim is None:
        return Replicate()
    return (
        type(like)(dim, split_factor=like.split_factor) if hasattr(like, "split_factor") else type(like)(dim)
    )


def _key_here(key: torch.Tensor, mesh: Any, chosen: Sequence[tuple[Cut, Any]]) -> torch.Tensor:
    """This rank's key. Each shard gets its own, and its copies the same, whatever the ranks' seeds."""
    shard = 0
    for axis, (cut, _) in enumerate(chosen):
        if cut.draws_apart:
            shard = shard * mesh.size(axis) + mesh.get_local_rank(axis)
        elif mesh.size(axis) > 1:
            key = torch_private.broadcast(key, mesh, axis)
    return key + shard


@cache
def _from_shard() -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    class FromShard(torch.autograd.Function):
        """`DTensor.from_local` for a result, which `copies` of the ranks have all computed alike."""

        @staticmethod
        def forward(
            ctx: Any, shard: torch.Tensor, mesh: Any, placements: Any, whole: Meta, copies: int
        ) -> Any:
            ctx.placements, ctx.copies = (
                tuple(Replicate() if p.is_partial() else p for p in placements),
                copies,
            )
            ctx.set_materialize_grads(False)
            return DTensor.from_local(
                shard, mesh, placements, shape=torch.Size(whole.shape), stride=whole.strides
            )

        @staticmethod
        def backward(ctx: Any, grad: Any) -> tuple[torch.Tensor | None, ...]:
            if grad is not None:
                grad = (
                    grad
                    if grad.placements == ctx.placements
                    else grad.redistribute(placements=ctx.placements)
                )
                # The ranks' gradients of the inputs are added up, and this one has to count only once.
                grad = grad.to_local() / ctx.copies if ctx.copies > 1 else grad.to_local()
            return grad, None, None, None, None

    return FromShard
