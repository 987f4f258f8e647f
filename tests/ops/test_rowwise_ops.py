"""The built-in ops that reduce a row, against torch's own in float64, forward and backward."""

from functools import partial
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, assert_identical, randn, tensor
from support.ahead_of_time import launches_of
from torch.testing import assert_close

REDUCTIONS = ("none", "mean", "sum")
LAYOUTS = {
    "reversed": lambda x: x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1]),
    "gapped": lambda x: torch.stack([x, x, x], dim=-1)[..., 1],
    "expanded": lambda x: x[:1].expand_as(x),
}


def with_gradients(function, arguments, options, dtype=None):
    """The results, and then the gradient of each float tensor among `arguments`, for uneven upstream ones."""

    def converted(value):
        is_float = torch.is_tensor(value) and value.is_floating_point()
        return value.detach().to(dtype or value.dtype).requires_grad_() if is_float else value

    arguments = list(map(converted, arguments))
    options = {name: converted(v).detach() if torch.is_tensor(v) else v for name, v in options.items()}
    results = function(*arguments, **options)
    results = results if isinstance(results, tuple) else (results,)
    upstream = [
        (torch.arange(r.numel(), device=DEVICE) * 5 % 13 / 4 - 1).view(r.shape).to(r) for r in results
    ]
    leaves = [value for value in arguments if getattr(value, "requires_grad", False)]
    return [*results, *torch.autograd.grad(results, leaves, upstream, materialize_grads=True)]


def assert_matches(op, reference, *arguments, **options):
    """Tensors in `options` get no gradient. The tolerance is torch's default for the dtype of each result."""
    got = with_gradients(op, arguments, options)
    dense = [value.contiguous() if torch.is_tensor(value) else value for value in arguments]
    expected = with_gradients(reference, dense, options, torch.float64)
    for ours, exact in zip(got, expected, strict=True):
        assert_close(ours, exact.to(ours.dtype), equal_nan=True)
    return got


@pytest.fixture(params=["kernel", "fallback"])
def check(request, ops, monkeypatch):
    """Compares an op with its namesake in torch.nn.functional, as a kernel and in the eager fallback."""
    if request.param == "fallback":
        if DEVICE.type == "cuda":
            pytest.skip("a GPU runs the kernel")
        monkeypatch.setenv("GEMSGEN_BACKEND", "auto")

    def compare(name, *arguments, **options):
        result, *_ = assert_matches(getattr(ops, name), getattr(F, name), *arguments, **options)
        assert result.dtype == options.get("dtype", arguments[0].dtype)
        return result

    return compare


def labels(classes, *shape):
    return torch.randint(classes, shape, device=DEVICE)


def probabilities(*shape):
    return randn(*shape).softmax(min(len(shape) - 1, 1))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
class TestSoftmax:
    @pytest.mark.parametrize(
        ("shape", "dim"),
        [((), 0), ((9,), -1), ((3, 1), 1), ((3, 37), 0), ((2, 5, 3), 1), ((0, 4), 1), ((4, 0), 1)],
    )
    def test_shapes(self, check, name, shape, dim):
        check(name, randn(*shape), dim=dim)

    @pytest.mark.filterwarnings("ignore:Implicit dimension")
    @pytest.mark.parametrize("rank", range(5))
    def test_without_a_dimension(self, ops, name, rank):
        x = randn(*range(2, 2 + rank))
        assert_close(getattr(ops, name)(x), getattr(F, name)(x))

    def test_infinities_and_nan(self, check, name):
        rows = [[1, -inf, 2], [-inf, -inf, -inf], [inf, 0, 1], [nan, 0, 1], [3e4, -3e4, 3e4], [-inf, -inf, 5]]
        check(name, tensor(rows), dim=1)

    @pytest.mark.parametrize(
        ("given", "dtype"),
        [(torch.bfloat16, torch.float32), (torch.float32, torch.half), (torch.int32, torch.double)],
    )
    def test_converts_to_dtype_first(self, ops, name, given, dtype):
        x = (randn(3, 7) * 9).to(given)
        expected = getattr(torch, name)(x.to(dtype).double(), 1).to(dtype)
        assert_close(getattr(ops, f"special_{name}")(x, 1, dtype), expected)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(
    ("shape", "dims"), [((7,), 1), ((3, 37), 1), ((2, 3, 5), 2), ((3, 5), 2), ((0, 4), 1), ((4, 0), 1)]
)
def test_norms_of_the_last_dimensions(check, name, shape, dims):
    sizes = shape[-dims:]
    check(name, randn(*shape), sizes)
    check(
        name, randn(*shape), list(sizes), *[randn(*sizes) for _ in range(2 - (name == "rms_norm"))], eps=0.3
    )


def test_layer_norm_with_only_a_bias(check):
    check("layer_norm", randn(3, 9), (9,), None, randn(9))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_default_eps_of_rms_norm_goes_by_the_dtype(ops, dtype):
    x = randn(2, 8, dtype=dtype) * (1e-8 if dtype is torch.float64 else 3e-4)
    assert_close(ops.rms_norm(x, (8,)), F.rms_norm(x, (8,)))


@pytest.mark.parametrize(("name", "size"), [("layer_norm", (300,)), ("group_norm", 2)])
def test_a_large_mean_costs_no_accuracy(check, name, size):
    check(name, randn(2, 4, 300) + 1e5, size)


@pytest.mark.parametrize(("name", "size"), [("layer_norm", (6,)), ("rms_norm", (6,)), ("group_norm", 2)])
def test_a_float32_weight_does_not_widen_a_half(check, name, size):
    check(name, randn(3, 6, 6, dtype=torch.bfloat16), size, randn(6))


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((3, 8), 2), ((2, 6, 5), 1), ((2, 6, 3, 5), 3), ((1, 4, 2, 3, 2), 4), ((0, 4, 3), 2)],
)
def test_group_norm(check, shape, groups):
    check("group_norm", randn(*shape), groups, eps=0.3)
    check("group_norm", randn(*shape), groups, randn(shape[1]), randn(shape[1]))


@pytest.mark.parametrize(
    "options",
    [{}, {"p": 1}, {"p": 3.5, "dim": 0}, {"p": inf, "dim": -1}, {"dim": (0, 2)}, {"dim": None}, {"eps": 2.0}],
    ids=str,
)
def test_normalize(check, options):
    check("normalize", randn(3, 5, 4), **options)


def test_a_row_of_zeros_stays_zero(check):
    x = tensor([[0.0, 0.0], [3.0, 4.0]])
    assert not check("normalize", x, eps=0.01)[0].any()
    assert check("cosine_similarity", x, randn(2, 2), eps=0.01)[0] == 0


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ((3, 37), (3, 37), {}),
        ((7,), (7,), {"dim": 0}),
        ((3, 1, 5), (4, 5), {"dim": -1}),
        ((3, 1), (3, 5), {}),
        ((6, 3, 2), (6, 3, 2), {"eps": 1.5}),
        ((0, 3), (3,), {}),
        ((3, 0), (3, 0), {}),
    ],
    ids=str,
)
def test_cosine_similarity(check, first, second, options):
    check("cosine_similarity", randn(*first), randn(*second), **options)


def test_a_0_dim_tensor_widens_a_cosine_similarity(ops):
    x, other = randn(2, 4, dtype=torch.bfloat16), tensor(-1.5)
    got = ops.cosine_similarity(x, other)
    assert got.dtype == F.cosine_similarity(x, other).dtype
    assert_close(got, F.cosine_similarity(x.float(), other))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(5,), (7, 5), (3, 5, 2, 3), (0, 5)], ids=str)
class TestLossesOverClasses:
    @pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])
    def test_indices(self, check, name, shape, reduction):
        target = labels(5, *(shape[:1] + shape[2:] if shape[1:] else ()))
        check(name, randn(*shape), target, reduction=reduction)
        check(name, randn(*shape), target, weight=probabilities(5), ignore_index=2, reduction=reduction)

    def test_label_smoothing(self, check, shape, reduction):
        target = labels(5, *(shape[:1] + shape[2:] if shape[1:] else ()))
        options = {"ignore_index": 2} if reduction == "none" else {"weight": probabilities(5)}
        check("cross_entropy", randn(*shape), target, reduction=reduction, label_smoothing=0.2, **options)

    def test_probabilities(self, check, shape, reduction):
        arguments = "cross_entropy", randn(*shape), probabilities(*shape)
        check(*arguments, reduction=reduction)
        check(*arguments, probabilities(5), reduction=reduction, label_smoothing=0.2)


@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])
class TestTargets:
    @pytest.mark.filterwarnings("ignore:size_average and reduce")
    @pytest.mark.parametrize(
        "options", [{"size_average": False}, {"reduce": False}, {"reduce": True}], ids=str
    )
    def test_the_older_parameters(self, ops, name, options):
        x, target = randn(4, 5), labels(5, 4)
        assert_close(*(getattr(each, name)(x, target, reduction="sum", **options) for each in (ops, F)))

    def test_one_index_in_a_vector_and_uint8(self, ops, check, name):
        x = randn(5)
        assert_close(*(getattr(each, name)(x, tensor([3]), reduction="none") for each in (ops, F)))
        check(name, randn(3, 200), tensor([156, 0, 199], torch.uint8))

    def test_all_are_ignored(self, check, name):
        for options in ({}, {"weight": probabilities(5)}):
            assert check(name, randn(3, 5), tensor([-100] * 3), **options).isnan()

    @pytest.mark.parametrize("index", [5, -1, 2**32 + 1, -(2**63)])
    def test_one_out_of_range_gives_nan(self, ops, name, index):
        for weight in (None, probabilities(5)):
            loss = getattr(ops, name)(randn(3, 5), tensor([1, index, -100]), weight, reduction="none")
            assert loss.isnan().tolist() == [False, True, False]

    def test_infinite_logits(self, check, name):
        x = tensor([[1, -inf, 2], [1, -inf, 2], [-inf, -inf, -inf], [-inf, -inf, -inf], [nan, 0, 1]])
        check(name, x, tensor([0, 1, 2, -100, 2]), reduction="none")
        check(name, x[:1], tensor([0]))


def test_infinite_logits_where_every_class_counts(check):
    x = tensor([[1, -inf, 2], [1, -inf, 2], [1, 0, 2]])
    check("cross_entropy", x, tensor([0, -100, 1]), reduction="none", label_smoothing=0.1)
    check("cross_entropy", x, tensor([[0.5, 0, 0.5], [0.5, 0.5, 0], [0, 1, 0]]), reduction="none")


@pytest.mark.parametrize("name", ["mse_loss", "l1_loss"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_weighted_errors(check, name, reduction):
    check(name, randn(3, 7), randn(3, 7), None, None, reduction, probabilities(3, 7))


def signs(*shape):
    return labels(2, *shape) * 2 - 1


@pytest.mark.parametrize(
    ("name", "make", "options"),
    [
        ("soft_margin_loss", lambda: (randn(3, 7), signs(7)), {}),
        ("margin_ranking_loss", lambda: (randn(3, 7), randn(3, 1), signs(1, 7)), {"margin": 0.5}),
        ("hinge_embedding_loss", lambda: (randn(3, 7), labels(3, 3, 7) - 1), {"reduction": "sum"}),
        ("poisson_nll_loss", lambda: (probabilities(3, 7), randn(3, 7) > 0), {"log_input": False}),
        ("poisson_nll_loss", lambda: (randn(3, 7).half(), labels(5, 3, 7)), {"full": True}),
        ("gaussian_nll_loss", lambda: (randn(3, 3), randn(3, 3), tensor([0, 0.5, 2])), {"eps": 0.25}),
        ("gaussian_nll_loss", lambda: (randn(2, 3, 4), randn(4), randn(2, 1, 4).exp()), {"full": True}),
        ("gaussian_nll_loss", lambda: (randn(3, 7), randn(3, 7), 0.5), {"reduction": "none"}),
        ("multilabel_soft_margin_loss", lambda: (randn(3, 7), labels(2, 3, 7), probabilities(7)), {}),
        ("cosine_embedding_loss", lambda: (randn(8, 5), randn(1, 5), signs(8)), {"margin": -0.25}),
        ("pairwise_distance", lambda: (randn(3, 1, 7), randn(2, 7)), {"p": 3, "eps": 0.5, "keepdim": True}),
    ],
)
def test_losses_with_integer_labels_and_broadcasting(check, name, make, options):
    check(name, *make(), **options)


def test_a_negative_variance_gives_nan(ops):
    loss = ops.gaussian_nll_loss(randn(3), randn(3), tensor([1, -1e-9, 0]), reduction="none")
    assert loss.isnan().tolist() == [False, True, False]


CALLS = {
    "softmax": lambda x: (x, 1),
    "log_softmax": lambda x: (x, -1),
    "layer_norm": lambda x: (x, (3, 5), x[0, 0], x[0, 1]),
    "rms_norm": lambda x: (x, (5,), x[0, 0, 0]),
    "group_norm": lambda x: (x, 2, x[0, :, 0, 0], x[0, :, 1, 1]),
    "normalize": lambda x: (x,),
    "cosine_similarity": lambda x: (x, x.flip(1)),
    "nll_loss": lambda x: (x, labels(6, 5, 3, 2).permute(2, 1, 0), None, None, -100, None, "none"),
    "cross_entropy": lambda x: (x, labels(6, 5, 3, 2).permute(2, 1, 0), None, None, -100, None, "none"),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("reversed", torch.float64), ("gapped", torch.bfloat16), ("expanded", torch.float16)],
)
def test_layouts_and_dtypes(ops, name, layout, dtype):
    arguments = CALLS[name](LAYOUTS[layout](randn(2, 6, 3, 5, dtype=dtype)))
    result, *_ = assert_matches(getattr(ops, name), getattr(F, name), *arguments)
    assert result.dtype == dtype and result.stride() == getattr(F, name)(*arguments).stride()


BAD_CALLS = {
    "integers": ("softmax", lambda: (labels(3, 2), 0), {}),
    "no such dimension": ("log_softmax", lambda: (randn(2), 1), {}),
    "other sizes": ("layer_norm", lambda: (randn(2, 3), (2,)), {}),
    "no sizes": ("layer_norm", lambda: (randn(2, 3), ()), {}),
    "a bias that would broadcast": ("layer_norm", lambda: (randn(2, 3), (3,), None, randn(1)), {}),
    "a weight that would broadcast": ("rms_norm", lambda: (randn(2, 3), (3,), randn(2, 3)), {}),
    "no channels": ("group_norm", lambda: (randn(4), 2), {}),
    "uneven groups": ("group_norm", lambda: (randn(2, 5), 2), {}),
    "groups of one value": ("group_norm", lambda: (randn(1, 4), 4), {}),
    "a weight for each group": ("group_norm", lambda: (randn(2, 4), 2, randn(2)), {}),
    "a norm of integers": ("normalize", lambda: (labels(3, 2, 2),), {}),
    "unequal rows": ("cosine_similarity", lambda: (randn(2, 3), randn(2, 4)), {}),
    "negative eps": ("cosine_similarity", lambda: (randn(2, 3), randn(2, 3)), {"eps": -1.0}),
    "fewer targets": ("nll_loss", lambda: (randn(3, 4), labels(4, 2)), {}),
    "float targets": ("nll_loss", lambda: (randn(3, 4), randn(3)), {}),
    "fewer weights": ("nll_loss", lambda: (randn(3, 4), labels(4, 3), randn(1)), {}),
    "one target for a batch": ("cross_entropy", lambda: (randn(3, 4), labels(4, 1)), {}),
    "classes last": ("cross_entropy", lambda: (randn(2, 3, 4), labels(3, 2, 3)), {}),
    "float indices": ("cross_entropy", lambda: (randn(3, 4), randn(3)), {}),
    "bool indices": ("cross_entropy", lambda: (randn(3, 4), randn(3) > 0), {}),
    "integer probabilities": ("cross_entropy", lambda: (randn(3, 4), labels(2, 3, 4)), {}),
    "ignored probabilities": ("cross_entropy", lambda: (randn(3, 4), randn(3, 4)), {"ignore_index": 1}),
    "too smooth": ("cross_entropy", lambda: (randn(3, 4), labels(4, 3)), {"label_smoothing": 1.5}),
    "more targets": ("soft_margin_loss", lambda: (randn(3), signs(2, 3)), {}),
    "targets of a lower rank": ("margin_ranking_loss", lambda: (randn(2, 3), randn(2, 3), signs(3)), {}),
    "a negative variance": ("gaussian_nll_loss", lambda: (randn(3), randn(3), -1.0), {}),
    "a variance for each column": (
        "gaussian_nll_loss",
        lambda: (randn(2, 3), randn(2, 3), randn(3).exp()),
        {},
    ),
    "two sizes of 1": ("gaussian_nll_loss", lambda: (randn(2, 3), randn(2, 3), randn(1, 1).exp()), {}),
    "no classes": ("multilabel_soft_margin_loss", lambda: (randn(), randn()), {}),
    "a matrix of targets": ("cosine_embedding_loss", lambda: (randn(2, 3), randn(2, 3), signs(2, 1)), {}),
    "a smaller weight": (
        "mse_loss",
        lambda: (randn(3, 4), randn(3, 4)),
        {"weight": torch.ones(4, device=DEVICE)},
    ),
}


@pytest.mark.parametrize(("name", "make", "keywords"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_raises_what_torch_raises(ops, name, make, keywords):
    with pytest.raises(Exception) as torchs:
        getattr(F, name)(*make(), **keywords)
    with pytest.raises(torchs.type, match=rf"^{name}\(\)"):
        getattr(ops, name)(*make(), **keywords)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
class TestResidualNorms:
    @pytest.mark.parametrize("shape", [(2, 3, 37), (0, 8)])
    def test_matches_the_two_steps(self, ops, name, shape):
        def two_steps(x, residual, *affine):
            return getattr(F, name)(x + residual, shape[-1:], *affine, eps=0.1), x + residual

        affine = [randn(shape[-1]) for _ in range(2 - (name == "rms_norm"))]
        for given in ([], affine):
            fused = partial(getattr(ops, f"add_{name}"), eps=0.1)
            assert_matches(fused, two_steps, randn(*shape), randn(*shape), *given)

    @pytest.mark.parametrize("kept_in", [torch.bfloat16, torch.float32])
    def test_the_norm_is_that_of_the_stream_as_it_is_stored(self, ops, name, kept_in):
        x, residual = randn(4, 64, dtype=torch.bfloat16), randn(4, 64, dtype=kept_in)
        normed, stream = getattr(ops, f"add_{name}")(x, residual, eps=1e-5)
        assert_identical(stream, x + residual)
        assert_identical(normed, getattr(ops, name)(stream, (64,), eps=1e-5).bfloat16())


def test_qk_norm_of_a_packed_projection_with_fewer_keys(ops):
    def of_packed(norm, packed, *weights):
        return norm(packed[:, :4], packed[:, 4:6], *weights)

    def each(q, k, q_weight=None, k_weight=None):
        return F.rms_norm(q, (12,), q_weight, 1e-6), F.rms_norm(k, (12,), k_weight, 1e-6)

    for weights in ([], [randn(12), randn(12)]):
        assert_matches(partial(of_packed, ops.qk_norm), partial(of_packed, each), randn(5, 8, 12), *weights)


class TestRotaryOfQueriesAndKeys:
    @staticmethod
    def in_eager(q, k, cos, sin, unsqueeze_dim=1):
        half = q.shape[-1] // 2
        sign = tensor([-1] * half + [1] * half)
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return tuple(x * cos + x.roll(half, -1) * sign * sin for x in (q, k))

    @pytest.mark.parametrize(
        ("heads_dim", "key_heads", "batch", "dtype"),
        [(1, 2, 2, torch.float32), (1, 1, 1, torch.bfloat16), (2, 4, 2, torch.float32)],
    )
    def test_matches_eager(self, ops, heads_dim, key_heads, batch, dtype):
        q, k = (randn(2, 5, heads, 12, dtype=dtype).transpose(2, heads_dim) for heads in (4, key_heads))
        arguments = q, k, randn(batch, 5, 12, dtype=dtype), randn(batch, 5, 12, dtype=dtype), heads_dim
        new_q, new_k, *_ = assert_matches(ops.rotary_qk, self.in_eager, *arguments)
        for new, old in ((new_q, q), (new_k, k)):
            assert (
                new.dtype == dtype and new.transpose(2, heads_dim).is_contiguous() and new.shape == old.shape
            )

    @pytest.mark.parametrize(("width", "angles"), [(12, 6), (4, 2), (3, 3)])
    def test_refuses_half_width_angles_and_an_odd_width(self, ops, width, angles):
        with pytest.raises(RuntimeError, match="same last size, which must be even"):
            ops.rotary_qk(*randn(2, 1, 2, 5, width), *randn(2, 1, 5, angles))


@pytest.mark.parametrize(
    ("kind", "dtype", "top"), [("fp8", torch.float8_e4m3fn, 448), ("int8", torch.int8, 127)]
)
@pytest.mark.parametrize("group_size", [None, 8, 12])
@pytest.mark.parametrize("rows", [3, 0])
def test_quantisation(ops, kind, dtype, top, group_size, rows):
    x = randn(2, rows, 24, dtype=torch.bfloat16) * tensor([0, 50], torch.bfloat16)[:, None, None]
    name, size = ("group", [group_size]) if group_size else ("token", [])
    quantized, scale = getattr(ops, f"quantize_per_{name}_{kind}")(x.requires_grad_(), *size)
    groups = x.detach().float().unflatten(-1, (24 // (group_size or 24), group_size or 24))
    assert_close(scale, groups.abs().amax(-1).clamp_min(1e-12) / top, rtol=2**-23, atol=0)
    scaled = (groups / scale[..., None]).flatten(-2)
    assert quantized.dtype == dtype and quantized.is_contiguous() and not scale.requires_grad
    assert torch.equal(quantized.float(), scaled.to(dtype).float() if kind == "fp8" else scaled.round())


def test_groups_have_to_fill_a_row(ops):
    with pytest.raises(ValueError, match="divide the last size"):
        ops.quantize_per_group_fp8(randn(2, 100))


def blank(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


# For each call: its arguments, and its launches forward and backward. Beyond the first, each launch adds up
# partial sums or the losses of the rows.
LAUNCHES = {
    "softmax": (lambda: (blank(2048, 1024), -1), 1, 1),
    "log_softmax": (lambda: (blank(2048, 32000), -1), 1, 1),
    "layer_norm": (lambda: (blank(2048, 1024), (1024,), blank(1024), blank(1024)), 1, 2),
    "rms_norm": (lambda: (blank(2048, 1024), (1024,), blank(1024)), 1, 2),
    "group_norm": (lambda: (blank(64, 64, 16, 16), 32), 1, 1),
    "normalize": (lambda: (blank(2048, 1024),), 1, 1),
    "cosine_similarity": (lambda: (blank(2048, 1024), blank(2048, 1024)), 1, 1),
    "cross_entropy": (lambda: (blank(2048, 32000), torch.zeros(2048, dtype=torch.int64)), 2, 1),
    "pairwise_distance": (lambda: (blank(2048, 1024), blank(2048, 1024)), 1, 1),
    "cosine_embedding_loss": (lambda: (blank(2048, 1024), blank(2048, 1024), torch.ones(2048)), 2, 1),
    "add_rms_norm": (lambda: (blank(2048, 1024), blank(2048, 1024), blank(1024)), 1, 2),
    "add_layer_norm": (lambda: (blank(2048, 1024), blank(2048, 1024), blank(1024), blank(1024)), 1, 2),
    "quantize_per_token_fp8": (lambda: (blank(2048, 1024),), 1, 0),
    "quantize_per_group_int8": (lambda: (blank(2048, 1024),), 1, 0),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_launches(ops, name):
    make, forward, backward = LAUNCHES[name]
    arguments, returned = make(), []
    assert len(launches_of(ops, lambda: returned.append(getattr(ops, name)(*arguments)))) == forward
    results = [r for r in (returned[0] if isinstance(returned[0], tuple) else returned) if r.requires_grad]
    upstream = list(map(torch.empty_like, results))
    assert len(launches_of(ops, lambda: torch.autograd.backward(results, upstream))) == backward


def test_addends_that_are_not_saved_get_gradients_in_their_own_layout(ops):
    x, residual = (randn(3, 5, 8).transpose(0, 1).requires_grad_() for _ in range(2))
    results = ops.add_rms_norm(x, residual, randn(8))
    grads = torch.autograd.grad(results, (x, residual), [torch.ones_like(x)] * 2)
    assert [each.stride() for each in grads] == [x.stride()] * 2


def test_a_second_derivative_of_the_root_of_a_tiny_probability(package_of):
    def second(function):
        x = torch.tensor([0.0, 1, -62], device=DEVICE, requires_grad=True)
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    op = package_of('[f]\nformula = "x.softmax(-1).sqrt()"').ops.f
    torch.testing.assert_close(second(op), second(lambda x: x.softmax(-1).sqrt()))
