"""Attention over a flat row gives each sequence what it would get alone."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE

from gemsgen.fine_tuning import flat
from gemsgen.fine_tuning.attention import Sequences, attend

BOUNDS = [0, 150, 151, 190, 400, 400]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [None, 17, 300])
@pytest.mark.parametrize(("key_heads", "size"), [(4, 32), (2, 64), (2, 6)])
def test_each_sequence_attends_to_itself(dtype, window, key_heads, size):
    given = [
        torch.randn(400, n, size, device=DEVICE).to(dtype).requires_grad_() for n in (4, key_heads, key_heads)
    ]

    def alone(start, end):
        places = torch.arange(end - start, device=DEVICE)
        distance = places[:, None] - places
        parts = (each[start:end].double().transpose(0, 1) for each in given)
        mask = (distance >= 0) & (distance < (window or end))
        return F.scaled_dot_product_attention(*parts, mask, scale=0.2, enable_gqa=True).transpose(0, 1)

    sequences = Sequences(torch.tensor(BOUNDS, dtype=torch.int32, device=DEVICE), 256, window)
    got, wanted = (
        attend(*given, sequences, 0.0, 0.2),
        torch.cat([alone(*each) for each in pairwise(BOUNDS[:-1])]),
    )
    weights = torch.randn_like(got)
    for ours, true in zip(
        *([y, *torch.autograd.grad(y, given, weights.to(y.dtype))] for y in (got, wanted)), strict=True
    ):
        assert (ours - true).norm() < (1e-2 if dtype is torch.bfloat16 else 1e-5) * true.norm()


def test_cuda_graphs_meet_few_shapes_in_a_long_run():
    flattener, shapes, waste = flat.Flattener(uses_cuda_graphs=True), set(), []
    for _ in range(300):
        lengths = torch.empty(8).log_normal_(6, 0.6).clamp(32, 1024).long()
        positions = torch.arange(lengths.max()).expand(8, -1)
        is_real = positions < lengths[:, None]
        row = flattener.flat(is_real, flat.first_of_each_run(is_real), positions, torch.device("cpu"))
        bounds, longest, _ = row.sequences
        assert bounds.diff().max() <= longest and bounds[-1] == len(row.tokens) and row.real == lengths.sum()
        shapes.add((len(row.tokens), len(bounds), int(longest)))
        waste.append(len(row.tokens) / row.real - 1)
    assert len(shapes) <= 20 and max(waste) < 0.13
