"""Pads, rolls, differences, depthwise convolutions, and slices that overlap."""

import pytest
import torch
from support.formulas import Formula, Index, assert_all_forms, assert_halves_are_close, kernels_of, specs

MODES = ("constant", "replicate", "reflect", "circular")
FORMULAS = {
    **{f"{mode}_1d": Formula(f"F.pad(x * w, (2, 3), mode='{mode}')", x=(2, 3, 5), w=(5,)) for mode in MODES},
    **{
        f"{mode}_2d": Formula(f"F.pad(x, (1, -2, -1, 2), mode='{mode}').sin()", x=(2, 2, 4, 6))
        for mode in MODES
    },
    "reflect_3d": Formula("F.pad(x, (1, 1, 1, 0, 0, 2), mode='reflect')", x=(2, 3, 3, 4)),
    "filled": Formula("F.pad((x * x).log() * s, (1, 1, 0, 2), value=-3.5).softmax(-1)", x=(3, 4), s=()),
    "padded_casts": Formula(
        "F.pad(x.double(), (1, 2)) * F.pad(w.expand(3, 4).double(), (2, 1))", x=(3, 4), w=(1,)
    ),
    "rows_of_a_pad_of_nothing": Formula(
        "F.pad(x[:, 1:].sin(), (1, 0))[:, i] * x", x=(3, 1), i=Index((2,), 1)
    ),
    "conv_of_a_pad_of_nothing": Formula("F.conv1d(F.pad(x, (3, 0)), w, groups=3)", x=(2, 3, 0), w=(3, 1, 3)),
    "pad_of_a_roll_of_nothing": Formula("F.pad(x[:, :0].roll(1, 1), (2, 0)) + x", x=(3, 2)),
    "cropped": Formula("F.pad(x, (-1, 0)), F.pad(x, (0, 0))", x=(3, 4)),
    "shifted": Formula("x + (F.pad(x, (0, 0, 1, -1)) - x) * w", x=(2, 7, 8), w=(8,)),
    "padded_twice": Formula("F.pad(F.pad(x, (1, 2), mode='reflect') + 1, (2, 0))", x=(2, 5)),
    "padded_rows": Formula("F.pad(x[i - 3], (0, 0, 1, 1))", x=(3, 4), i=Index((5,), 6, 3)),
    "padded_groups": Formula("F.pad(x, (0, 3)).unflatten(-1, (-1, 4)).amax(-1)", x=(2, 9)),
    "stencil": Formula(
        "p = F.pad(u, (1, 1, 1, 1), mode='replicate'); "
        "p[..., 2:, 1:-1] * p[..., :-2, 1:-1] + p[..., 1:-1, 2:] - 4 * u",
        u=(2, 2, 6, 7),
    ),
    "variation": Formula(
        "a = x[..., 1:, :-1] - x[..., :-1, :-1]; b = x[..., :-1, 1:] - x[..., :-1, :-1]; "
        "(a * a + b * b + 1).sqrt().mean()",
        x=(2, 6, 7),
    ),
    "strided_slices": Formula("x[:, 0:-2:2] * x[:, 1:-1:2] * x[:, 2::2]", x=(3, 8)),
    "mirrored": Formula("x[1:].flip(0) * x[:-1] + x[2]", x=(5, 4)),
    "slices_of_a_norm": Formula("h = x.softmax(-1) * w; h[:, 1:] * h[:, :-1]", x=(3, 6), w=(6,)),
    "differences": Formula(
        "(x * w).diff(dim=0), x.diff(2), torch.diff(x, prepend=w[None, :1].expand(4, 1))", x=(4, 5), w=(5,)
    ),
    "rolled": Formula("x.roll(1, 0) * torch.roll(x, (-1, 7, 1), (1, 0, 1))", x=(3, 4)),
    "rolled_flat": Formula("x.roll(5) * x", x=(3, 4)),
    "windows": Formula(
        "x.roll((-1, -2), (1, 2)).view(2, 2, 3, 2, 3, 4).transpose(2, 3).contiguous()", x=(2, 6, 6, 4)
    ),
    "rolled_norm": Formula(
        "h = y + x.roll((1, 2), (0, 1)).flatten(0, 1); F.layer_norm(h, (8,))", x=(3, 4, 8), y=(12, 8)
    ),
    "causal": Formula(
        "h = F.conv1d(x.transpose(1, 2), w, b, padding=w.shape[-1] - 1, groups=x.shape[-1]); "
        "F.silu(h[..., : x.shape[1]]).transpose(1, 2)",
        x=(2, 9, 6),
        w=(6, 1, 4),
        b=(6,),
    ),
    "padded_conv": Formula(
        "F.conv1d(F.pad(x * m, (2, 0)), w, groups=3).tanh()", x=(2, 3, 8), m=(2, 1, 8), w=(3, 1, 3)
    ),
    "strided_conv": Formula("F.conv1d(x, w, b, 2, 3, 2, 2)", x=(2, 11), w=(4, 1, 3), b=(4,)),
    "long_conv": Formula("F.conv1d(x, w, padding='same', groups=2)", x=(1, 2, 14), w=(2, 1, 11)),
}


@pytest.fixture(scope="module")
def mine(package_of):
    return package_of(specs(FORMULAS)).ops


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_is_like_eager(mine, name):
    assert_all_forms(mine, name, FORMULAS[name])


@pytest.mark.parametrize("name", ["stencil", "variation", "causal", "reflect_2d"])
def test_halves_are_summed_in_float32(mine, name):
    assert_halves_are_close(mine, name, FORMULAS[name])


@pytest.mark.share(4, always=["causal"])
@pytest.mark.parametrize("name", FORMULAS)
def test_formula_compiles(mine, name):
    assert kernels_of(mine, name, FORMULAS[name].tensors(torch.bfloat16))
