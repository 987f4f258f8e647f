"""The variant of an op that also returns its statistics, so that its backward pass need not reduce again.

A call that autograd records runs this variant. Any other runs the op itself, whose backward pass recomputes
the statistics. So the op's own schema, which exported programs hold, does not depend on what is saved.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..planning.call import Call
from ..planning.definition import Definition
from ..shapes import meta, view_steps
from ..shapes.meta import Meta

# A statistic is saved if it is this many times smaller than the terms of one of the call's reductions.
# Shorter rows stay in the registers of one warp, where reducing them again is cheaper than the memory. Rows
# that lie across memory are spread over warps at any length.
FEWEST_TERMS, FEWEST_TERMS_ACROSS = 256, 32
NOTHING = Meta(torch.float32, (0,), (1,), "")  # is returned in the place of a statistic that is not saved


def definition(op: Definition) -> Definition:
    def bind(*arguments: Any) -> Call:
        call = op.bind(*arguments)
        reductions = [
            (each.meta, terms) for each in call.statistics for terms in each.terms if each.meta and terms
        ]

        ranked = [each.meta.name for each in call.statistics if each.meta and each.combine == "topk"]

        def saved(statistic: Meta | None) -> Meta:
            # To rank again could give other indices, for terms that differ in a last bit.
            if statistic and statistic.name in ranked:
                return statistic
            if statistic is None or not any(_is_worth_saving(statistic, *each) for each in reductions):
                return NOTHING
            return meta.as_computed(statistic)

        return call._replace(saved=tuple(map(saved, _candidates(op, call))))

    return op._replace(
        bind=bind, results=op.results + op.saves, is_saving=True, variant=f"_saving_{op.variant}"
    )


def _candidates(op: Definition, call: Call) -> list[Meta | None]:
    """The statistics that the backward body reads, and then None for each that this call does not have."""
    found = [each.meta for each in call.statistics if each.is_saved]
    return found + [None] * (op.saves - len(found))


def _is_worth_saving(statistic: Meta, reduced: Meta, terms: Meta) -> bool:
    kept = zip(reduced.shape[::-1], terms.strides[::-1], strict=False)
    is_across = any(stride == 1 and size != 1 for size, stride in kept)
    return math.prod(terms.shape) >= (FEWEST_TERMS_ACROSS if is_across else FEWEST_TERMS) * math.prod(
        statistic.shape
    )


def restored(op: Definition, forward: Call, backward: Call, saved: Sequence[Meta | None]) -> Call:
    """Makes a backward call load the statistics that were saved, and compute only the others."""
    pairs = zip(_candidates(op, forward), saved, strict=True)
    stand_ins = {own.name: tensor for own, tensor in pairs if own and tensor and 0 not in tensor.shape}
    loads = {
        name: view_steps.replayed(stand_ins[each.name], each.selection.steps)
        for name, each in backward.tensors().items()
        if each.name in stand_ins
    }
    left = [s._replace(meta=None) if s.meta and s.meta.name in stand_ins else s for s in backward.statistics]
    return backward.loading(loads)._replace(statistics=left)
