"""Under autocast a formula has the dtypes that eager gives the same lines."""

import importlib
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import gemsgen
from gemsgen.translate import autocast

FORMULAS = [
    "x * y.exp(), x.sigmoid() + y, x.exp().to(x.dtype), torch.zeros_like(x.log1p())",
    "x ** 2, 2 ** x, x.square(), 1 / x, torch.div(1, x), x / y, (x * x).rsqrt(), torch.arccos(x)",
    "x.sum(), x.sum(-1), x.mean(-1), x.sum(0, dtype=torch.float16), x.prod(-1), x.var(), x.amax(0)",
    "x.softmax(-1), F.log_softmax(x, 0), x.softmax(-1, dtype=torch.float16), x.logsumexp(-1)",
    "F.layer_norm(x, (4,)), F.rms_norm(x, (4,)), F.group_norm(x, 2), F.normalize(x), x.norm(), x.norm(1, -1)",
    "F.mse_loss(x, y), F.huber_loss(x, y, reduction='none') * x, F.cross_entropy(x, y.argmax(-1))",
    "F.gelu(x), F.mish(x), F.softplus(x), F.logsigmoid(x), F.cosine_similarity(x, y), torch.special.expm1(x)",
    "torch.atan2(x, y.float()[0, 0]), torch.addcmul(x, y, y.float()[0, 0]), torch.addcmul(x, y, y)",
    "F.prelu(x.float(), y[0].float()), F.prelu(x.float(), y[0].float()) + x.float(), x.double().exp()",
    "torch.cat([x.exp(), y]), x.exp()[1:].T, x.clone().exp_(), x.long().sum(), (x > 0).exp()",
]


@pytest.fixture(scope="module")
def mine(package_of):
    tables = (f'[f{i}]\nsignature = "x: Tensor, y: Tensor"\nformula = "{f}"' for i, f in enumerate(FORMULAS))
    return package_of("\n".join(tables)).ops


def eager(index):
    return eval(f"lambda x, y: ({FORMULAS[index]})", {"torch": torch, "F": F})


@contextmanager
def on_a_fake_gpu():
    """`torch.autocast` turns itself off without a GPU, but its lists are there in every build."""
    with FakeTensorMode():
        torch.set_autocast_enabled("cuda", True)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("index", range(len(FORMULAS)))
def test_dtypes_values_and_gradients(mine, index):
    x, y = ((torch.rand(4, 4, device=DEVICE) * 0.8 + 0.1).half().requires_grad_() for _ in range(2))
    with torch.autocast(DEVICE.type, torch.float16):
        found = getattr(mine, f"f{index}")(x, y), eager(index)(x, y)
    assert_close(*found, rtol=4e-3, atol=2e-3)
    found = found[0], eager(index)(x.float(), y.float())  # eager's own gradient of a half is rough
    gradients = (torch.autograd.grad(sum(r.float().cos().sum() for r in each), x) for each in found)
    assert_close(*gradients, rtol=2e-2, atol=5e-2)
    assert [r.dtype for r in getattr(mine, f"f{index}")(x, y)] == [r.dtype for r in eager(index)(x, y)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "text",
    [
        "F.conv1d(x[None], y[:, None, :3], groups=n)",
        "F.conv1d(x, w, b, groups=x.shape[0])",
        "F.prelu(x, b)",
        "F.hinge_embedding_loss(x, y)",
        "F.cosine_similarity(x, y)",
    ],
)
def test_parameters_without_a_type_are_converted_too(text, dtype):
    given = {"x": randn(4, 4).to(dtype), "y": randn(4, 4).sign().to(dtype), "n": 4}
    given |= {"w": randn(4, 1, 3), "b": randn(4)}
    arguments = {name: value for name, value in given.items() if name in compile(text, "", "eval").co_names}
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_close(gemsgen.op(text)(**arguments), eval(text, {"F": F}, arguments), rtol=2e-2, atol=2e-2)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the first test has a real GPU")
@pytest.mark.parametrize("index", range(7))  # a CPU build cannot index a fake GPU tensor
def test_the_lists_for_cuda(mine, index):
    with on_a_fake_gpu():
        x, y = (torch.empty(4, 4, dtype=torch.half, device="cuda") for _ in range(2))
        assert [r.dtype for r in getattr(mine, f"f{index}")(x, y)] == [r.dtype for r in eager(index)(x, y)]


def test_every_function_on_torchs_lists_has_a_rule(built_in):
    names = {
        name.removeprefix("aten::").partition(".")[0]
        for device in ("CPU", "CUDA")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device}")
    }
    assert "exp" in names and not (names & built_in.entries.keys()) - autocast._RULES.keys()


@pytest.mark.parametrize("way", ["eager", "compiled", "compiled inside", "exported", "vmap"])
def test_a_scaled_loss_does_not_overflow(ops, way):
    class Loss(torch.nn.Module):
        def forward(self, x, target):
            with torch.autocast(DEVICE.type, torch.float16):
                loss = ops.mse_loss(x, target, reduction="sum")
            return loss

    x, target = (randn(2, 8192) * 4).half()
    model, x = Loss(), x.requires_grad_()
    if way == "compiled":
        model = torch.autocast(DEVICE.type, torch.float16)(
            torch.compile(
                lambda *given: ops.mse_loss(*given, reduction="sum"), backend="aot_eager", fullgraph=True
            )
        )
    elif way == "compiled inside":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    elif way == "exported":
        model = torch.export.export(model, (x, target)).module()
    loss = torch.vmap(model)(x[None], target[None])[0] if way == "vmap" else model(x, target)
    assert_close(loss, F.mse_loss(x.float(), target.float(), reduction="sum"))
    assert loss > torch.finfo(torch.half).max
    assert_close(torch.autograd.grad(loss * 64, x)[0], 128 * (x - target))


def test_a_mean_takes_a_gradient_that_no_half_holds(ops):
    x, target = randn(2, 4096, dtype=torch.half).unbind()
    with torch.autocast(DEVICE.type, torch.float16):
        loss = ops.mse_loss(x.requires_grad_(), target)
    assert_close(torch.autograd.grad(loss * 2.0**16, x)[0], 32 * (x - target))


def test_lists_out_and_a_promotion(package_of):
    ops = package_of(
        """
        [power]
        formula = "x ** 2.5"
        foreach = true
        [declared]
        formula = "x.exp()"
        promotion = "default"
        """
    ).ops
    x = randn(5, dtype=torch.half).abs()
    # The rule for a GPU's `pow`, on any device.
    with patch.object(importlib.import_module(f"{ops.__package__}._runtime.shapes.amp"), "_is_listed"):
        with torch.autocast(DEVICE.type, torch.float16):
            assert_close(ops.power_foreach([x, x[:3]]), [x.float() ** 2.5, x[:3].float() ** 2.5])
            assert_close(ops.power_(x.clone()), (x**2.5).half())
            assert_close(ops.declared(x), x.exp().half())
