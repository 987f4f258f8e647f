"""Past a limit a spec is refused with the cause, and well below it a spec builds."""

import sys

import pytest
import torch
from conftest import randn, rendered

from gemsgen import limits
from gemsgen.errors import SpecError
from gemsgen.spec import library


def op(formula, signature="x: Tensor, y: Tensor, n: int", name="f"):
    return f'[{name}]\nsignature = "{signature}"\nformula = """{formula}"""\n'


def chain(count, formula, first="sin(x)"):
    """Ops that each call the one before, which `formula` refers to as {0}."""
    rest = (op(formula.format(f"f{i}"), "x: Tensor", f"f{i + 1}") for i in range(count))
    return op(first, "x: Tensor", "f0") + "".join(rest)


def sum_of(count):
    return " + ".join(f"a{i}" for i in range(count))


def cases(count):
    return "".join(f"x * {i} if n == {i} else " for i in range(count)) + "y"


PAST = {
    "file": (op("x") + "#" * limits.MAX_FILE_BYTES, "over 1,048,576 bytes"),
    "lists": (op("x") + "doc = " + "[" * 100 + "]" * 100, "nested over 16 deep"),
    "open lists": (op("x") + "doc = " + "[" * 100_000, "nested over 16 deep"),
    "dotted key": (op("x") + "a." * 100_000 + "a = 1", "ops.toml:4: tables or lists are nested"),
    "integer in TOML": (op("x") + "doc = 0x" + "f" * 5000, "over 1024 bits"),
    "characters": (op("x = x\n" * 10_000), "over 50,000 characters"),
    "terms": (op("+".join("x" * 1001)), "over 1,000 terms"),
    "more terms than Python parses": (op("+".join("x" * 24_000)), "over 1,000 terms"),
    "signs": (op("-" * 40_000 + "x"), "nested too deeply"),
    "parentheses": (op("(" * 300 + "x" + ")" * 300), "too many nested parentheses"),
    "conditions": (op(cases(200)), "over 48 conditions inside one another"),
    "free names": (f'[f]\nformula = "{sum_of(49)}"', "49 parameters, and the limit is 48"),
    "parameters": (op("a0", ", ".join(f"a{i}: Tensor" for i in range(49))), "49 parameters"),
    "slots": (f'[f]\nformula = "{sum_of(31)}"', "need 66 of the 64 arguments"),
    "slots for pieces": (op(f"cat(({', '.join('x' * 62)}))"), "of the 64 arguments"),
    "power": (op("x + 9 ** 9 ** 9"), "over 1024 bits"),
    "shift": (op("x + (1 << 10 ** 12)"), "over 1024 bits"),
    "squares": (op("n = 9\n" + "n = n * n\n" * 40 + "x * n"), "over 1024 bits"),
    "literal": (op("x + 0x" + "f" * 5000), "over 1024 bits"),
    "parsed integer": (op(f"x + (int('{'9' * 4300}') + 1)"), "over 1024 bits"),
    "repeated string": (op("x + 'a' * 10 ** 12"), "a string is not a number"),
    "formatted string": (op("x + '%999999999999d' % 1"), "a string is not a number"),
    "default": (op("x", f"x: Tensor, k: float = {2**1024 - 1}"), "too big for a 64-bit integer"),
    "doubling": (chain(40, "{0}({0}(x))"), "over 20,000 steps after inlining"),
    "doubling without steps": (chain(40, "{0}(x) + {0}(x)", "x[1:]"), "over 20,000 steps after inlining"),
    "doubling by methods": (chain(40, "x.{0}().{0}()"), "over 20,000 steps after inlining"),
    "built-in calls": (op("x = gelu(x)\n" * 4000), "ops.toml:3: f.formula: .* over 50,000 steps"),
    "entries": (op("x") + f"requires = {['n > 0'] * 257}", "over 256 entries"),
    "views": (op("x = x[1:] + y\n" * 900), "over 20,000 steps after inlining"),
    "calls": (op("f2000(x)", name="a") + chain(2000, "{0}(x)"), "over 64 deep, from a on"),
    "cycle": (op("g(x)", "x") + op("f(x)", "x", "g"), "cannot call itself: f -> g -> f"),
}


@pytest.mark.share(2)
@pytest.mark.parametrize("case", PAST)
def test_past_a_limit(case):
    text, message = PAST[case]
    with pytest.raises(SpecError, match=message) as caught:
        rendered(text)
    assert len(str(caught.value)) < 600


def test_a_big_file_is_refused_unread(tmp_path):
    with (tmp_path / "ops.toml").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(SpecError, match="over 1,048,576 bytes"):
        library.read_files([tmp_path])


def test_what_could_take_for_ever_and_need_not():
    signature = f"x: Tensor, k: int = {'-' * 61}3"
    source = rendered(op("x + k + round(5, -10 ** 12)", signature))["_kernels/f.py"]
    assert "k=-3" in source and "x + k + " in source
    with pytest.raises(SpecError, match="unknown promotion"):
        rendered(op("x") + f'promotion = "{" " * 100_000}("')


@pytest.mark.parametrize(
    ("step", "output"),
    [
        ("k = k * k", "rand_like(x) if k > 0 else x"),
        ("d = d if a else (d if b else x.dtype)", "x.to(d)"),
        ("k = k if a else (k if b else 2)", "x.sin() * k"),
        ("a = (a and b) and (a and k > 0)", "where(x, x, 1) if a else x"),
    ],
)
def test_a_value_that_is_used_twice_does_not_double_the_work(step, output):
    formula = "\n".join(["d = torch.float16", *[step] * 40, output])
    assert len(rendered(op(formula, "x: Tensor, k: float, a: bool, b: bool"))["_kernels/f.py"]) < 100_000


@pytest.mark.exhaustive
def test_well_below_the_limits(package_of):
    usual = sys.getrecursionlimit()
    ops = package_of(
        op(" + ".join(f"{i} * x" for i in range(300)), "x: Tensor", "terms")
        + op(cases(40), name="cases")
        + f'[wide]\nformula = "{sum_of(30)}"\n'
    ).ops
    assert sys.getrecursionlimit() == usual
    x = randn(4).requires_grad_()
    for result, factor in ((ops.terms(x), 299 * 150), (ops.cases(x, x, 39), 39), (ops.wide(*[x] * 30), 30)):
        torch.testing.assert_close(result, x * factor)
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], torch.full_like(x, factor))


@pytest.mark.parametrize("count", [60, 61])
def test_an_op_at_the_limit_of_slots_imports_and_one_more_is_refused(package_of, count):
    signature = ", ".join([*(f"x{i}" for i in range(30)), *["k: int"] * (count - 60)])
    spec = f'[f]\nsignature = "{signature}"\nformula = "x0 * x29"'
    if count == 60:
        assert callable(package_of(spec).ops.f)
    else:
        with pytest.raises(SpecError, match="need 65 of the 64 arguments"):
            package_of(spec)


def test_a_long_chain_of_conditionals_gives_flat_code(package_of):
    """Python refuses over 100 levels of indentation."""
    package = package_of(op("x = x.sin() if n > 0 else x + y\n" * 110 + "x"))
    assert " " * 20 not in package.source("f") and "if False" not in package.source("f")
    x, y = randn(4).requires_grad_(), randn(4).requires_grad_()
    grads = torch.autograd.grad(package.ops.f(x, y, 0).sum(), (x, y))
    assert [grad.tolist() for grad in grads] == [[1] * 4, [110] * 4]
