"""The ready AdamW, and an optimizer made from a user's op."""

import copy
import importlib
import pickle
from contextlib import nullcontext

import pytest
import torch
from conftest import DEVICE, randn
from support.ahead_of_time import launches_of
from torch.testing import assert_close


@pytest.fixture(scope="module")
def optim(ops):
    return importlib.import_module(f"{ops.__package__}.optim")


def parameters():
    torch.manual_seed(0)
    return [torch.nn.Parameter(randn(*shape)) for shape in ((5, 7), (300,), (), (0,), (2, 3))]


def grouped(params):
    return [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0, "betas": (0.8, 0.9)}]


def train(optimizer, params, steps):
    for step in steps:
        optimizer.zero_grad()
        # The last parameter has no gradient at first, so its count of steps falls behind.
        optimizer.step(lambda: sum((p * step).cos().sum() for p in params[: 4 + (step > 1)]).backward())  # noqa: B023


@pytest.mark.parametrize("lr", [0.05, torch.tensor(0.05)], ids=["float", "tensor"])
def test_it_follows_torchs_with_a_scheduler(optim, lr):
    found = []
    for kind in (optim.AdamW, torch.optim.AdamW):
        params = parameters()
        optimizer = kind(grouped(params), lr=copy.deepcopy(lr), weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for step in range(1, 6):
            train(optimizer, params, [step])
            scheduler.step()
        found.append((params, optimizer.state_dict()["state"]))
    assert_close(*found)


@pytest.mark.parametrize("ours_first", [True, False])
def test_each_goes_on_from_the_others_state(optim, ours_first):
    first, second = (optim.AdamW, torch.optim.AdamW)[:: 1 if ours_first else -1]
    expected, params = parameters(), parameters()
    train(torch.optim.AdamW(grouped(expected), lr=0.05), expected, range(1, 6))
    train(before := first(grouped(params), lr=0.05), params, range(1, 3))
    (after := second(grouped(params))).load_state_dict(copy.deepcopy(before.state_dict()))
    train(after, params, range(3, 6))
    assert_close(params, expected)


def assert_follows_torchs(optim, make, params=parameters):
    """`make` gets a class and the parameters, and returns an optimizer."""
    found = []
    for kind in (optim.AdamW, torch.optim.AdamW):
        optimizer = make(kind, params())
        own = [param for group in optimizer.param_groups for param in group["params"]]
        for _ in range(2):
            for param in own:
                param.grad = torch.randn_like(param).conj()
            optimizer.step()
        states = [optimizer.state[param] for param in own]
        found.append((own, [state | {"step": float(state["step"])} for state in states]))
    assert_close(*found)


ONE = torch.ones(1, 1)
OPTIONS = {
    "lr of one element": {"lr": 0.05 * ONE},
    "lr on the device": {"lr": 0.05 * ONE.to(DEVICE), "foreach": False},
    "lr with a gradient": {"lr": torch.tensor([0.05], dtype=torch.float64, requires_grad=True)},
    "whole numbers": {"lr": 1, "eps": 1, "weight_decay": 0},
    "tensor betas": {"betas": (0.8 * ONE, 0.9 * ONE), "lr": 0.05, "foreach": False},
    "foreach": {"foreach": True, "amsgrad": False, "maximize": False, "differentiable": False},
    "fused": {"fused": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_it_takes_torchs_options(optim, options):
    assert_follows_torchs(optim, lambda kind, params: kind(params, **options))


def test_named_parameters_and_a_later_group(optim):
    def make(kind, params):
        named = [(f"p{i}", param) for i, param in enumerate(params)]
        (optimizer := kind(named[:2])).add_param_group({"params": named[2:], "lr": 0.1 * ONE})
        assert optimizer.state_dict()["param_groups"][1]["param_names"] == ["p2", "p3", "p4"]
        return optimizer

    assert_follows_torchs(optim, make)


def test_complex_parameters(optim):
    def params():
        return [*parameters(), torch.randn(3, 4, dtype=torch.complex64, device=DEVICE, requires_grad=True)]

    def make(kind, params):
        optimizer = kind(params, 0.05)
        if kind is torch.optim.AdamW:  # which cannot take a lazy conjugate
            optimizer.register_step_pre_hook(
                lambda *_: setattr(z := params[-1], "grad", z.grad.resolve_conj())
            )
        return optimizer

    assert_follows_torchs(optim, make, params)


def checkpoint(params, step):
    """As an old torch wrote it, whose groups lack the later options."""
    group = {
        "params": list(range(len(params))),
        "lr": 0.05,
        "betas": [0.8, 0.9],
        "eps": 0.1,
        "weight_decay": 0.2,
    }
    states = [
        {
            "step": copy.deepcopy(step),
            "exp_avg": torch.randn(p.shape),
            "exp_avg_sq": torch.rand(p.shape).double(),
        }
        for p in params[:-1]
    ]
    return {"param_groups": [group], "state": dict(enumerate(states))}


STEPS = [
    7,
    7.0,
    0,
    torch.tensor(7),
    torch.tensor([7.0]),
    torch.tensor(7.0, dtype=torch.float64, device=DEVICE),
]


@pytest.mark.parametrize("step", STEPS, ids=repr)
def test_it_resumes_from_any_count_of_steps(optim, step):
    def make(kind, params):
        saved = checkpoint(params, step if kind is optim.AdamW else int(step))
        (optimizer := kind(params)).load_state_dict(saved)
        return optimizer

    assert_follows_torchs(optim, make)


@pytest.mark.parametrize("again", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_goes_on_from_an_int_for_a_count(optim, again):
    def make(kind, params):
        (optimizer := kind(params)).load_state_dict(checkpoint(params, 3))
        optimizer.state[params[0]]["step"] = 5
        del optimizer.param_groups[0]["capturable"]
        return again(optimizer)

    assert_follows_torchs(optim, make)


def test_a_loaded_group_keeps_the_optimizers_value_for_what_it_lacks(optim):
    def make(kind, params):
        saved = checkpoint(params, 3)
        if kind is optim.AdamW:
            del saved["param_groups"][0]["eps"]
        (optimizer := kind(params, eps=0.1)).load_state_dict(saved)
        return optimizer

    assert_follows_torchs(optim, make)


def test_another_optimizers_state_is_refused(optim):
    train(other := torch.optim.SGD(params := parameters(), 0.3, momentum=0.9), params, [1])
    with pytest.raises(ValueError, match="the loaded state has no exp_avg, exp_avg_sq, step"):
        (optimizer := optim.AdamW(params)).load_state_dict(other.state_dict())
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 1e-3


def test_a_grad_scaler_unscales_and_skips(optim):
    found = []
    for kind in (optim.AdamW, torch.optim.AdamW):
        optimizer, scaler = (
            kind(params := parameters(), eps=1.0, fused=True),
            torch.amp.GradScaler(DEVICE.type),
        )
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale(sum(p.cos().sum() for p in params) * factor).backward()
            scaler.step(optimizer), scaler.update()
        found.append((params, optimizer.state[params[0]]["step"].item()))
    assert_close(*found)


def test_a_sparse_gradient_is_refused_before_any_group_moves(optim):
    optimizer = optim.AdamW(grouped(params := parameters()))
    params[0].grad, params[4].grad = torch.ones_like(params[0]), torch.ones_like(params[4]).to_sparse()
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        optimizer.step()
    assert_close(params, parameters(), rtol=0, atol=0)
    assert not any(state["step"] for state in optimizer.state.values())


@pytest.mark.parametrize("name", ["amsgrad", "maximize", "differentiable"])
def test_an_option_that_it_lacks_is_refused_at_once(optim, name):
    with pytest.raises(ValueError, match=f"no option '{name}'"):
        optim.AdamW(parameters(), **{name: True})
    with pytest.raises(ValueError, match=f"no option '{name}'"):
        optim.AdamW(parameters()).add_param_group({"params": parameters(), name: True})


def test_capture_is_refused_unless_every_group_is_capturable(optim, ops, monkeypatch):
    optimizer = optim.AdamW(grouped(params := parameters()))
    optimizer.param_groups[0]["capturable"] = True
    monkeypatch.setattr(f"{ops.__package__}._runtime.dispatch.optimizer.is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="graph capture of step.*capturable is False"):
        train(optimizer, params, [1])
    assert not optimizer.state


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["never", "too late", "in a checkpoint"])
def test_a_capture_needs_the_counts_on_the_gpu(optim, when):
    params, expected = parameters(), parameters()
    ours, theirs = optim.AdamW(params, 0.05), torch.optim.AdamW(expected, 0.05)
    for param, other in zip(params, expected, strict=True):
        param.grad = other.grad = torch.randn_like(param)
    if when == "in a checkpoint":
        theirs.load_state_dict(saved := checkpoint(params, 7))
        saved["param_groups"][0]["capturable"] = True
        ours.load_state_dict(copy.deepcopy(saved))
    ours.step(), theirs.step()
    ours.param_groups[0]["capturable"] = when != "never"
    refusal = nullcontext() if when == "in a checkpoint" else pytest.raises(RuntimeError, match="capturable")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), refusal:
        ours.step()
    for _ in range(3 if when == "in a checkpoint" else 0):
        graph.replay(), theirs.step()
    assert_close(params, expected)


def test_a_step_is_one_launch(optim, ops):
    params = [torch.nn.Parameter(torch.ones(n)) for n in range(1, 30)]
    sum(p.sum() for p in params).backward()
    assert [launch.name for launch in launches_of(ops, optim.AdamW(params).step)] == ["adamw_listed"]


def test_options_that_it_lacks_are_refused(optim):
    params = parameters()
    (optimizer := optim.AdamW(params)).load_state_dict(torch.optim.AdamW(params, amsgrad=True).state_dict())
    with pytest.raises(ValueError, match="no option 'amsgrad'"):
        train(optimizer, params, [1])
    with pytest.raises(ValueError, match="learning rate"):
        optim.AdamW(params, lr=-1)


def test_any_list_op_becomes_one(package_of):
    ops = package_of(
        '''
        [momentum_step]
        signature = "p: Tensor, g: Tensor, momentum_buffer: Tensor, lr: float = 0.1, momentum: float = 0.9"
        formula = """
        momentum_buffer = momentum * momentum_buffer + g
        p = p - lr * momentum_buffer
        """
        mutates = ["p", "momentum_buffer"]
        foreach = true
        '''
    ).ops
    optim = importlib.import_module(f"{ops.__package__}.optim")
    assert optim.__all__ == ["ForeachOptimizer"]

    class Momentum(optim.ForeachOptimizer):
        update = ops.momentum_step_foreach

    params, expected = parameters(), parameters()
    train(Momentum(params, momentum=0.5), params, range(1, 5))
    train(torch.optim.SGD(expected, lr=0.1, momentum=0.5), expected, range(1, 5))
    assert_close(params, expected)
    with pytest.raises(TypeError, match="no option 'rate'; it has lr, momentum"):
        Momentum(params, rate=1)


def test_ema_takes_a_whole_state_dict(ops):
    model = torch.nn.BatchNorm1d(6).to(DEVICE)
    model.register_buffer("mask", torch.ones(3, dtype=torch.bool, device=DEVICE))
    averages, expected = ([each.clone() for each in model.state_dict().values()] for _ in range(2))
    for _ in range(10):
        model(randn(8, 6))
    values = list(model.state_dict().values())
    for average, value in zip(expected, values, strict=True):
        torch.optim.swa_utils.get_ema_multi_avg_fn(0.75)([average], [value], None)
    assert_close(ops.ema_foreach(averages, values, 0.75), expected)
    assert 2 in [each.item() for each in averages if each.dtype is torch.int64]


@pytest.mark.gpu
def test_a_captured_step_follows_a_tensor_for_the_learning_rate(optim):
    params, expected, lr = parameters(), parameters(), torch.tensor(0.05, device=DEVICE)
    ours, theirs = optim.AdamW(params, lr, capturable=True), torch.optim.AdamW(expected, 0.05)
    for param, other in zip(params, expected, strict=True):
        param.grad = other.grad = torch.randn_like(param)
    ours.step(), theirs.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for rate in (0.1, 0.01, 0.02):
        theirs.param_groups[0]["lr"] = lr.fill_(rate).item()
        graph.replay(), theirs.step()
    assert_close(params, expected)
