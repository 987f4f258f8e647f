"""The ready AdamW, and an optimizer made from a user's op."""

import copy
import importlib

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
