"""Formulas that reduce a row, on inputs where other libraries' kernels went wrong, with their reports."""

from math import inf

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, assert_identical, randn, tensor
from torch.autograd import grad
from torch.testing import assert_close

SPECS = '''
[mean_where]
signature = "values: Tensor, keep: Tensor"
formula = "(values * keep).sum() / keep.sum()"

[magnified_sum]
signature = "terms: Tensor"
formula = "terms.sum() * 1e30"

[positives]
signature = "values: Tensor"
formula = "(values > 0).sum(dtype=torch.int32)"

[attention_weights]
signature = "scores: Tensor, is_hidden: Tensor, filler: float"
formula = "(scores / 8).masked_fill(is_hidden, filler).softmax(-1)"

[next_token_loss]
signature = "logits: Tensor, tokens: Tensor"
formula = "F.cross_entropy(logits, tokens)"

[spelled_out_norm]
signature = "x: Tensor, gain: Tensor"
formula = """
wide = x.float()
normed = wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
(normed * gain.float()).to(x.dtype)
"""
'''


@pytest.fixture(scope="module")
def own(package_of):
    return package_of(SPECS).ops


@pytest.fixture(params=["spelled out", "built in"])
def norm(request, own, ops):
    if request.param == "spelled out":
        return own.spelled_out_norm
    return lambda x, gain: ops.rms_norm(x, gain.shape, gain, 1e-6)


def torchs_norm(x, gain):
    return F.rms_norm(x, gain.shape, gain, 1e-6)


def leaf(*shape):
    return randn(*shape).requires_grad_()


# https://github.com/uncbiag/ICON/pull/83
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_masked_mean_divides_by_the_number_kept(own, dtype):
    values, keep = leaf(5, 43), randn(5, 43) > 0.3
    got, expected = own.mean_where(values, keep.to(dtype)), values[keep].mean()
    assert_close(got, expected)
    assert_close(grad(got, values), grad(expected, values))


def test_a_factor_scales_the_finished_sum_and_not_its_terms(own):
    assert_close(own.magnified_sum(tensor([2.0**31, 512, -(2.0**31), 4096])), tensor(4608e30))


def test_a_sum_has_the_integer_dtype_that_it_is_asked_for(own):
    assert_identical(own.positives(tensor([255, 0, 128, 0, 7], torch.uint8)), tensor(3, torch.int32))


# https://github.com/NVIDIA/apex/pull/1444
@pytest.mark.parametrize("filler", [-inf, -1e4])
def test_a_row_with_every_score_hidden(own, filler):
    scores, is_hidden, upstream = leaf(3, 41), randn(3, 41) > 0.5, randn(3, 41)
    is_hidden[1] = True
    got = own.attention_weights(scores, is_hidden, filler)
    expected = (scores / 8).masked_fill(is_hidden, filler).softmax(-1)
    assert_close(got, expected, equal_nan=True)
    (gradient,) = grad(got, scores, upstream)
    assert not gradient[is_hidden].any()
    assert_close(gradient, *grad(expected, scores, upstream))


# https://github.com/linkedin/Liger-Kernel/issues/177
def test_ignored_tokens_do_not_count_towards_the_mean(own):
    logits, tokens = leaf(5, 33), tensor([-100, 32, -100, 0, 11])
    got, expected = own.next_token_loss(logits, tokens), F.cross_entropy(logits, tokens)
    assert_close(got, expected)
    assert_close(grad(got, logits), grad(expected, logits))
    of_none = own.next_token_loss(logits, torch.full_like(tokens, -100))
    assert of_none.isnan() and not grad(of_none, logits)[0].any()


# https://github.com/linkedin/Liger-Kernel/pull/588
@pytest.mark.parametrize("token", [-1, 12])
def test_a_token_out_of_range_does_not_read_the_next_row(own, token):
    assert own.next_token_loss(randn(3, 12), tensor([11, token, 0])).isnan()


# https://github.com/unslothai/unsloth/issues/19
@pytest.mark.parametrize("size", [2**16 + 1, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_a_vocabulary_over_65536(own, size):
    logits, tokens = randn(2, size), tensor([size - 1, 3])
    logits[1, -1] = 30
    logits.requires_grad_()
    got, expected = own.next_token_loss(logits, tokens), F.cross_entropy(logits.double(), tokens)
    assert_close(got, expected.float())
    assert_close(grad(got, logits), grad(expected, logits), rtol=1e-5, atol=0)


# https://github.com/unslothai/unsloth/pull/10617
@pytest.mark.parametrize("strides", [(320, 80, 2), (1, 2, 8), (1, 0, 0), (0, 0, 0)], ids=str)
def test_an_upstream_gradient_with_any_strides(norm, strides):
    inputs, upstream = (leaf(2, 4, 40), leaf(40)), randn(640).as_strided((2, 4, 40), strides)
    assert_close(grad(norm(*inputs), inputs, upstream), grad(torchs_norm(*inputs), inputs, upstream))


# https://github.com/linkedin/Liger-Kernel/pull/950
def test_a_bfloat16_weights_gradient_is_rounded_once(norm):
    """The two halves of the rows cancel, so a partial sum that was rounded to bfloat16 would show."""
    x, upstream = (1 + torch.rand(2, 4100, 16, device=DEVICE)).bfloat16()
    upstream[:2050].neg_()
    gain = torch.ones_like(x[0], requires_grad=True)
    exact = (torchs_norm(x.double(), gain.detach().double()) * upstream.double()).sum(0)
    assert_close(*grad(norm(x, gain), gain, upstream), exact.bfloat16(), rtol=2**-7, atol=0.005)


# https://github.com/linkedin/Liger-Kernel/pull/376
def test_backward_does_not_write_to_a_gradient_that_a_residual_shares(norm):
    inputs = x, first, second = leaf(5, 32), leaf(32), leaf(32)
    upstream = randn(5, 32)
    before = upstream.clone()
    got, expected = (grad(x + f(f(x, first).tanh(), second), inputs, upstream) for f in (norm, torchs_norm))
    assert_identical(upstream, before)
    assert_close(got, expected)


# https://github.com/sgl-project/sglang/issues/32807
@pytest.mark.parametrize("trained", [("x",), ("gain",), ("x", "gain")], ids="+".join)
def test_a_float32_weight_beside_bfloat16_rows(norm, trained):
    inputs = {"x": randn(2, 3, 4, 48, dtype=torch.bfloat16), "gain": randn(48)}
    leaves = [inputs[name].requires_grad_() for name in trained]
    got, expected = norm(*inputs.values()), torchs_norm(inputs["x"].float(), inputs["gain"]).bfloat16()
    assert_close(got, expected)
    assert (got != expected).float().mean() < 0.01, "the weight was rounded to bfloat16"
    upstream = torch.randn_like(got)
    assert_close(grad(got, leaves, upstream), grad(expected, leaves, upstream))
