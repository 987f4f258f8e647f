"""Batch and instance norms in the backend's regions, with their running statistics."""

import copy

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from support.compiled import Recorded, assert_near, compiled, profiled, strict  # noqa: F401
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gemsgen

TOLERANCES = {"rtol": 1e-4, "atol": 1e-4}


class Block(nn.Module):
    """A ResNet's, with a norm on its shortcut too."""

    def __init__(self, norm=nn.BatchNorm2d, **options):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 1, bias=False) for _ in range(3))
        self.norms = nn.ModuleList(norm(4, **options) for _ in range(3))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        h = self.relu(self.norms[0](self.convs[0](x)))
        h = self.norms[1](self.convs[1](h))
        h += self.norms[2](self.convs[2](x))
        return self.relu(h)


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def image(rows=3):
    return randn(rows, 4, 5, 6).contiguous(memory_format=torch.channels_last)


def step(model, run, x):
    """The result, the gradients, and the buffers afterwards."""
    result = run(x := x.clone().requires_grad_())
    grads = torch.autograd.grad(result.float().cos().sum(), [x, *model.parameters()], materialize_grads=True)
    return [result, *grads, *map(torch.clone, model.buffers())]


def calls_left(model, rows=(3, 3), eager=None, **options):
    """Checks some steps against eager, and returns the calls in the graphs."""
    model, backend = model.to(DEVICE), Recorded(**options)
    eager, fast = (eager or copy.deepcopy(model)).to(DEVICE), torch.compile(model, backend=backend)
    for x in map(image, rows):
        assert_close(step(model, fast, x), step(eager, eager, x), **TOLERANCES)
    return set(backend.calls)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_norm_shares_a_region_with_the_add_and_the_relu(norm, training):
    model = Block(norm, affine=True, track_running_stats=True).train(training)
    assert calls_left(model).isdisjoint({"batch_norm", "instance_norm", "relu", "add", "iadd"})
    assert sorted(each.count for each in gemsgen.report().regions if "gradient" not in each.name) == [1, 1]


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"track_running_stats": False}, {"affine": False}], ids=str
)
def test_a_layers_options(options):
    calls = calls_left(Block(**options))
    assert "batch_norm" not in calls or "momentum" in options  # which is then read from a tensor


def test_new_sizes():
    assert "batch_norm" not in calls_left(Block(), rows=(3, 4, 9))


def test_the_option_check_does_not_update():
    assert "batch_norm" not in calls_left(Block(), check=True)


def test_checkpointing_updates_once():
    model, eager = Checkpointed(), Block()
    eager.load_state_dict(model.state_dict())
    assert "batch_norm" not in calls_left(model, eager=eager)


def test_autocast():
    model = Block().to(DEVICE)
    eager, x = copy.deepcopy(model), image()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, expected = step(model, compiled(model), x), step(eager, eager, x)
    assert_near(got, expected, 0.05)
    assert "batch_norm" not in {each.step for each in gemsgen.report().left_out}


def test_all_updates_share_two_launches():
    fast, x = compiled(Block().to(DEVICE)), image()
    ran = profiled(lambda: fast(x))
    assert (ran["_foreach_copy_"], ran["_foreach_add_"]) == (1, 1) and not {"copy_", "clone"} & set(ran)


class Sharing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.norm, self.function = nn.BatchNorm2d(4), function

    def forward(self, x):
        return self.function(self.norm, x)


def test_a_layer_that_is_called_twice_updates_in_order():
    model = Sharing(lambda norm, x: F.relu(norm(x)) * F.silu(norm(x * x)) + 1)
    assert "batch_norm" not in calls_left(model)


@pytest.mark.parametrize(
    "function",
    [
        lambda norm, x: (norm(x * 2), x.sin() * 3)[1],
        lambda norm, x: norm(x * 2).shape[0] * x.sin(),
        lambda norm, x: norm(x).relu() * (norm.running_mean.sum() + norm.num_batches_tracked),
        lambda norm, x: (norm.running_var * 2).sin()[:, None, None] * norm(x).relu(),
    ],
    ids=["unused", "used for its size", "read afterwards", "read before"],
)
def test_other_steps_see_the_update(function):
    calls_left(model := Sharing(function))
    assert model.norm.running_mean.all()


def test_a_scanned_package_serves(package_of):
    model = Block().to(DEVICE)
    found = gemsgen.scan(copy.deepcopy(model), image().requires_grad_())
    package = package_of(found.to_toml())
    assert "batch_norm" not in calls_left(model, package=package.ops, strict=True)


@pytest.mark.gpu
def test_cuda_graphs():
    model = Block().cuda()
    eager, fast = copy.deepcopy(model), compiled(model, mode="reduce-overhead")
    for x in map(image, [3] * 4):
        assert_close(step(model, fast, x), step(eager, eager, x), **TOLERANCES)


class Residual(nn.Module):
    """Each block's result has two readers, and so two gradients."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 1, bias=False) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(3))

    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.relu(norm(conv(x)) + x)
        return x


@pytest.mark.parametrize("rows", [(3, 3), (300, 290, 310)], ids=["rows", "summed"])
def test_a_blocks_backward_pass_adds_up_its_two_gradients(rows):
    model = Residual().to(DEVICE, torch.float64)  # in float32, eager's sums are 1e-2 from the true ones
    fast, eager = compiled(model), copy.deepcopy(model)
    for x in (image(count).double() for count in rows):
        assert_close(step(model, fast, x), step(eager, eager, x))
    counts = profiled(lambda: fast(x).sum().backward() or model.zero_grad())
    assert counts["add"] + counts["add_"] == 0
