"""The ready causal convolution and mixture of experts, against the same layers as models write them."""

import pytest
import torch
import torch.nn.functional as F
from conftest import randn
from support.formulas import with_gradients
from torch.testing import assert_close


@pytest.mark.parametrize(("length", "has_bias", "activation"), [(9, True, "silu"), (2, False, None)])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_causal_conv1d(ops, length, has_bias, activation, is_channels_last):
    def eager(x, weight, bias=None):
        h = (F.pad(x, (3, 0)).unfold(-1, 4, 1) * weight[:, None]).sum(-1)
        h = h if bias is None else h + bias[:, None]
        return F.silu(h) if activation else h

    x = randn(2, length, 6).mT if is_channels_last else randn(2, 6, length)
    tensors = [x, randn(6, 4), *[randn(6)] * has_bias]
    got = with_gradients(lambda *each: ops.causal_conv1d(*each, activation=activation), tensors)
    assert_close(got, with_gradients(eager, tensors))


def test_causal_conv1d_has_the_dtype_of_its_input(ops):
    assert (
        ops.causal_conv1d(randn(2, 6, 9, dtype=torch.bfloat16), randn(6, 4), randn(6)).dtype is torch.bfloat16
    )


@pytest.mark.parametrize("renormalize", [False, True])
def test_a_mixture_of_experts(ops, renormalize):
    def ours(x, logits, weights):
        gates, experts = ops.moe_router(logits, 2, renormalize)
        order = experts.flatten().argsort()
        counts = experts.flatten().bincount(minlength=len(weights)).tolist()
        rows = ops.moe_dispatch(x, order, 2).split(counts)
        y = torch.cat([each @ weight for each, weight in zip(rows, weights, strict=True)])
        return ops.moe_combine(y, order.argsort().view_as(gates), gates)

    def eager(x, logits, weights):
        gates, experts = logits.softmax(-1).topk(2)
        gates = gates / gates.sum(-1, keepdim=True) if renormalize else gates
        return torch.einsum("ti,tkio,tk->to", x, weights[experts], gates)

    tensors = [randn(7, 8), randn(7, 5), randn(5, 8, 12)]
    assert_close(with_gradients(ours, tensors), with_gradients(eager, tensors))


def test_shapes_that_do_not_suit_are_refused(ops):
    with pytest.raises(ValueError, match="channels, taps"):
        ops.causal_conv1d(randn(2, 6, 9), randn(5, 4))
    with pytest.raises(ValueError, match="the shape of 'gates'"):
        ops.moe_combine(randn(6, 8), randn(6).long() * 0, randn(3, 2))
