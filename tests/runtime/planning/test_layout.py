"""Promotion, result strides and the layout planner, on random layouts against torch."""

import random
from functools import partial

import pytest
import torch
from conftest import assert_identical, randn
from hypothesis import given, settings, strategies as st
from support.ahead_of_time import launches_of
from support.formulas import Formula, assert_like_eager, specs
from support.layouts import filled, shapes, views

from gemsgen.runtime.planning.call import Call
from gemsgen.runtime.planning.core import layout
from gemsgen.runtime.planning.pointwise import layout as pointwise_layout
from gemsgen.runtime.shapes import meta
from gemsgen.validate.samples import DTYPES, View


@settings(max_examples=1500)
@given(st.data(), shapes(st.sampled_from([0, 1, 1, 2, 2, 3, 4])))
def test_result_dtype_shape_and_strides_are_torchs(data, shape):
    dtypes = st.sampled_from([*DTYPES, torch.complex64, torch.complex128])
    a, b = (filled(data.draw(views(shape)), data.draw(dtypes), "cpu")[0] for _ in range(2))
    b = data.draw(st.sampled_from([b, b, b, True, 2, 2.5, 1j]))
    got = meta.promote(meta.describe(a, "a"), meta.describe(b, "b") if torch.is_tensor(b) else b)
    assert got.dtype == torch.result_type(a, b)
    # With mixed dtypes the CPU makes copies first, which CUDA does not.
    a, b = (torch.empty_strided(x.shape, x.stride()) if torch.is_tensor(x) else 2.5 for x in (a, b))
    expected = torch.mul(a, b)
    assert (got.shape, got.strides) == (expected.shape, expected.stride())


@settings(max_examples=250)
@given(st.data(), shapes(), st.sampled_from([torch.bfloat16, torch.float32, torch.int8]))
def test_each_element_is_written_and_nothing_else(ops, data, shape, dtype):
    a, b = (filled(data.draw(views(shape)), dtype)[0] for _ in range(2))
    expected = a - b
    assert_identical(ops.sub(a, b), expected)
    view = data.draw(views(expected.shape, writable=True))
    out, storage = filled(view, dtype)
    wanted = storage.clone()
    wanted.as_strided(view.shape, view.strides, view.offset).copy_(expected + (out - expected) + b)
    ops.add_(out, b)  # in place, so that an element which is visited twice shows
    assert_identical(storage, wanted)


@pytest.mark.parametrize("strides", [(1, 40), (33, 1), (0, 1), (70, 2)])
def test_64_bit_indices_give_the_same(package_of, monkeypatch, strides):
    ops = package_of('[f]\nformula = "a - b"').ops
    a, b = (
        filled(View((40, 33), (33, 1)), torch.int16)[0],
        filled(View((40, 33), strides), torch.int16)[0],
    )
    monkeypatch.setattr(f"{ops.__package__}._runtime.planning.core.layout.INT32_LIMIT", 0)
    assert_identical(ops.f(a, b), a - b)
    (launch,) = launches_of(ops, lambda: ops.f(a.cpu().as_strided(a.shape, (33, 1)), b.cpu()))
    assert launch.arguments[-1][0].type == "i64"


@pytest.mark.parametrize(
    ("shape", "strides", "index"),
    [((2**30,), (1,), "i32"), ((2**31 - 8,), (1,), "i64"), ((3, 5), (2**30, 1), "i64")],
)
def test_indices_widen_with_the_count_or_the_reach(shape, strides, index):
    chosen = pointwise_layout.chosen(shape, [layout.Strided(strides, 2, 0)], Call(None, {}, []))
    assert chosen.grid.count.type == index


@given(st.integers(2, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplication(size, number):
    _, multiplier, shift = (field.value for field in layout.divisor(size, "i32"))
    assert multiplier < 2**32
    for n in (number, 2**31 - 1, max(0, number // size * size - 1)):
        assert n * multiplier >> 32 >> shift == n // size


@pytest.mark.parametrize(
    "operands",
    [
        lambda m, n: ((m, n), (m, n), False),
        lambda m, n: ((m, n), (n,), False),
        lambda m, n: ((m, n), (m, 1), False),
        lambda m, n: ((m, n), (n, m), True),
    ],
    ids=["contiguous", "row", "column", "transpose"],
)
def test_new_shapes_need_few_variants(ops, operands):
    generator, variants = random.Random(1), set()
    for _ in range(200):
        first, second, flip = operands(*(round(2 ** generator.uniform(0, 11)) for _ in range(2)))
        a, b = (torch.empty(shape, dtype=torch.bfloat16) for shape in (first, second))
        (launch,) = launches_of(ops, lambda a=a, b=b.T if flip else b: ops.add(a, b))
        variants.add((launch.name, launch.arguments, launch.warps))
    assert len(variants) <= 6


def test_new_scalars_need_no_variant(ops):
    x = torch.ones(64)
    launches = launches_of(ops, lambda: [ops.add(x, x, alpha=alpha) for alpha in (1, 0, 16, -2.5, 1e30)])
    assert len({launch.arguments for launch in launches}) == 1


@pytest.mark.parametrize("columns", [2500, 4097, 8192])
def test_rows_of_a_tensor_of_middle_size_are_summed_in_one_launch(ops, columns):
    def gradient(x):
        scale = torch.ones(len(x), 1, device=x.device, requires_grad=True)
        return torch.autograd.grad(ops.mul(x, scale), scale, x)[0]

    launches = launches_of(ops, lambda: gradient(torch.empty(500, columns)))
    assert [launch.programs for launch in launches[1:]] == [500]
    x = randn(3, columns).round()
    assert_identical(gradient(x), x.square().sum(1, keepdim=True))


def test_a_small_heavy_formula_has_a_thread_for_each_element(package_of):
    ops = package_of('[f]\nformula = "x.exp().tanh() / (x.sigmoid().log() + x.erf())"').ops
    small, large = launches_of(ops, lambda: [ops.f(torch.empty(count)) for count in (2**15, 2**20)])
    assert [each.programs * each.warps * layout.WARP for each in (small, large)] == [2**15, 2**18]


def test_steps_on_statistics_do_not_make_a_formula_heavy(package_of):
    ops = package_of(
        '[plain]\nformula = "x.sum()"\n[light]\nformula = "x.sum().log().tanh().sqrt()"\n'
        '[heavy]\nformula = "x.log().tanh().sqrt().sum()"'
    ).ops
    x = torch.empty(2**25)
    plain, light, heavy = (
        launches_of(ops, partial(f, x))[0].warps for f in (ops.plain, ops.light, ops.heavy)
    )
    assert plain == light != heavy


@pytest.mark.parametrize("transposed", range(3))
def test_a_norm_follows_the_order_of_most_of_its_bytes(package_of, transposed):
    ops = package_of('[f]\nformula = "h = a + b + c\\nh / h.norm(dim=-1, keepdim=True)"').ops
    tensors = [torch.empty(1024, 1024, device="cpu") for _ in range(3)]
    tensors[transposed] = tensors[transposed].t()
    spaces, *_ = launches_of(ops, lambda: ops.f(*tensors))[0].arguments
    assert (spaces[0].ROWS, spaces[0].COLUMN_UNIT) == (1, 4)


def test_an_index_that_is_picked_itself_does_not_turn_a_norm_across_its_rows(package_of):
    formula = "F.layer_norm(F.embedding(i[j], x), x.shape[1:])"
    ops = package_of(f'[f]\nsignature = "x: Tensor, i: Tensor, j: Tensor"\nformula = "{formula}"').ops
    x, index = torch.empty(9, 1024, device="cpu"), torch.zeros(4096, dtype=torch.int64, device="cpu")
    spaces, *_ = launches_of(ops, lambda: ops.f(x, index, index))[0].arguments
    assert spaces[0].ROWS == 1


def test_sums_of_one_term_each_are_transposed_in_tiles(package_of):
    formula = Formula("(x * y.t()[..., None]).sum(-1)", x=(320, 256, 1), y=(256, 320))
    ops = package_of(specs({"f": formula})).ops
    launches = launches_of(ops, lambda: ops.f(*(each.cpu() for each in formula.tensors())))
    assert launches[0].name == "f_tiled"
    assert_like_eager(ops.f, formula, formula.tensors())
