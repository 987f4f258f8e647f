"""Finds the loads from which a body computes its indices, and so how its picked tensors move."""

from __future__ import annotations

from collections.abc import Mapping

from ...shapes import strides
from ...shapes.meta import Meta
from ...shapes.strides import Ints
from ..call import Call
from . import dependencies


def loads(call: Call, values: Ints, given: Mapping[str, Meta]) -> dict[str, Meta]:
    """Those of the `given` loads that the indices of other loads need, for these values of any run."""
    names = {name for each in values for name in dependencies.of(call)[each % call.run_length].steering}
    return {key: each for key, each in given.items() if key.rpartition(":")[2] in names}


def strides_of(picked: Meta, indices: Mapping[str, Meta], shape: Ints) -> Ints:
    """Along a dimension in which one of the indices moves, a picked tensor is taken to go to its next row."""
    fitting = (each for each in indices.values() if strides.broadcasts(each.shape, shape))
    own, *others = (strides.expanded(each.shape, each.strides, shape) for each in (picked, *fitting))
    indexed = {dim for each in others for dim in strides.moving_dims(shape, each)}
    jump = min(abs(each.dimension.parts[0][1]) for each in picked.selection.picked)
    return tuple(abs(stride) or jump * (dim in indexed) for dim, stride in enumerate(own))
