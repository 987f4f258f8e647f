"""Random numbers: Philox itself, torch's generator, and the mask that backward draws again."""

import pytest
import torch
from conftest import DEVICE, assert_identical, randn
from torch.utils.checkpoint import checkpoint

from gemsgen.runtime.arithmetic import philox


@pytest.fixture(scope="module")
def draw(package_of):
    return package_of('[f]\nformula = "torch.rand_like(x), torch.rand_like(x)"').ops.f


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # from the known answers of the Random123 library
        (0, (0,) * 4, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        (-1, (0xFFFFFFFF,) * 4, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    ],
)
def test_known_answers(key, counter, expected):
    words = philox.words_in_torch(torch.tensor(key), tuple(map(torch.tensor, counter)))
    assert tuple(map(int, words)) == expected


@pytest.mark.parametrize("shape", [(3,), (33, 37), (32, 64)])
def test_the_kernel_draws_what_the_fallback_does_in_any_layout(draw, monkeypatch, shape):
    def seeded(x):
        torch.manual_seed(5)
        return draw(x)

    x = randn(*shape)
    expected = seeded(x)
    torch.testing.assert_close(seeded(x.t().contiguous().t()), expected, rtol=0, atol=0)
    if DEVICE.type == "cpu":
        monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
        torch.testing.assert_close(seeded(x), expected, rtol=0, atol=0)


def test_draws_are_uniform_and_independent(draw):
    x = randn(20_000)
    samples = torch.stack([*draw(x), *draw(x)])
    assert 0 <= samples.min() and samples.max() < 1
    assert (samples.sort().values - torch.linspace(0, 1, len(x), device=DEVICE)).abs().max() < 0.02
    assert (samples.corrcoef() - torch.eye(4, device=DEVICE)).abs().max() < 0.04


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask(ops, reentrant):
    x = torch.ones(1000, device=DEVICE, requires_grad=True)
    y = checkpoint(lambda x: ops.dropout(x, 0.5) * x, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_identical(x.grad, 2 * y.detach())
    assert 400 < y.count_nonzero() < 600


def test_no_mask_is_saved(ops):
    x, saved = torch.ones(1000, device=DEVICE, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        y = ops.dropout(x, 0.5)
    assert saved == [1]
    assert_identical(torch.autograd.grad(y.sum(), x)[0], y.detach())


def test_evaluation_leaves_the_generator_alone(ops):
    x = randn(8)
    state = getattr(torch, "cuda" if x.is_cuda else "random").get_rng_state
    before = state()
    assert_identical(ops.dropout(x, 0.5, training=False), x)
    assert torch.equal(state(), before)


def test_under_torch_compile_each_call_draws_anew(ops):
    x = torch.ones(1000, device=DEVICE, requires_grad=True)
    dropout = torch.compile(lambda x: ops.dropout(x, 0.5), backend="aot_eager", fullgraph=True)
    first, second = dropout(x), dropout(x)
    assert not torch.equal(first, second)
    assert_identical(torch.autograd.grad(first.sum(), x)[0], first.detach())


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew(ops):
    x, graph = torch.ones(1000, device=DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.dropout(x, 0.5)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(first, y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rand_like_of_a_half_stays_below_1(package_of, dtype):
    f = package_of('[f]\nformula = "torch.rand_like(x, device=x.device)"').ops.f
    assert 0.99 < f(torch.empty(50_000, dtype=dtype, device=DEVICE)).max() < 1


@pytest.mark.parametrize(
    "formula",
    [
        "x + y.sigmoid() * torch.randn_like(y)",
        "x * torch.bernoulli(y.sigmoid())",
        "x * torch.empty_like(y).bernoulli_(0.3)",
    ],
)
def test_other_distributions(package_of, formula):
    package_of(f'[f]\nsignature = "x: Tensor, y: Tensor"\nformula = "{formula}"').assert_valid("f")


def test_a_repeated_mask_is_the_same_in_each_copy(package_of):
    f = package_of('[f]\nformula = "F.dropout(x, 0.5).repeat_interleave(2, -1)"').ops.f
    x = torch.ones(8, 64, device=DEVICE, requires_grad=True)
    result = f(x)
    assert torch.equal(result[:, ::2], result[:, 1::2]) and 0.8 < result.mean() < 1.2
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], 2 * result[:, ::2])


def test_one_draw_for_a_whole_tensor_is_no_false_alarm(package_of):
    package_of('[f]\nformula = "x + torch.randn_like(x) * sigma"').assert_valid("f")
