"""Finds the margins round a large slice, as only those need zeros in the gradient of `x[:, :-1]`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...shapes import view_steps
from ...shapes.meta import Meta
from ...shapes.view_steps import Flip, Permute, Regroup, Slice
from .jobs import Job

FEWEST_ELEMENTS = 2**21  # to fill a smaller tensor takes no longer than a launch for each margin


def of(target: Meta, jobs: Sequence[Job]) -> list[Meta]:
    """The views that the target's jobs leave out. There are none if it is better to fill the whole target."""
    count = math.prod(target.shape)
    if len(jobs) != 1 or count < FEWEST_ELEMENTS or 2 * jobs[0].written < count:
        return []
    inner, margins = target, []
    for step in jobs[0].view.selection.steps:
        if type(step) is Slice and step.step == 1:
            ends = (0, step.start), (step.start + step.length, inner.shape[-1 - step.tail])
            margins += [view_steps.stepped(inner, Slice(step.tail, a, b - a)) for a, b in ends if a < b]
        elif type(step) not in (Permute, Regroup, Flip):
            return []
        inner = view_steps.stepped(inner, step)
    are_plain = not any(each.selection.subdimensions or each.selection.source for each in margins)
    return margins if are_plain and math.prod(inner.shape) == jobs[0].written else []
