"""What only a GPU can show: streams, graphs, huge tensors, memory, and the launchers."""

import gc
import importlib
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from conftest import assert_identical, randn

pytestmark = pytest.mark.gpu


def test_a_0_dim_cpu_tensor_beside_gpu_tensors(ops):
    x, s = randn(4), torch.tensor(2.5, dtype=torch.float64)
    for value in (2.5, -1.0):
        s.fill_(value)
        assert_identical(ops.add(x, s), x + value)
        assert_identical(ops.sub(s, x), value - x)
    with pytest.raises(RuntimeError, match="same device"):
        ops.add(x, torch.ones(4))
    with pytest.raises(RuntimeError, match="argument 'input' is on cpu"):
        ops.add_(s, x[0])


@pytest.mark.parametrize(
    "formula",
    ["1 - x * x + s", "torch.lerp(s, x, 0.3)", "torch.addcmul(s, s, x)", "clamp(s, x, x + 1)"],
)
def test_second_derivatives_with_numbers_and_a_0_dim_cpu_tensor(package_of, formula):
    f = package_of(f'[f]\nformula = "({formula}) * x * x"\nsignature = "x: Tensor, s: Tensor"').ops.f
    x, s = randn(5).double().requires_grad_(), torch.tensor(0.25, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x: f(x, s), x)


def test_nothing_waits_for_the_gpu(ops):
    x, s, n = randn(64, 64), randn(), randn(64).int()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [ops.pow(x, s), ops.pow(2, x), ops.pow(n, n), ops.trace(x), ops.clamp(x, s, 1)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.is_cuda for result in results)


def test_the_current_stream_is_used(ops):
    x, stream = torch.zeros(1024, device="cuda"), torch.cuda.Stream()
    ops.add(x, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        x.fill_(5)
        y = ops.add(x, 1)
    stream.synchronize()
    assert (y == 6).all()


@pytest.mark.parametrize("warm", [True, False], ids=["warm", "first call"])
def test_graph_capture(package_of, warm):
    ops = package_of('[f]\nformula = "x * k"\n[total]\nformula = "x.sum()"').ops
    x, graph = torch.ones(100_000, device="cuda"), torch.cuda.CUDAGraph()
    if warm:
        ops.total(ops.f(x, 2.0))
    with torch.cuda.graph(graph):
        y = ops.total(ops.f(ops.f(x, 2.0), 3.0))
    ops.f(x, 7.0)
    x.fill_(2)
    graph.replay()
    assert y.item() == 1_200_000


def test_more_than_2_to_the_31_elements(ops):
    x = torch.zeros(2**31 + 8, dtype=torch.int8, device="cuda")
    x[-12:] = torch.arange(12, device="cuda")
    assert ops.add(x, 1)[-13:].tolist() == [1, *range(1, 13)]
    rows = x.view(-1, 8)
    assert ops.add(rows, rows[-1])[-1].tolist() == list(range(8, 24, 2))
    square = x[8:].view(2**16, 2**15)
    flipped = ops.add(square, x[8:].view(2**15, 2**16).T)
    assert flipped[-1, -1].item() == 22 and flipped[-2, -1].item() == 10
    assert ops.trace(x.as_strided((2, 2), (2**31, 7))).item() == 11


def test_only_the_result_is_allocated(ops):
    a, b = randn(512, 1024)[:, ::2], randn(512, 512, dtype=torch.bfloat16).T
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    ops.add(a, b)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


def test_a_sum_gives_the_same_bits_every_run(package_of):
    total, x = package_of('[f]\nformula = "x.sum()"').ops.f, randn(2**24 + 3)
    assert len({total(x).item() for _ in range(10)}) == 1
    assert total(x).item() == pytest.approx(x.double().sum().item(), abs=0.01)


def test_kernels_carry_the_ops_name_in_a_profile(ops):
    x = randn(64, 64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ops.mish(x)
        ops.add(x, x.T)
        torch.cuda.synchronize()
    assert {"mish_linear", "add_tiled"} <= {event.name for event in profile.events()}


def test_many_threads_share_an_op(ops):
    x = randn(4096)

    def work(k):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all([torch.equal(ops.mul(x, k + i / 4), x * (k + i / 4)) for i in range(500)])

    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_the_device_guard_is_entered_for_another_current_device(package_of, monkeypatch):
    """With one GPU, all that can be shown is that a call switches to its tensor's device."""
    ops, x = package_of('[f]\nformula = "x + 1"').ops, randn(8)
    current, entered = [x.device.index], []

    @contextmanager
    def device(index):
        entered.append(index)
        current.append(index)
        yield
        current.pop()

    private = importlib.import_module(f"{ops.__package__}._runtime.torch_private")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: x.device.index + 2)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(private, "current_device", lambda: current[-1])
    ops.f(x)
    current[0] += 1
    entered.clear()
    assert_identical(ops.f(x), x + 1)
    assert_identical(ops.f(x, out=torch.empty_like(x)), x + 1)
    assert entered[:2] == [x.device.index] * 2


def test_tritons_own_launcher_gives_the_same(package_of, monkeypatch):
    ops = package_of('[f]\nformula = "x * k + y"\n[total]\nformula = "x.sum()"').ops
    monkeypatch.setattr(
        importlib.import_module(f"{ops.__package__}._runtime.launch.launchers"), "_driver", lambda: None
    )
    x = randn(100, 100, dtype=torch.float64)
    assert_identical(ops.f(x, 0.1, x.T), x * 0.1 + x.T)
    assert_identical(ops.f(x.int(), True, x[0].int()), x.int() + x[0].int())
    assert ops.total(x.long()).item() == x.long().sum().item()


def test_more_than_2_to_the_31_elements_forward_and_backward(ops):
    x = torch.zeros(2**21 + 1, 1024, dtype=torch.bfloat16, device="cuda")
    x[-1] = torch.linspace(-3, 3, 1024)
    x.requires_grad_()
    small = x[-2:].detach().requires_grad_()
    for op in (ops.silu, ops.swiglu_packed):
        large, few = op(x), op(small)
        assert_identical(large[-2:], few)
        (grad,), (expected,) = torch.autograd.grad(large, x, large), torch.autograd.grad(few, small, few)
        assert_identical(grad[-2:], expected)
        assert not grad[:-1].any()
    assert ops.dropout(x.detach(), 0.5)[-1].count_nonzero().item() in range(400, 620)


def test_a_sum_of_more_than_2_to_the_31_elements(package_of):
    ops = package_of('[total]\nformula = "x.sum()"\n[place]\nformula = "x.argmax()"').ops
    x = torch.zeros(2**31 + 4099, dtype=torch.bfloat16, device="cuda")
    # Each is a bit of the sum, so one that is left out or is counted twice shows.
    for bit, index in enumerate((0, 2**31 - 1, 2**31, 2**31 + 2048, 2**31 + 4098)):
        x[index] = 2**bit
    assert ops.total(x).item() == 31
    assert ops.place(x).item() == 2**31 + 4098
    del x
    ones = torch.ones(2**31 + 4099, dtype=torch.int8, device="cuda")
    assert ops.total(ones).item() == ones.numel()


def test_rows_of_more_than_2_to_the_31_elements_in_all(ops):
    """Only the last three rows lie past index 2**31, and only they are not zero."""
    x = torch.zeros(2**21 + 3, 1024, dtype=torch.bfloat16, device="cuda")
    x[-3:], weight = randn(3, 1024), randn(1024, dtype=torch.bfloat16)

    def step(rms_norm, x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        y = rms_norm(x, (1024,), weight, 1e-5)
        return y.detach(), *torch.autograd.grad(y, (x, weight), x.detach())

    y, grad_x, grad_weight = step(ops.rms_norm, x, weight)
    expected = step(torch.nn.functional.rms_norm, x[-3:].double(), weight.double())
    torch.testing.assert_close((y[-3:], grad_x[-3:], grad_weight), [each.bfloat16() for each in expected])
    assert not y[:-3].any() and not grad_x[:-3].any()


def test_many_threads_train_on_side_streams(ops):
    x, bias = randn(300, 512), randn(512)

    def gradient(k):
        own = (bias * k).requires_grad_()
        return torch.autograd.grad(ops.bias_gelu(x, own).sum(), own)[0]

    def work(k):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all([torch.equal(gradient(k), expected[k]) for _ in range(100)])

    expected = [gradient(k) for k in range(8)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_memory_stays_flat_over_100_000_calls_of_changing_shapes(ops):
    storage, generator = randn(2**18), random.Random(0)

    def after(calls):
        for _ in range(calls // 2):
            rows, columns = generator.randint(1, 500), generator.randint(1, 500)
            x = storage[: rows * columns].view(rows, columns)
            ops.mul(ops.add(x, storage[:columns]), generator.random())
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, torch.cuda.memory_allocated()

    (host, gpu), (later_host, later_gpu) = after(20_000), after(80_000)
    assert later_gpu == gpu and later_host - host < 2**24
