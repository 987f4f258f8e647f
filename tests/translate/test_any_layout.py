"""Views that no strides can follow, and views of a cat. Each takes a launch more, and none raises."""

import pytest
import torch
from support.formulas import (
    Formula,
    Index,
    assert_all_forms,
    assert_halves_are_close,
    assert_like_eager,
    specs,
    with_gradients,
)

BLOCKS = "r = (y * 2).repeat_interleave(4)"
FORMULAS = {
    "reshaped_transpose": Formula("(x * w).t().reshape(2, 3).sin()", x=(2, 3), w=(3,)),
    "twice_reshaped": Formula("x.t().reshape(4, 6).t().reshape(3, 8)[1:].softmax(-1)", x=(4, 6)),
    "reshaped_cat": Formula("torch.cat([x, y.exp()], 1).t().reshape(2, -1)", x=(2, 3), y=(2, 2)),
    "cat_added_in_place": Formula(
        "h = x.sum(0); h += torch.cat([y[:1], y[1:] * 2]); h", x=(2, 3, 4), y=(3, 4)
    ),
    "reshaped_rows": Formula("x[i].t().reshape(7, 4)", x=(5, 4), i=Index((7,), 5)),
    "reshaped_pad": Formula("F.pad(x, (1, 0, 0, 1)).reshape(4, 3)", x=(2, 3)),
    "reshaped_statistic": Formula("x.sum(-1).t().reshape(2, 3) * y", x=(2, 3, 4), y=(3,)),
    "shifted_blocks": Formula(f"{BLOCKS}; r[1:] * r[:-1]", y=(12,)),
    "stepped_blocks": Formula(f"{BLOCKS}; r[::3].cumsum(0)", y=(5,)),
    "scanned_blocks": Formula(f"{BLOCKS}; r[:10].cumsum(0), r[1:].topk(5).values", y=(5,)),
    "merged_blocks": Formula("(x * y.repeat_interleave(4)[:10]).flatten()[3:]", x=(2, 10), y=(3,)),
    "diagonal_of_blocks": Formula("(x * y.repeat_interleave(2)[:5]).diagonal()", x=(5, 5), y=(3,)),
    "copied_and_direct": Formula("(x * x[:, :2].tile(3)[:, 1:]).flatten()[:1]", x=(3, 5)),
    "two_repeats": Formula("x.repeat(2) * y.repeat_interleave(2)", x=(3,), y=(3,)),
    "sliced_cat": Formula("torch.cat([x, y.sin()])[1:-1] * 2", x=(3, 2), y=(2, 2)),
    "repeated_cat": Formula("torch.stack([x, y], -1).repeat(1, 2).roll(1, 0)", x=(3,), y=(3,)),
    "gathered_cat": Formula(
        "torch.cat([x, y], 1).gather(1, torch.cat([i, i], 1))", x=(2, 3), y=(2, 2), i=Index((2, 1), 5)
    ),
    "loss_of_cats": Formula(
        "F.cross_entropy(torch.cat([x, y]), torch.cat([i, i]))", x=(3, 5), y=(1, 5), i=Index((2,), 5)
    ),
    "unlike_cats": Formula("torch.cat([x, y.exp()]) * torch.cat([y, x.sin()])", x=(3, 2), y=(1, 2)),
    "like_cats": Formula("torch.cat([x, y.exp()]) * torch.cat([y, x.sin()])", x=(3, 2), y=(3, 2)),
    "crossed_cats": Formula(
        "(torch.cat([x, y, x]) - torch.stack([y.repeat(3, 1)[:, 0], x.repeat(3, 1)[:, 1]], 1)).softmax(0)",
        x=(2, 2),
        y=(2, 2),
    ),
    "nested_cats": Formula(
        "a = torch.cat([x, y]) * torch.cat([y, x]); torch.cat([a, x]) + torch.cat([x, a]).t().t()",
        x=(3,),
        y=(1,),
    ),
    "assigned_twice": Formula("h = x * 2; h[:3] = y; h[2:] = y.sin(); h", x=(5, 2), y=(2,)),
    "read_after_assigning": Formula("h = x * 2; h[:3] = y; h[1:] += h[:-1].exp(); h, h[2]", x=(5, 2), y=(2,)),
    **{
        f"borders_{size}": Formula(
            "h = x.clone(); h[0] = y; h[-1] = h[0] + y.sin(); h[:, 0] = 0; h[:, -1] *= 3; h",
            x=(size, 3),
            y=(3,),
        )
        for size in (1, 4)
    },
    "assigned_picks": Formula("h = x[:, i] * 2; h[::2] = 0.5; h[1:-1] += 1; h", x=(4, 4), i=Index((2,), 4)),
    "broadcast_stack": Formula("torch.stack([x], 1) * y", x=(3,), y=(3, 5)),
    "broadcast_row": Formula("h = x * 2; h[0] = y; h * z", x=(1, 3), y=(3,), z=(5, 3)),
    "broadcast_column": Formula(
        "h = x * 2; h[1:, -1] = y; (h * z).softmax(1)", x=(3, 1), y=(2,), z=(2, 3, 5)
    ),
    "broadcast_and_reshaped": Formula(
        "h = x * 2; h[0, 1:] = y; (h * z).flatten()", x=(1, 3), y=(2,), z=(5, 3)
    ),
    "broadcast_to_a_cat": Formula(
        "torch.cat([x, y], 1) * torch.cat([x.expand(3, 2), z], 1)", x=(1, 2), y=(1, 3), z=(3, 3)
    ),
    "long_chain": Formula(
        "h = x * 2; " + "".join(f"h[{k + 1}:] += h[{k}:-1] * 0.5; " for k in range(9)) + "h", x=(11, 2)
    ),
    "nothing_assigned": Formula(
        "h = x * 2; h[1:2] = 0; v = y * torch.arange(y.shape[-1], device=y.device);"
        " (h * v).unflatten(1, (2, -1)) * v, v * 3",
        x=(1, 2),
        y=(1, 2),
    ),
    "also_whole": Formula("x.softmax(1).t().reshape(2, 3) + x", x=(2, 3)),
    "ends": Formula("h = x.clone(); h[0] = y; h[-1] = y * y; h.sum(0), h[1:-1] * 2", x=(4, 3), y=(3,)),
}


@pytest.fixture(scope="module")
def mine(package_of):
    return package_of(specs(FORMULAS)).ops


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_is_like_eager(mine, name):
    assert_all_forms(mine, name, FORMULAS[name])


@pytest.mark.parametrize(
    "name", ["reshaped_transpose", "reshaped_cat", "shifted_blocks", "two_repeats", "sliced_cat"]
)
def test_halves_are_rounded_once(mine, name):
    assert_halves_are_close(mine, name, FORMULAS[name])


UNEVEN = {
    "softmax": "torch.cat([x, y]).softmax(0)",
    "largest": "h = torch.cat([x, y]); h - h.amax(0)",
    "assigned": "h = z * 2; h[: x.shape[0]] = x; h - h.mean(0)",
    "saved_in_parts": "F.pad(torch.cat([z, z[:, :2]], 1).softmax(0), (0, 1))",
    "gradient": "(z - z.mean(0) + torch.cat([x, y])).relu()",
}


@pytest.mark.parametrize("name", UNEVEN)
def test_a_reduction_across_a_tiny_part_and_a_large_one(package_of, name):
    """The large part is split over programs, and so is finished after the tiny part has been planned."""
    ops = package_of(specs({"f": Formula(UNEVEN[name], x=(), y=(), z=())})).ops
    for rows in (2, 2999):
        formula = Formula(UNEVEN[name], x=(rows, 4), y=(3000 - rows, 4), z=(3000, 4))
        assert_like_eager(ops.f, formula, formula.tensors())


# In eager, the body's steps for the unused results and the absent parts have no values that would suit them.
WITH_IDLE_STEPS = {
    "unsaved_index": Formula("x[i].sin(), y.sin()", x=(3, 2), y=(3,), i=Index((4,), 3)),
    "unsaved_statistic": Formula(
        "h = x * 1.5; h[:, 1::2] *= y.sum(); h[-1:, -1:] += y.sum(); h, x.sin()", x=(3, 3, 3), y=(3,)
    ),
    "absent_parts": Formula(
        "h = x * 1.5; h[1:3] = y.sum(); h[1:, -1] *= y.sum(); y * 2, h.amax(-1, keepdim=True) + h",
        x=(3, 3, 3),
        y=(3,),
    ),
}


@pytest.mark.parametrize("name", WITH_IDLE_STEPS)
def test_the_eager_fallback_ignores_the_steps_that_no_result_needs(package_of, monkeypatch, name):
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    formula, op = WITH_IDLE_STEPS[name], getattr(package_of(specs(WITH_IDLE_STEPS)).ops, name)
    tensors = [each.cpu() for each in formula.tensors()]
    got, wanted = (with_gradients(lambda *own, f=f: f(*own)[-1], tensors, 2) for f in (op, formula.eager))
    torch.testing.assert_close(got, wanted)
