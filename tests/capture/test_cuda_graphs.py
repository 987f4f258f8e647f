"""With `mode="reduce-overhead"` a graph is replayed, or the report says why it is not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from support.compiled import (
    GatedLayer,
    assert_near,
    compiled,
    strict,  # noqa: F401
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import gemsgen


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_every_mode_of_torchs_is_taken(mode):
    x = randn(4, 8)
    torch.testing.assert_close(compiled(lambda x: F.silu(x) * x, mode=mode)(x), F.silu(x) * x)
    is_noted = "its tensors are not on a GPU" in repr(gemsgen.report())
    assert is_noted == (DEVICE.type == "cpu" and mode in ("reduce-overhead", "max-autotune"))


def is_replayed(step):
    with torch.profiler.profile() as profile:
        step()
    names = [each.name for each in profile.events()]
    return "cudaGraphLaunch" in names and "aten::mm" not in names


class Tower(nn.Module):
    """It updates buffers, and returns a tensor that no loss uses."""

    def __init__(self):
        super().__init__()
        self.norm, self.layers = nn.BatchNorm1d(8), nn.ModuleList(GatedLayer() for _ in range(2))

    def forward(self, x):
        x = self.norm(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        h = x[None, None].bfloat16()
        h = checkpoint(F.scaled_dot_product_attention, h, h, h, use_reentrant=False)
        return (x.square().mean() + h.mean()), x


@pytest.mark.gpu
def test_training_on_cuda_graphs_follows_eager():
    def step(model, run, x):
        model.zero_grad()
        loss = run(x)[0]
        loss.backward()
        with torch.no_grad():
            for each in model.parameters():
                each -= 0.1 * each.grad
        return loss.item()

    eager = Tower().cuda()
    ours = copy.deepcopy(eager)
    fast = compiled(ours, mode="reduce-overhead")
    for rows in (16, 16, 16, 16, 24, 24, 24, 16, 16, 16):
        x = randn(rows, 8)
        assert step(ours, fast, x) == pytest.approx(step(eager, eager, x), 1e-2)
    assert_near(ours.state_dict().values(), eager.state_dict().values())
    assert is_replayed(lambda: step(ours, fast, x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "block",
    [lambda t: F.dropout(t * 2) * 3, lambda t: t * (torch.rand(t.shape, device="cuda") < 0.5)],
    ids=["fused", "in eager"],
)
def test_each_replay_draws_a_new_mask_and_checkpointing_repeats_it(block):
    fast = compiled(lambda x: checkpoint(block, x, use_reentrant=False), mode="reduce-overhead")
    x, masks = randn(16, 16).requires_grad_(), set()

    def step():
        x.grad, y = None, fast(x)
        y.sum().backward()
        torch.testing.assert_close(x.grad * x, y)
        masks.add(repr((y == 0).tolist()))

    for _ in range(4):
        step()
    assert is_replayed(step) and len(masks) == 5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: F.silu(x.cpu().cuda()) * 2, "a tensor on cpu too"),
        (lambda x: F.silu(x.add_(1)) * 2, "changes an input in place"),
    ],
)
def test_a_graph_that_cannot_be_captured_says_why(function, reason):
    fast = compiled(function, options={"mode": "reduce-overhead", "check": True})
    with pytest.warns(gemsgen.SpecWarning, match=reason):
        for x in randn(3, 4, 8):
            torch.testing.assert_close(fast(x.clone()), function(x.clone()))
    assert reason in repr(gemsgen.report())
