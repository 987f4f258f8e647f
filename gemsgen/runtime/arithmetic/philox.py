"""Uniform random numbers from a key and an element's index, so that a backward pass can redraw them.

Element i takes word i % 4 of Philox-4x32-10 (Salmon et al., 2011) at the counter (i // 4, stream).
"""

from __future__ import annotations

from typing import Any

import torch

from ..lang import tl, triton

_LOW = 0xFFFFFFFF


@triton.jit
def uniform(key: tl.tensor, index: tl.tensor, STREAM: tl.constexpr, IN_FOURS: tl.constexpr) -> tl.tensor:
    """Random numbers in [0, 1). IN_FOURS says that columns come in aligned groups of four indices."""
    if IN_FOURS:
        firsts = tl.split(tl.split(tl.reshape(index, [index.shape[0], index.shape[1] // 4, 2, 2]))[0])[0]
        a, b, c, d = _words(key, firsts, STREAM)
        word = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), index.shape)
    else:
        a, b, c, d = _words(key, index, STREAM)
        odd = (index & 1) != 0
        word = tl.where((index & 2) != 0, tl.where(odd, d, c), tl.where(odd, b, a))
    return (word >> 8).to(tl.float32) * 5.9604644775390625e-08


@triton.jit
def _words(key: tl.tensor, index: tl.tensor, STREAM: tl.constexpr) -> tl.tuple:
    block, zero = index.to(tl.int64) >> 2, tl.full(index.shape, 0, tl.uint32)
    high = (block >> 32).to(tl.uint32) if index.dtype.is_int64() else zero
    a, b, c, d = block.to(tl.uint32), high, zero + STREAM, zero
    key_low, key_high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        a, b, c, d = (
            tl.umulhi(c, 0xCD9E8D57) ^ b ^ key_low,
            c * 0xCD9E8D57,
            tl.umulhi(a, 0xD2511F53) ^ d ^ key_high,
            a * 0xD2511F53,
        )
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return a, b, c, d


def uniform_in_torch(key: torch.Tensor, index: torch.Tensor, stream: int) -> torch.Tensor:
    """The same numbers as `uniform`, computed with torch ops."""
    block = index >> 2
    a, b, c, d = words_in_torch(key, (block & _LOW, block >> 32, stream, 0))
    odd = (index & 1) != 0
    word = torch.where((index & 2) != 0, torch.where(odd, d, c), torch.where(odd, b, a))
    return (word >> 8).float() * 2.0**-24


def words_in_torch(key: torch.Tensor, counter: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    """Philox-4x32-10 in torch. Each word is an int64, whose products wrap and so keep all 64 bits."""
    (a, b, c, d), low, high = counter, key & _LOW, (key >> 32) & _LOW
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (second >> 32) & _LOW ^ b ^ low, (first >> 32) & _LOW ^ d ^ high
        b, d = second & _LOW, first & _LOW
        low, high = (low + 0x9E3779B9) & _LOW, (high + 0xBB67AE85) & _LOW
    return a, b, c, d
