"""What autocast and autograd add is fused too, and what AOTAutograd adds is taken out again."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from support.compiled import (
    Model,
    assert_near,
    batch,
    calls_left,
    compiled,
    outcome,
    profiled,
    strict,  # noqa: F401
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gemsgen
from gemsgen.capture.after_autograd import recomputation


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(16), nn.Linear(16, 16)
        self.gate, self.up = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        h = self.norm(x)
        return x + self.out(F.gelu(self.gate(h)) * self.up(h))


def training(run, model, *arguments, autocast=True):
    def step():
        with torch.autocast(DEVICE.type, torch.bfloat16, autocast):
            result = run(*arguments)
        return result, *torch.autograd.grad(result, list(model.parameters()), result.detach())

    return step


def test_casts_biases_and_sums_of_gradients_take_no_pass_of_their_own():
    model, x = nn.Sequential(Block(), Block()).to(DEVICE), randn(2, 6, 16)
    step = training(compiled(model), model, x)
    assert_near(step(), training(model, model, x)())
    ran = profiled(step)
    assert not {"add", "add_", "sum", "addmm", "gelu"} & set(ran)
    casts = 1 if DEVICE.type == "cuda" else 2  # cuBLAS writes a weight's gradient in float32
    assert (ran["_foreach_copy_"], ran["_to_copy"], ran["addmm_"]) == (casts, 0, 2)


def test_a_bias_that_no_region_takes_stays_in_its_matmul():
    def function(x, w, b):
        return F.linear(x, w, b.detach()).tanh() @ w, torch.addmm(b.detach(), x, w).tanh() @ w

    calls = calls_left(function, randn(4, 8), randn(8, 8), randn(8))
    assert calls == ["detach", "linear", "tanh", "matmul", "detach", "addmm", "tanh", "matmul"]


def test_sums_of_several_gradients_are_one_op():
    def function(x):
        return x.tril() @ x.triu().T @ x.sort().values @ x.sort(0).values.T

    calls_left(function, randn(4, 4), rtol=1e-3, atol=1e-3)
    assert [each.name for each in gemsgen.report().regions] == ["gradient_add"]


class Convolutions(TorchDispatchMode):
    ignore_compile_internals = classmethod(lambda cls: True)

    def __init__(self):
        super().__init__()
        self.channel_strides = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.channel_strides += [args[0].stride(1)] if op is torch.ops.aten.convolution.default else []
        return op(*args, **kwargs or {})


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.norm = nn.GroupNorm(2, 8)

    def forward(self, x):
        h = F.silu(self.norm(self.first(x)))
        h = F.interpolate(h, scale_factor=2.0)
        return self.second(h).view(len(x), 8, -1).tanh() + h.flatten(2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolutions_of_halves_run_in_channels_last_and_results_keep_their_strides(layout):
    model, x = Residual().to(DEVICE, memory_format=layout), randn(2, 8, 4, 4).to(memory_format=layout)
    step, eager = (training(run, model, x) for run in (compiled(model), model))
    got, wanted = step(), eager()
    assert_near(got[:4], wanted[:4], 0.05)
    assert got[0].stride() == wanted[0].stride()
    assert not {"native_group_norm", "sum", "_unsafe_index"} & set(profiled(step))
    with Convolutions() as seen:
        step()
    assert seen.channel_strides == [1, 1]


AFTER_A_CONVOLUTION = {
    "roll": lambda y: y.roll(1, 2).neg(),
    "one pixel": lambda y: F.interpolate(y[:, :, :1, :1], size=(3, 5)).view(2, -1),
    "a view by keyword": lambda y: y.view(size=(2, -1)) * 2,
    "as_strided": lambda y: (y * 2).as_strided((4, 4), (3, 1)),
}


@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_no_code_sees_the_layout_of_a_convolution(name):
    def function(x, w):
        return AFTER_A_CONVOLUTION[name](F.conv2d(x, w, padding=1))

    x, w = (randn(*shape).round().bfloat16() for shape in ((2, 4, 4, 4), (4, 4, 3, 3)))
    torch.testing.assert_close(compiled(function)(x, w), function(x, w), check_stride=True)


@pytest.mark.parametrize(
    "alias", [torch.Tensor.type_as, torch.Tensor.reshape_as, torch.Tensor.add_], ids=lambda f: f.__name__
)
def test_a_tensor_beside_a_convolution_is_still_changed_through_its_alias(alias):
    def function(x, w, state):
        alias(state, y := F.conv2d(x, w, padding=1)).mul_(2)
        return y * 2, state

    x, w, state = (randn(*shape).round().bfloat16() for shape in ((2, 4, 4, 4), (4, 4, 3, 3), (2, 4, 4, 4)))
    torch.testing.assert_close(compiled(function)(x, w, state.clone()), function(x, w, state.clone()))


@torch.library.custom_op("tests::second_in_memory", mutates_args=())
def second_in_memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((), (), x.storage_offset() + 1).clone()


second_in_memory.register_fake(lambda x: x.new_empty(()))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda y: (y, y.flatten(1)),
        lambda y: (y.as_strided((5,), (2,)) + 1,),
        lambda y: (second_in_memory(y.detach()) * y.sum(),),
    ],
    ids=["returned", "as_strided", "a custom op"],
)
def test_a_kernel_that_gives_other_strides_than_its_tracer(use, dynamic):
    def function(x):
        return use(x.roll(1, 2).contiguous())

    x = randn(2, 4, 5, 3).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(outcome(compiled(function, dynamic=dynamic), [x]), outcome(function, [x]))


@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 1.7},
        {"scale_factor": (2, 1.7), "mode": "bilinear", "recompute_scale_factor": True},
        {"size": (5, 9), "mode": "bicubic", "align_corners": True},
    ],
    ids=str,
)
def test_interpolation_keeps_its_kernels(options):
    def function(x):
        return F.interpolate(x, **options)

    fast, kernels = compiled(function), []
    for side in (4, 7):
        x = randn(2, 3, side, side + 1)
        torch.testing.assert_close(outcome(fast, [x]), outcome(function, [x]), rtol=1e-4, atol=1e-4)
        kernels.append(sum("upsample" in name for name in profiled(partial(outcome, fast, [x]))))
    assert kernels == [2, 0 if "mode" in options else 2]


def test_a_group_norm_keeps_the_layout_that_eager_gives_it():
    x = randn(2, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    calls = calls_left(lambda x, w: F.silu(F.group_norm(x, 2, w)), x, randn(8), rtol=1e-4, atol=1e-4)
    assert "group_norm" not in calls


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_group_norm_by_channel_is_as_accurate_as_eagers(dtype, package_of):
    spec = "[f]\nsignature = 'x: Tensor, w: Tensor | None, b: Tensor | None'\n"
    op = package_of(f"{spec}formula = 'prims.group_norm_by_channel(x, 3, w, b, 0.01)'").ops.f
    x = (randn(2, 12, 5, 7) + randn(12, 1, 1) + 100).to(dtype, memory_format=torch.channels_last)

    def errors(function, arguments):
        got, true = (
            outcome(f, [each.to(d) for each in arguments])
            for f, d in ((function, dtype), (eager, torch.float64))
        )
        return torch.stack(
            [(a - b).norm() / b.norm() for a, b in zip(got[0] + got[2], true[0] + true[2], strict=True)]
        )

    def eager(x, w=None, b=None):
        return F.group_norm(x.contiguous(), 3, w, b, 0.01)

    for arguments in ([x, randn(12, dtype=dtype), randn(12, dtype=dtype)], [x]):
        ours = errors(lambda x, w=None, b=None: op(x, w, b), arguments)
        assert (ours <= 2 * errors(eager, arguments) + max(8 * torch.finfo(dtype).eps, 1e-12)).all()


def test_a_sum_and_its_relu_save_only_their_result():
    def function(x, y, w):
        h = F.relu(x + y)
        return h @ w + h.tril()

    arguments = [randn(4, 8).requires_grad_(), randn(4, 8).requires_grad_(), randn(8, 8)]
    assert "relu" not in calls_left(function, *arguments)
    assert saved_bytes(compiled(function)(*arguments)) == arguments[0].nbytes + arguments[2].nbytes


def test_a_bias_is_added_where_the_channels_have_become_the_last_dimension():
    def function(x, w, b):
        rows = F.conv2d(x, w, b).permute(0, 2, 3, 1).reshape(2, -1, 8)
        return F.layer_norm(rows, (8,)) + rows

    x = randn(2, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    calls_left(function, x, randn(8, 8, 1, 1), randn(8), rtol=1e-3, atol=1e-3)
    assert [list(each.spec["shapes"].values()) for each in gemsgen.report().regions] == [[[2, 9, 8], [8]]]


def saved_bytes(result):
    return sum({t.untyped_storage().data_ptr(): t.nbytes for t in result.grad_fn.saved_tensors}.values())


def test_a_cheap_result_is_computed_again_where_a_matmul_would_save_it(monkeypatch):
    def saved(share_of_time):
        monkeypatch.setattr(recomputation, "MOST_TIME", share_of_time)
        torch.compiler.reset()
        calls_left(model, *arguments)
        return saved_bytes(compiled(model)(*arguments))

    model, arguments = Model().to(DEVICE), batch(32)
    # The products of three layers and the results of their norms, but for those of the last, which are at the
    # peak.
    assert saved(0) - saved(1) >= 4 * arguments[0].nbytes


def test_recomputation_keeps_to_its_share_of_the_time():
    """This step has about 40 launches and nothing else, so one more would be over 2%."""
    model, arguments = Model().to(DEVICE), batch(32)
    fast = compiled(model)
    assert profiled(lambda: fast(*arguments).backward())["gemsgen::gated_layer"] == 3


@pytest.mark.parametrize("ends", [lambda h: F.layer_norm(h, (256,)), lambda h: h.view(-1).view(4, 256)])
def test_checkpointing_saves_the_input_of_each_layer_and_nothing_else(ends):
    def layer(x, w):
        return ends(x + F.gelu(x @ w) @ w.T)

    def function(x, w):
        for _ in range(3):
            x = checkpoint(layer, x, w, use_reentrant=False)
        return x

    x, w = randn(4, 256).requires_grad_(), (randn(256, 32) / 16).requires_grad_()
    assert saved_bytes(compiled(function)(x, w)) == w.nbytes + 3 * x.nbytes


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_that_nobody_uses_gets_no_gradient_of_zeros(dynamic):
    def function(x, w, unused):
        logits = x @ w
        return logits.logsumexp(-1).sum(), logits, (x * 0).log() @ unused, torch.cat([x, x * 2]).cumsum(0)

    def gradients(run, used):
        results = run(*leaves)
        return torch.autograd.grad([results[index].sum() for index in used], leaves, allow_unused=True)

    fast, leaves = (
        compiled(function, dynamic=dynamic),
        [randn(*s).requires_grad_() for s in ((3, 4), (4, 5), (4, 2))],
    )
    for used in ([0], [1], [0, 3]):
        torch.testing.assert_close(gradients(fast, used), gradients(function, used))
    assert not {"zeros", "zero_", "add", "add_"} & set(profiled(lambda: gradients(fast, [0])))


@pytest.mark.parametrize("used", [0, 1])
def test_an_input_that_only_an_unused_op_reads_gets_none(used):
    def function(x, a, b):
        return (x * a + 1) * 2 + 1, (x * b - 1) * 3 + 2

    x, leaves = randn(3, 4), [randn(4).requires_grad_() for _ in range(2)]
    got, wanted = (
        torch.autograd.grad(each(x, *leaves)[used].sum(), leaves, allow_unused=True)
        for each in (compiled(function), function)
    )
    torch.testing.assert_close(got, wanted)


def test_two_parameters_never_share_the_memory_of_their_gradients():
    def function(x, a, b):
        return (a.view(4) + b) @ x, a.pow(2).sum()

    x, fast, leaves = randn(4), compiled(function), [randn(2, 2).requires_grad_(), randn(4).requires_grad_()]
    for _ in range(2):
        fast(x, *leaves)[0].backward()
    torch.testing.assert_close([each.grad.flatten() for each in leaves], [2 * x, 2 * x])


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x * 2, y * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2, second * 3 + 0.1


@pytest.mark.parametrize(
    "function",
    [lambda x: Pair.apply(x, x.sin()), lambda x: [*map(torch.view_as_real, torch.polar(x, x).chunk(2))]],
    ids=["not linear", "complex"],
)
def test_a_step_that_reads_an_absent_gradient_gets_zeros(function):
    x = randn(4, 8).requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x)[0].sum(), x) for f in (compiled(function), function))
    )


def test_a_cache_and_running_statistics_are_updated_in_place():
    norm = nn.BatchNorm1d(4).to(DEVICE)

    def function(cache, place, x):
        cache.index_copy_(0, place, (h := norm(x)).detach())
        return h + cache.sum(0)

    cache, x = torch.zeros(16, 4, device=DEVICE), randn(2, 4).requires_grad_()
    fast, place = compiled(function), torch.tensor([3, 5], device=DEVICE)
    (fast(cache, place, x) * fast(cache, place + 1, x)).sum().backward()
    assert cache.any(1).nonzero().flatten().tolist() == [3, 4, 5, 6] and norm.num_batches_tracked == 2
    torch.testing.assert_close(norm.running_mean, 0.19 * x.detach().mean(0))
    assert not {"copy_", "clone", "index_copy", "index_put"} & set(profiled(lambda: fast(cache, place, x)))


def written(keys, values, place, key, value):
    keys.index_copy_(1, place, key)
    values.index_copy_(1, place, value)
    return keys.sum(1), values.sum(1)


def written_from_the_other(keys, values, place, key, value):
    return written(keys, values, place, values[:, :2, :4], value)


def written_to_copies(keys, values, place, key, value):
    keys, values = keys * 2, values * 2
    return keys.index_copy(1, place, key), values.index_copy(1, place, value)


@pytest.mark.parametrize("width", [4, 6])
@pytest.mark.parametrize(
    ("function", "left"), [(written, 0), (written_from_the_other, 2), (written_to_copies, 0)]
)
def test_keys_and_values_go_to_their_cache_in_one_launch(function, left, width):
    place, fast = torch.tensor([5, 0], device=DEVICE), compiled(function)
    given = randn(3, 8, 4), randn(3, 8, width), place, randn(3, 2, 4), randn(2, 3, width).transpose(0, 1)
    ours, eagers = ([each.clone() for each in given] for _ in range(2))
    torch.testing.assert_close((fast(*ours), ours), (function(*eagers), eagers))
    calls = profiled(lambda: fast(*ours))
    assert calls["index_copy_"] + calls["index_copy"] == left


def test_a_later_call_can_pass_one_cache_twice():
    fast, others = compiled(written), (torch.tensor([1], device=DEVICE), randn(3, 1, 4), randn(3, 1, 4))
    fast(randn(3, 8, 4), randn(3, 8, 4), *others)
    ours = randn(3, 8, 4)
    eagers = ours.clone()
    with pytest.warns(match="ran in eager PyTorch"):
        torch.testing.assert_close(fast(ours, ours[:], *others), written(eagers, eagers[:], *others))


def test_a_block_that_turns_autocast_off_gets_its_gradients_in_float32():
    def routed(x, weight):
        with torch.autocast(DEVICE.type, enabled=False):
            return F.linear(x, weight).softmax(-1)

    def gradients(function):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            result = function(*tensors)
        return torch.autograd.grad(result, tensors, result.detach())

    tensors = [randn(32, 16).requires_grad_(), randn(8, 16).requires_grad_()]
    torch.testing.assert_close(gradients(compiled(routed)), gradients(routed))


def test_the_layers_of_a_decoder_share_a_mask_and_count_in_one_launch():
    def function(x, mask, *lengths):
        for length in lengths:
            x = F.scaled_dot_product_attention(x, x, x, mask).roll(1, 0)[
                (torch.arange(2, device=DEVICE) + length) % 2
            ]
            length.add_(1)
        return x

    x, mask, fast = randn(2, 2, 8, 16), randn(8, 8) > -1, compiled(function)
    ours, eagers = ([torch.tensor(n, device=DEVICE) for n in range(3)] for _ in range(2))
    torch.testing.assert_close((fast(x, mask, *ours), ours), (function(x, mask, *eagers), eagers))
    ran = profiled(lambda: fast(x, mask, *ours))
    assert (ran["where"], ran["arange"], ran["_foreach_add_"]) == (1, 1, 1)


@pytest.mark.parametrize("is_trained", [True, False])
def test_the_two_zeros_are_not_merged(is_trained):
    def function(x):
        return torch.stack([x.copysign(zero).sort().values for zero in (0.0, -0.0)])

    x = randn(8).requires_grad_(is_trained)
    got = compiled(lambda x: (function(x.detach()), x.sin()))(x)[0]
    torch.testing.assert_close(got, function(x.detach()))


@pytest.mark.parametrize("is_trained", [True, False])
def test_two_equal_results_do_not_share_memory(is_trained):
    a, b = compiled(lambda x: (x.sort().values, x.sort().values))(randn(4).requires_grad_(is_trained))
    assert torch.equal(a, b) and a.data_ptr() != b.data_ptr()


def test_a_result_can_be_changed_in_place():
    x, w = randn(2, 3, 4).requires_grad_(), randn(4, 4)
    for function in (lambda x: x @ w, lambda x: ((x.view(6, 4) @ w).view(2, 3, 4) + 1).tril()):
        torch.testing.assert_close(compiled(function)(x).mul_(2), function(x) * 2)
