"""Loads and stores by index."""

import pytest
import torch
from support.formulas import Formula, Index, assert_all_forms, assert_halves_are_close, kernels_of, specs

ROWS = Index((7,), 5)
FORMULAS = {
    "rows": Formula("x[i]", x=(5, 8), i=Index((2, 4), 5, -5)),
    "computed": Formula("(x * w).exp()[i // 3 - 1] * 2", x=(5, 8), w=(8,), i=Index((9,), 15)),
    "last": Formula("x[..., i] + w", x=(3, 2, 5), w=(7,), i=ROWS),
    "one_column_of_indices": Formula("x[i]", x=(5, 8), i=Index((3, 1), 5)),
    "one_batch": Formula("x.unsqueeze(0).mT[..., i, :]", x=(3, 5), i=ROWS),
    "pairs": Formula("x[i, j]", x=(5, 6, 4), i=Index((3, 1), 5), j=Index((4,), 6)),
    "apart": Formula("x[i, 1:, None, j]", x=(5, 3, 6), i=Index((4,), 5), j=Index((4,), 6)),
    "with_ints": Formula("x[:, 1, i, :, j]", x=(2, 3, 5, 2, 4), i=ROWS, j=Index((), 4)),
    "one_for_each_row": Formula("x[torch.arange(len(i), device=x.device), i]", x=(6, 40), i=Index((6,), 40)),
    "twice": Formula("x[i][j] + x[j]", x=(5, 4), i=ROWS, j=Index((3,), 5)),
    "indirect": Formula("x[i[j]]", x=(5, 4), i=ROWS, j=Index((3, 2), 7)),
    "and_whole": Formula("x[i] * x.sum(0) + x[:1]", x=(5, 4), i=ROWS),
    "of_statistics": Formula("x.softmax(-1)[i], x.mean(-1)[i]", x=(5, 4), i=ROWS),
    "of_a_norm": Formula("F.rms_norm(x, x.shape[-1:], w)[i].sin()", x=(5, 4), w=(4,), i=ROWS),
    "of_sums": Formula("x.cumsum(0)[i] * x.index_add(0, i, x[i]).sum(-1, True)[i]", x=(5, 4), i=ROWS),
    "of_an_unread_statistic": Formula("(x.sum(-1) ** 0)[i] + x[0, 0]", x=(5, 4), i=ROWS),
    "by_a_statistic": Formula("w[x.argmax(-1) - 4] * x.sum(-1, keepdim=True)", x=(5, 4), w=(4, 4)),
    "of_a_cat": Formula("torch.cat([x, y * 2])[i + 1]", x=(2, 4), y=(4, 4), i=ROWS),
    "of_a_repeat": Formula("x.flip(0).repeat(3, 1)[1:6][i]", x=(2, 4), i=ROWS),
    "selected": Formula("x.index_select(1, i).transpose(0, 1).flatten(1)", x=(3, 5, 2), i=ROWS),
    "taken": Formula("torch.take(x.t(), i) + x.contiguous().take_along_dim(i)", x=(2, 3), i=ROWS),
    "along": Formula("torch.take_along_dim(x, i, 1)", x=(3, 5, 4), i=Index((1, 6, 4), 5)),
    "few_gathered": Formula("(x * w).gather(1, i)", x=(3, 5), w=(5,), i=Index((2, 2), 5)),
    "many_gathered": Formula("x.log_softmax(-1).gather(-1, i)", x=(3, 5), i=Index((3, 12), 5)),
    "embedded": Formula("F.embedding(i, w, padding_idx=-2)", w=(5, 8), i=Index((3, 4), 5)),
    "embedded_norm": Formula(
        "h = F.embedding(i, w) + p[: i.shape[1]] + k[j]; F.layer_norm(h, h.shape[-1:])",
        w=(11, 12),
        p=(8, 12),
        k=(2, 12),
        i=Index((2, 5), 11),
        j=Index((2, 5), 2),
    ),
    "combined": Formula(
        "(y[i].view(g.shape[0], g.shape[1], -1) * g.unsqueeze(-1)).sum(1)",
        y=(20, 8),
        g=(5, 4),
        i=Index((20,), 20),
    ),
    "few_summed": Formula("w[i.expand(7)].sum() / x.sum()", w=(5,), i=Index((), 5), x=(1,)),
    "scaled_rows": Formula("(x * w[j, None])[i]", x=(5, 40), w=(3,), i=ROWS, j=Index((5,), 3)),
    "shared_rows": Formula("(x * w[i]).softmax(-1)", x=(3, 7, 4), w=(5, 4), i=ROWS),
    "crowded": Formula("x[i] * w", x=(3, 4), w=(300, 1), i=Index((300,), 3)),
    "messages": Formula(
        "torch.zeros_like(x).index_add(0, j, x[i] * w.unsqueeze(-1))", x=(5, 6), w=(7,), i=ROWS, j=ROWS
    ),
    "added": Formula("x.index_add(1, i, y.sin(), alpha=0.5).tanh()", x=(2, 5), y=(2, 7), i=ROWS),
    "scatter_added": Formula("x.scatter_add(0, i, y)", x=(5, 4), y=(6, 3), i=Index((6, 3), 5)),
    "segment_mean": Formula(
        "z = x.new_zeros(5); z.scatter_add(0, i, x) / z.scatter_add(0, i, torch.ones_like(x)).clamp(min=1)",
        x=(7,),
        i=ROWS,
    ),
    "accumulated": Formula(
        "x.index_put((i, j), y, accumulate=True)", x=(5, 3, 2), y=(2,), i=ROWS, j=Index((7,), 3)
    ),
    "copied": Formula(
        "x.exp().index_copy(1, i, y * 2).sin()", x=(2, 5, 4), y=(2, 3, 4), i=Index((3,), 5, is_distinct=True)
    ),
    "assigned": Formula(
        "h = x.clone(); h[:, i] = y; h", x=(2, 5, 4), y=(3, 1), i=Index((3,), 5, is_distinct=True)
    ),
    "incremented": Formula("h = x * 2; h[i] += 1; h", x=(5, 4), i=ROWS),
    "scattered": Formula(
        "x.scatter(1, i, y), x.scatter(1, i, 2.5)", x=(2, 9), y=(2, 3), i=Index((2, 3), 9, is_distinct=True)
    ),
    "filled": Formula("x.index_fill(0, i, -1.0)", x=(5, 4), i=Index((2,), 5)),
    "filled_twice": Formula("x.index_fill(0, i, v * 2)", x=(5, 4), v=(), i=ROWS),
    "no_indices": Formula("x[i], x.index_add(0, i, x[:0])", x=(5, 4), i=Index((0,), 5)),
    "integers": Formula("i[j] + i.gather(0, j), i.index_add(0, j, j)", i=ROWS, j=Index((9,), 7)),
}


@pytest.fixture(scope="module")
def mine(package_of):
    return package_of(specs(FORMULAS)).ops


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_is_like_eager(mine, name):
    assert_all_forms(mine, name, FORMULAS[name])


@pytest.mark.parametrize(
    "name", ["rows", "embedded_norm", "combined", "crowded", "messages", "scatter_added"]
)
def test_halves_are_summed_in_float32(mine, name):
    assert_halves_are_close(mine, name, FORMULAS[name])


@pytest.mark.share(4, always=["embedded_norm"])
@pytest.mark.parametrize("name", FORMULAS)
def test_formula_compiles(mine, name):
    assert kernels_of(mine, name, FORMULAS[name].tensors(torch.bfloat16))


@pytest.mark.parametrize("text", ["(x ** 0)[i]", "(x.cumsum(0) if flag else torch.ones_like(x))[i]"])
def test_an_index_is_checked_where_no_tensor_is_read(package_of, monkeypatch, text):
    monkeypatch.setenv("GEMSGEN_BACKEND", "interpreter")  # on a GPU the check would end the process
    ops = package_of(f'[f]\nsignature = "x: Tensor, i: Tensor, flag: bool"\nformula = "{text}"').ops
    with pytest.raises(IndexError):
        ops.f(torch.ones(5, 4, device="cpu"), torch.tensor([1, 40], device="cpu"), False)


def test_rows_of_float8_are_picked_and_written(package_of):
    formula = Formula("x[i], x.index_copy(0, i, x[:3])", x=(5, 16), i=Index((3,), 5, is_distinct=True))
    x, index = formula.tensors(torch.float8_e4m3fn)
    got = package_of(specs({"f": formula})).ops.f(x, index)
    assert [each.dtype for each in got] == [x.dtype] * 2
    torch.testing.assert_close([each.float() for each in got], list(formula.eager(x.float(), index)))
