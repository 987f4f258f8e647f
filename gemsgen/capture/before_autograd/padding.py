"""Pads the large matmuls whose results have an odd width, as the logits of many language models do."""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from ...runtime.planning.projections.matmuls import ALIGNMENT
from .. import examples

# The weight, the result and its gradient are each copied. With a shorter side, the copies cost more than
# padding saves.
SHORTEST_SIDE = 512
DEVICES = ("cuda",)  # whose matmuls need the alignment


def pad_odd_products(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=F.linear):
        result, weight = examples.of(node), examples.of(node.kwargs.get("weight") or node.args[1])
        if not examples.why_no_kernel([result, weight]) and result.itemsize == 2 and weight.ndim == 2:
            sides = (math.prod(examples.seen(result.shape[:-1])), *examples.seen(weight.shape))
            if sides[1] % ALIGNMENT and min(sides) >= SHORTEST_SIDE and result.device.type in DEVICES:
                node.target = padded_linear


def padded_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    width = len(weight)
    weight = F.pad(weight, (0, 0, 0, -width % ALIGNMENT))
    bias = None if bias is None else F.pad(bias.expand(*bias.shape[:-1], width), (0, -width % ALIGNMENT))
    return F.linear(input, weight, bias)[..., :width].contiguous()
