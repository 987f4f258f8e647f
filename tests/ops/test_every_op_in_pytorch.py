"""Each built-in op and fused layer under torch.compile, vmap, forward mode and second derivatives."""

import tomllib
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from conftest import DEVICE, ROOT
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from gemsgen.bench import layers
from gemsgen.package import manifest
from gemsgen.validate.case import tensor_names
from gemsgen.validate.oracle import Oracle, call
from gemsgen.validate.search import working_case

LAYERS = layers.SPECS.read_text()
BUILT_IN = manifest.read(ROOT / "generated").ops
PLAIN = [name for name, op in BUILT_IN.items() if not op.answers]
NAMES = PLAIN + [f"layer {name}" for name in tomllib.loads(LAYERS)]
pytestmark = pytest.mark.share(8)


class Subject:
    """An op and its formula in eager PyTorch, as functions of its tensors."""

    def __init__(self, package, name):
        self.op, self.function = package.entries[name], getattr(package.ops, name)
        self.oracle = Oracle(self.op, package.entries)
        usual = working_case(self.oracle)
        self.names = tensor_names(self.op, usual.arguments)
        shapes = usual.shapes or dict.fromkeys(self.names, (3, 4))
        self.arguments = replace(usual, nonzero=frozenset(self.names), shapes=shapes).build(self.op, DEVICE)
        self.tensors = usual = [self.arguments[key] for key in self.names]
        for low in (0.1, 1.1, 3.1):  # NaN would agree with anything
            if all(each.float().isfinite().all() for each in self.ours(*self.tensors)):
                break
            self.tensors = [low + 0.8 * torch.rand_like(t) if t.is_floating_point() else t for t in usual]

    def ours(self, *tensors):
        copies = [each.clone() for each in tensors]
        results = call(self.function, self.op, self.arguments | dict(zip(self.names, copies, strict=True)))
        return results if isinstance(results, tuple) else (results,)

    def eager(self, *tensors):
        arguments = self.arguments | dict(zip(self.names, tensors, strict=True))
        return self.oracle.widened(arguments, torch.float32)[: self.op.outputs]

    def derivatives(self, function, order):
        """The results, and then the gradients up to that order of a sum that weighs them unevenly."""
        leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in self.tensors]
        torch.manual_seed(0)
        found = [last := function(*leaves)]
        for step in range(order):
            live = [each for each in last if each.requires_grad and each.itemsize > 1]
            total = sum((each.float() * weights(each)).sum() for each in live)
            varied = [leaf for leaf in leaves if leaf.requires_grad]
            last = [torch.zeros_like(leaf) for leaf in varied]
            if live:
                last = torch.autograd.grad(
                    total, varied, create_graph=step + 1 < order, materialize_grads=True
                )
            found.append(last)
        return [[each.detach().float() for each in group] for group in found]


def has_float8(subject):
    return any(each.is_floating_point() and each.itemsize == 1 for each in subject.ours(*subject.tensors))


def weights(like):
    return torch.arange(like.numel(), device=DEVICE).view(like.shape).cos()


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
    with FlopCounterMode(display=False) if subject.op.random else nullcontext():  # to draw the key alike
        expected = unless_it_has_no_derivative(subject.derivatives, subject.ours, 1)
    assert_close(subject.derivatives(compiled, 1), expected)


@pytest.mark.parametrize("name", NAMES)
def test_vmap(subject):
    if subject.op.random:
        pytest.skip("each sample draws other numbers")
    flipped = [each.flip(-1) if each.ndim else each for each in subject.tensors]
    batch = list(map(torch.stack, zip(subject.tensors, flipped, strict=True)))
    one_by_one = zip(subject.ours(*subject.tensors), subject.ours(*flipped), strict=True)
    for got, expected in zip(torch.func.vmap(subject.ours)(*batch), one_by_one, strict=True):
        assert_close(got.float(), torch.stack(expected).float())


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


@pytest.mark.parametrize("name", [name for name in PLAIN if not BUILT_IN[name].mutates])
def test_second_derivatives_against_finite_differences(subject):
    unless_it_has_no_derivative(subject.derivatives, subject.ours, 2)
    leaves = [t.double().requires_grad_() if t.is_floating_point() else t for t in subject.tensors]

    def results(*tensors):
        torch.manual_seed(0)
        return tuple(each for each in subject.ours(*tensors) if each.requires_grad)

    if not results(*leaves):
        pytest.skip("no result has a gradient")
    assert torch.autograd.gradgradcheck(results, leaves, fast_mode=True)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in PLAIN])
def test_second_derivatives_against_eager(subject):
    if subject.op.random or subject.op.mutates or has_float8(subject):
        pytest.skip("eager's differ, or it has none")
    got = subject.derivatives(subject.ours, 2)
    assert_close(got[2], subject.derivatives(subject.eager, 2)[2], rtol=1e-3, atol=1e-4)
