"""Attention loses a mask that is causal, and keeps the kernel that the user has chosen."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from support.compiled import (
    assert_near,
    calls_left,
    compiled,
    outcome,
    profiled,
    strict,  # noqa: F401
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


def attending(make_mask):
    def function(q, k, v):
        batch, heads, length, width = k.shape
        k, v = (each[:, :, None].expand(batch, heads, 2, length, width) for each in (k, v))
        k, v = (each.reshape(batch, 2 * heads, length, width) for each in (k, v))
        places = torch.arange(length, device=q.device)
        mask = make_mask(places[:, None], places, q)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=0.3)

    return function


def changed_later(row, column, q):
    mask = column <= row
    mask[-1].logical_and_(q[0, 0, :, 0] < 9)
    return mask


MASKS = {
    "causal": (lambda row, column, q: column <= row, [True, True, True]),
    "a window": (lambda row, column, q: (column <= row) & (row - column < 6), [True, True, False]),
    "the other triangle": (lambda row, column, q: column >= row, [False] * 3),
    "from data": (lambda row, column, q: (column <= row) & (q[0, 0, :, 0] < 9), [False] * 3),
    "random": (lambda row, column, q: (column <= row) & (torch.rand_like(row * 1.0) < 2), [False] * 3),
    "changed later": (changed_later, [False] * 3),
}


@pytest.mark.share(2)
@pytest.mark.parametrize("name", MASKS)
def test_attention_loses_a_mask_only_where_its_sizes_make_it_causal(name):
    function, expected = attending(MASKS[name][0]), MASKS[name][1]
    fast, dropped = compiled(function), []
    for length in (4, 5, 8):
        arguments = [randn(2, length, heads, 8).transpose(1, 2) for heads in (4, 2, 2)]
        torch.testing.assert_close(outcome(fast, arguments), outcome(function, arguments))
        dropped.append("arange" not in profiled(lambda: outcome(fast, arguments)))  # noqa: B023
    assert dropped == expected


@pytest.mark.parametrize(
    ("query", "repeats"), [((2, 1), (2, 2)), ((2, 4), (4, 2)), ((4,), (2, 2)), ((3, 2, 4), (2, 2))], ids=str
)
def test_heads_stay_repeated_unless_the_query_has_one_for_each(query, repeats):
    def function(q, *both):
        k, v = (
            each[:, :, None].expand(2, -1, n, 6, 8).reshape(2, 4, 6, 8)
            for each, n in zip(both, repeats, strict=True)
        )
        return F.scaled_dot_product_attention(q, k, v, torch.ones(6, 6, dtype=bool, device=DEVICE).tril())

    assert "attention" in calls_left(
        function, randn(*query, 6, 8), *(randn(2, 4 // n, 6, 8) for n in repeats)
    )


def heads(length, dtype=torch.float32):
    return [randn(2, length, count, 16, dtype=dtype).transpose(1, 2) for count in (4, 2, 2)]


def kernels_of(step):
    return {name for name in profiled(step) if "attention" in name and "backward" not in name}


def test_a_causal_mask_is_also_dropped_inside_a_checkpoint():
    def function(q, k, v):
        places = torch.arange(q.shape[2], device=q.device)
        mask = places <= places[:, None]
        return checkpoint(F.scaled_dot_product_attention, q, k, v, mask, use_reentrant=False)

    assert "attention" in calls_left(function, *(randn(2, 2, 6, 8) for _ in "qkv"))


def test_the_kernel_that_the_user_enables_is_used_and_no_flag_is_touched():
    fast = compiled(attending(MASKS["causal"][0]))
    with patch("torch._C._set_sdp_use_flash", side_effect=AssertionError):
        for length in (4, 5):
            assert kernels_of(lambda: fast(*heads(length, torch.bfloat16)))  # noqa: B023
    with sdpa_kernel(SDPBackend.MATH):
        assert not kernels_of(lambda: fast(*heads(6, torch.bfloat16)))
    assert kernels_of(lambda: fast(*heads(6, torch.bfloat16)))


@pytest.mark.gpu
def test_lengths_that_vary_get_flash_also_under_autocast():
    function = attending(MASKS["causal"][0])
    fast = compiled(function)
    with torch.autocast("cuda", torch.bfloat16):
        for length in (24, 40, 56):
            q, k, v = heads(length)
            got, wanted = (outcome(each, [q, k, v.bfloat16()]) for each in (fast, function))
            assert_near([*got[0], *got[2]], [*wanted[0], *wanted[2]])
        assert kernels_of(lambda: outcome(fast, [q, k, v.bfloat16()])) == {
            "_scaled_dot_product_flash_attention"
        }
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            assert kernels_of(lambda: fast(q, k, v)) == {"_scaled_dot_product_cudnn_attention"}
