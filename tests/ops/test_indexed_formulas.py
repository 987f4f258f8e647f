"""Ops that index, pad, scan or rank behave as others do: in place, compiled, on new sizes and bad input."""

import importlib
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from conftest import DEVICE, PYTHONPATH, assert_identical, randn, tensor
from support.ahead_of_time import access_widths, compiled, launches_of
from support.formulas import Formula, Index, assert_like_eager, kernels_of, specs, with_gradients

import gemsgen


def formulas(n):
    return {
        "rows": Formula("x[i] * 2", x=(9, 16), i=Index((n,), 9, -9)),
        "of_ones": Formula("torch.ones_like(x)[i]", x=(9, 16), i=Index((n,), 9)),
        "embedded": Formula("F.embedding(i, w)", w=(n, 16), i=Index((2, 5), n)),
        "added": Formula("x.index_add(0, i, y)", x=(9, 16), y=(n, 16), i=Index((n,), 9)),
        "copied": Formula("x.index_copy(0, i, y)", x=(n, 16), y=(3, 16), i=Index((3,), n, is_distinct=True)),
        "stencil": Formula("p = F.pad(x, (0, 0, 1, 1), mode='reflect'); p[:, 2:] * p[:, :-2]", x=(1, n, 16)),
        "conv": Formula("F.conv1d(x.mT, w, padding=3, groups=16)[..., :-3].mT", x=(2, n, 16), w=(16, 1, 4)),
        "scan": Formula("x.cumsum(0) * x.logcumsumexp(1)", x=(n, 16)),
        "router": Formula("x.softmax(-1).topk(2).values", x=(n, 16)),
        "cats": Formula("torch.cat([x, y]) * torch.cat([y, x.sin()])", x=(n, 16), y=(36, 16)),
    }


FORMULAS = formulas(40)
CACHES = """
[by_index]
signature = "cache: Tensor, new: Tensor, at: Tensor"
formula = "cache[:, at] = new * 2\\ncache"
mutates = ["cache"]

[by_method]
signature = "cache: Tensor, new: Tensor, at: Tensor"
formula = "cache.index_copy_(1, at, new * 2)"
mutates = ["cache"]

[by_slice]
signature = "cache: Tensor, new: Tensor, at: int"
formula = "cache[:, at : at + new.shape[1]] = new * 2\\ncache"
mutates = ["cache"]

[shifted]
signature = "x: Tensor, i: Tensor"
formula = "x[1:] = x[:-1] * 2\\nx[i] += x[0]\\nx"
mutates = ["x"]
"""


@pytest.fixture(scope="module")
def package(package_of):
    return package_of(specs(FORMULAS) + CACHES)


@pytest.fixture(scope="module")
def mine(package):
    return package.ops


def where(name):
    return 5 if name == "by_slice" else tensor([5, 6])


@pytest.mark.parametrize("name", ["by_index", "by_method", "by_slice"])
def test_a_cache_is_written_only_where_it_changes(mine, name):
    cache, new = randn(3, 2000, 8), randn(3, 2, 8)
    expected = cache.index_copy(1, tensor([5, 6]), new * 2)
    assert getattr(mine, name)(cache, new, where(name)) is cache
    assert_identical(cache, expected)
    on_cpu = [each.cpu() if torch.is_tensor(each) else each for each in (cache, new, where(name))]
    (launch,) = launches_of(mine, lambda: getattr(mine, name)(*on_cpu))
    assert launch.programs == 1


@pytest.mark.parametrize("name", ["by_index", "by_method", "by_slice"])
def test_a_cache_passes_gradients_on(mine, name):
    def ours(cache, new):
        return getattr(mine, name)(cache * 1, new, where(name)).sin()

    def eager(cache, new):
        return cache.index_copy(1, tensor([5, 6]), new * 2).sin()

    tensors = randn(3, 9, 8), randn(3, 2, 8)
    torch.testing.assert_close(with_gradients(ours, tensors), with_gradients(eager, tensors))


def test_an_argument_is_read_before_its_parts_are_written(mine):
    x, i = randn(3000, 4), tensor([0, 2999, 7])
    expected = x.clone()
    expected[1:] = expected[:-1] * 2
    expected[i] += expected[0]
    assert_identical(mine.shifted(x, i), expected)


def changed_copy(x, i):
    h = x[i]
    h += 1
    return h


def old_values(x, i):
    old = x[i]
    x[i] = -1.0
    return old


def changed_index(x, i):
    h = x[i]
    i += -1
    return h


def changed_view(x, i):
    h = x[1:]
    h += 1
    return h


def summed_afterwards(x, i):
    x[0] = 1.0
    return x.sum(0)


def copied_before(x, i):
    old = x.clone()
    x *= 2
    return old


@pytest.mark.parametrize(
    "function", [changed_copy, old_values, changed_index, changed_view, summed_afterwards, copied_before]
)
def test_a_decorated_function_changes_and_returns_what_python_would(function):
    x, i = randn(4, 2), tensor([3, 1])
    ours, eagers = ([x.clone(), i.clone()] for _ in range(2))
    torch.testing.assert_close([gemsgen.op(function)(*ours), ours], [function(*eagers), eagers])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="an assertion on a GPU ends the process")
@pytest.mark.parametrize("backend", ["interpreter", "auto"])
@pytest.mark.parametrize("bad", [2**32, -41, 40])
@pytest.mark.parametrize("name", ["rows", "of_ones", "embedded", "added", "copied"])
def test_an_index_out_of_range_raises(mine, monkeypatch, name, bad, backend):
    monkeypatch.setenv("GEMSGEN_BACKEND", backend)
    *floats, index = FORMULAS[name].tensors()
    index.view(-1)[1] = bad
    with pytest.raises((IndexError, RuntimeError), match="out of (range|bounds)"):
        getattr(mine, name)(*floats, index)


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize(
    "text",
    [
        "(x > x.gather(1, i)[:, :1]).sum(-1)",
        "x.log_softmax(-1).gather(1, i).long()",
        "torch.where(F.cross_entropy(x, i[:, 0], reduction='none') < 3, x[:, 0], 0)",
        "x.gather(1, i).to(i.dtype)",
        "x.detach().gather(1, i).sum(1, dtype=(i + 1).dtype)",
        "out = i * 0\nout[:, :1] = x.gather(1, i)[:, :1]\nout",
        "out = i * 0\nout[torch.arange(3)] = x.gather(1, i).type_as(i)\nout",
        "x.gather(1, i).sign()",
        "x.gather(1, i).nan_to_num()",
        "x.gather(1, i).nansum(1)",
        "torch.fmax(x[:, :1], x.gather(1, i))",
        "torch.copysign(x[:, :1], x.gather(1, i))",
        "(x - x.amax(1, keepdim=True)).sign().gather(1, i)",
    ],
)
def test_a_gather_checks_its_index_if_its_nan_would_be_lost(package_of, monkeypatch, text, count):
    formula = Formula(text, x=(3, 20), i=Index((3, count), 20))
    op, (x, index) = package_of(specs({"f": formula})).ops.f, formula.tensors()
    assert_like_eager(op, formula, [x, index])
    monkeypatch.setenv("GEMSGEN_BACKEND", "interpreter")  # on a GPU the check would end the process
    index[1, 0] = 20
    with pytest.raises(IndexError, match="out of range"):
        op(x.cpu(), index.cpu())


def test_a_gather_into_an_argument_checks_its_index_only_for_integers(package_of, monkeypatch):
    monkeypatch.setenv("GEMSGEN_BACKEND", "interpreter")
    spec = """
        [f]
        signature = "o: Tensor, x: Tensor, i: Tensor"
        mutates = ["o"]
        formula = "o.copy_(x.gather(0, i))"
    """
    op, x, index = package_of(spec).ops.f, torch.ones(3), torch.tensor([0, 3])
    assert op(torch.zeros(2), x, index).isnan().tolist() == [False, True]
    with pytest.raises(IndexError, match="out of range"):
        op(torch.zeros_like(index), x, index)


def test_a_formula_can_ask_whether_a_gather_gave_nan(package_of):
    text = "picked = x.gather(0, i)\ntorch.where(picked.isnan(), 1.0, picked * 0).sum()"
    ops = package_of(specs({"f": Formula(text, x=(), i=())})).ops
    assert ops.f(randn(4), tensor([3, 4, -1])) == 2


@pytest.mark.parametrize("step", ["F.softplus({})", "F.hardshrink({})", "{}.clamp(0, 1)", "{}.var()"])
def test_a_gather_gives_its_nan_through_steps_that_keep_it(package_of, step):
    ops = package_of(specs({"f": Formula(step.format("x.gather(0, i)"), x=(), i=())})).ops
    assert ops.f(randn(4), tensor([3, 4, 0])).isnan().any()


@pytest.mark.parametrize(
    "text",
    [
        "x.float().log_softmax(1).gather(1, i).to(x.dtype)",
        "out = x[:, :1] * 0\nout[:] = x.gather(1, i)\nout",
        "total = x.sum(1, keepdim=True)\ntorch.where(total > 0, x / total, 0.25).gather(1, i)",
        "(x ** x.sum(1, keepdim=True)).gather(1, i)",
    ],
)
def test_a_gather_gives_its_nan_after_steps_on_rows_and_in_another_float(package_of, text):
    formula = Formula(text, x=(), i=())
    x, index = tensor([[1.0, 2.0, 3.0], [0.0, 0.0, 0.0]]), tensor([[1], [2]])
    op = package_of(specs({"f": formula})).ops.f
    assert_like_eager(op, formula, [x[:1], index[:1]])
    assert op(x, index + 1).isnan().tolist() == [[False], [True]]


@pytest.mark.gpu
def test_an_index_out_of_range_stops_the_gpu(package):
    program = (
        "import torch; from generated import ops; x = torch.ones(4, 8, device='cuda');"
        "print(ops.rows(x, torch.tensor([4], device='cuda')).sum().item())"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(package.folder.parent), PYTHONPATH])}
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=environment,
        cwd=package.folder.parent,
        capture_output=True,
        timeout=200,
    )
    assert done.returncode and b"an index is out of range" in done.stderr + done.stdout


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("rows", [(4, 2), ((3,), torch.float32)], "int"),
        ("rows", [(4, 2), ((4,), torch.bool)], "is a mask"),
        ("rows", [(0, 2), ((3,), torch.int64)], "has no elements"),
        ("embedded", [(4,), ((3,), torch.int64)], "must have 2 dimensions"),
        ("added", [(4, 2), (3, 3), ((3,), torch.int64)], "shape"),
        ("stencil", [(1, 1, 16)], "pad"),
        ("conv", [(2, 5, 16), (16, 2, 4)], "conv1d"),
        ("router", [(3, 1)], "cannot choose 2 of the 1"),
        ("router", [(1, 20_000)], "at most 64 of 16,384"),
    ],
)
def test_a_bad_call_names_its_cause(mine, name, shapes, message):
    pairs = (each if type(each[0]) is tuple else (each, None) for each in shapes)
    with pytest.raises((IndexError, RuntimeError, ValueError), match=message):
        getattr(mine, name)(*(torch.zeros(shape, dtype=dtype, device=DEVICE) for shape, dtype in pairs))


def test_a_tensor_of_indices_needs_its_type_in_a_spec_and_not_in_a_function(package_of):
    x, i = randn(4), tensor([3, 0])
    with pytest.raises(TypeError, match="unless the signature gives that the type Tensor"):
        package_of('[f]\nformula = "x[i]"').ops.f(x, i)
    op = gemsgen.op(lambda x, i: x[i] * 2)
    torch.testing.assert_close([op(x, i), op(x, 1)], [x[i] * 2, x[1] * 2])


def test_scatter_takes_a_tensor_or_a_number_for_one_parameter(package_of):
    ops = package_of('[f]\nsignature = "x: Tensor, i: Tensor, s"\nformula = "x.scatter(0, i, s)"').ops
    x, i = randn(4), tensor([3, 0])
    for source in (2.5, randn(3)):
        assert_identical(ops.f(x, i, source), x.scatter(0, i, source))


def test_a_scattered_sum_has_no_atomics_and_keeps_its_bits(mine):
    tensors = formulas(700)["added"].tensors(torch.bfloat16)
    assert_identical(mine.added(*tensors), mine.added(*tensors))
    for name in ("added", "rows"):
        for kernel in kernels_of(mine, name, formulas(700)[name].tensors(torch.bfloat16)):
            assert "tt.atomic" not in kernel.asm["ttir"]


def test_terms_with_one_index_are_summed_before_they_are_sorted(package_of):
    ops = package_of(specs({"f": Formula("x * w[i, None]", x=(), w=(), i=())})).ops
    x, w, i = torch.ones(512, 1024), torch.ones(9, requires_grad=True), torch.zeros(512, dtype=torch.int64)
    launches = launches_of(ops, lambda: ops.f(x, w, i).backward(x))
    assert [each.programs for each in launches if each.name.endswith("keyed")] == [1]


@pytest.mark.parametrize("name", ["rows", "stencil", "conv"])
def test_neighbours_and_rows_move_in_vectors(mine, name):
    tensors = [each.cpu() for each in formulas(4096)[name].tensors(torch.bfloat16)]
    *_, kernel = compiled(mine, lambda: getattr(mine, name)(*tensors))
    assert set(access_widths(kernel, "st")) == {16} and 16 in access_widths(kernel, "ld")


@pytest.mark.parametrize("name", FORMULAS)
def test_new_sizes_replay_a_plan(mine, name):
    plan = importlib.import_module(f"{mine.__package__}._runtime.planning.plan").Plan
    for size in range(33, 40):
        formula = formulas(size)[name]
        with patch.object(plan, "__init__", autospec=True, side_effect=plan.__init__) as plans:
            assert_like_eager(getattr(mine, name), formula, formula.tensors())
    assert not plans.called


@pytest.mark.parametrize("name", FORMULAS)
def test_one_compiled_graph_serves_new_sizes(mine, name):
    torch.compiler.reset()
    op = torch.compile(getattr(mine, name), backend="aot_eager", fullgraph=True, dynamic=True)
    for size in (21, 36, 23):
        formula = formulas(size)[name]
        with torch.compiler.set_stance("fail_on_recompile" if size == 23 else "default"):
            assert_like_eager(op, formula, formula.tensors())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FORMULAS)
def test_autocast_gives_eagers_dtypes(mine, name, dtype):
    tensors = FORMULAS[name].tensors(dtype)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, expected = getattr(mine, name)(*tensors), FORMULAS[name].eager(*tensors)
    assert got.dtype == expected.dtype and (got - expected).norm() <= 0.02 * expected.norm()
