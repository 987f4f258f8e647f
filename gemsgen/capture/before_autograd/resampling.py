"""Keeps ATen's kernels for `F.interpolate`.

AOTAutograd would take it apart into indexing, which only Inductor runs well, and whose gradient needs a sort.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload

from .. import examples
from ..steps import Steps

_SIGNATURE = inspect.signature(F.interpolate)


def keep_kernels(steps: Steps) -> None:
    for node in steps.graph.find_nodes(op="call_function", target=F.interpolate):
        kernels = [op for op in steps.effects[node].ops or () if op is not torch.ops.aten._to_copy.default]
        if len(kernels) != 1 or "upsample" not in kernels[0].name():
            continue
        # Torch can trace the gradient of only this one kernel for sizes that vary.
        tensors = examples.tensors_in(list(map(examples.of, (node, *node.all_input_nodes))))
        sizes_vary = any(isinstance(size, torch.SymInt) for each in tensors for size in each.shape)
        if kernels[0] is torch.ops.aten.upsample_nearest2d.default or not sizes_vary:
            given = _SIGNATURE.bind(*node.args, **node.kwargs).arguments
            node.target, node.args, node.kwargs = interpolate, (kernels[0],), given


def interpolate(kernel: OpOverload, **given: Any) -> torch.Tensor:
    """`kernel` is the op that eager calls when `F.interpolate` gets the `given` arguments."""
    like = F.interpolate(**given)  # only its shape and its dtype are used, so its steps drop out
    factor = None if given.get("recompute_scale_factor") else given.get("scale_factor")
    factors = factor if isinstance(factor, Sequence) else [factor] * (like.ndim - 2)
    corners = [] if "nearest" in kernel.name() else [bool(given.get("align_corners"))]
    with no_python_dispatcher():
        result: torch.Tensor = kernel(given["input"].to(like.dtype), like.shape[2:], *corners, *factors)
    return result
