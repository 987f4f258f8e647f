"""`torch.compile(backend="gemsgen")` and `gemsgen.scan` keep a model's meaning, and fuse what gains."""

import importlib.metadata
import json
import multiprocessing
import os
import sys
import threading
import tomllib
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from conftest import DEVICE, ROOT, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import gemsgen
from gemsgen.bench.training import Training
from gemsgen.capture import backend
from gemsgen.cli import main
from gemsgen.errors import GemsgenError


@pytest.fixture(autouse=True)
def strict(tmp_path_factory, monkeypatch):
    """A region that falls back to eager, or a graph that is given up on, is a warning, and so fails here."""
    monkeypatch.setenv("GEMSGEN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "regions"))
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
        self.norm, self.up_proj, self.down_proj = Norm(), nn.Linear(8, 16), nn.Linear(8, 8)

    def forward(self, stream):
        both = self.up_proj(self.norm(stream))
        gate, up = both[..., :8], both[..., 8:]
        return stream + self.down_proj(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.Sequential(*(GatedLayer() for _ in range(3))), nn.Linear(8, 5)

    def forward(self, x, labels):
        logits = self.head(self.layers(x))
        return F.cross_entropy((2 * logits.tanh()).view(-1, 5), labels.view(-1))


def batch(length=3):
    return randn(2, length, 8), torch.randint(5, (2, length), device=DEVICE)


def example():
    return Model().to(DEVICE), batch()


class Recorded:
    """The backend, with the names of the calls that it leaves in its graphs."""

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


def test_a_model_keeps_only_its_matmuls_and_a_new_length_builds_nothing():
    model, arguments = example()
    calls = calls_left(model, *arguments)
    assert not {"rsqrt", "silu", "tanh", "cross_entropy"} & set(calls) and calls.count("linear") == 7
    built = set(backend._built)
    assert "rsqrt" not in calls_left(model, *batch(5))
    compiled = torch.compile(model, backend=gemsgen.backend, dynamic=True)
    torch.testing.assert_close(compiled(*(arguments := batch(7))), model(*arguments))
    assert set(backend._built) == built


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
    return h.cos().cumsum(0).exp().neg(), torch.cat([x * 2, y * 3])[1:].exp().sin()


def checkpointed(x, y):
    return checkpoint(lambda a, b: (F.silu(a) * b) @ b.T, x, y, use_reentrant=False)


@pytest.mark.parametrize(
    ("function", "gone", "kept"),
    [
        (mutated_between, {"sin", "cos"}, {"mul_", "add"}),
        (temporary_in_place, {"iadd", "relu"}, {"matmul"}),
        (modes, {"sqrt", "mse_loss"}, {"_set_grad_enabled", "_enter_autocast"}),
        (strides_and_unknown_steps, {"sin", "exp"}, {"cumsum"}),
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


@pytest.mark.parametrize("block", [lambda t: F.dropout(t * 2) * 3, F.dropout], ids=["fused", "in eager"])
def test_checkpointing_recomputes_with_the_same_dropout_mask(block):
    x = randn(4, 8).requires_grad_()
    y = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), backend=gemsgen.backend)(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad * x, y)


def test_results_share_memory_as_in_eager_and_keep_their_whole_gradients():
    def function(x):
        h = (x * 2).sin()
        return h, h[0], x.T, (h * h).exp()

    x = randn(2, 3).requires_grad_()
    h, row, transposed, last = torch.compile(function, backend=gemsgen.backend)(x)
    assert (row.data_ptr(), transposed.data_ptr()) == (h.data_ptr(), x.data_ptr())
    torch.testing.assert_close(torch.autograd.grad(last.sum(), h)[0], 2 * h * last)


def attending(make_mask):
    def function(q, k, v):
        batch, heads, length, width = k.shape
        k, v = (each[:, :, None].expand(batch, heads, 2, length, width) for each in (k, v))
        k, v = (each.reshape(batch, 2 * heads, length, width) for each in (k, v))
        places = torch.arange(length, device=q.device)
        mask = make_mask(places[:, None], places, q)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=0.3)

    return function


def changed_later(row, column, q):
    mask = column <= row
    mask[-1].logical_and_(q[0, 0, :, 0] < 9)
    return mask


MASKS = {
    "causal": (lambda row, column, q: column <= row, [True, True, True]),
    "a window": (lambda row, column, q: (column <= row) & (row - column < 6), [True, True, False]),
    "the other triangle": (lambda row, column, q: column >= row, [False] * 3),
    "from data": (lambda row, column, q: (column <= row) & (q[0, 0, :, 0] < 9), [False] * 3),
    "random": (lambda row, column, q: (column <= row) & (torch.rand_like(row * 1.0) < 2), [False] * 3),
    "changed later": (changed_later, [False] * 3),
}


@pytest.mark.parametrize("name", MASKS)
def test_attention_loses_a_mask_only_where_its_sizes_make_it_causal(name):
    function, expected = attending(MASKS[name][0]), MASKS[name][1]
    compiled, dropped = torch.compile(function, backend=gemsgen.backend), []
    for length in (4, 5, 8):
        arguments = [randn(2, length, heads, 8).transpose(1, 2) for heads in (4, 2, 2)]
        torch.testing.assert_close(outcome(compiled, arguments), outcome(function, arguments))
        with torch.profiler.profile(record_shapes=True) as profile:
            outcome(compiled, arguments)
        (call,) = (each for each in profile.events() if each.name == "aten::scaled_dot_product_attention")
        dropped.append(not call.input_shapes[3])
    assert dropped == expected


@pytest.mark.parametrize(
    ("query", "repeats"), [((2, 1), (2, 2)), ((2, 4), (4, 2)), ((4,), (2, 2)), ((3, 2, 4), (2, 2))], ids=str
)
def test_heads_stay_repeated_unless_the_query_has_one_for_each(query, repeats):
    def function(q, *both):
        k, v = (
            each[:, :, None].expand(2, -1, n, 6, 8).reshape(2, 4, 6, 8)
            for each, n in zip(both, repeats, strict=True)
        )
        return F.scaled_dot_product_attention(q, k, v, torch.ones(6, 6, dtype=bool, device=DEVICE).tril())

    assert "attention" in calls_left(
        function, randn(*query, 6, 8), *(randn(2, 4 // n, 6, 8) for n in repeats)
    )


def test_a_large_matmul_of_odd_width_is_padded(monkeypatch):
    monkeypatch.setattr(backend.padding, "DEVICES", (DEVICE.type,))
    monkeypatch.setattr(backend.padding, "SHORTEST_SIDE", 8)
    for width, rows, expected in ((9, 8, "padded_linear"), (16, 8, "linear"), (9, 2, "linear")):
        torch.compiler.reset()
        # Sums of small whole numbers are exact, so they do not depend on which kernel torch's matmul takes.
        arguments = (randn(*shape).round().bfloat16() for shape in ((rows, 8), (width, 8), (1, width)))
        assert calls_left(lambda x, w, b: F.linear(input=x, weight=w, bias=b), *arguments) == [expected]


def test_a_step_that_gains_nothing_stays_in_eager():
    assert calls_left(lambda x, y: (x + y) @ y.T, randn(3, 4), randn(3, 4)) == ["add", "getattr", "matmul"]


def test_scan_writes_specs_that_the_backend_then_uses(tmp_path, package_of):
    model, arguments = example()
    found = gemsgen.scan(model, *arguments)
    counts = {each.name: each.count for each in found.regions}
    assert counts == {"add_norm": 2, "gated_layer": 3, "fused_norm": 1, "tanh_cross_entropy": 1}
    assert "test_backend.py:" in repr(found) and "linear: it is a matmul" in repr(found)
    found.write(tmp_path / "model.toml")
    text = (tmp_path / "model.toml").read_text()
    assert tomllib.loads(text)["fused_norm"] | {"doc": ""} == {
        "signature": "x: Tensor, weight: Tensor",
        "formula": "variance = x.pow(2).mean(-1, keepdim=True)\n"
        "return weight * (x * torch.rsqrt(variance + 1e-06))\n",
        "dtypes": ["floating"],
        "shapes": {"x": [2, 3, 8], "weight": [8]},
        "doc": "",
    }
    package = package_of(text.replace("variance", "mean_square").replace("F.silu", "F.gelu"))
    package.assert_valid("tanh_cross_entropy")
    with pytest.warns(
        gemsgen.SpecWarning, match="no op for these regions.*\n    gated_layer at test_backend.py"
    ):
        calls = calls_left(model, *arguments, compiler=Recorded(package=sys.modules[package.ops.__package__]))
    assert calls.count("add_norm") == 2 and "silu" in calls


def test_the_scan_command(tmp_path):
    arguments = ["scan", f"{__file__}:example", "-o", tmp_path / "m.toml", "--json", tmp_path / "m.json"]
    arguments += ["--package", ROOT / "generated"]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert "Wrote 4 specs" in result.output and "generated lacks add_norm, " in result.output
    assert {each["name"] for each in json.loads((tmp_path / "m.json").read_text())["regions"]} == set(
        tomllib.loads((tmp_path / "m.toml").read_text())
    )
    result = CliRunner().invoke(main, ["scan", f"{__file__}:batch"])
    assert result.exit_code == 1 and "has to return a model and its arguments" in result.output


def test_the_backend_has_an_entry_point():
    entries = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    value = entries["torch_dynamo_backends"]["gemsgen"]
    assert importlib.metadata.EntryPoint("gemsgen", value, "").load() is gemsgen.backend


def test_a_rehearsal_finds_the_kernels_of_a_step_and_changes_nothing(monkeypatch):
    model, arguments = example()
    model.layers.insert(1, nn.Dropout())
    noted, rehearsal = {}, backend.rehearsal
    monkeypatch.setattr(rehearsal, "compile_kernels", lambda own: noted.update(rehearsal.launches_of(own)))
    compiled, losses = torch.compile(model, backend=gemsgen.backend), []
    for _ in range(2):
        torch.manual_seed(0)
        losses.append(compiled(*arguments))
    assert losses[0] == losses[1]
    packages = {key[1].__module__.partition(".")[0] for key in noted}
    launchers = [sys.modules[f"{package}._runtime.launch.arguments"].Launcher for package in packages]
    with ExitStack() as stack:
        spies = [
            stack.enter_context(patch.object(c, "values", autospec=True, side_effect=c.values))
            for c in launchers
        ]
        with ThreadPoolExecutor(1) as thread:  # which has to plan its calls anew
            thread.submit(torch.autograd.set_multithreading_enabled, False).result()
            thread.submit(lambda: compiled(*arguments).backward()).result()
    launched = {call.args[0].launch.kernel for spy in spies for call in spy.call_args_list}
    assert len(launched) > 8 and launched <= noted.keys()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_other_processes_do_the_jobs_and_none_hangs_for_good(tmp_path, monkeypatch):
    def job(number):
        (tmp_path / str(number)).write_text(str(os.getpid()))
        return 1 / number

    monkeypatch.setattr(backend.rehearsal, "LIFETIME", 2)
    backend.rehearsal.in_background([*(partial(job, number) for number in range(5)), threading.Event().wait])
    for child in multiprocessing.active_children():
        child.join(60)
    assert not multiprocessing.active_children()
    assert os.getpid() not in [int((tmp_path / str(number)).read_text()) for number in range(5)]


def test_the_benchmark_notices_a_wrong_op(monkeypatch):
    def is_right():
        torch.compiler.reset()
        training = Training(nn.Sequential(nn.Linear(8, 8), Norm()), [randn(2, 8)], {}, DEVICE)
        return training.use("gemsgen") and training.errors()[1]

    assert is_right()
    wrong = {key: op._replace(function=lambda *args: args[0] * args[1]) for key, op in backend._built.items()}
    monkeypatch.setattr(backend, "_built", wrong)
    assert not is_right()


def test_the_benchmark_gives_each_step_a_new_length():
    lengths, model = [], Model()
    model.register_forward_pre_hook(lambda _, arguments: lengths.append(arguments[1].shape[1]))
    assert Training(model, batch(120), {}, DEVICE).new_lengths() > 0
    assert len(set(lengths)) == len(lengths) == 52
    with pytest.raises(GemsgenError, match="a length of at least 104"):
        Training(model, batch(100), {}, DEVICE).new_lengths()


def test_a_model_and_its_layers_from_transformers(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "tools")
    import try_architectures
    import try_transformers

    found = try_architectures.check(("llama", "language", "CausalLM"))
    assert found.verdict == "same" and found.fused > 0.9 * found.total, found.detail
    for name in ("LlamaRMSNorm", "apply_rotary_pos_emb"):
        subject = try_transformers.Subject("transformers.models.llama.modeling_llama", name)
        assert try_transformers.check(subject).verdict == "accepted"


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).to(DEVICE)


def test_a_model_from_transformers_trains_with_checkpointing(llama):
    """Torch recomputes a layer under a dispatch mode, which has to see the ops of the forward pass again."""
    llama.train().gradient_checkpointing_enable()
    tokens, compiler = torch.randint(50, (2, 8), device=DEVICE), Recorded()

    def step(run):
        loss = run(input_ids=tokens, labels=tokens, use_cache=False).loss
        return loss, torch.autograd.grad(loss, list(llama.parameters()))

    torch.testing.assert_close(step(torch.compile(llama, backend=compiler)), step(llama))
    assert "tag_activation_checkpoint" in compiler.calls and "rsqrt" not in compiler.calls


def test_a_model_from_transformers_generates(llama):
    """The first call takes the prompt, and each later one a single token and a longer cache."""
    tokens, compiler = torch.randint(3, 50, (2, 8), device=DEVICE), Recorded()
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0, "do_sample": False}

    def logits():
        return llama.generate(tokens, output_logits=True, return_dict_in_generate=True, **options).logits

    expected = logits()
    llama.forward = torch.compile(llama.forward, backend=compiler)
    torch.testing.assert_close(logits(), expected)
    assert "linear" in compiler.calls and "rsqrt" not in compiler.calls
