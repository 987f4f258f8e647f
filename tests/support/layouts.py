"""Hypothesis strategies for shapes and memory layouts."""

import math

import torch
from conftest import DEVICE
from hypothesis import strategies as st

from gemsgen.validate.samples import View

SIZES = st.sampled_from([1, 1, 2, 3, 7, 8, 16, 33, 40, 72])


@st.composite
def views(draw, shape, writable=False):
    """A view that broadcasts to `shape`: permuted, with gaps, misaligned, or expanded."""
    if not writable:
        shape = [draw(st.sampled_from([size, size, size, 1])) for size in shape]
        shape = shape[draw(st.sampled_from([0, 0, 0, 1, len(shape)])) :]
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in draw(st.permutations(range(len(shape))[::-1])):
        if writable or draw(st.integers(0, 9)) != 5:
            strides[dim] = step
            step *= max(shape[dim], 1) + draw(st.sampled_from([0, 0, 0, 1, 8]))
    return View(tuple(shape), tuple(strides), draw(st.sampled_from([0, 0, 1, 3, 8])))


def shapes(sizes=SIZES):
    return st.lists(sizes, max_size=5).filter(lambda shape: math.prod(shape) <= 12_000)


def filled(view, dtype, device=DEVICE):
    storage = torch.randint(-50, 50, (view.extent,), device=device).to(dtype)
    return storage.as_strided(view.shape, view.strides, view.offset), storage
