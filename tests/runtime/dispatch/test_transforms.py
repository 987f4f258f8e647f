"""Subclasses, `vmap` and other transforms. `tests/ops/test_every_op_in_pytorch.py` tries each op in them."""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, assert_identical, randn
from support.ahead_of_time import launches_of
from torch.func import functionalize, grad, hessian, jacfwd, vmap
from torch.testing import assert_close

FORMULAS = {
    "norm": "F.layer_norm(x, w.shape, w).softmax(0) * x.shape[0]",
    "viewed": "torch.cat([x.T.flatten()[::2] * w[0], w.repeat(2), x[1]])",
    "whole": "(x - x.mean()) * w.amax() + x.diagonal().sum()",
    "gathered": "x.gather(-1, x.argmax(-1, keepdim=True)) * (w * torch.arange(6, device=w.device))[None]",
    "stacked": "torch.stack([x.sum(-1), x[:, 0] * w[1]], -1).flatten()",
}


@pytest.fixture(scope="module")
def mine(package_of):
    tables = (f'[{n}]\nsignature = "x: Tensor, w: Tensor"\nformula = "{f}"' for n, f in FORMULAS.items())
    return package_of("\n".join([*tables, '[halved]\nformula = "(x + s) // 2"'])).ops


def eager(name):
    return eval(f"lambda x, w: {FORMULAS[name]}", {"torch": torch, "F": F})


def loss_of(f):
    return lambda x, w: f(x, w).sin().sum()


BATCHED = {
    "both": lambda f, x, w: vmap(f)(x[0], w[0]),
    "one, in the middle": lambda f, x, w: vmap(f, (1, None))(x[0].transpose(0, 1).contiguous(), w[0, 0]),
    "nested": lambda f, x, w: vmap(vmap(f, (0, None)), (1, 0))(x, w[0]),
    "per-sample gradients": lambda f, x, w: vmap(grad(loss_of(f), (0, 1)), (0, None))(x[0], w[0, 0]),
    "gradient of a batch": lambda f, x, w: grad(loss_of(vmap(f, (0, None))), (0, 1))(x[0], w[0, 0]),
    "forward mode of a batch": lambda f, x, w: jacfwd(loss_of(vmap(f, (0, None))), 1)(x[0], w[0, 0]),
    "hessian": lambda f, x, w: hessian(loss_of(f), 1)(x[0, 0], w[0, 0]),
    "vectorized jacobian": lambda f, x, w: torch.autograd.functional.jacobian(
        loss_of(f), (x[0, 0], w[0, 0]), vectorize=True
    ),
    "functionalized": lambda f, x, w: functionalize(vmap(grad(loss_of(f))))(x[0], w[0]),
    "of a functionalized": lambda f, x, w: grad(functionalize(loss_of(f)))(x[0, 0], w[0, 0]),
}


@pytest.mark.share(2)
@pytest.mark.parametrize("way", BATCHED)
@pytest.mark.parametrize("name", FORMULAS)
def test_views_and_reductions_in_a_batch(mine, name, way):
    x, w = randn(2, 3, 4, 6, dtype=torch.float64), randn(2, 3, 6, dtype=torch.float64)
    assert_close(BATCHED[way](getattr(mine, name), x, w), BATCHED[way](eager(name), x, w))


def test_a_batch_of_norms_is_one_launch_and_saves_statistics(ops):
    x, w = torch.randn(7, 5, 512, requires_grad=True), torch.randn(512)
    batched = vmap(lambda x: ops.layer_norm(x, (512,), w.to(x.device)))
    assert len(launches_of(ops, lambda: batched(x))) == 1
    x = x.detach().to(DEVICE).requires_grad_()
    found = batched(x), F.layer_norm(x, (512,), w.to(DEVICE))
    assert_close(*(torch.autograd.grad(y, x, x.cos()) for y in found), rtol=1e-4, atol=1e-4)


def test_a_sample_promotes_as_it_does_alone(mine):
    x, s = torch.tensor([[200, 250]], dtype=torch.uint8, device=DEVICE), torch.tensor([100], device=DEVICE)
    assert_identical(vmap(lambda x: mine.halved(x, s[0]))(x), (x + s[0]) // 2)
    assert_identical(vmap(mine.halved)(x, s), (x + s[0]) // 2)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_random_numbers_in_a_batch(ops, randomness):
    def with_gradient(x):
        y, pull_back = torch.func.vjp(ops.dropout, x)
        return y, pull_back(x)[0]

    x = torch.ones(2, 3, 500, device=DEVICE)
    y, gradient = vmap(vmap(with_gradient, randomness=randomness), randomness=randomness)(x)
    assert_identical(y, gradient)
    agreement = (y.view(6, 1, -1) == y.view(6, -1)).float().mean(-1).triu(1).sum() / 15
    assert agreement == 1 if randomness == "same" else 0.46 < agreement < 0.54


class Weight(torch.nn.Parameter):
    pass


class Counting(torch.Tensor):
    seen = []

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.seen.append(function)
        return super().__torch_function__(function, types, args, kwargs)


def test_subclasses(ops):
    x, w = randn(4, 6).as_subclass(Counting), Weight(randn(6))
    assert type(ops.mul(w, 2)) is torch.Tensor
    y = ops.swiglu(x, w)
    assert type(y) is Counting and ops.swiglu.library_op in Counting.seen
    assert_close(torch.autograd.grad(y.sum(), w)[0], F.silu(x).sum(0), check_device=False)
    expected = x.exp()
    assert ops.exp_(x) is x
    assert_close(x, expected)
    with torch.no_grad():
        expected = w * 0.5 + 0.5
        ops.ema_foreach([w, randn(3)], [torch.ones_like(w), randn(3)], 0.5)
    assert_close(w.data, expected)


def test_symbolic_trace_of_every_form(ops):
    def model(x, y):
        z = ops.add_(ops.dropout(input=x, p=0.0), ops.mul(2, other=y), alpha=2)
        return ops.exp_out(z, torch.empty_like(z)), ops.ema_foreach([z, y.clone()], [x, x], 0.5)[1]

    x, y = randn(2, 5)
    assert_close(torch.fx.symbolic_trace(model)(x, y), model(x, y))
