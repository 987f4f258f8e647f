"""A formula with blocks, helpers, slice assignment or complex numbers does what Python does with it."""

import math
import textwrap
from types import SimpleNamespace

import pytest
import tomlkit
import torch
import torch.nn.functional as F
from conftest import function_of, randn, rendered

from gemsgen.errors import SpecError
from gemsgen.spec import signature

# Each is a text that Python can run too, and the calls to compare. A tuple stands for a tensor of that shape.
CASES = {
    "branches": (
        '''
        def f(x: torch.Tensor, bias: Optional[torch.Tensor] = None, mode="silu", scale=1.0) -> Tensor:
            """A docstring.

        With a line at the margin."""
            h: torch.Tensor = x * scale
            if bias is not None:
                shifted = h + bias
            if mode == "none":
                return h
            elif mode in ("silu", "swish"):
                if bias is None:
                    return F.silu(h)
                h = shifted
            elif mode != "relu":
                raise ValueError(f"no {mode} here")
            assert scale > 0
            return h.relu() * 2
        ''',
        [((5,), b, mode, 2.0) for b in (None, (5,)) for mode in ("none", "swish", "relu")],
    ),
    "helpers": (
        """
        import math
        from torch.nn.functional import softplus as smooth
        SCALE = math.sqrt(2) / 4
        def halves(x, dim=-1):
            a, b = x.chunk(2, dim)
            return b, a
        def act(x, *, exact):
            if exact:
                return smooth(x)
            x = x * SCALE
            return x.tanh()
        def f(x, exact=True):
            a, b = halves(x)
            a, b = b, act(a, exact=exact)
            twice = lambda v: v + v
            return (act(a, exact=False) if exact else twice(a)) * b, x
        """,
        [((3, 4), True), ((3, 4), False)],
    ),
    "captures": (
        """
        from functools import partial
        def times(k):
            return lambda t: t * k
        def f(x):
            h = x + 1
            early, given = times(h), partial(torch.sub, h)
            def less(t, base=h):
                return t - base * h
            h = h * 7
            (first,) = h
            copy = first.float()
            copy = copy + 1
            copy *= 2
            return early(h) + given(h) + less(h), F.relu(copy, True).type_as(x) + copy + first
        """,
        [((1, 4),)],
    ),
    "sizes": (
        """
        def f(x, groups: int = 2):
            *batch, width = x.shape
            shape = (width // groups,)
            if x.ndim == 1:
                return x, -x
            return F.layer_norm(x.view(*batch, groups, -1), shape).flatten(-2), x.data * x
        """,
        [((6,),), ((2, 3, 6),)],
    ),
    "interleaved": (
        """
        def f(x, cos):
            out = torch.empty_like(x)
            out[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2]
            out[..., 1::2] = x[..., 1::2] * cos
            return out.tanh()
        """,
        [((3, 6), (3,))],
    ),
    "padded": (
        """
        def f(x, extra: int = 2):
            out = x.new_zeros(x.shape[0] + 1, x.shape[1] + extra)
            out[1:, : x.shape[1]] = x
            out[0] = 5
            return out + x.new_full((1,), 0.5) + torch.ones(x.shape[0] + 1, 1, device=x.device), out.sum(-1)
        """,
        [((2, 3), 2), ((1, 3), 0)],
    ),
    "columns": (
        """
        def f(x):
            y = x.clone()
            y[..., 0] = x[..., 0] - x[..., 2] / 2
            y[..., 2] += y[..., 0]
            y[..., 3:] *= 2
            return y
        """,
        [((2, 5),), ((3,),)],
    ),
    "turned": (
        """
        def f(x, turns):
            pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
            turns = turns.to(x.device, non_blocking=True)[:, None].conj()
            return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)
        """,
        [((3, 2, 8), (3, 4, 1j)), ((3, 2, 8), (3, 4))],
    ),
    "polar": (
        """
        def f(x, angle, scale):
            z = torch.complex(x, x * x) / torch.polar(torch.ones_like(angle) * 2, angle)
            z = (z - 1j) ** 2 * scale.clamp(min=0) + 0.7 * torch.exp(1j * angle)
            return z.abs() + z.angle().cos(), z.real * z.imag
        """,
        [((4,), (2, 4), (4,))],
    ),
    "stencil": (
        """
        def f(x, shift: int = 1):
            return x.roll(shift, -1) + x.roll((-1, 1), (-1, 0)) - 2 * x, (x - x.roll(1, 0)).abs().sum()
        """,
        [((3, 5), 1), ((3, 5), 5), ((1, 2), -3)],
    ),
    "windows": (
        """
        def f(x, shift: int = 1):
            if shift:
                x = torch.roll(x, shifts=(-shift, -shift), dims=(0, 1))
            return x.view(2, 3, 2, 3).permute(0, 2, 1, 3).reshape(4, 9)
        """,
        [((6, 6), 0), ((6, 6), 2)],
    ),
    "matrices": (
        """
        def f(x, angle):
            turn = torch.stack((angle.cos(), -angle.sin(), angle.sin(), angle.cos()), -1).view(-1, 2, 2)
            return (x.unsqueeze(-2) * turn.unsqueeze(1)).sum(-1), x.roll(5)
        """,
        [((3, 4, 2), (3,))],
    ),
    "dtypes": (
        """
        def f(x, inner=torch.float16, outer: torch.dtype | None = None):
            return x.to(inner, non_blocking=True).to(dtype=outer) + torch.zeros_like(x, dtype=inner)
        """,
        [((4,),), ((4,), torch.float32, torch.float64)],
    ),
}
OTHERS = {
    "method": """
        def forward(self, x):
            alpha = self.alpha.exp()
            if self.config.mode == "sine":
                x = torch.sin(alpha * x)
            return x / (self.alpha + self.config.eps)
    """,
    "lines": """
        h = x * self.weight
          + 1
        if flip:
            h = -h
        else:
            h += 1
    """,
    "step": """
        def step(param, grad, lr=0.5):
            param.sub_(grad, alpha=lr)
    """,
}


@pytest.fixture(scope="module")
def package(package_of):
    texts = {name: text for name, (text, _) in CASES.items()} | OTHERS
    specs = {name: {"formula": text} for name, text in texts.items()}
    specs["polar"]["domain"] = [-4, 4]  # the validator cannot measure eager's error beyond float32's range
    specs["windows"]["shapes"], specs["captures"]["shapes"] = {"x": [6, 6]}, {"x": [1, 4]}
    return package_of(tomlkit.dumps(specs))


def in_python(text):
    scope = {"torch": torch, "F": F, "math": math, "Tensor": torch.Tensor}
    exec("from typing import Optional\nif True:" + textwrap.indent(text, " "), scope)
    return scope


def argument(given):
    if not isinstance(given, tuple):
        return given
    return (
        torch.complex(randn(*given[:-1]), randn(*given[:-1])) if 1j in given else randn(*given)
    ).requires_grad_()


def with_gradients(function, arguments):
    results = function(*arguments)
    outputs = results if isinstance(results, tuple) else (results,)
    loss = sum(
        (each * torch.arange(each.numel(), device=each.device).view(each.shape).cos()).sum()
        for each in outputs
    )
    return results, torch.autograd.grad(
        loss, list(filter(torch.is_tensor, arguments)), materialize_grads=True
    )


@pytest.mark.share(2)
@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_python_gives(package, name):
    text, calls = CASES[name]
    for call in calls:
        arguments = list(map(argument, call))
        got, expected = (
            with_gradients(f, arguments) for f in (getattr(package.ops, name), in_python(text)["f"])
        )
        torch.testing.assert_close(got, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*CASES, *OTHERS])
def test_the_validator_follows_it(package, name):
    package.assert_valid(name)


def test_raise_and_assert_keep_their_exceptions(package):
    with pytest.raises(ValueError, match="no {mode} here"):
        package.ops.branches(randn(2), mode="gelu")
    with pytest.raises(AssertionError, match="scale > 0"):
        package.ops.branches(randn(2), mode="relu", scale=-1.0)


def test_the_signature_is_that_of_the_def_and_then_the_attributes(package):
    spelled = {name: signature.spell(package.entries[name].parameters) for name in package.entries}
    assert (
        spelled["branches"] == "x: Tensor, bias: Tensor | None = None, mode: str = 'silu', scale: float = 1.0"
    )
    assert spelled["method"] == "x: Tensor | Scalar, self_alpha: Tensor, mode: str, eps: Tensor | Scalar"
    assert spelled["lines"] == "x: Tensor | Scalar, weight: Tensor | Scalar, flip: Scalar"


def test_attributes_are_arguments(package):
    x, alpha = randn(4), randn(4)
    layer = SimpleNamespace(alpha=alpha, config=SimpleNamespace(mode="sine", eps=3.0))
    expected = in_python(OTHERS["method"])["forward"](layer, x)
    torch.testing.assert_close(package.ops.method(x, alpha, "sine", 3.0), expected)
    torch.testing.assert_close(package.ops.lines(x, alpha, False), x * alpha + 2)


def test_a_function_changes_its_arguments_as_in_python(package):
    param, grad = randn(4), randn(4)
    expected = param - 0.5 * grad
    package.ops.step(param, grad)
    torch.testing.assert_close(param, expected)


def test_what_only_a_call_can_find_raises(package_of):
    formulas = {"unset": "if on:\n  h = x * 2\nx + h"}
    ops = package_of(tomlkit.dumps({name: {"formula": text} for name, text in formulas.items()})).ops
    with pytest.raises(UnboundLocalError, match="h is not assigned"):
        ops.unset(False, randn(2))


def test_an_if_is_in_the_kernel_once():
    formula = "if bias is not None:\n    h = x + bias\n    x = h * h\nx.tanh()"
    lines = function_of("f_kernel", formula, "x: Tensor, bias: Tensor | None")
    assert sum("HAS_BIAS" in line for line in lines) == 1


def test_helpers_that_double_at_each_level_are_refused():
    helpers = [f"def h{n}(x):\n  return h{n - 1}(x) + h{n - 1}(x)" for n in range(1, 40)]
    with pytest.raises(SpecError, match="steps after inlining"):
        rendered(tomlkit.dumps({"f": {"formula": "\n".join(["def h0(x):\n  return x", *helpers])}}))
