"""The backend takes indexing, pads, scans, top-k, short convolutions and the linears of decoding."""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from support.compiled import Recorded, assert_near, calls_left, compiled, profiled, strict  # noqa: F401

import gemsgen


def routed(logits):
    weights, experts = logits.softmax(-1).topk(2)
    weights /= weights.sum(-1, keepdim=True)
    return weights, experts


def dispatched(x, logits):
    """As transformers' mixtures of experts are written."""
    experts, order = torch.sort(logits.argmax(-1))
    rows, is_unused = x[order // 2], (experts >= 3).unsqueeze(-1)
    experts.clamp_(max=2)
    rows.masked_fill_(is_unused, 0.0)
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=x.device)
    return (rows.tril() * experts[:, None])[inverse].view(3, 2, -1).sum(1)


def convolved(x, w, b):
    return F.silu(F.conv1d(x.transpose(1, 2), w, b, padding=3, groups=8)[..., : x.shape[1]])


def shifted(x):
    return (F.pad(x, (0, 0, 1, -1)) * x).cumsum(0)


def largest(x):
    values, _ = (x * 2).max(-1)
    variance, mean = torch.var_mean(x, -1)
    return values * variance + mean


@pytest.mark.parametrize(
    ("function", "shapes", "gone"),
    [
        (routed, [(6, 8)], {"softmax", "topk", "sum"}),
        (dispatched, [(3, 8), (6, 4)], {"masked_fill_", "masked_fill", "setitem", "mul", "sum"}),
        (convolved, [(2, 5, 8), (8, 1, 4), (8,)], {"conv1d", "silu"}),
        (shifted, [(6, 8)], {"pad", "cumsum"}),
        (largest, [(6, 8)], {"max", "var_mean"}),
    ],
)
def test_a_region_holds_the_steps(function, shapes, gone):
    assert gone.isdisjoint(calls_left(function, *(randn(*each) for each in shapes)))


def test_a_change_in_place_reaches_a_view_that_was_taken_before():
    def function(x):
        h = x.sin()
        row, before = h[0], h * 2
        h.mul_(3)
        h[torch.arange(2, device=x.device)] = x[2:4]
        return row.cos(), before, h.exp()

    calls_left(function, randn(4, 8))


def test_an_assignment_that_index_put_cannot_stand_for_stays():
    def function(x, y):
        h = x.sin()
        h[torch.arange(2, device=x.device)] = y[None, :2]
        return h.exp()

    calls_left(function, randn(4, 8), randn(4, 8))


def layer(x, gate, up, down, bias):
    h = F.rms_norm(x, (16,))
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down, bias)


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize(("rows", "is_fused"), [(1, True), (4, True), (5, False)])
def test_a_linear_of_a_few_rows_is_a_reduction(rows, is_fused, is_autocast):
    tensors, recorded = (
        [randn(rows, 1, 16), randn(24, 16), randn(24, 16), randn(16, 24), randn(16)],
        Recorded(),
    )
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_autocast):
        got = torch.compile(layer, backend=recorded)(*tensors)
        assert_near([got], [layer(*tensors)], 0.02 if is_autocast else 1e-5)
    assert ("linear" not in recorded.calls) == is_fused


@pytest.mark.parametrize(("heads", "launches"), [((4, 4, 4), 1), ((4, 2, 2), 2), ((1, 2, 3), 3)])
def test_linears_of_one_input_and_one_shape_share_a_launch(heads, launches):
    def projected(x, *weights):
        return [F.linear(x, each).unflatten(-1, (-1, 16)).tanh() for each in weights]

    tensors, fast = [randn(1, 64), *(randn(16 * n, 64) / 8 for n in heads)], compiled(projected)
    torch.testing.assert_close(fast(*tensors), projected(*tensors))
    assert sum(n for name, n in profiled(lambda: fast(*tensors)).items() if "gemsgen::" in name) == launches


def test_a_roll_does_not_join_the_norm_before_it():
    def shifted(x):
        return F.layer_norm(x * 2, (8,)).roll((-1, -1), (1, 2)).tanh()

    assert {"layer_norm", "roll"}.isdisjoint(calls_left(shifted, randn(2, 4, 4, 8)))
    assert sum("gradient" not in each.name for each in gemsgen.report().regions) == 2


def test_a_linear_that_is_trained_stays_a_matmul():
    tensors = randn(1, 16), randn(24, 16) / 8, randn(24, 16) / 8, randn(16, 24) / 8, randn(16)
    assert calls_left(layer, *tensors).count("linear") == 3
