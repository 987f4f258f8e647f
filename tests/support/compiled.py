"""A small model for the backend's tests, and ways to see what the backend has made of a function."""

import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from torch import nn

import gemsgen
from gemsgen.capture import record, region_ops


@pytest.fixture(autouse=True)
def strict(tmp_path_factory, monkeypatch):
    """A region that falls back to eager, or a graph that is given up on, is a warning, and so fails here."""
    monkeypatch.setenv("GEMSGEN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "regions"))
    monkeypatch.setattr(record, "findings", record.Findings())
    monkeypatch.setattr(region_ops, "_built", {})
    torch.compiler.reset()
    with warnings.catch_warnings(action="error", category=gemsgen.SpecWarning):
        yield


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8))

    def forward(self, x):
        variance = x.pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(variance + 1e-6))


class GatedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up_proj, self.down_proj = Norm(), nn.Linear(8, 16, False), nn.Linear(8, 8, False)

    def forward(self, stream):
        both = self.up_proj(self.norm(stream))
        gate, up = both[..., :8], both[..., 8:]
        return stream + self.down_proj(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.Sequential(*(GatedLayer() for _ in range(3))), nn.Linear(8, 5, False)

    def forward(self, x, labels):
        logits = self.head(self.layers(x))
        return F.cross_entropy((2 * logits.tanh()).view(-1, 5), labels.view(-1))


def batch(length=3):
    return randn(2, length, 8), torch.randint(5, (2, length), device=DEVICE)


def example():
    return Model().to(DEVICE), batch()


def compiled(function, **settings):
    return torch.compile(function, backend=gemsgen.backend, **settings)


class Recorded:
    """The backend, with the names of the calls that it leaves in Dynamo's graphs."""

    def __init__(self, **options):
        self.calls, self.options = [], options

    def __call__(self, graph, inputs):
        run = gemsgen.backend(graph, inputs, options=self.options)
        graphs = (each.graph for each in graph.modules() if isinstance(each, torch.fx.GraphModule))
        nodes = (node for each in graphs for node in each.nodes if node.op.startswith("call"))
        self.calls += [getattr(node.target, "__name__", node.target) for node in nodes]
        return run


def outcome(function, arguments, parameters=()):
    arguments = [each.detach().clone().requires_grad_(each.is_floating_point()) for each in arguments]
    results = function(*(each.clone() for each in arguments))
    results = results if isinstance(results, tuple) else (results,)
    leaves = [each for each in (*arguments, *parameters) if each.requires_grad]
    loss = sum(each.float().cos().sum() for each in results)
    looks = [[each.requires_grad, *each.stride()] for each in results]
    return results, looks, torch.autograd.grad(loss, leaves, materialize_grads=True)


def calls_left(function, *arguments, compiler=None, **tolerances):
    """Checks the compiled function against eager, and returns the calls in its graphs."""
    compiler, parameters = compiler or Recorded(), list(getattr(function, "parameters", list)())
    got = outcome(torch.compile(function, backend=compiler), arguments, parameters)
    torch.testing.assert_close(got, outcome(function, arguments, parameters), **tolerances)
    return compiler.calls


def profiled(step):
    """How often a step, once it is warm, calls each of ATen's ops and each region."""
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()

    def is_own(event):  # and no part of another op
        parent = event.cpu_parent
        return parent is None or not parent.name.startswith(("aten::", "gemsgen::")) and is_own(parent)

    return Counter(event.name.removeprefix("aten::") for event in profile.events() if is_own(event))


def assert_near(got, wanted, share=0.02):
    """For halves: each tensor is within this share of its norm."""
    for a, b in zip(got, wanted, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert (a.float() - b.float()).norm() <= share * b.float().norm()
