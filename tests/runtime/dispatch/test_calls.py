"""Call forms, backends and the plan cache."""

import importlib
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from conftest import DEVICE, ROOT, assert_identical, randn, tensor


def module(ops, name):
    return importlib.import_module(f"{ops.__package__}.{name}")


def test_out_is_cast_after_the_result_is_rounded(ops):
    a = tensor([100, -100], torch.int8)
    assert ops.add(a, a, out=tensor([0, 0])).tolist() == [-56, 56]
    half = tensor([1.0], torch.bfloat16)
    assert ops.add(half, 2.0**-10, out=randn(1)).item() == 1
    with pytest.raises(RuntimeError, match="can't be cast to torch.int8, the dtype of 'out'"):
        ops.sigmoid(a, out=a.clone())


def test_out_is_resized_with_a_warning_unless_it_is_empty(ops):
    x = randn(4, 6).T
    with pytest.warns(UserWarning, match="was resized"):
        out = ops.mul(x, 2, out=randn(3))
    assert_identical(out, x * 2)
    assert out.stride() == x.stride()


def test_out_as_the_last_positional_argument_after_optional_ones(ops):
    x = randn(9)
    assert_identical(ops.clamp_out(x, 0, torch.empty_like(x)), x.clamp(0))
    with pytest.raises(TypeError, match="needs its inputs and then the tensor 'out'"):
        ops.sigmoid_out(x)


def test_writes_that_torch_refuses_change_nothing(ops):
    x = randn(8)
    before = x.clone()
    refused = {
        "doesn't match the broadcast shape": lambda: ops.add_(x, randn(3, 8)),
        "more than one element of 'input'": lambda: ops.sigmoid_(x.expand(2, 8)),
        "refer to a single memory location": lambda: ops.add_(x[1:], x[:-1]),
        "written-to tensor 'out' and of 'input'": lambda: ops.exp(x[:4].view(2, 2).T, out=x[:4].view(2, 2)),
    }
    for message, call in refused.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    assert_identical(x, before)


def test_overlap_is_checked_on_every_call(ops):
    x = randn(16)
    ops.add_(x[:8], x[8:])
    with pytest.raises(RuntimeError, match="single memory location"):
        ops.add_(x[:8], x[4:12])


@pytest.mark.parametrize("length", [1, 8], ids=["a shorter input", "an input as long"])
def test_overlap_with_out_is_found_to_the_element(ops, length):
    x, ones = randn(32), torch.ones_like(randn(8))
    for start in [*range(24), *range(24)]:  # the second time, each call has shortcuts to choose from
        call = partial(ops.add, ones, x[start : start + length], out=x[12:20])
        if 12 - length < start < 20 and (start, length) != (12, 8):
            with pytest.raises(RuntimeError, match="single memory location"):
                call()
        else:
            expected = ones + x[start : start + length]
            assert_identical(call(), expected)


def test_in_place_on_itself_and_on_disjoint_halves(ops):
    x = randn(6, 8)
    expected = x[:, :4] * x[:, :4] + x[:, 4:]
    ops.add_(ops.mul_(x[:, :4], x[:, :4]), x[:, 4:])
    assert_identical(x[:, :4], expected)


def test_a_write_is_noticed_by_autograd(ops):
    weight, x = randn(3).requires_grad_(), randn(3)
    loss = (weight * x).sum()
    ops.sigmoid_(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors(ops):
    with torch.inference_mode():
        x = ops.add_(ops.mul(tensor([1.0]), 2), 1)
    assert x.item() == 3
    with pytest.raises(RuntimeError, match="inference tensor"):
        ops.add_(x, 1)


def test_negative_bit_views(ops):
    x = tensor([0.5, -4.0])
    assert ops.reciprocal(x).tolist() == [2, -0.25]
    assert ops.reciprocal(torch._neg_view(x)).tolist() == [-2, 0.25]
    ops.add_(torch._neg_view(x), 1)
    assert x.tolist() == [-0.5, -5]


def test_scalars_of_other_types(ops):
    x = tensor([2.0])
    for two in (np.float32(2), np.float64(2), np.int64(2), torch.tensor(2)):
        assert ops.add(x, x, alpha=two).item() == 6
    assert ops.mul(tensor([2]), np.int32(2)).dtype == torch.int64


def test_a_cached_plan_follows_each_calls_scalars(ops):
    x, alpha = tensor([1.0, 2.0]), torch.tensor(1.0)
    for scalar in (0.0, -0.0, 0.0, 2.0, 3.0, 2, 0.5, -1, 2.0):
        assert_identical(ops.mul(x, scalar), x * scalar)
        torch.testing.assert_close(ops.pow(x, scalar), x**scalar)
        assert_identical(ops.add(x, x, alpha=alpha.fill_(scalar)), x + scalar * x)


def test_a_cached_plan_follows_the_default_dtype(ops):
    x = tensor([2])
    assert ops.reciprocal(x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert ops.reciprocal(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_failed_call_leaves_the_plan_usable(ops):
    x = tensor([2])
    assert ops.pow(x, 3).item() == 8
    for _ in range(2):
        with pytest.raises(RuntimeError, match="negative integer powers"):
            ops.pow(x, -3)
    assert ops.pow(x, 3).item() == 8


def test_without_torchs_private_guard(package_of, monkeypatch):
    ops = package_of('[f]\nformula = "x + 1"').ops
    monkeypatch.setattr(module(ops, "_runtime.torch_private"), "_TensorGuards", None)
    x = randn(3, 3)
    for same_shape in (x, x.T, x.double(), torch._neg_view(x), x):
        assert_identical(ops.f(same_shape), same_shape + 1)


def test_threads(ops):
    x = randn(300)

    def work(seed):
        return all(torch.equal(ops.mul(x, float(k)), x * k) for k in range(seed, seed + 15))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(0, 800, 100)))


def test_the_strict_backends_never_fall_back(ops, monkeypatch):
    with pytest.raises(RuntimeError, match="no kernel for torch.complex64"):
        ops.sigmoid(randn(2).cfloat())
    x = torch.ones(2)
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    assert_identical(ops.mul(x, 2), x * 2)
    monkeypatch.setenv("GEMSGEN_BACKEND", "triton")
    with pytest.raises(RuntimeError, match="GEMSGEN_BACKEND=triton cannot run this call: .* on cpu"):
        ops.mul(x, 2)
    monkeypatch.setenv("GEMSGEN_BACKEND", "trition")
    with pytest.raises(ValueError, match="must be one of auto, interpreter, triton"):
        ops.mul(x, 2)


def test_the_fallback_rounds_once_and_keeps_the_rules(ops, monkeypatch):
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    half = torch.tensor([60000.0], dtype=torch.float16)
    assert_identical(ops.hardswish(half), half)
    assert ops.add(torch.ones(3, 4).T, torch.ones(3)).stride() == (1, 4)
    with pytest.raises(NotImplementedError):
        ops.hardswish(torch.tensor([1]))
    x = torch.ones(8)
    with pytest.raises(RuntimeError, match="single memory location"):
        ops.add_(x[1:], x[:-1])


def test_the_fallback_takes_torchs_zeros_without_memory(ops, monkeypatch):
    """Forward-mode autograd makes such tensors."""
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    zeros, x = torch._efficientzerotensor(3, device=DEVICE), randn(3)
    assert_identical(ops.add(x, zeros), x)
    assert ops.exp(zeros).tolist() == [1, 1, 1]


def test_errors_name_the_argument(ops):
    with pytest.raises(RuntimeError, match=r"tensor 'input' \(2\) must match .* 'other' \(3\)"):
        ops.add(randn(2), randn(3))
    with pytest.raises(RuntimeError, match=f"'input' is on {DEVICE.type}.* and 'other' is on meta"):
        ops.add(randn(2), randn(2).to("meta"))
    with pytest.raises(TypeError, match="argument 'out' is written to, so it must be a Tensor"):
        ops.sigmoid(randn(2), out=1)
    with pytest.raises(TypeError, match="multiple values for argument 'input'"):
        ops.sigmoid(randn(2), self=randn(2))
    with pytest.raises(NotImplementedError, match="argument 'input' must be a dense tensor"):
        ops.sigmoid(randn(2).to_sparse())


def test_a_declared_parameter_wins_over_an_alias(package_of):
    assert package_of('[f]\nformula = "x - a"').ops.f(input=tensor([5]), a=3).item() == 2


def test_ops_can_be_pickled(ops):
    assert pickle.loads(pickle.dumps(ops.silu)) is ops.silu


def test_the_interpreter_leaves_triton_as_it_was(package_of, monkeypatch):
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    def state():
        owners = (tl, tl.core, tl.math, tl.tensor, libdevice, triton.JITFunction)
        found = (inspect.getmembers_static(owner, callable) for owner in owners)
        return [[(name, id(member)) for name, member in members] for members in found]

    monkeypatch.setenv("GEMSGEN_BACKEND", "interpreter")
    f, before = package_of('[f]\nformula = "x.sin().sum()"').ops.f, state()
    f(torch.ones(3))
    assert state() == before


@pytest.mark.parametrize("blocked", ["gemsgen", "triton"])
def test_the_package_works_without(blocked):
    code = f"""
import os, sys
os.environ["GEMSGEN_BACKEND"] = "auto"
sys.modules[{blocked!r}] = None
from generated import ops
assert "torch" not in sys.modules and "generated._kernels" not in sys.modules
import torch
print(ops.pow(torch.tensor(2.0, device={DEVICE.type!r}), 3).item())
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout == "8.0\n", run.stderr


def test_a_repeated_call_is_not_planned_again(ops, monkeypatch):
    x, y, row = randn(4, 8), randn(4, 8), randn(8).requires_grad_()
    calls = [
        lambda: ops.add_(x, 1),
        lambda: ops.mul(x, x),
        lambda: ops.mul(x, y),
        lambda: ops.neg(x, out=x),
        lambda: ops.ema(x, y),
        lambda: ops.ema_foreach([x, y], [row.data.expand(4, 8), x]),
        lambda: ops.dropout(x),
        lambda: ops.bias_gelu(x, row).backward(x),
    ]
    for call in calls:
        call()
    plan = importlib.import_module(f"{ops.__package__}._runtime.planning.plan")
    monkeypatch.setattr(plan.Plan, "__init__", lambda *_: pytest.fail("a new plan"))
    for call in calls:
        call()


def test_a_plan_for_one_tensor_twice_does_not_serve_two(ops):
    x, y = randn(4, 4), randn(4, 4, dtype=torch.float64).T
    ops.mul(x, x)
    assert_identical(ops.mul(x, y), x * y)


def test_without_torchs_private_names(package_of, monkeypatch):
    ops, x = package_of('[f]\nformula = "x * y"').ops, randn(4, 4).requires_grad_()
    with monkeypatch.context() as patch:
        patch.delattr(torch._C._dynamo.guards, "TensorGuards")
        patch.delattr(torch._C, "_increment_version")
        assert importlib.import_module(f"{ops.__package__}._runtime.torch_private")._TensorGuards is None
    for y in (randn(4, 4), randn(4, 4).T, randn(4, 4).double()):
        assert_identical(ops.f(x, y), x * y)
        assert ops.f_(y, 2)._version == 1
