"""Runs an op under `torch.func.vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..planning.definition import Definition, naming_errors
from ..planning.plan import Plan


def mapped(
    op: Definition,
    call_op: Callable[..., Any],
    arguments: Sequence[Any],
    dims: Sequence[int | None],
    size: int,
) -> tuple[torch.Tensor, ...]:
    """The results for a batch of `size`, with the batch first. `dims` has each input's batch dimension."""
    dims = [dim if isinstance(v, torch.Tensor) else None for v, dim in zip(arguments, dims, strict=True)]
    arguments = [v if dim is None else v.movedim(dim, 0) for v, dim in zip(arguments, dims, strict=True)]
    pairs = list(zip(arguments, dims, strict=True))

    def run(values: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        results = call_op(tuple(values))
        return results if isinstance(results, tuple) else (results,)

    sample = [v if dim is None else v.new_empty(v.shape[1:]) for v, dim in pairs]
    with naming_errors(op.name):
        plan = Plan(op, sample)
        call = plan.bind(sample)
    if op.reads_shapes:
        each = (run([v if dim is None else v[index] for v, dim in pairs]) for index in range(size))
        return tuple(torch.stack(results) for results in zip(*each, strict=True))

    # Unbatched tensors are expanded to the batch too, so that they get a gradient for each sample.
    rank = max(value.ndim for value in sample if isinstance(value, torch.Tensor))

    def aligned(value: Any, dim: int | None) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = value.to(plan.device).expand(size, *value.shape) if dim is None else value
        return value[(slice(None), *[None] * (rank + 1 - value.ndim))]

    results = zip(run([aligned(*pair) for pair in pairs]), call.metas().values(), strict=True)
    return tuple(result.reshape(size, *wanted.shape).to(wanted.dtype) for result, wanted in results)
