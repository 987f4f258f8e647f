"""Random numbers: Philox itself, torch's generator, and the mask that backward draws again."""

import pytest
import torch
from conftest import DEVICE, assert_identical, randn, rendered
from support.ahead_of_time import compiled
from support.numbers import in_tensor, never_read
from torch.utils.checkpoint import checkpoint

from gemsgen.errors import SpecError
from gemsgen.runtime.arithmetic import philox
from gemsgen.validate.oracle import Oracle
from gemsgen.validate.search import working_case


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


@pytest.mark.share(2)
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


@pytest.mark.exhaustive
def test_one_draw_for_a_whole_tensor_is_no_false_alarm(package_of):
    package_of('[f]\nformula = "x + torch.randn_like(x) * sigma"').assert_valid("f")


def test_a_launch_that_reads_none_of_the_numbers_compiles(package_of):
    ops = package_of('[f]\nformula = "torch.rand_like(x), y"').ops
    assert len(compiled(ops, lambda: ops.f(torch.ones(0), torch.ones(())))) == 1


@pytest.fixture(scope="module")
def integers(package_of):
    return package_of("""
        [between]
        signature = "x: Tensor, low: Scalar, high: Scalar"
        formula = "torch.randint_like(x, low, high=high)"

        [widest]
        formula = "torch.randint_like(x, low=-2**63, high=2**63 - 1, dtype=torch.int64)"

        [jitter]
        signature = "x: Tensor, low: int, high: int"
        formula = "x * torch.randint_like(x, low, high)"
        dtypes = ["float32"]
        """)


def zeros(count, dtype=torch.int64):
    return torch.zeros(count, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("count", [2**16, 2**32, 3 * 2**22, 3 * 2**62])
def test_integers_are_even_in_their_high_and_low_digits(integers, count):
    """With too few random bits, some remainders would never come up, or would come up more often."""
    low = -(count // 2) - 1
    drawn = [each - low for each in integers.ops.between(zeros(2048), low, low + count).tolist()]
    assert 0 <= min(drawn) and max(drawn) < count
    for modulus in (3, 4):
        for parts in ([each % modulus for each in drawn], [each * modulus // count for each in drawn]):
            assert all(abs(parts.count(part) / 2048 - 1 / modulus) < 0.045 for part in range(modulus))


def test_integers_are_the_same_however_the_bounds_arrive_and_in_the_fallback(integers, monkeypatch):
    def seeded(op, *bounds):
        torch.manual_seed(5)
        return op(zeros(64), *bounds)

    ops = integers.ops
    widest, small = seeded(ops.widest), seeded(ops.between, -7, 1000)
    assert_identical(seeded(ops.between, -(2**63), 2**63 - 1), widest)
    with never_read(ops):
        assert_identical(seeded(ops.between, in_tensor(-7), in_tensor(1000)), small)
    if DEVICE.type == "cpu":
        monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
        assert_identical(seeded(ops.widest), widest)
        assert_identical(seeded(ops.between, -7, 1000), small)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "expected"),
    [
        (torch.bool, 0, 2, [False, True]),
        (torch.uint8, 254, 256, [254, 255]),
        (torch.bfloat16, 257, 264, [258, 260, 262]),
        (torch.float32, -(2**24) - 3, -(2**24) + 1, [-(2**24) - 2, -(2**24)]),
    ],
)
def test_integers_stay_in_their_range_in_any_dtype(integers, dtype, low, high, expected):
    drawn = integers.ops.between(zeros(256, dtype), low, high)
    assert drawn.dtype is dtype and sorted(set(drawn.tolist())) == expected


@pytest.mark.parametrize(
    ("dtype", "low", "high", "exception"),
    [
        (torch.int64, 3, 3, RuntimeError),
        (torch.int32, 0, 2**31 + 1, RuntimeError),
        (torch.uint8, -1, 3, RuntimeError),
        (torch.bool, 0, 3, RuntimeError),
        (torch.float16, 0, 70_000, RuntimeError),
        (torch.float32, 0, 2.0, TypeError),
    ],
)
def test_bad_bounds_raise_as_in_torch(integers, dtype, low, high, exception):
    for function in (torch.randint_like, integers.ops.between):
        with pytest.raises(exception):
            function(zeros(4, dtype), low, high)


@pytest.mark.parametrize("arguments", ["x", "x, low=1", "x, 3, low=1", "x, 2.5", "x, 2**63"])
def test_bad_constant_bounds_are_refused_at_build_time(arguments):
    with pytest.raises(SpecError, match="randint_like"):
        rendered(f'[f]\nformula = "torch.randint_like({arguments})"')


def test_the_validator_finds_bounds_that_are_in_order(integers):
    entries = integers.entries
    arguments = dict(working_case(Oracle(entries["jitter"], entries)).arguments)
    assert arguments["low"] < arguments["high"]
