"""Views that run backwards, and views whose sizes do not divide evenly."""

import importlib

import pytest
import torch
from conftest import DEVICE, randn
from support.ahead_of_time import access_widths, compiled, launches_of

SPREAD = "y.repeat_interleave(4, 0).repeat_interleave(4, 1)[: x.shape[0], : x.shape[1]]"
# Each formula, with the shapes of its `x` and `y`.
CASES = {
    "flipped": ("torch.flip(x * y, [0, -1]) + x.fliplr() * y.flipud()", (3, 8), (8,)),
    "pairs": ("x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) * y", (3, 8), (8,)),
    "flipped_cat": ("torch.cat([x * y, x[:, :3]], -1).flip(0, 1)", (3, 8), (3, 1)),
    "flipped_rows": ("(x * y.flip(0)).flip(-1).softmax(-1).flip(0)", (3, 8), (8,)),
    "diagonals": (
        "(x * y).diagonal(-1, 2, 0) * torch.diagonal(x, offset=1, dim2=-1)",
        (3, 2, 4),
        (4,),
    ),
    "tiled": ("x * y.tile(2) + torch.tile(y, (1, 1, 2))", (3, 8), (3, 4)),
    "sections": ("torch.cat((x * y).tensor_split(3, -1), -1) * x.tensor_split([1, -1])[2]", (3, 7), (7,)),
    "blocks": (f"x * {SPREAD}", (6, 9), (2, 3)),
    "rows_of_blocks": (f"(x * {SPREAD}).logsumexp(-1)", (6, 5), (2, 2)),  # one region is one element wide
    "short_repeat": ("(x * y.repeat(3)[1:8]).logsumexp(-1)", (2, 7), (3,)),
    "slices_of_a_repeat": ("y.repeat(2)[:2] * x + y.repeat(2)[4:]", (2,), (3,)),
    "fewer_chunks": ("torch.cat((x * y).chunk(4, -1)) * x[:1].chunk(4, -1)[-1]", (2, 6), (6,)),
}
OTHERS = {
    "rows_backwards": "x.flip(0) + y",
    "columns_backwards": "x.flip(-1) + y",
    "repeated_classes": "torch.nn.functional.one_hot(x.repeat(3)[:7], 4)",
}
FORMULAS = {name: case[0] for name, case in CASES.items()} | OTHERS


@pytest.fixture(scope="module")
def mine(package_of):
    spec = '[{}]\nsignature = "x: Tensor, y: Tensor"\nformula = "{}"\n'
    return package_of("".join(spec.format(*each) for each in FORMULAS.items())).ops


def in_eager(name):
    return lambda x, y: eval(FORMULAS[name], {"torch": torch, "x": x, "y": y})


def with_gradients(function, *tensors):
    tensors = [each.detach().requires_grad_() for each in tensors]
    result = function(*tensors)
    weights = torch.arange(result.numel(), device=result.device).view(result.shape).cos()
    return result, *torch.autograd.grad(result, tensors, weights)


def runtime(ops, module):
    return importlib.import_module(f"{ops.__package__}._runtime.{module}")


@pytest.mark.parametrize("name", CASES)
def test_kernels_and_the_fallback_match_eager(mine, monkeypatch, name):
    x, y = randn(*CASES[name][1][::-1]).transpose(0, -1), randn(*CASES[name][2])
    expected = with_gradients(in_eager(name), x, y)
    torch.testing.assert_close(with_gradients(getattr(mine, name), x, y), expected)
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    x, y = x.cpu().double(), y.cpu().double()  # another dtype, so that no plan from above serves the call
    torch.testing.assert_close(
        with_gradients(getattr(mine, name), x, y), with_gradients(in_eager(name), x, y)
    )


@pytest.mark.parametrize("name", ["flipped_cat", "blocks"])
def test_under_vmap(mine, name):
    x, y = randn(2, *CASES[name][1]), randn(*CASES[name][2])
    found = (
        with_gradients(torch.func.vmap(f, (0, None)), x, y) for f in (getattr(mine, name), in_eager(name))
    )
    torch.testing.assert_close(*found)


def test_a_flip_has_the_strides_of_eagers_copy(mine):
    x = randn(8, 6).T[::2]
    assert mine.columns_backwards(x, x[0, 0]).stride() == x.flip(-1).stride() == (1, 3)


@pytest.mark.parametrize("name", ["columns_backwards", "blocks"])
def test_in_place(mine, name):
    x, y = randn(6, 9), randn(*((2, 3) if name == "blocks" else (9,)))
    expected = in_eager(name)(x, y)
    torch.testing.assert_close(getattr(mine, f"{name}_")(x, y), expected)


def test_only_elements_that_run_forwards_from_an_aligned_address_move_in_vectors(mine):
    def load_widths(op, pitch):
        x, y = torch.empty(64, pitch)[:, :64], torch.empty(())
        (kernel,) = compiled(mine, lambda: op(x, y))
        return set(access_widths(kernel, "ld"))

    assert load_widths(mine.rows_backwards, 64) == {4, 16}
    assert load_widths(mine.rows_backwards, 65) == load_widths(mine.columns_backwards, 64) == {4}


def test_a_flip_that_reaches_back_further_than_int32_gets_int64_indices(mine):
    layout = runtime(mine, "planning.core.layout")
    assert layout.index_type([8, 3], [layout.Strided((1, -(2**30)), 1, 0)]) == "i64"


def test_ragged_blocks_take_a_launch_for_each_region_and_no_copy(mine):
    y = torch.empty(2, 3, requires_grad=True)

    def names(*shape):
        x = torch.empty(shape)
        return [each.name for each in launches_of(mine, lambda: mine.blocks(x, y).backward(x))]

    assert names(8, 12).count("blocks_linear") == 1
    assert names(6, 12).count("blocks_linear") == 2
    assert names(6, 10).count("blocks_linear") == 4
    assert not any("overlap" in name for name in names(6, 10))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed assertion would end the CUDA context")
def test_a_ragged_index_is_checked(mine):
    x = torch.tensor([3, 0, 1])
    assert torch.equal(mine.repeated_classes(x, x), in_eager("repeated_classes")(x, x))
    with pytest.raises(IndexError, match="an index of one_hot or gather is out of range"):
        mine.repeated_classes(x + 1, x)


@pytest.mark.parametrize(
    ("name", "x", "y", "dims"),
    [
        ("rows_backwards", (6, 8), (8,), [1]),
        ("columns_backwards", (6, 8), (8,), [0]),
        ("blocks", (9001, 9002), (2251, 2251), []),
    ],
)
def test_a_flipped_or_ragged_dimension_is_not_sharded(mine, name, x, y, dims):
    arguments = [torch.empty(shape, device="meta") for shape in (x, y)]
    definition = importlib.import_module(f"{mine.__package__}._kernels.{name}")._definition
    plan = runtime(mine, "planning.plan").Plan(definition, arguments)
    assert [cut.inputs["x"] for cut in runtime(mine, "dispatch.sharding").cuts(plan, arguments)] == dims
