"""`torch.compile(backend="gemsgen")` keeps a model's meaning, and fuses what gains."""

import contextlib
import importlib.metadata
import tomllib
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, ROOT, randn
from support.compiled import (
    assert_near,
    batch,
    calls_left,
    compiled,
    example,
    outcome,
    strict,  # noqa: F401
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gemsgen
from gemsgen.capture import region_ops
from gemsgen.capture.before_autograd import padding


def test_a_model_keeps_only_its_matmuls_and_a_new_length_builds_nothing():
    model, arguments = example()
    calls = calls_left(model, *arguments)
    assert not {"rsqrt", "silu", "tanh", "cross_entropy"} & set(calls) and calls.count("linear") == 7
    built = set(region_ops._built)
    assert "rsqrt" not in calls_left(model, *batch(5))
    compiled = torch.compile(model, backend=gemsgen.backend, dynamic=True)
    torch.testing.assert_close(compiled(*(arguments := batch(7))), model(*arguments))
    assert set(region_ops._built) == built


def test_a_large_projection_joins_the_loss_that_reduces_it(monkeypatch):
    def loss(h, w, target, keeps_logits=False):
        logits = F.linear(h[:, :-1], w)
        found = F.cross_entropy(logits.float().view(-1, w.shape[0]), target[:, 1:].reshape(-1))
        return (found, logits) if keeps_logits else found

    arguments = randn(2, 5, 4), randn(9, 4), torch.randint(9, (2, 5), device=DEVICE)
    assert "linear" in calls_left(loss, *arguments)
    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", "256")
    torch.compiler.reset()
    assert not {"linear", "cross_entropy"} & set(calls_left(loss, *arguments))
    assert "linear" in calls_left(lambda *each: loss(*each, True), *arguments)
    assert "matmul" not in calls_left(lambda h, w: (h @ w.T).tanh().sum(-1), *arguments[:2])
    assert "matmul" in calls_left(lambda h, w: (h @ w.T).tanh().softmax(-1), *arguments[:2])


def mutated_between(x, y):
    h = (x + y).exp()
    y.mul_(2)
    return (h * y).sin().cos()


def temporary_in_place(x, y):
    h = x @ x.T
    h += y[:, :1]
    return F.relu(h, inplace=True) * 2


def modes(x, y):
    with torch.no_grad():
        scale = (x.abs() + 1).sqrt()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        h = F.mse_loss(F.linear(x, y).sin(), F.linear(y, y), reduction="none").cos()
    return (x * scale).sin(), h, (x > 0).float() * 2


def strides_and_unknown_steps(x, y):
    h = (x.T * 2).sin() + y.T
    return h.cos().tril().exp().neg(), torch.cat([x * 2, y * 3])[1:].exp().sin()


def checkpointed(x, y):
    return checkpoint(lambda a, b: (F.silu(a) * b) @ b.T, x, y, use_reentrant=False)


@pytest.mark.parametrize(
    ("function", "gone", "kept"),
    [
        (mutated_between, {"sin", "cos"}, {"mul_", "add"}),
        (temporary_in_place, {"iadd", "add", "relu"}, {"matmul"}),
        (modes, {"sqrt", "mse_loss"}, {"_set_grad_enabled", "_enter_autocast"}),
        (strides_and_unknown_steps, {"sin", "exp"}, {"tril"}),
        (checkpointed, {"silu"}, {"matmul"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_keeps_the_meaning(function, gone, kept):
    # An op rounds halves once, and eager after each step.
    calls = set(
        calls_left(
            function, randn(3, 4), randn(3, 4), **({"atol": 0.3, "rtol": 0.1} if function is modes else {})
        )
    )
    assert not gone & calls and kept <= calls


def test_results_share_memory_as_in_eager():
    def function(x):
        h = (x * 2).sin()
        return h, h[0], x.T, (h * h).exp()

    x = randn(2, 3).requires_grad_()
    h, row, transposed, last = compiled(function)(x)
    assert (row.data_ptr(), transposed.data_ptr()) == (h.data_ptr(), x.data_ptr())
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (last, function(x)[3])))


def idle_dropout(x, y):
    before, alias = (x * 2).sin() * 2, F.dropout(x, 0.5, False)
    alias += before
    return (x * 3).tanh() * before + y


def comparisons_in_place(x, y):
    return ((x * 2).gt_(0) + (y * 2).gt_(0)) * x


def narrow_sum_in_place(x, y):
    return (x.round() * 2).to(torch.bfloat16).add_(y.round() + 512).float() * y


def renormed_embedding(x, y):
    table = x.detach().clone()
    before = (table * 2).sin()
    return (before + F.embedding(torch.arange(3, device=DEVICE), table, max_norm=0.5)) * y


def running_statistics(x, y):
    mean, variance = x[0].detach() * 1, x[1].detach().abs()
    before = (mean * 2).sin()
    return F.instance_norm(torch.stack([x.T, y.T]), mean, variance).sum((0, 2)) * y + before * mean


def written_by_out(x, y):
    kept = x.detach() * 2
    before = (kept + 1).sin()
    torch.mul(y.detach(), 3, out=kept)
    return before * kept * x


@pytest.mark.parametrize(
    "function",
    [
        idle_dropout,
        comparisons_in_place,
        narrow_sum_in_place,
        renormed_embedding,
        running_statistics,
        written_by_out,
    ],
    ids=lambda function: function.__name__,
)
def test_torch_says_what_a_step_writes_and_shares(function):
    calls_left(function, randn(3, 4), randn(3, 4), rtol=1e-4, atol=1e-4)
    assert gemsgen.report().regions


def changed_without_gradients(x, y):
    h = x * y
    with torch.no_grad():
        h = h.clamp_(-1, 1)
    return h * x + (x * 2).gt_(0)


def product_in_place_under_autocast(x, y):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return (x * 2).addmm_(y[:, :3], y)


def conjugate_resolved(x, y):
    z = torch.complex(x, y)
    return torch.view_as_real(z.conj().resolve_conj().mul_(2) + z)


def operand_read_with_and_without_a_cast(x, y):
    weight = torch.cat([y.detach()] * 4)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return torch.gru_cell(x.detach(), x.detach().sign() * 2, weight, weight) * y


def convolution_without_a_batch(x, y):
    bias, x = y.view(-1)[:4], torch.cat([x, y, x]).view(-1)[:32].view(2, 4, 2, 2)
    return F.conv3d(x, x.view(4, 2, 1, 2, 2), bias).flatten(1).tanh() * 2


def computed_bias(x, y):
    bias = (y[:, 0] * 2 + 1).sin()
    return F.linear(x, y, bias) * 2, bias * 3


def sum_inside_and_outside_a_relu(x, y):
    return (x + y + x).relu() @ y.T, (x + y + x) @ y.T


def tangent(x, y):
    with forward_ad.dual_level():
        return (
            forward_ad.unpack_dual((forward_ad.make_dual(x.detach(), y.detach()) * 2).sin() + 1).tangent * x
        )


@pytest.mark.parametrize(
    "function",
    [
        changed_without_gradients,
        product_in_place_under_autocast,
        conjugate_resolved,
        operand_read_with_and_without_a_cast,
        convolution_without_a_batch,
        computed_bias,
        sum_inside_and_outside_a_relu,
        tangent,
    ],
    ids=lambda function: function.__name__,
)
def test_a_step_that_only_looks_like_a_usual_one(function):
    calls_left(function, randn(3, 4), randn(3, 4), rtol=1e-4, atol=1e-4)


def test_one_call_of_an_op_lacks_a_gradient_that_another_has():
    def function(x, y, weight):
        for _ in range(3):
            x = x + y
            y = (x.float() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))).type_as(x) @ weight
        return y

    calls_left(function, randn(3, 8), randn(3, 8), randn(8, 8), atol=1e-4, rtol=1e-4)
    assert [each.count for each in gemsgen.report().regions] == [3]


def test_equal_results_have_memory_of_their_own():
    def function(x):
        a, b = x * 2 + 1, x * 2 + 1
        return a, a.cos(), b, b.cos()

    assert len({each.data_ptr() for each in compiled(function)(randn(4, 8).requires_grad_())}) == 4


@pytest.mark.parametrize("check", [False, True])
def test_a_checkpoint_round_the_first_call_sees_nothing_of_the_compiling(check):
    def function(x):
        return F.silu(x * 2, inplace=True) @ x.T

    fast, x = (
        partial(checkpoint, compiled(function, options={"check": check}), use_reentrant=False),
        randn(4, 8),
    )
    torch.testing.assert_close(outcome(fast, [x]), outcome(function, [x]), rtol=1e-4, atol=1e-4)


def test_views_of_any_size():
    def function(x):
        return (x * 2).view(-1, 4).sin().view(x.shape)

    fast = compiled(function)
    for rows in (4, 6):
        x = randn(rows, 8)
        torch.testing.assert_close(outcome(fast, [x]), outcome(function, [x]))


def test_a_buffer_that_changes_through_its_data_leaves_earlier_gradients_alone():
    def loss(x, center):
        center.data.mul_(0.5).add_(x.detach().mean(0))
        return (x - center).square().mean()

    def gradient(function):
        x, center = start.clone().requires_grad_(), torch.ones(8, device=DEVICE)
        return torch.autograd.grad(function(x, center) + function(x * 2, center), x), center

    start = randn(4, 8)
    torch.testing.assert_close(gradient(compiled(loss)), gradient(loss))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", [lambda c: c, lambda c: c[1:].T.flip(0), lambda c: c.unbind()[1]])
@pytest.mark.parametrize("target", [lambda c: c, lambda c: c.data], ids=["itself", "its data"])
def test_a_gradient_follows_from_the_value_that_a_buffer_had_before_it_changed(view, target, dynamic):
    def function(x, center):
        loss = ((x - view(center)).tanh() + view(center)).sin().sum()
        target(center).mul_(0.5)
        return loss

    def gradient(function):
        x, center = view(start).cos().requires_grad_(), start.clone()
        return torch.autograd.grad(function(x, center), x), center

    start = randn(4, 8)
    torch.testing.assert_close(gradient(compiled(function, dynamic=dynamic)), gradient(function))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2


@pytest.mark.parametrize("function", [lambda x: Cube.apply(x) + x * x, torch.exp], ids=["Function", "exp"])
def test_a_second_derivative_raises(function):
    x = randn(3).requires_grad_()
    (first,) = torch.autograd.grad(compiled(lambda x: function(x).sum())(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (first.sum() + x.sum()).backward()


def test_a_graph_can_be_kept_for_another_backward_pass():
    model, arguments = example()
    fast = compiled(model)
    fast(*arguments).backward()
    loss, weight = fast(*arguments), model.head.weight
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, weight, retain_graph=keeps) for keeps in (True, False))
    )


def test_a_linear_layer_can_have_a_computed_weight():
    def function(x, w):
        return F.linear(x, F.normalize(w, dim=-1) * 3)

    x, w = randn(4, 8).bfloat16(), randn(16, 8).bfloat16()
    assert_near([compiled(function)(x, w)], [function(x, w)])


def test_a_number_that_changes_between_calls():
    def function(x, scale):
        return F.silu(x * scale) + 1

    fast, x = compiled(function), randn(3, 4).requires_grad_()
    for scale in (0.5, 1.5, 2.5, 2, 3):
        torch.testing.assert_close(*(torch.autograd.grad(f(x, scale).sum(), x) for f in (fast, function)))


def test_nothing_is_replaced_where_no_kernel_can_run(monkeypatch):
    monkeypatch.delenv("GEMSGEN_BACKEND")
    assert "silu" in calls_left(lambda x, y: F.silu(x) * y, torch.randn(3, 4), torch.randn(3, 4))
    assert not gemsgen.report().regions and "no kernel can run on the cpu" in repr(gemsgen.report())


def test_a_graph_that_the_backend_fails_on_still_runs(monkeypatch):
    monkeypatch.setattr(padding, "pad_odd_products", lambda graph: 1 / 0)
    with pytest.warns(gemsgen.SpecWarning, match="left a graph as it is.*ZeroDivisionError"):
        assert "silu" in calls_left(checkpointed, randn(3, 4), randn(3, 4))


def test_a_backward_pass_that_the_backend_fails_on_still_runs(monkeypatch):
    monkeypatch.setattr("gemsgen.capture.fusing.Fuser.fuse_gradients", lambda *_: 1 / 0)
    with pytest.warns(gemsgen.SpecWarning, match="left a backward pass as it is.*ZeroDivisionError"):
        calls_left(checkpointed, randn(3, 4), randn(3, 4))


def test_a_call_that_the_op_refuses_runs_in_eager(monkeypatch):
    monkeypatch.setattr("gemsgen.capture.trial.check", lambda region, spelling: None)
    with pytest.warns(gemsgen.SpecWarning, match="a region ran in eager"):
        calls_left(lambda x: x.sin().topk(100).values * 2, randn(200))


def test_a_graph_with_flex_attention_goes_on_to_inductor():
    from torch.nn.attention.flex_attention import flex_attention

    def function(q, gate):
        h = F.silu(gate) * q
        return flex_attention(h, q, q, lambda score, b, h, i, j: score + (i - j) / 8)

    def inductor(module, inputs, config_patches):
        seen.extend(getattr(node.target, "__name__", "") for node in module.graph.nodes)
        return (
            real(module, inputs, config_patches=config_patches) if DEVICE.type == "cuda" else module.forward
        )

    from torch._inductor.compile_fx import compile_fx as real

    arguments, seen = [randn(1, 2, 128, 16) for _ in "qg"], []
    with patch("torch._inductor.compile_fx.compile_fx", inductor):
        torch.testing.assert_close(compiled(function)(*arguments), function(*arguments), rtol=1e-3, atol=1e-3)
    assert "flex_attention" in seen and "silu" not in seen and "to Inductor" in repr(gemsgen.report())


def test_a_large_matmul_of_odd_width_is_padded(monkeypatch):
    monkeypatch.setattr(padding, "DEVICES", (DEVICE.type,))
    monkeypatch.setattr(padding, "SHORTEST_SIDE", 8)
    for width, rows, expected in ((9, 8, "padded_linear"), (16, 8, "linear"), (9, 2, "linear")):
        torch.compiler.reset()
        # Sums of small whole numbers are exact, so they do not depend on which kernel torch's matmul takes.
        arguments = (randn(*shape).round().bfloat16() for shape in ((rows, 8), (width, 8), (1, width)))
        assert calls_left(lambda x, w, b: F.linear(input=x, weight=w, bias=b), *arguments) == [expected]


def test_a_step_that_gains_nothing_stays_in_eager():
    assert calls_left(lambda x, y: (x + y) @ y.T, randn(3, 4), randn(3, 4)) == ["add", "getattr", "matmul"]


def test_the_backend_has_an_entry_point():
    entries = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    value = entries["torch_dynamo_backends"]["gemsgen"]
    assert importlib.metadata.EntryPoint("gemsgen", value, "").load() is gemsgen.backend


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad])
def test_metrics_join_the_projection_of_a_loss(monkeypatch, context):
    def step(hidden, weight, target):
        logits = F.linear(hidden, weight)
        loss = F.cross_entropy(logits, target)
        with context():
            plain = logits if context is torch.no_grad else logits.detach()
            entropy = -(plain.softmax(-1) * plain.log_softmax(-1)).sum(-1)
            predicted = plain.argmax(-1)
        return loss, entropy.mean(), (predicted == target).float().mean(), predicted

    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", "1024")
    trained = randn(24, 8).requires_grad_(), randn(40, 8).requires_grad_()
    given, saved = (*trained, torch.randint(40, (24,), device=DEVICE)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t.numel()), t)[1], lambda t: t):
        got = compiled(step)(*given)
    wanted = step(*given)
    torch.testing.assert_close(*((each, torch.autograd.grad(each[0], trained)) for each in (got, wanted)))
    assert [each.requires_grad for each in got] == [True, False, False, False] and max(saved) < 24 * 40
