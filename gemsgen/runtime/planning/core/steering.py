"""Finds the loads from which a job computes its indices, and so how its picked tensors move."""

from __future__ import annotations

from ...shapes import strides
from ...shapes.meta import Meta
from ...shapes.strides import Ints
from . import dependencies
from .jobs import Job


def loads(job: Job) -> dict[str, Meta]:
    """The loads that the indices of the other loads are computed from, in any of the body's runs."""
    values = (dependencies.of(job.call)[each % job.call.run_length] for each in job.values)
    names = {name for each in values for name in each.steering}
    return {key: each for key, each in job.loads.items() if key.rpartition(":")[2] in names}


def strides_of(job: Job, picked: Meta) -> Ints:
    """Along a dimension in which an index moves, a picked tensor is taken to go to its next row."""
    indices = (each for each in (job.index_loads | loads(job)).values() if each in job.tensors)
    indexed = {dim for each in indices for dim in job.moving_dims(each)}
    jump = min(abs(each.dimension.parts[0][1]) for each in picked.selection.picked)
    own = strides.expanded(picked.shape, picked.strides, job.shape)
    return tuple(abs(stride) or jump * (dim in indexed) for dim, stride in enumerate(own))
