"""Each built-in op and fused layer in PyTorch's machinery: compilers, transforms, autocast and more."""

import tomllib
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, ROOT
from support.ahead_of_time import launches_of
from support.numbers import in_tensor, never_read
from support.subjects import Subject, has_float8, weights
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from gemsgen.bench import layers
from gemsgen.errors import GemsgenError
from gemsgen.package import manifest
from gemsgen.validate.oracle import Oracle, call

LAYERS = layers.SPECS.read_text()
BUILT_IN = manifest.read(ROOT / "generated").ops
PLAIN = [name for name, op in BUILT_IN.items() if not op.answers]
NAMES = PLAIN + [f"layer {name}" for name in tomllib.loads(LAYERS)]
# These take no float64, their logits have the dtype of their operands, and vmap runs each sample in turn.
PROJECTING = ["linear_cross_entropy", "linear_log_probs"]
pytestmark = pytest.mark.share(24)


@pytest.fixture
def subject(request, built_in, name):
    package = request.getfixturevalue("layer_package") if " " in name else built_in
    return Subject(package, name.split()[-1])


def unless_it_has_no_derivative(function, *args):
    try:
        return function(*args)
    except NotImplementedError as error:
        if "derivative" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("name", NAMES)
def test_compiled_with_dynamic_shapes(subject):
    torch.compiler.reset()
    compiled = torch.compile(subject.ours, backend="aot_eager", dynamic=True, fullgraph=True)
    expected = unless_it_has_no_derivative(subject.derivatives, subject.ours, 1)
    assert_close(subject.derivatives(compiled, 1), expected)


@pytest.mark.parametrize("name", NAMES)
def test_vmap(subject):
    if subject.op.random:
        pytest.skip("each sample draws other numbers")

    def flipped(tensors):
        return [each.flip(-1) if each.ndim else each for each in tensors]

    def one_by_one(*tensors):
        return list(
            map(torch.stack, zip(subject.ours(*tensors), subject.ours(*flipped(tensors)), strict=True))
        )

    def together(*tensors):
        return torch.func.vmap(subject.ours)(*map(torch.stack, zip(tensors, flipped(tensors), strict=True)))

    order = 0 if has_float8(subject) else 1
    expected = unless_it_has_no_derivative(subject.derivatives, one_by_one, order)
    assert_close(subject.derivatives(together, order), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in PROJECTING])
def test_vmap_takes_no_more_launches_for_more_samples(subject):
    def mapped(size):
        batch = [each.cpu().expand(size, *each.shape) for each in subject.tensors]
        return torch.func.vmap(subject.ours, randomness="different")(*batch)

    assert (
        0
        < len(launches_of(subject.ops, lambda: mapped(9)))
        <= len(launches_of(subject.ops, lambda: mapped(2)))
    )
    shapes = [(0, *each.shape) for each in subject.ours(*subject.tensors)]
    launches_of(subject.ops, lambda: shapes.extend(each.shape for each in mapped(0)))
    assert shapes[: len(shapes) // 2] == shapes[len(shapes) // 2 :]


class Image(torch.Tensor):
    pass


WAYS = {
    "subclass": lambda f: lambda *tensors: f(*(each.as_subclass(Image) for each in tensors)),
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", NAMES)
def test_other_ways_to_call(subject, way):
    order = int(way == "subclass")
    expected = unless_it_has_no_derivative(subject.derivatives, subject.ours, order)
    assert_close(subject.derivatives(WAYS[way](subject.ours), order), expected)


@pytest.mark.parametrize("name", NAMES)
def test_symbolic_trace(subject):
    traced = torch.fx.symbolic_trace(
        lambda given: subject.ours(*(given[i] for i in range(len(subject.tensors))))
    )
    assert [node.target for node in traced.graph.nodes].count(subject.function) == 1
    expected = subject.derivatives(subject.ours, 0)
    assert_close(subject.derivatives(lambda *tensors: tree_leaves(traced(tensors)), 0), expected)


@pytest.mark.parametrize("name", NAMES)
def test_batched_gradients(subject):
    unless_it_has_no_derivative(subject.derivatives, subject.ours, 1)
    leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in subject.tensors]
    results = [each for each in subject.ours(*leaves) if each.requires_grad and each.itemsize > 1]
    if not results:
        pytest.skip("no result has a gradient")
    seeds = [torch.randn(2, *each.shape, device=DEVICE).to(each.dtype) for each in results]
    varied = [leaf for leaf in leaves if leaf.requires_grad]
    grad = partial(torch.autograd.grad, results, varied, retain_graph=True, allow_unused=True)
    for index, got in enumerate(grad(seeds, is_grads_batched=True)):
        expected = [grad([seed[sample] for seed in seeds])[index] for sample in range(2)]
        assert_close(got if got is None else list(got), expected if expected[0] is not None else None)


@pytest.mark.parametrize("name", NAMES)
def test_numbers_in_tensors(subject):
    numbers = [p.name for p in subject.op.parameters if not p.can_be_tensor]
    numbers = [name for name in numbers if isinstance(subject.arguments[name], int | float)]
    if not numbers:
        pytest.skip("it takes no number")
    expected = unless_it_has_no_derivative(subject.derivatives, subject.ours, 1)
    sizes = ("dim", "keepdim", "num_groups", "group_size", "k", "interleaved", "unsqueeze_dim")
    sizes += ("training", "use_input_stats") if subject.op.mutates else ()  # these decide what is updated
    for kept in ([], sizes):  # a size has to be read
        plain = subject.arguments
        subject.arguments = plain | {name: in_tensor(plain[name]) for name in numbers if name not in kept}
        with never_read(subject.ops, enforced=bool(kept)):
            assert_close(subject.derivatives(subject.ours, 1), expected)
        subject.arguments = plain


@pytest.mark.parametrize("name", NAMES)
def test_autocast_gives_eagers_dtypes(subject):
    op = subject.op
    halves = [each.bfloat16() if each.is_floating_point() else each for each in subject.tensors]
    given = subject.arguments | dict(zip(subject.names, halves, strict=True))
    if op.name in ("l1_loss", "mse_loss"):  # with a weight, torch's are other functions
        given["weight"] = None
    if op.stands_for_aten and not op.reference:
        op = replace(op, reference=f"torch.{'nn.functional.' * hasattr(F, op.name)}{op.name}")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        try:
            expected = Oracle(op, subject.oracle.ops).in_eager(given)[: op.outputs]
        except (AttributeError, GemsgenError, RuntimeError) as error:
            pytest.skip(f"eager has no answer: {error}")
        got = tree_leaves(call(subject.function, op, tree_map_only(torch.Tensor, torch.clone, given)))
    assert [each.dtype for each in got] == [each.dtype for each in expected]
    if not op.random and op.name not in PROJECTING and all(each.dtype is torch.float32 for each in got):
        wide = {k: v.float() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in given.items()}
        exact = tree_leaves(call(subject.function, op, wide))
        assert_close(got, exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", PLAIN)
def test_compiled_on_rows_that_a_mask_picks(subject):
    count = len(subject.tensors[0])
    if subject.op.name in ("trace", "rotary", "moe_dispatch", "moe_combine") or not all(
        each.ndim for each in subject.tensors
    ):
        pytest.skip("its tensors have no rows in common")

    def picked(*tensors):
        return subject.ours(*(each[keep] if each.shape[0] == count else each for each in tensors))

    torch.compiler.reset()
    compiled = torch.compile(picked, backend="aot_eager", fullgraph=True)
    for kept in (2, 1):
        keep = torch.arange(count, device=DEVICE) < kept
        expected = unless_it_has_no_derivative(subject.derivatives, picked, 1)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            assert_close(subject.derivatives(compiled, 1), expected)


@pytest.mark.parametrize("name", NAMES)
def test_forward_mode_is_the_transpose_of_backward(subject):
    if has_float8(subject):
        pytest.skip("torch cannot add float8 tensors")
    _, gradients = unless_it_has_no_derivative(subject.derivatives, subject.ours, 1)
    tangents = [weights(each).sin().to(each.dtype) for each in subject.tensors if each.is_floating_point()]
    torch.manual_seed(0)
    with torch.autograd.forward_ad.dual_level():
        left = iter(tangents)
        dual = torch.autograd.forward_ad.make_dual
        results = subject.ours(
            *(dual(t, next(left)) if t.is_floating_point() else t for t in subject.tensors)
        )
        pushed = [torch.autograd.forward_ad.unpack_dual(each).tangent for each in results]
    forward = [(each * weights(each)).sum().item() for each in pushed if each is not None]
    terms = [(gradient * tangent) for gradient, tangent in zip(gradients, tangents, strict=True)]
    size = sum(each.abs().sum().item() for each in terms)
    assert sum(forward) == pytest.approx(sum(each.sum().item() for each in terms), abs=1e-4 * size)


@pytest.mark.parametrize("name", [n for n in PLAIN if not BUILT_IN[n].mutates and n not in PROJECTING])
def test_second_derivatives_against_finite_differences(subject):
    unless_it_has_no_derivative(subject.derivatives, subject.ours, 2)
    leaves = [t.double().requires_grad_() if t.is_floating_point() else t for t in subject.tensors]

    def results(*tensors):
        torch.manual_seed(0)
        return tuple(each for each in subject.ours(*tensors) if each.requires_grad)

    if not results(*leaves):
        pytest.skip("no result has a gradient")
    assert torch.autograd.gradgradcheck(results, leaves, fast_mode=True)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in PLAIN] + PROJECTING)
def test_second_derivatives_against_eager(subject):
    if subject.op.random or subject.op.mutates or has_float8(subject):
        pytest.skip("eager's differ, or it has none")
    got = subject.derivatives(subject.ours, 2)
    assert_close(got[2], subject.derivatives(subject.eager, 2)[2], rtol=1e-3, atol=1e-4)
