"""The schedules for rows: their results at each boundary, their launches, and what they compile and save."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from support.ahead_of_time import access_widths, compile_what_is_interpreted, compiled, launches_of
from torch.testing import assert_close

SPECS = '''
[norm]
signature = "x: Tensor, w: Tensor, dim: int = -1"
formula = """
centered = x - x.mean(dim, keepdim=True)
centered * torch.rsqrt(centered.pow(2).mean(dim, keepdim=True) + 0.1) * w
"""

[soft]
signature = "x: Tensor, w: Tensor, dim: int = -1"
formula = "(x * w).softmax(dim)"

[loss]
signature = "logits: Tensor, target: Tensor"
formula = "F.cross_entropy(logits.float(), target)"

[rope]
signature = "x: Tensor, w: Tensor"
formula = """
a, b = (w * x * (x * x).mean(-1, keepdim=True).rsqrt()).chunk(2, -1)
torch.cat((a - b, a + b), -1)
"""

[add_norm]
signature = "x: Tensor, residual: Tensor, w: Tensor"
formula = """
stream = x + residual
F.rms_norm(stream, w.shape, w, 1e-6), stream
"""

[tokens]
signature = "first: Tensor, x: Tensor, w: Tensor"
formula = """
joined = torch.cat([first, x], 1)
F.layer_norm(joined, w.shape, w), joined.softmax(-1)
"""

[picked]
signature = "x: Tensor, index: Tensor"
formula = "x.gather(-1, index), F.one_hot(index, x.shape[-1])"
'''


def norm(x, w, dim=-1):
    centered = x - x.mean(dim, keepdim=True)
    return centered * torch.rsqrt(centered.pow(2).mean(dim, keepdim=True) + 0.1) * w


def soft(x, w, dim=-1):
    return (x * w).softmax(dim)


@pytest.fixture(scope="module")
def own(package_of):
    return package_of(SPECS).ops


def step(function, *arguments):
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    seeds = [torch.arange(r.numel(), device=r.device).view(r.shape).cos().to(r.dtype) for r in results]
    return *results, *torch.autograd.grad(results, leaves, seeds)


def unfilled(*shape, dtype=torch.bfloat16):
    """A CPU tensor whose memory is never touched, so that it can have a model's size."""
    return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def training(op, *arguments):
    def run():
        results = op(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
        torch.autograd.grad(results, leaves, [torch.empty_like(each) for each in results])

    return run


def schedules(own, run):
    return [launch.name.rpartition("_")[2] for launch in launches_of(own, run)]


@pytest.mark.share(9)
@pytest.mark.parametrize(
    ("shape", "weight", "dim"),
    [
        ((70, 1), (1,), -1),
        ((70, 33), (33,), -1),  # many rows to a tile
        ((37, 256), (256,), -1),
        ((70, 90), (90,), -1),  # three tiles side by side
        ((5, 2300), (2300,), -1),  # five
        ((3, 96, 50), (96, 1), 1),  # three, across memory
        ((19, 257), (257,), -1),  # one row to a tile, and several tiles to a program
        ((3, 8200), (8200,), -1),  # too wide for totals
        ((2, 16392), (16392,), -1),  # streamed
        pytest.param((2, 16387), (1,), -1, marks=pytest.mark.exhaustive),  # the same with an edge
        ((2, 40_000), (2, 1), -1),  # split over programs
        ((9000,), (9000,), 0),  # one row
        ((3, 13, 50), (13, 1), 1),  # across memory
        ((600, 40), (600, 1), 0),  # the same, streamed
        ((2100, 6), (6,), 0),  # the same, split
        ((3, 40, 20), (3, 1, 20), -1),  # a weight for each batch of rows
        ((40, 3, 20), (3, 20), -1),  # a weight that is not summed over the fastest rows
        ((5, 20), (4, 1, 20), -1),  # a weight that broadcasts the rows
    ],
)
@pytest.mark.parametrize("name", ["norm", "soft"])
def test_each_schedule_agrees_with_eager(own, name, shape, weight, dim):
    x, w = randn(*shape).requires_grad_(), randn(*weight).requires_grad_()
    wanted = step(globals()[name], x.double(), w.double(), dim)
    got = step(getattr(own, name), x, w, dim)
    assert_close(
        got, wanted, rtol=1e-4, atol=1e-4 * max(each.abs().max().item() for each in wanted), check_dtype=False
    )
    assert_close(step(getattr(own, name), x, w, dim), got, rtol=0, atol=0)


def test_what_the_interpreter_takes_compiles(own):
    with compile_what_is_interpreted(own.__package__), pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMSGEN_BACKEND", "interpreter")
        for shape, dim in (((2, 16387), -1), ((600, 5), 0), ((5,), 0)):
            x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
            assert_close(step(own.soft, x, x.detach() * 2, dim), step(soft, x, x.detach() * 2, dim))
        table, index = torch.arange(12).view(3, 4), torch.tensor([[1], [0], [3]])
        assert_close(own.picked(table, index), (table.gather(-1, index), F.one_hot(index, 4)))


def test_a_training_step_reads_its_rows_in_one_launch_each_way(own):
    """The further launches are small: they add up partial sums, or the losses of the rows."""
    x, w = unfilled(4096, 1152), unfilled(1152)
    for op, arguments in (
        (own.norm, (x, w)),
        (own.rope, (x, w)),
        (own.add_norm, (x, unfilled(4096, 1152), w)),
    ):
        names = [launch.name for launch in launches_of(own, training(op, *arguments))]
        assert ["partials" in name for name in names] == [False, False, True]
    assert schedules(own, training(own.norm, unfilled(64, 96, 3136), unfilled(96, 1), 1)) == ["rows"] * 3


@pytest.mark.parametrize(("rows", "width"), [(1, 300), (5, 300), (5, 20)])
def test_each_part_of_a_cat_of_rows_is_one_launch(own, rows, width):
    def eager(first, x, w):
        joined = torch.cat([first, x], 1)
        return F.layer_norm(joined, w.shape, w), joined.softmax(-1)

    shapes = (2, 1, width), (2, rows, width), (width,)
    arguments = [randn(*shape).requires_grad_() for shape in shapes]
    assert_close(step(own.tokens, *arguments), step(eager, *arguments))
    launches = schedules(own, lambda: own.tokens(*(unfilled(*shape) for shape in shapes)))
    assert launches == ["rows"] * (1 if rows == 1 else 2)


@pytest.mark.parametrize("dim", [0, 1])
def test_the_largest_element_of_a_cat_and_its_index(package_of, dim):
    own = package_of(f'[f]\nformula = "torch.cat([a, b, a * b]).max({dim})"').ops
    a, b = (randn(3, 5).round().requires_grad_() for _ in "ab")
    got, wanted = own.f(a, b), torch.cat([a, b, a * b]).max(dim)
    assert_close(got, tuple(wanted))
    assert_close(*(torch.autograd.grad(each[0].sin().sum(), (a, b)) for each in (got, wanted)))


def test_cross_entropy_makes_one_pass_over_the_logits_each_way(own):
    run = training(own.loss, unfilled(512, 50_000), unfilled(512, dtype=torch.int64))
    forward, _, backward = launches_of(own, run)
    for launch in (forward, backward):
        spaces, passes = launch.arguments[:2]
        assert [spaces[each.SPACE].columns.value for each in passes].count(50_000) == 1


def test_few_long_rows_are_split_over_programs(own):
    launches = launches_of(own, lambda: own.soft(unfilled(2, 2**22).detach(), unfilled(1).detach()))
    assert all(launch.programs > 128 for launch in launches if "partials" not in launch.name)


def test_rows_stay_in_registers_and_move_as_vectors(own):
    (kernel,) = compiled(own, lambda: own.soft(*(unfilled(64, 4096).detach() for _ in range(2))))
    vectors = 4096 // 8 // (32 * kernel.metadata.num_warps)
    assert kernel.asm["ttgir"].count("tt.reduce") >= 2
    assert access_widths(kernel, "st") == [16] * vectors
    assert access_widths(kernel, "ld") == [16] * 2 * vectors


@pytest.mark.parametrize("width", [96, 768, 1152, 5120])
def test_a_norms_tiles_are_close_to_its_width(own, width):
    for launch in launches_of(own, training(own.norm, unfilled(512, width), unfilled(width)))[:2]:
        (space,) = launch.arguments[0]
        assert width <= space.TILES * space.COLUMNS <= 1.12 * width


@pytest.mark.parametrize(
    ("width", "start", "pitch"), [(16387, 0, 16387), (16392, 3, 16397), (16390, 1, 16392)]
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.exhaustive)])
def test_streamed_rows_that_are_not_whole_vectors(own, width, start, pitch, dtype):
    """Each row's largest element is at its edge, so that a row without its edge would be far off."""
    x = randn(4 * pitch + start, dtype=dtype).as_strided((4, width), (pitch, 1), start)
    x[:2, 0], x[2:, -1] = 9, 9
    x, target = x.requires_grad_(), torch.tensor([0, width - 1, 1, width - 2], device=DEVICE)
    assert_close(step(own.loss, x, target), step(lambda x, t: F.cross_entropy(x.float(), t), x, target))


def test_streamed_rows_of_an_odd_width_move_as_vectors(own):
    run = training(own.loss, unfilled(512, 50_257), unfilled(512, dtype=torch.int64))
    forward, _, backward = compiled(own, run)
    assert 16 in access_widths(forward, "ld") and access_widths(forward, "ld").count(2) <= 2
    assert sorted(access_widths(backward, "st")) == [2, 2, 16, 16]


def test_only_a_width_past_a_tile_compiles_again(own):
    def kernels(rows, width):
        runs = (
            training(own.norm, unfilled(rows, width), unfilled(width)),
            training(own.loss, unfilled(rows, width), unfilled(rows, dtype=torch.int64)),
        )
        return [(launch.arguments, launch.warps) for run in runs for launch in launches_of(own, run)]

    usual = kernels(64, 1024)
    assert all(kernels(rows, width) == usual for rows, width in ((7, 1024), (1001, 776), (16_000, 1000)))
    assert kernels(64, 520)[3:] == usual[3:]  # only rows with weights get a tile closer to their width
    assert kernels(64, 1032) != usual


def test_a_single_short_row_is_tiled_by_its_width(own):
    def launch(width):
        (only,) = launches_of(own, lambda: own.soft(unfilled(width).detach(), unfilled(1).detach()))
        return only

    for width, columns, warps in ((33, 64, 1), (64, 64, 1), (65, 128, 1), (2048, 2048, 16), (9000, 2048, 16)):
        assert max(space.COLUMNS for space in launch(width).arguments[0]) == columns
        assert launch(width).warps == warps
    assert launch(33).arguments == launch(64).arguments
    assert launch(2049).arguments == launch(9000).arguments


def test_indices_are_int64_past_2_to_the_31(own):
    x = unfilled(1, 4096).detach().expand(2**19 + 1, 4096)
    with pytest.MonkeyPatch.context() as patch:
        executable = importlib.import_module(f"{own.__package__}._runtime.planning.executable")
        patch.setattr(executable, "_empty_on_cpu", lambda shape, strides, dtype: torch.empty(8, dtype=dtype))
        (kernel,) = compiled(own, lambda: own.soft(x, unfilled(1).detach()))
    assert "tensor<1x4096xi64" in kernel.asm["ttgir"]


@pytest.mark.gpu
def test_rows_past_2_to_the_31_elements(own):
    x = torch.zeros(2**19 + 2, 4096, dtype=torch.bfloat16, device=DEVICE)
    x[-2:], w = randn(2, 4096), randn(4096, dtype=torch.bfloat16)
    assert_close(own.norm(x, w)[-2:], norm(x[-2:].float(), w.float()).bfloat16())
    assert_close(own.norm(x.view(-1), w[:1], 0)[-4096:], (x[-1].float() / 0.1**0.5 * w[:1]).bfloat16())


def saved_by(op, *arguments):
    tensors = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: tensors.append(each) or each, lambda each: each
    ):
        results = op(*arguments)
    return results, tensors


def test_a_call_saves_statistics_but_nothing_large(own):
    logits, target = randn(3, 1000).requires_grad_(), torch.tensor([5, 0, 999], device=DEVICE)
    others = [
        each for each in saved_by(own.loss, logits, target)[1] if each is not logits and each is not target
    ]
    assert [each.numel() for each in others].count(3) == 2  # a row's maximum and its sum
    assert max(each.numel() for each in others) == 3


def test_a_residual_sum_is_saved_in_the_place_of_its_addends(own):
    x, residual, w = (randn(*shape).requires_grad_() for shape in ((4, 300), (4, 300), (300,)))
    (normed, stream), saved = saved_by(own.add_norm, x, residual, w)
    assert [each.data_ptr() for each in saved if each.numel() == x.numel()] == [stream.data_ptr()]
    grad_x, grad_residual = torch.autograd.grad(normed.sin().sum(), (x, residual))
    assert grad_x is grad_residual
    assert_close(grad_x, torch.autograd.grad(F.rms_norm(x + residual, (300,), w, 1e-6).sin().sum(), x)[0])


def test_saved_statistics_under_compile_export_and_second_derivatives(own):
    x, w = (
        randn(3, 300, dtype=torch.float64).requires_grad_(),
        randn(300, dtype=torch.float64).requires_grad_(),
    )
    traced = torch.compile(own.norm, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 2):
        some = x[:rows].detach().requires_grad_()
        assert_close(step(traced, some, w), step(norm, some, w))

    def curvature(function):
        (slope,) = torch.autograd.grad(function(x, w).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, w))

    assert_close(curvature(own.norm), curvature(norm))
    assert_close(*(torch.func.jvp(f, (x, w), (x.cos(), w.cos())) for f in (own.norm, norm)))

    class Model(torch.nn.Module):
        def forward(self, x):
            return own.norm(x, w)

    targets = [
        node.target for node in torch.export.export(Model(), (x,)).graph.nodes if node.op == "call_function"
    ]
    assert targets == [own.norm.library_op]
