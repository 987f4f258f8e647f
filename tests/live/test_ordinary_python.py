"""Loops, lists, contexts and questions about a call, as models and losses have them."""

import functools
import inspect
import math
import textwrap

import pytest
import tomlkit
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from torch import _assert, nn

import gemsgen

WEIGHTS = (0.25, -0.5, 1.0)


def range_of_dimensions(x, y):
    return x / x.std(dim=list(range(1, x.ndim)), keepdim=True) + y.sum(tuple(range(y.dim())))


def facts(x, y):
    torch._assert(x.dim() == 3, "three dimensions")
    kind = torch.float32 if x.device.type == "mps" else torch.promote_types(torch.float64, x.dtype)
    return x.to(kind).sin() * (2 if y.is_cuda else 3) + y


def no_grad_block(x, y):
    with torch.no_grad():
        weight, same, part = (1 - x.sigmoid()) ** 2, x, x[0]
        size = x.shape[-1]
    return weight * F.softplus(x) * y + same + part / size


def no_grad_update(x, y):
    h = x * y
    with torch.no_grad():
        h.clamp_(-0.5, 0.5)
        h += x
    return h * h


def no_grad_return(x, y):
    def scale(t):
        with torch.no_grad():
            return t.abs().amax(-1, keepdim=True)

    return x / scale(x) + y


def horner(x, y):
    total = torch.zeros_like(x)
    for coefficient in (0.25, -0.5, 1.0):
        total = total * x + coefficient
    return total * y


def newton(x, y):
    steps = 2
    root = x * x + 1
    for _ in range(steps + 1):
        root = (root + y.exp() / root) / 2
    return root


def steered(x, y):
    for i in range(9):
        if i % 2 == 0:
            continue
        if i > 4:
            break
        x = x * i + y
    else:
        x = x * 100
    return x


def collected(x, y):
    parts = []
    for power, weight in enumerate((0.5, 2.0), 1):
        parts.append(weight * x**power)
    parts += [x * y]
    return torch.cat(parts, -1) * len(parts), parts[-1] + 1


def comprehended(x, y):
    pairs = zip((1, 2, 3), reversed((0.1, 0.2, 0.3)), strict=True)
    waves = [torch.sin(k * x) * w for k, w in pairs if k != 2]
    return sum(wave * y for wave in waves) + torch.stack([x * k for k in range(2)]).sum(0)


def nan_reductions(x, y):
    return x - torch.nanmean(x.log().detach(), dim=-1, keepdim=True) + (
        x.sqrt().detach() * y.detach()
    ).nansum(), y + 1


def broadcast_by_hand(x, y):
    shape = (1,) * (x.ndim - 1) + (-1,)
    return x * y.view(shape) + y.reshape([1] * (x.dim() - 1) + [y.numel()])


def without_autocast(x, y):
    with torch.autocast(device_type=x.device.type, enabled=False):
        h = x.exp()
    return h * y


# A spec can hold these too. For the others, a call has to be at hand.
STATIC = [range_of_dimensions, facts, no_grad_block, no_grad_update, no_grad_return, horner, newton, steered]
STATIC += [collected, comprehended, nan_reductions, broadcast_by_hand, without_autocast]


def loop_over_rank(x, y):
    for dim in range(1, x.ndim):
        x = x - x.mean(dim, keepdim=True) * 0.5
    return x * y


def while_rank(x, y):
    scale = y.mean(0, keepdim=True).exp()
    while scale.ndim < x.ndim:
        scale = scale.unsqueeze(-1)
    return x * scale


def shape_in_a_list(x, y):
    shape = [1] * x.ndim
    shape[-1] = y.shape[0]
    return x * y.view(*shape) * math.prod(x.shape[1:])


def outside_constants(x, y):
    return functools.reduce(lambda total, w: total * x + w, WEIGHTS[::-1], y)


def untaken_arms(x, y):
    _assert(all(size > 0 for size in x.shape), f"no empty {x.shape}")
    is_mps = x.device.type == "mps"
    if is_mps or x.shape[-1] > 1000:
        x = F.conv1d(x, y).cumsum(-1)
    if torch.is_autocast_enabled() or torch.onnx.is_in_onnx_export() or not x.is_contiguous():
        raise RuntimeError
    return (x.sin() if x.requires_grad else x.cos()).to(torch.get_default_dtype()) * y


def grad_mode(x, y):
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        h = x * y
    with torch.no_grad():
        g = h.exp()
        g = g * 2 if g.requires_grad or torch.is_grad_enabled() else g * 3
    return g * h


def over_chunks(x, y):
    return sum(part.tanh() * (i + 1) for i, part in enumerate((x * y).chunk(3, dim=-1)))


def list_of_one(x, y):
    if isinstance(x, torch.Tensor):
        x = [x]
    return torch.stack([each * y for each in x])


def held_split(x, y):
    parts = torch.split(x * y, 2, dim=-1)
    return parts[0] * len(parts) + sum(each.sin() for each in parts)


def in_place_in_a_helper(x, y):
    def scaled(t):
        h = t * y
        return h

    def swish(t):
        return t.mul_(t.sigmoid().detach())

    h = scaled(x)
    g = swish(h)
    return g + h


def autocast_is_on(kind):
    try:
        return torch.is_autocast_enabled(kind)
    except TypeError:
        return torch.is_autocast_enabled()


def version_test(x, y):
    return x * y if autocast_is_on(x.device.type) else x + y


def results(function, rank=3):
    torch.manual_seed(0)
    x, y = randn(*[3, 4, 2, 6][-rank:]).requires_grad_(), randn(6).requires_grad_()
    outputs = function(x, y)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return outputs, torch.autograd.grad(sum(each.cos().sum() for each in outputs), (x, y), allow_unused=True)


OTHERS = [
    loop_over_rank,
    while_rank,
    shape_in_a_list,
    outside_constants,
    untaken_arms,
    grad_mode,
    over_chunks,
    list_of_one,
    held_split,
    in_place_in_a_helper,
    version_test,
]


@pytest.mark.share(2)
@pytest.mark.parametrize("function", STATIC + OTHERS)
def test_a_decorated_function_gives_what_python_does(function):
    op = gemsgen.op(function)
    for rank in (3,) if function is facts else (3, 4, 3):
        torch.testing.assert_close(
            results(op, rank), results(function, rank), equal_nan=True, rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("function", STATIC)
def test_a_pasted_function_gives_what_python_does(function, package_of):
    source = "import torch\nimport torch.nn.functional as F\n" + inspect.getsource(function)
    package = package_of(tomlkit.dumps({"f": {"signature": "x: Tensor, y: Tensor", "formula": source}}))
    torch.testing.assert_close(
        results(package.ops.f), results(function), equal_nan=True, rtol=1e-4, atol=1e-4
    )
    package.assert_agrees("f", x=randn(3, 4, 6), y=randn(6))


@pytest.mark.parametrize(
    "function", [no_grad_block, while_rank, shape_in_a_list, untaken_arms, loop_over_rank]
)
def test_a_compiled_call_answers_the_same_questions(function):
    torch.compiler.reset()
    fast = torch.compile(gemsgen.op(function), backend="aot_eager", fullgraph=True)
    for rank in (3, 4):
        torch.testing.assert_close(results(fast, rank), results(function, rank), rtol=1e-4, atol=1e-4)


def test_a_formula_without_a_def_has_loops_too():
    op = gemsgen.op(
        "total = 0\nfor k in range(1, 4):\n    total = total + x ** k / k\nsum(t for t in (total, x))"
    )
    x = randn(5)
    torch.testing.assert_close(op(x), 2 * x + x**2 / 2 + x**3 / 3)


class Stack(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p, self.layers = p, nn.Sequential(nn.LayerNorm(6), nn.SiLU(), nn.Softmax(-1))
        self.shifts = nn.ParameterList(torch.randn(6) for _ in range(2))
        if p > 0:
            self.scale = nn.Parameter(torch.randn(6))

    @gemsgen.op
    def forward(self, x, y):
        if self.p > 0:
            x = x * self.scale
        for index in range(len(self.shifts)):
            x = x + self.shifts[index]
        return self.layers(x) * self.layers[-2](y)


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_containers_of_layers_and_an_arm_that_does_not_exist(p):
    layer = Stack(p).to(DEVICE)
    torch.testing.assert_close(results(layer), results(functools.partial(Stack.forward.__wrapped__, layer)))


def test_a_step_under_no_grad_changes_a_parameter():
    @gemsgen.op
    def descend(param, grad):
        with torch.no_grad():
            param -= 0.5 * grad
        return param * param

    param, grad = randn(4).requires_grad_(), randn(4)
    expected = param.detach() - 0.5 * grad
    descend(param, grad).sum().backward()
    assert param.is_leaf
    torch.testing.assert_close((param.detach(), param.grad), (expected, 2 * expected))


def test_turning_autocast_off_keeps_a_half():
    op, x = gemsgen.op(without_autocast), randn(4, dtype=torch.bfloat16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert op(x, x).dtype == without_autocast(x, x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("for i in range(x.ndim):\n    x = x + i", "only a call can tell how often"),
        ("while True:\n    x = x + 1", "repeats over 256 times"),
        ("for i in range(10 ** 12):\n    x = x + 1", "repeats over 256 times"),
        ("for i in range(200):\n    for j in range(200):\n        x = x + j", "steps after inlining"),
        ("a = [x]\nb = a\na.append(x)\nx = torch.cat(b)", "the list a .* has another name"),
        ("try:\n    x = x + 1\nexcept RuntimeError:\n    pass", "no `try`"),
        ("def g(t):\n    h = t * 2\n    k = h\n    h += 1\n    return k\nx = g(x)", "would change k too"),
        ("with open('f'):\n    x = x + 1", "can only turn off gradients or autocast"),
    ],
)
def test_what_cannot_be_written_out_is_refused(body, reason):
    with pytest.raises(gemsgen.SpecError, match=reason):
        gemsgen.op(f"def f(x: Tensor):\n{textwrap.indent(body, '    ')}\n    return x")


def test_a_list_that_depends_on_a_number_stays_a_list():
    def listed(x, n):
        found = [x * 2]
        if n > 1:
            found = [x * 3]
        return found

    def either(x, n):
        if n > 1:
            return [x * 2, x * 3]
        return x * 4, x * 5

    x = randn(4)
    for function in (listed, either):
        for n in (1, 2):
            got, expected = gemsgen.op(function)(x, n), function(x, n)
            assert type(got) is type(expected)
            torch.testing.assert_close(got, expected)


def test_a_loop_that_depends_on_values_is_refused():
    def halve(x):
        while x.abs().max() > 1:
            x = x / 2
        return x

    with pytest.raises(gemsgen.SpecError, match="only a call can tell|a tensor's values"):
        gemsgen.op(halve)(randn(3) * 9)


@pytest.mark.parametrize(
    "call",
    [
        "torch.kl_div(x, y)",
        "torch.kl_div(x, y, 1, log_target=True)",
        "torch.binary_cross_entropy_with_logits(x, y, y, y)",
        "torch.hinge_embedding_loss(x, y.round() * 2 - 1, 0.5, 2)",
        "torch.margin_ranking_loss(x, y, y.sign())",
        "torch.cosine_embedding_loss(x, y, y[:, 0].sign())",
        "torch.poisson_nll_loss(x, y, True, False, 1e-8, 0)",
        "torch.dropout(x * y, 0.5, train=False)",
    ],
)
def test_torchs_own_losses_have_their_own_parameters(call):
    x, y = randn(4, 8), randn(4, 8).sigmoid()
    torch.testing.assert_close(gemsgen.op(call, "x: Tensor, y: Tensor")(x, y), eval(call))
