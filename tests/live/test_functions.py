"""`@gemsgen.op` on functions and methods, as a model's file has them."""

import copy
import enum
import functools
import inspect
import io
import linecache
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, ROOT, randn
from torch import nn

import gemsgen

SCALE = 2.0


@pytest.fixture(autouse=True, scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMSGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def scaled(x, factor=1):
    return x * SCALE * factor


@gemsgen.op
def gated(gate, up=None, act=F.silu):
    """A docstring."""
    if up is None:
        return act(gate), None
    return scaled(act(gate)) * up, None


class Norm(nn.LayerNorm):
    def __init__(self):
        super().__init__(4, device=DEVICE)
        self.config, self.act = SimpleNamespace(shift=0.5), nn.GELU("tanh")
        nn.init.normal_(self.weight)

    def _shifted(self, x):
        return x + self.config.shift

    @gemsgen.op
    def forward(self, x):
        h = super().forward(self._shifted(x) * x)
        return self.act(h) if self.training else h


def with_gradients(function, *arguments, leaves=()):
    result = function(*arguments)
    first = result[0] if isinstance(result, tuple) else result
    return result, torch.autograd.grad(first.cos().sum(), [*filter(torch.is_tensor, arguments), *leaves])


def assert_same(op, *arguments, layer=None):
    original = functools.partial(op.__wrapped__, layer) if layer is not None else op.__wrapped__
    leaves = list(layer.parameters()) if layer else []
    expected = with_gradients(original, *arguments, leaves=leaves)
    torch.testing.assert_close(with_gradients(op, *arguments, leaves=leaves), expected)


def leaf(*shape):
    return randn(*shape).requires_grad_()


def test_a_function_keeps_its_face_and_is_one_op():
    assert (gated.__name__, gated.__doc__) == ("gated", "A docstring.")
    assert list(inspect.signature(gated).parameters) == ["gate", "up", "act"]
    assert_same(gated, leaf(3), leaf(2, 3))
    assert_same(gated, leaf(3), None, functools.partial(F.leaky_relu, negative_slope=0.3))
    x = leaf(3)
    result = gated(x, up=x.detach())[0]
    assert [each.variable for each, _ in result.grad_fn.next_functions if each] == [x]
    with pytest.raises(TypeError, match="gated.. missing 1 required positional argument: 'gate'"):
        gated()


def test_constants_and_helpers_are_read_at_each_call(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_same(gated, leaf(3), leaf(3))
    monkeypatch.setitem(globals(), "scaled", lambda x: -x)
    assert_same(gated, leaf(3), leaf(3))


def test_attributes_are_read_at_each_call():
    layer = Norm()
    assert_same(layer.forward, leaf(3, 4), layer=layer)
    layer.config.shift, layer.weight = -2.0, nn.Parameter(randn(4))
    assert_same(layer.forward, leaf(3, 4), layer=layer)
    layer.bias = None
    assert_same(layer.eval().forward, leaf(3, 4), layer=layer)


class Mode(enum.Enum):
    PLAIN, DOUBLE = 1, 2


class Base(nn.Module):
    def act(self, x):
        return x.tanh()


class Middle(Base):
    def act(self, x):
        return x * 100


class Stock(Middle):
    def __init__(self):
        super().__init__()
        self.relu, self.drop, self.softmax = nn.ReLU6(inplace=True), nn.Dropout().eval(), nn.Softmax(-1)
        self.mode, self.kind, self.method, self.count = Mode.DOUBLE, "GELU_tanh", torch.Tensor.sigmoid, 2

    @gemsgen.op
    def forward(self, x):
        count = self.count
        count += 1
        h = super(Middle, self).act(x) * count  # noqa: UP008
        h = self.relu(h)
        g = self.softmax(self.drop(h))
        if self.mode is Mode.DOUBLE and "tanh" in self.kind.lower() and isinstance(self.relu, nn.Hardtanh):
            g = self.method(g)
        both = [g + h, torch.cat([g] * 2)]
        return g, both


def test_stock_layers_enums_and_named_base_classes():
    layer = Stock()
    assert_same(layer.forward, leaf(2, 3), layer=layer)
    assert type(layer(randn(3))[1]) is list


def test_what_has_no_source_is_refused():
    cached = functools.lru_cache(scaled)
    with pytest.raises(gemsgen.SpecError, match="cached has no source to read"):
        gemsgen.op(lambda x: cached(x))(randn(2))


def test_a_layer_with_hooks_is_not_inlined():
    layer = Norm()
    layer.act.register_forward_hook(lambda *_: None)
    with pytest.raises(gemsgen.SpecError, match="self.act has hooks"):
        layer(randn(3, 4))


def test_a_model_compiles_whole_before_its_first_call():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.cube = Norm(), gemsgen.op("x ** 3")
            self.tail = gemsgen.op(lambda x, n: scaled(x.sin()) + n)

        def forward(self, x):
            return self.tail(self.cube(self.norm(x)), 1)

    graphs, block, x = [], Block(), leaf(3, 4)
    compiled = torch.compile(block, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.testing.assert_close(with_gradients(compiled, x), with_gradients(block, x))
    calls = [str(node.target) for node in graphs[0].graph.nodes if node.op == "call_function"]
    assert sum(name.startswith("gemsgen") for name in calls) == 3
    block.norm.config.shift = 3.0
    torch.testing.assert_close(compiled(x), block(x))


def test_keys_hold_also_where_the_op_is_called_by_another():
    @gemsgen.op(grad={"x": "grad"}, dtypes=[torch.float32])
    def rounded(x):
        return x.round()

    x = leaf(3)
    outer = gemsgen.op(lambda x: rounded(x * 2) + 1)
    assert torch.autograd.grad(outer(x).sum(), x)[0].tolist() == [2, 2, 2]
    with pytest.raises(NotImplementedError, match="float64"):
        rounded(x.double())


def test_updates_and_lists():
    @gemsgen.op(foreach=True)
    def step(param, grad, lr=0.5):
        param -= lr * grad

    parameters = [torch.ones(n, device=DEVICE) for n in (1, 2)]
    assert step(parameters[0], parameters[0].clone()) is None
    step.foreach(parameters, [each * 4 for each in parameters], lr=0.25)
    assert [each.tolist() for each in parameters] == [[0], [0, 0]]


def test_a_raise_for_these_options_is_the_functions_own():
    @gemsgen.op
    def f(x, mode):
        if mode != "a":
            raise KeyError("no such mode")
        return x

    with pytest.raises(KeyError, match="no such mode"):
        f(randn(2), "b")


def line_of(text):
    return next(i for i, line in enumerate(linecache.getlines(__file__), 1) if line.strip().startswith(text))


def test_what_no_call_could_take_is_refused_at_once_with_its_line():
    with pytest.raises(gemsgen.SpecError) as caught:

        @gemsgen.op
        def f(x):
            h = self_made(x)
            return h * 2

        def self_made(x):
            return x.argsort(-1)

        f(randn(2))  # a helper that is defined later is found here
    assert str(caught.value).startswith(
        f"{__file__}:{line_of('return x.argsort')}: f: argsort needs a whole row"
    )
    assert str(caught.value).endswith(f"called from {__file__}:{line_of('h = self_made')}: h = self_made(x)")
    with pytest.raises(gemsgen.SpecError, match=r"did you mean sigmoid\?\n.*torch.sigmod"):
        gemsgen.op(lambda x: torch.sigmod(x))


def test_a_decorator_below_is_not_skipped():
    result = gemsgen.op(torch.no_grad()(scaled))(x := leaf(3), factor=3)
    assert not result.requires_grad
    torch.testing.assert_close(result, x * 6)
    with pytest.raises(gemsgen.SpecError, match="can only turn off gradients or autocast"):
        gemsgen.op(torch.inference_mode()(scaled))(x)


def test_a_notebook_has_source_and_exec_has_none():
    text, scope = "def f(x):\n    return x + 47\n", {}
    exec(compile(text, "<cell 1>", "exec"), scope)
    with pytest.raises(gemsgen.SpecError, match="the source of f cannot be found"):
        gemsgen.op(scope["f"])
    linecache.cache["<cell 1>"] = (len(text), None, text.splitlines(keepends=True), "<cell 1>")
    assert gemsgen.op(scope["f"])(torch.zeros(1, device=DEVICE)).item() == 47


def test_a_saved_model_loads_in_another_process_with_another_cache(tmp_path):
    from gemsgen import ops

    model = nn.Module()
    model.ops = [gemsgen.op("x + 1"), gemsgen.load('[f]\nformula = "x * 3"').f, ops.neg]
    model.ops += [gemsgen.op(lambda x: scaled(x, 5)), gemsgen.op("x + 1").in_place]
    assert copy.deepcopy(model).ops[:3] == model.ops[:3]
    torch.save(model, saved := io.BytesIO())
    script = (
        "import io, sys, torch; model = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)\n"
    )
    script += "print([op(torch.ones(1)).item() for op in model.ops])"
    environment = os.environ | {"GEMSGEN_BACKEND": "auto", "GEMSGEN_CACHE_DIR": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-c", script], input=saved.getvalue(), cwd=ROOT, env=environment, capture_output=True
    )
    assert run.stdout == b"[2.0, 3.0, -1.0, 10.0, 2.0]\n", run.stderr.decode()
