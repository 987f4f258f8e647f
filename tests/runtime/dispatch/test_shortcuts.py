"""A call with new sizes or scalars replays an earlier one, and launches just what planning it would."""

import gc
import importlib
import math
import random
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from conftest import assert_identical, randn, tensor
from support.ahead_of_time import launches_of

from gemsgen.runtime.shapes import scalars, varying


def runtime(ops, name):
    return importlib.import_module(f"{ops.__package__}._runtime.{name}")


@contextmanager
def counting_plans(ops):
    plan = runtime(ops, "planning.plan").Plan
    with patch.object(plan, "__init__", autospec=True, side_effect=plan.__init__) as spy:
        yield spy


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


# Each takes two sizes that vary.
CALLS = {
    "bias": lambda ops, m, n: ops.bias_gelu(empty(m, 64), empty(64)),
    "both sizes": lambda ops, m, n: ops.mul(empty(m, n), empty(n)),
    "transposed": lambda ops, m, n: ops.add(empty(m, n), empty(n, m).T, alpha=m / 7),
    "gaps": lambda ops, m, n: ops.swiglu(empty(m, 200)[:, :64], empty(3, m, 64)[:, :, 1:2]),
    "views": lambda ops, m, n: ops.rotary(empty(2, m, 4, 32).transpose(1, 2), empty(m, 16), empty(m, 16)),
    "norm": lambda ops, m, n: ops.rms_norm(empty(2, m, 256), (256,), empty(256)),
    "width": lambda ops, m, n: ops.layer_norm(empty(8, n), (n,), empty(n), empty(n)),
    "loss": lambda ops, m, n: ops.cross_entropy(empty(m, 1000), empty(m, dtype=torch.int64)),
    "sum": lambda ops, m, n: ops.huber_loss(empty(m, n), empty(m, n), delta=1 / n),
    "projection": lambda ops, m, n: ops.linear_cross_entropy(
        empty(m, 16), empty(40, 16), empty(m, dtype=torch.int64)
    ),
    "random": lambda ops, m, n: ops.dropout(empty(m, 24), 1 / (n + 1)),
}


@pytest.mark.share(6)
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_launches_what_a_new_plan_would(ops, monkeypatch, name):
    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", str(1000 * 40 * 2))
    arguments, shortcuts = runtime(ops, "launch.arguments"), runtime(ops, "dispatch.shortcuts").Shortcuts

    def launches(m, n):
        looks = []

        def step():
            result = CALLS[name](ops, m, n)
            looks.extend([result.shape, result.stride()])
            result.backward(torch.empty_like(result))

        for launch in launches_of(ops, step):
            looks.append((launch, [s.value for s in arguments.slots(launch.arguments) if s.type[0] != "*"]))
        return looks

    generator = random.Random(0)
    sizes = [tuple(round(2 ** generator.uniform(0, 11)) for _ in "mn") for _ in range(30)]
    sizes += [(generator.randrange(2100, 2400), 8 * generator.randrange(70, 120)) for _ in range(30)]
    replayed = 0
    for m, n in sizes:
        with counting_plans(ops) as plans:
            got = launches(m, n)
        if not plans.called:
            replayed += 1
            with (
                patch.object(shortcuts, "run", return_value=None),
                patch.object(shortcuts, "_varying", return_value=()),
                patch.object(shortcuts, "_keep"),
            ):
                assert got == launches(m, n), (m, n)
    assert replayed >= 20


def test_replayed_calls_give_eagers_results_and_gradients(ops):
    weight = randn(16).requires_grad_()
    for rows in range(33, 40):
        x, eps = randn(rows, 16).requires_grad_(), rows / 100
        with counting_plans(ops) as plans:
            results = [each.rms_norm(x, (16,), weight, eps) for each in (ops, F)]
            got, wanted = ([each, *torch.autograd.grad(each, (x, weight), x)] for each in results)
        torch.testing.assert_close(got, wanted)
    assert not plans.called


@pytest.mark.parametrize("leading", [(), (3,)], ids=["rows", "sequences"])
def test_a_replayed_projection_gives_eagers_results_and_gradients(ops, monkeypatch, leading):
    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", str(100 * 24 * 4))
    weight = randn(20, 8).requires_grad_()

    def eager(x, weight, target):
        return F.cross_entropy(F.linear(x, weight).flatten(0, -2), target.flatten())

    for length in range(35, 41) if leading else range(105, 111):
        x, target = randn(*leading, length, 8).requires_grad_(), (randn(*leading, length).abs() * 4).long()
        with counting_plans(ops) as plans:
            results = [each(x, weight, target) for each in (ops.linear_cross_entropy, eager)]
            got, wanted = ([each, *torch.autograd.grad(each, (x, weight))] for each in results)
        torch.testing.assert_close(got, wanted)
    assert not plans.called


def test_a_replay_keeps_the_checks_of_its_call(ops):
    for size in (20, 24, 28):
        ops.add(randn(size, 8), randn(size, 8))
        ops.dropout(randn(8), 1 / size)
        ops.add_((x := randn(2 * size))[:size], x[size:])
        ops.mul(tensor([1]), size)
    with pytest.raises(RuntimeError, match="must match"):
        ops.add(randn(32, 8), randn(36, 8))
    for p in (1.5, math.nan):
        with pytest.raises(ValueError, match="between 0 and 1"):
            ops.dropout(randn(8), p)
    assert not ops.dropout(randn(8), 1.0).any()
    with pytest.raises(RuntimeError, match="single memory location"):
        ops.add_(x[:32], x[16:48])
    with pytest.raises(OverflowError):
        ops.mul(tensor([1]), 2**64)
    with pytest.warns(match="prototype"):
        nested = torch.nested.nested_tensor([randn(8), randn(4)])
    with pytest.raises(NotImplementedError, match="dense tensor"):
        ops.add(nested, nested.clone())


def test_a_size_that_a_formula_needs_whole_is_not_replayed_for_another(package_of):
    ops = package_of('[f]\nformula = "y = x * 2\\ny[1:3] = 0\\ny"').ops
    for size in range(8, 30):
        x = randn(size)
        assert_identical(ops.f(x), (x * 2).index_fill(0, tensor([1, 2]), 0))


@pytest.mark.parametrize("formula", ["torch.cat((x, x * 2))", "x.roll(3, 0)", "y = x * 2\ny[:, :1] = 0\ny"])
def test_views_along_or_across_the_rows_hold_for_new_rows(package_of, formula):
    ops = package_of(f'[f]\nformula = """{formula}"""').ops
    for rows in range(300, 310):
        with counting_plans(ops) as plans:
            assert launches_of(ops, lambda: (y := ops.f(empty(rows, 64))).backward(y))  # noqa: B023
    assert not plans.called


def test_a_replay_raises_for_a_number_that_no_kernel_gets(package_of):
    ops = package_of('[f]\nsignature = "x: Tensor, k: int"\nformula = "x * (9 // k)"').ops
    assert [ops.f(randn(0), k).shape for k in (2, 3, 4)] == [(0,)] * 3
    with pytest.raises(ZeroDivisionError):
        ops.f(randn(0), 0)


def test_the_shortcuts_are_bounded_and_keep_no_tensor(package_of, monkeypatch):
    ops, storage = package_of('[f]\nformula = "x + 1"').ops, randn(4)
    monkeypatch.setattr(runtime(ops, "dispatch.shortcuts"), "MAX_SHORTCUTS", 5)
    for rank in range(12):
        ops.f(x := storage.view(4, *[1] * rank))
    (kept,) = importlib.import_module(f"{ops.__package__}._kernels.f")._op._shortcuts.by_form.values()
    last = weakref.ref(x)
    del x
    gc.collect()
    assert len(kept) == 5 and last() is None


def test_a_tape_gives_what_its_function_does_or_else_nothing():
    def function(a, b, x):
        return [
            max(a, 3) * b - a // 2 if a != 5 and b <= 6 else -a % 3,
            (a - b) * 0 + (a - a) + abs(b - 4) if a == b or b > 7 else (a + 1).bit_length(),
            scalars.sqrt(x) / a if 2 < a >= x else (x - 1) ** 0.5,
            len(range(b)) if a == 1 else min(x, 1),
        ]

    calls = [(a, b, x) for a in range(9) for b in range(9) for x in (-0.0, 0.5, 4.0, math.nan)]
    served = 0
    for recorded in calls[::5]:
        tape = varying.Tape(recorded)
        replay = tape.function(function(*map(tape.let, ["{}"] * 3, recorded, tape.parameters)))
        found = {call: list(got) for call in calls if (got := replay(*call))}
        assert recorded in found and all(repr(got) == repr(function(*call)) for call, got in found.items())
        served += len(found)
    assert served > 5 * len(calls[::5])
