"""Kernels compile for a GPU, and the fast paths move 16 bytes at a time without spills."""

import re

import pytest
import torch
from support.ahead_of_time import access_widths, compiled, stack_bytes

from gemsgen.validate.samples import dense

FLAT = dense(4099)
CHANNELS_LAST = (0, 2, 3, 1)


def empty(view, dtype=torch.bfloat16):
    return torch.empty(view.extent, dtype=dtype).as_strided(view.shape, view.strides, view.offset)


@pytest.mark.parametrize(
    ("a", "b", "narrow_loads"),
    [
        # Two operands of the few elements that are left over after the last vector.
        pytest.param(FLAT, FLAT, 2, id="odd length"),
        pytest.param(dense(32, 2880), dense(2880), 0, id="row"),
        pytest.param(dense(32, 4096), dense(32, 1), 1, id="column"),
        pytest.param(dense(4, 24, 8, 8), dense(24, 1, 1), 1, id="channel"),
        pytest.param(dense(4, 24, 7, 7, order=CHANNELS_LAST), dense(24, 1, 1), 0, id="channels last"),
        pytest.param(dense(16, 72, pitch=144), dense(16, 72, pitch=144, offset=72), 0, id="halves"),
        pytest.param(dense(1000, 1000), dense(1000, 1000, order=(1, 0)), 0, id="transpose"),
        pytest.param(dense(3, 72, 40), dense(3, 72, 40, order=(0, 2, 1)), 0, id="batched transpose"),
        pytest.param(dense(2, 4, 6, 128), dense(2, 4, 6, 128, order=(0, 2, 1, 3)), 0, id="heads"),
    ],
)
def test_fast_paths_are_wide(ops, tmp_path, a, b, narrow_loads):
    (kernel,) = compiled(ops, lambda: ops.add(empty(a), empty(b)))
    loads, stores = access_widths(kernel, "ld"), access_widths(kernel, "st")
    assert 16 in loads and len(loads) - loads.count(16) == narrow_loads
    assert 16 in stores and len(stores) - stores.count(16) <= 1
    assert stack_bytes(kernel, tmp_path) == 0


@pytest.mark.parametrize(("a", "b"), [((8, 50257), (50257,)), ((4, 24, 7, 7), (24, 1, 1)), ((999, 3), (3,))])
def test_an_odd_broadcast_leaves_the_large_operands_wide_and_divides_nothing(ops, a, b):
    (kernel,) = compiled(ops, lambda: ops.add(empty(dense(*a)), empty(dense(*b))))
    assert 16 in access_widths(kernel, "ld") and 16 in access_widths(kernel, "st")
    assert not re.search(r"\b(div|rem)\.[su](32|64)", kernel.asm["ptx"])


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
def test_an_odd_transpose_moves_each_tensor_in_its_own_order(ops, dtype):
    """Without vectors, the threads of a warp still have to take neighbours in memory."""
    x = empty(dense(999, 999), dtype)
    (kernel,) = compiled(ops, lambda: ops.add(x, x.T))
    code = kernel.asm["ttgir"]
    threads = dict(re.findall(r"(#blocked\d*) = .*threadsPerWarp = (\[.*?\])", code))
    accesses = re.findall(r"tt\.(?:load|store) .*(#blocked\d*)>", code)
    assert [threads[each] for each in accesses] == ["[1, 32]", "[32, 1]", "[1, 32]"]


def test_misaligned_starts_are_wide(ops):
    x, y = empty(dense(4099, offset=1)), empty(dense(4099, offset=1))
    (fresh,) = compiled(ops, lambda: ops.add(x, y))
    assert set(access_widths(fresh, "ld")[:2]) == {16}
    (in_place,) = compiled(ops, lambda: ops.add_(x, y))
    assert access_widths(in_place, "ld")[:2] == [16, 16] and access_widths(in_place, "st")[0] == 16


@pytest.mark.parametrize("arch", [80, 100])
def test_other_architectures(ops, arch):
    x = empty(dense(72, 72))
    kernels = compiled(ops, lambda: (ops.pow(x, x.T), ops.mish(x), ops.trace(x)), arch)
    assert [f".target sm_{arch}" in kernel.asm["ptx"] for kernel in kernels] == [True] * 3


def test_only_a_sum_too_large_for_the_cache_passes_through_it(ops):
    def passes(count):
        x = empty(dense(count))
        return "evict_first" in compiled(ops, lambda: ops.huber_loss(x, x.clone()))[0].asm["ptx"]

    assert passes(2**25) and not passes(2**22)
