"""Lists the ways an op can run on the shards of DTensors. DTensor picks the cheapest to redistribute to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..planning.call import Call
from ..shapes import strides

Shape = tuple[int, ...]


def dummy(spec: Any) -> torch.Tensor:
    """A tensor without data that stands for the whole of a DTensor."""
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.tensor_meta.dtype, device="meta")


def strategies(
    call: Call, shapes: Sequence[Shape | None], reads_shapes: bool
) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yields the valid placements of the results and the tensor arguments, on one dimension of the mesh.

    No strategy takes a `Partial` input, so DTensor reduces such an input first.
    """
    from torch.distributed.tensor import Partial, Replicate, Shard

    results = [result.shape for result in call.metas().values()]
    yield [Replicate() for _ in results], [None if shape is None else Replicate() for shape in shapes]
    whole = (
        call.terms.shape if call.terms is not None else max(results, key=lambda shape: (len(shape), shape))
    )
    present = [shape for shape in (*results, *shapes) if shape is not None]
    if reads_shapes or not all(strides.broadcasts(shape, whole) for shape in present):
        return

    def placement(shape: Shape | None, from_end: int, otherwise: Any) -> Any:
        if shape is None:
            return None
        return Shard(len(shape) - from_end) if from_end <= len(shape) and shape[-from_end] != 1 else otherwise

    for from_end in range(len(whole), 0, -1):
        if whole[-from_end] > 1:
            # A result that is summed over the sharded dimension holds this rank's part of the sum.
            lacking = Replicate() if call.terms is None else Partial()
            yield (
                [placement(s, from_end, lacking) for s in results],
                [placement(s, from_end, Replicate()) for s in shapes],
            )
