"""Ops in an unusual process: late threads, forks, Triton's own interpreter, no NumPy, and freed memory."""

import ctypes
import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import DEVICE, ROOT, assert_identical, randn
from support.ahead_of_time import compiled
from torch.utils.flop_counter import FlopCounterMode

from gemsgen.resources import RUNTIME

START = f"""
import os, sys, threading, torch
from generated import ops
x = torch.randn(4, 40, device="{DEVICE.type}")
def close(a, b): return bool((a.float() - b.float()).abs().max() < 0.02)
"""


def output_of(script, **variables):
    command = [sys.executable, "-c", START + textwrap.dedent(script)]
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    return run.stdout.strip() or run.stderr


def test_the_first_use_can_come_after_the_main_thread_has_ended():
    script = """
        def work():
            threading.main_thread().join()
            y = ops.silu(x.requires_grad_())
            print(close(y, x * x.sigmoid()), ops.ema_foreach([x.detach()] * 2, [y.detach()] * 2)[0].shape[1])
        threading.Thread(target=work).start()
        """
    assert output_of(script) == "True 40"


def test_a_fork_while_another_thread_is_in_the_interpreter():
    script = """
        import signal
        x, started = torch.randn(50_000), threading.Event()
        torch.set_num_threads(1)
        def work():
            while True:
                ops.sigmoid(x), started.set()
        threading.Thread(target=work, daemon=True).start()
        started.wait()
        codes = []
        for _ in range(3):
            if not (child := os.fork()):
                signal.alarm(30)
                os._exit(0 if close(ops.sigmoid(x[:9]), x[:9].sigmoid()) else 1)
            codes.append(os.waitpid(child, 0)[1])
        print(codes, flush=True)
        os._exit(0)
        """
    assert output_of(script, GEMSGEN_BACKEND="interpreter") == "[0, 0, 0]"


def test_a_users_triton_interpret_changes_nothing():
    script = """
        sys.path.append("tests")
        from support.ahead_of_time import compiled
        def calls(x):
            return ops.tanh(x), ops.softmax(x, -1), ops.dropout(x, 0.5), ops.pow(x.long(), x.long().abs())
        tanh, softmax, *_ = calls(x := x.bfloat16())
        kernels = compiled(ops, lambda: calls(x.cpu()))
        print(close(tanh, x.tanh()), close(softmax, x.softmax(-1)), len(kernels))
        """
    assert output_of(script, TRITON_INTERPRET="1") == "True True 4"


def test_kernels_call_none_of_tritons_jitted_library():
    """TRITON_INTERPRET=1 would make such a function one that cannot be compiled."""
    import triton

    sources = (path.read_text() for folder in (RUNTIME, ROOT / "generated") for path in folder.rglob("*.py"))
    called = {name for source in sources for name in re.findall(r"\btl\.(\w+)\(", source)}
    assert "reduce" in called
    assert [name for name in called if isinstance(getattr(triton.language, name), triton.JITFunction)] == []


def test_a_package_needs_no_numpy():
    script = """
        sys.modules["numpy"] = None
        from generated.optim import AdamW
        print(close(ops.ema_foreach([x.clone(), x[0].clone()], [-x, x[0]], 0.5)[0], 0 * x))
        """
    assert output_of(script, GEMSGEN_BACKEND="auto") == "True"
    importing = [path.name for path in RUNTIME.rglob("*.py") if "import numpy" in path.read_text()]
    assert importing == ["interpreter.py"]


def test_two_ops_with_the_same_kernel_keep_their_names(package_of):
    ops, x = package_of('[first]\nformula = "x.sum()"\n[second]\nformula = "x.sum()"').ops, torch.ones(2**17)
    names = [kernel.name for kernel in compiled(ops, lambda: (ops.first(x), ops.second(x)))]
    assert [name.partition("_")[0] for name in names] == ["first", "first", "second", "second"]


@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize(
    "call", ["ops.exp(freed)", "ops.exp(x, out=freed)", "ops.ema_foreach([x, y], [freed, z])"]
)
def test_a_freed_storage_raises_also_once_a_plan_is_cached(ops, call, offset):
    names = {"ops": ops, "x": randn(8), "y": randn(8), "z": randn(8), "freed": randn(32)[offset : offset + 8]}
    eval(call, names)
    storage = names["freed"].untyped_storage()
    storage.resize_(0)
    with pytest.raises(RuntimeError, match="the storage of argument '(input|out|param)' has been freed"):
        eval(call, names)
    storage.resize_(128)
    eval(call, names)


def test_one_seed_gives_one_mask_under_a_mode(ops):
    x = torch.ones(8, 128, device=DEVICE)
    torch.manual_seed(3)
    plain = ops.dropout(x, 0.5)
    torch.manual_seed(3)
    with FlopCounterMode(display=False):
        assert_identical(ops.dropout(x, 0.5), plain)


def test_the_fallback_makes_its_constants_on_the_tensors_device(ops):
    """The meta device stands for MPS or XPU. It too refuses a CPU tensor that has dimensions."""
    x = torch.empty(3, device="meta", requires_grad=True)
    (slope,) = torch.autograd.grad(ops.soft_cap(x, 2.0).sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].is_meta


@pytest.mark.gpu
def test_threads_never_draw_the_same_mask(ops):
    x, interval = torch.ones(128, device=DEVICE), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            masks = list(pool.map(lambda _: torch.stack([ops.dropout(x) for _ in range(500)]), range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert len(torch.cat(masks).unique(dim=0)) == 4000


@pytest.mark.gpu
def test_a_green_context_stays_current(package_of):
    def current():
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
        return context.value

    f, x = package_of('[f]\nformula = "x + 1"').ops.f, randn(64)
    primary, green = current(), torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    chosen, y = current(), f(x)
    assert current() == chosen != primary
    green.pop_context()
    assert_identical(y, x + 1)


@pytest.mark.gpu
def test_a_captured_list_that_starts_on_the_cpu(ops):
    averages = [torch.zeros(3), *(torch.zeros(n, device=DEVICE) for n in (5, 5000))]
    ones = [torch.ones_like(each) for each in averages]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMSGEN_BACKEND", "auto")
        ops.ema_foreach(averages, ones, 1.0)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ops.ema_foreach(averages, ones, 0.5)
        others = [torch.zeros_like(each) for each in averages]
        ops.ema_foreach(others, ones, 1.0)
    graph.replay(), graph.replay()
    assert all((each == 0.75).all() for each in averages[1:]) and not any(each.any() for each in others)
