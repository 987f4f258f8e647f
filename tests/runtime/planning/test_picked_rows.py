"""A large launch that picks whole rows, or reads the rows next to its own, takes tiles of those rows."""

import pytest
import torch
from support.ahead_of_time import access_widths
from support.formulas import Formula, Index, assert_like_eager, kernels_of, specs

# A warp has 128 elements of float32, and these widths end in a part of a tile.
FORMULAS = {
    "picked": Formula("x[i // 2]", x=(5, 516), i=Index((7,), 10, -10)),
    "embedded": Formula("F.embedding(i, x).tanh()", x=(5, 1028), i=Index((2, 3), 5)),
    "padded": Formula("F.pad(x, (0, 0, 2, -1))", x=(2, 3, 512)),
    "taps": Formula(
        "F.conv1d(x.transpose(1, 2), w, padding=3, groups=132)[..., :19].transpose(1, 2).sin()",
        x=(2, 19, 132),
        w=(132, 1, 4),
    ),
}


@pytest.fixture
def mine(package_of, monkeypatch):
    ops = package_of(specs(FORMULAS)).ops
    monkeypatch.setattr(f"{ops.__package__}._runtime.planning.pointwise.picked.LARGE", 0)
    return ops


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_is_like_eager(mine, name):
    assert_like_eager(getattr(mine, name), FORMULAS[name], FORMULAS[name].tensors())


@pytest.mark.parametrize("name", FORMULAS)
def test_the_tiles_move_in_vectors(mine, name):
    kernels = kernels_of(mine, name, FORMULAS[name].tensors(torch.float32))
    last = [each for each in kernels if each.name.endswith("_tiled")][-1]
    assert ("backward" in last.name) == (name == "taps") and "st.global.v4" in last.asm["ptx"]


def test_the_gradient_of_overlapping_slices_reads_its_aligned_slices_in_vectors(package_of):
    """Each of those slices lacks the last column, which a mask for each element would have to leave out."""
    formula = Formula("(x[1:, :-1] * x[:-1, :-1]).sum()", x=(24, 16))
    ops = package_of(specs({"f": formula})).ops
    assert_like_eager(ops.f, formula, formula.tensors())
    assert "ld.global.v4" in kernels_of(ops, "f", formula.tensors(torch.float32))[-1].asm["ptx"]


@pytest.mark.parametrize("text", ["F.rms_norm(x, (64,), w)[i]", "(x * w).softmax(-1)[i]"])
def test_rows_that_are_picked_from_a_norm_move_in_vectors_and_are_sorted_once(package_of, text):
    formula = Formula(text, x=(50, 64), w=(64,), i=Index((70,), 50))
    ops = package_of(specs({"f": formula})).ops
    assert_like_eager(ops.f, formula, formula.tensors())
    kernels = kernels_of(ops, "f", formula.tensors(torch.bfloat16))
    assert set(access_widths(kernels[1], "st")) == {16}
    assert sum(each.name.endswith("_keyed") for each in kernels) == 1


def test_the_gradient_of_a_large_padded_norm_moves_in_vectors(package_of):
    formula = Formula("F.pad(F.layer_norm(x, (64,)), (0, 0, 0, 3))", x=(4, 500, 64))
    ops = package_of(specs({"f": formula})).ops
    assert_like_eager(ops.f, formula, formula.tensors())
    kernels = kernels_of(ops, "f", formula.tensors(torch.float32))
    assert all(16 in access_widths(each, "ld") for each in kernels)
