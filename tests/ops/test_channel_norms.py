"""`batch_norm` and `instance_norm`, alone and in formulas, against torch's functions."""

import tomllib
from functools import partial
from math import inf

import pytest
import tomlkit
import torch
import torch.nn.functional as F
from conftest import DEVICE, ROOT, randn
from support.ahead_of_time import access_widths, compiled, launches_of
from support.formulas import Formula, assert_like_eager, specs
from torch.testing import assert_close

NAMES = ["batch_norm", "instance_norm"]
FUSED = '''
[add_relu]
signature = "x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor"
formula = """
h = F.batch_norm(x.permute(0, 3, 1, 2), None, None, weight, bias, training=True)
F.relu(h + skip.permute(0, 3, 1, 2))
"""
shapes = { x = [3, 4, 5, 6], skip = [3, 4, 5, 6], weight = [6], bias = [6] }

[tracked]
signature = "x: Tensor, mean: Tensor | None, var: Tensor | None, weight: Tensor, bias: Tensor, training: bool"
formula = "F.relu(F.batch_norm(x * 2, mean, var, weight, bias, training) + x)"
shapes = { x = [3, 4, 5], mean = [4], var = [4], weight = [4], bias = [4] }
domain.var = [0.5, 2]
dtypes = ["float32", "bfloat16"]
'''


@pytest.fixture(scope="module")
def fused(package_of):
    return package_of(FUSED)


def arguments_for(x, dtype=torch.float32):
    """The input, its running statistics, a weight and a bias."""
    mean, var, weight, bias = (randn(x.shape[1], dtype=dtype) for _ in range(4))
    return x, mean, var.abs() + 0.5, weight, bias


def outcome(function, arguments, *options, dtype=None):
    """The result, the gradients, and the running statistics afterwards."""
    x, mean, var, weight, bias = (each if each is None else each.to(dtype, copy=True) for each in arguments)
    leaves = [each.requires_grad_() for each in (x, weight, bias) if each is not None]
    result = function(x, mean, var, weight, bias, *options)
    upstream = (torch.arange(result.numel(), device=DEVICE) * 5 % 13 / 4 - 1).view(result.shape).to(result)
    statistics = [each for each in (mean, var) if each is not None]
    assert not any(each.requires_grad for each in statistics)
    return [result, *torch.autograd.grad(result, leaves, upstream, materialize_grads=True), *statistics]


def assert_matches(op, reference, arguments, *options):
    """The reference runs on the CPU, as cuDNN's has no gradient for a bias without a weight."""
    got = outcome(op, arguments, *options)
    dense = [each if each is None else each.contiguous().cpu() for each in arguments]
    for ours, exact in zip(got, outcome(reference, dense, *options, dtype=torch.float64), strict=True):
        assert_close(ours, exact.to(ours))
    return got[0]


@pytest.fixture(params=["kernel", "fallback"])
def either_way(request, monkeypatch):
    if request.param == "fallback":
        if DEVICE.type == "cuda":
            pytest.skip("a GPU runs the kernel")
        monkeypatch.setenv("GEMSGEN_BACKEND", "auto")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(9, 3, 35), (2, 3, 4, 5), (2, 2, 3, 2, 3)], ids=str)
def test_ranks_and_modes(ops, either_way, name, training, shape):
    assert_matches(getattr(ops, name), getattr(F, name), arguments_for(randn(*shape)), training, 0.3, 0.01)


def test_rows_of_features(ops, either_way):
    assert_matches(ops.batch_norm, F.batch_norm, arguments_for(randn(300, 3) / 8), True, 0.1, 1.0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("absent", [(1, 2), (3,), (4,), (1, 2, 3, 4)], ids=str)
def test_absent_arguments(ops, either_way, name, absent):
    arguments = [None if i in absent else each for i, each in enumerate(arguments_for(randn(2, 3, 4)))]
    assert_matches(getattr(ops, name), getattr(F, name), arguments, True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_halves_in_channels_last(ops, name, training, weights):
    x = randn(3, 8, 5, 4, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    arguments = arguments_for(x, weights)
    result = assert_matches(getattr(ops, name), getattr(F, name), arguments, training)
    eager = getattr(F, name)(*arguments, training)
    assert (result.dtype, result.stride()) == (eager.dtype, eager.stride())


def with_outlier(x, *place):
    x[place] = 1e4
    return x


HARD = {
    "a large mean": lambda x: x + 1e5,
    "an outlier that comes first": lambda x: with_outlier(x, 0, slice(None), 0, 0),
    "an outlier in the sample": lambda x: with_outlier(x, 0, slice(None), 20, 0),
    "a border": lambda x: F.pad(x[..., 1:-1, 1:-1] + 1e3, (1, 1, 1, 1)),
    "samples that differ": lambda x: x + 100 * torch.arange(len(x), device=DEVICE).view(-1, 1, 1, 1),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("make", HARD.values(), ids=HARD)
def test_one_pass_is_accurate(ops, name, make):
    x = make(randn(12, 2, 40, 40)).contiguous(memory_format=torch.channels_last)
    ours, exact = ([each.clone() for each in (x.new_zeros(2).to(t),) * 2] for t in (x.dtype, torch.float64))
    got = getattr(ops, name)(x, *ours, None, None, True, 1.0)
    expected = getattr(F, name)(x.double(), *exact, None, None, True, 1.0)
    assert_close(got, expected.float(), rtol=1e-6, atol=1e-6)
    assert_close(ours[1], exact[1].float(), rtol=1e-6, atol=0)


def test_a_constant_channel_gives_the_bias(ops):
    x, bias = torch.full((7, 2, 9, 5), 1234.567, device=DEVICE), randn(2)
    assert_close(ops.batch_norm(x, None, None, None, bias, True), bias.view(2, 1, 1).expand_as(x))


@pytest.mark.parametrize("place", [0, -1])
def test_an_infinity_makes_its_channel_nan(ops, place):
    x, mean, var, *_ = arguments_for(randn(300, 2))
    x[place, 0] = inf
    result = ops.batch_norm(x, mean, var, training=True)
    assert result[:, 0].isnan().all() and result[:, 1].isfinite().all()
    assert mean.isnan().tolist() == var.isnan().tolist() == [True, False]


@pytest.mark.parametrize(("shape", "training"), [((4, 3), False), ((0, 3, 2), True)])
def test_evaluation_and_an_empty_batch_write_nothing(ops, shape, training):
    x, mean, var, *_ = arguments_for(randn(*shape))
    before = mean.clone(), mean._version, var._version
    assert ops.batch_norm(x, mean, var, training=training).shape == shape
    assert_close((mean, mean._version, var._version), before, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_an_empty_batch_gives_the_weight_a_gradient_of_zeros(ops, shape):
    weight = randn(4).requires_grad_()
    (grad,) = torch.autograd.grad(ops.batch_norm(randn(*shape), None, None, weight, None, True).sum(), weight)
    assert grad.tolist() == [0] * 4


def test_a_gradient_after_a_later_update(ops):
    def twice(function, x, mean, var, weight, bias):
        frozen = function(x, mean.clone(), var.clone(), weight, bias)
        return frozen * function(x, mean, var, weight, bias, True) + function(x * 2, mean, var, training=True)

    assert_matches(partial(twice, ops.batch_norm), partial(twice, F.batch_norm), arguments_for(randn(6, 3)))


BAD_CALLS = {
    "one value": ("batch_norm", lambda: (randn(1, 3), None, None, None, None, True)),
    "one pixel": ("instance_norm", lambda: (randn(2, 3, 1),)),
    "no pixels": ("instance_norm", lambda: (randn(2, 3),)),
    "evaluation without statistics": ("batch_norm", lambda: (randn(2, 3), None, None)),
    "no statistics": ("instance_norm", lambda: (randn(2, 3, 2), None, None, None, None, False)),
    "other channels": ("batch_norm", lambda: (randn(2, 3), randn(2), randn(2))),
    "a weight that would broadcast": ("batch_norm", lambda: (randn(2, 3), None, None, randn(1), None, True)),
    "a wider weight": ("batch_norm", lambda: (randn(2, 3), None, None, randn(3).double(), None, True)),
    "a negative eps": ("batch_norm", lambda: (randn(2, 3), None, None, None, None, True, 0.1, -1.0)),
    "integers": ("batch_norm", lambda: (randn(2, 3).long(), None, None, None, None, True)),
}


@pytest.mark.parametrize(("name", "make"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_raises_what_torch_raises(ops, name, make):
    with pytest.raises(Exception) as torchs:
        getattr(F, name)(*make())
    with pytest.raises(torchs.type, match=rf"^{name}\(\)"):
        getattr(ops, name)(*make())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("training", [True, False])
def test_compiled(ops, name, training):
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: getattr(ops, name)(*args), backend="aot_eager", fullgraph=True)
    for rows in (3, 5, 10):
        assert_matches(compiled, getattr(F, name), arguments_for(randn(rows, 4, 6)), training)


@pytest.mark.parametrize("name", NAMES)
def test_vmap_updates_each_samples_statistics(ops, name):
    def mapped(function, x, mean, var):
        return torch.func.vmap(lambda *args: function(*args, None, None, True))(x, mean, var), mean, var

    arguments = randn(2, 3, 4, 5), randn(2, 4), randn(2, 4).abs()
    got, expected = (mapped(getattr(each, name), *map(torch.clone, arguments)) for each in (ops, F))
    assert_close(got, expected)


@pytest.mark.parametrize("name", NAMES)
def test_second_derivatives(ops, name):
    x, mean, var, weight, bias = arguments_for(randn(3, 2, 4).double(), torch.float64)
    leaves = [each.requires_grad_() for each in (x, weight, bias)]
    function = getattr(ops, name)
    assert torch.autograd.gradgradcheck(
        lambda x, *rest: function(x, mean, var, *rest, True), leaves, fast_mode=True
    )


@pytest.mark.parametrize("name", ["add_relu", "tracked"])
def test_a_formula_validates(fused, name):
    fused.assert_valid(name)


@pytest.mark.parametrize("name", NAMES)
def test_the_validator_finds_a_biased_running_variance(package_of, name):
    spec = tomllib.loads((ROOT / "specs" / "norms.toml").read_text())[name]
    spec["formula"] = spec["formula"].replace("(count - 1)", "count")
    package = package_of(tomlkit.dumps({name: spec}))
    values = (*arguments_for(randn(3, 4, 50)), True, 0.1, 1e-5)
    named = {each.name: value for each, value in zip(package.entries[name].parameters, values, strict=True)}
    with pytest.raises(AssertionError, match="where eager gives"):
        package.assert_agrees(name, **named)


@pytest.mark.parametrize(("training", "is_tracked"), [(True, True), (True, False), (False, True)])
def test_a_formula_updates_what_torchs_function_does(fused, training, is_tracked):
    def eager(x, *rest):
        return F.relu(F.batch_norm(x * 2, *rest) + x)

    x, mean, var, weight, bias = arguments_for(randn(3, 4, 5))
    statistics = (mean, var) if is_tracked else (None, None)
    assert_matches(fused.ops.tracked, eager, (x, *statistics, weight, bias), training)


def test_each_pass_goes_over_an_image_twice(fused):
    x, skip = (torch.empty(32, 56, 56, 256, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    weight, bias = (torch.empty(256, requires_grad=True) for _ in range(2))
    results = []
    forward = launches_of(fused.ops, lambda: results.append(fused.ops.add_relu(x, skip, weight, bias)))
    backward = launches_of(fused.ops, lambda: results[0].backward(torch.empty_like(results[0])))
    # Any other launch is over a sample, partial sums or the channels.
    assert [sum(each.programs > 1000 for each in own) for own in (forward, backward)] == [2, 2]
    assert len(forward) <= 5 and len(backward) <= 4


RESIDUAL = Formula("F.relu(F.batch_norm(x, None, None, training=True) + y)", x=(2700, 8), y=(2700, 8))


@pytest.mark.parametrize(
    ("dtypes", "is_reread"),
    [((torch.bfloat16,) * 2, True), ((torch.float32,) * 2, True), ((torch.float32, torch.bfloat16), False)],
)
def test_the_gradient_of_a_residual_is_read_again_if_it_is_exact(package_of, dtypes, is_reread):
    ops = package_of(specs({"f": RESIDUAL})).ops
    tensors = [each.to(dtype) for each, dtype in zip(RESIDUAL.tensors(), dtypes, strict=True)]

    def gradient_of_x(*is_wanted):
        x, y = (
            each.detach().to(device).requires_grad_(own) for each, own in zip(tensors, is_wanted, strict=True)
        )
        ops.f(x, y).backward(grad.to(device))
        return x.grad

    grad, device = randn(2700, 8, dtype=dtypes[0]), DEVICE
    torch.testing.assert_close(gradient_of_x(True, True), gradient_of_x(True, False))
    device = "cpu"
    last = [compiled(ops, partial(gradient_of_x, True, is_wanted))[-1] for is_wanted in (True, False)]
    with_y, without = (sum(access_widths(kernel, "ld")) for kernel in last)
    assert (with_y < without) == is_reread


@pytest.mark.parametrize("text", ["(x * (x * y).mean(0) + z).relu()", "(x - y.mean(0) + z).clamp(0, 1) + y"])
def test_a_launch_that_rereads_for_only_some_of_its_gradients(package_of, text):
    formula = Formula(text, x=(3000, 4), y=(3000, 4), z=(3000, 4))
    assert_like_eager(package_of(specs({"f": formula})).ops.f, formula, formula.tensors())
