"""A bad spec gives its file and line, the place in the formula, and a likely fix."""

import pytest
from conftest import rendered

from gemsgen.errors import SpecError


def error_of(text):
    with pytest.raises(SpecError) as caught:
        rendered(text)
    return str(caught.value)


def test_the_message_has_file_line_caret_and_fix():
    text = '[fine]\nformula = "x"\n\n[swish]\nformula = """\nh = 2 * x\nh * torch.sigmod(h)\n"""\n'
    assert error_of(text) == (
        "ops.toml:7: swish.formula: unknown function sigmod: did you mean sigmoid?\n"
        "    h * torch.sigmod(h)\n"
        "              ^"
    )


def test_the_caret_counts_characters_and_not_bytes():
    assert error_of('[f]\nformula = "größe * sigmod(größe)"').endswith("\n" + " " * 12 + "^")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("", "the formula is empty"),
        ("x +", "invalid syntax"),
        ("x − 1", "type - instead"),
        ("x @ y", "can hold a matrix product only if it reduces that"),
        ("x[y > 0]", "how many elements a mask picks"),
        ("x ^ 2.0", "for a power, write **"),
        ("x^2", "for a power, write **"),
        ("x if x > 0 else y", "use where(condition, a, b)"),
        ("(x > 0) and (y > 0)", "use &"),
        ("0 < x < 1", "use &"),
        ("math.sqrt(x)", "math.sqrt() needs a Python scalar"),
        ("x * z", "unknown name z"),
        ("x.relu_()", "changes the argument x in place; list it in `mutates`"),
        ("x += 1", "changes the argument x in place"),
        ("torch.relu_(x + 1)", "use relu"),
        ("h = x * y\\n(h * 2 + h.relu_()) * h", "before the line reads it; otherwise use relu"),
        ("h = x * y\\nh.relu_() if x.ndim else h", "outside any condition"),
        ("h = x * y\\ng = +h\\ng += 1\\nh", "would change h too"),
        ("h = x * y\\ng = torch.flatten(input=h)\\ng += 1\\nh", "would change h too"),
        ("h = x * y\\nh.squeeze_(0)", "a shape cannot be changed in place"),
        ("x * torch.tensor([1, 2])", "only of one number"),
        ("x[1:].mul_(2)", "only as a whole"),
        ("x = x.T\\nx += 1", "a part of the argument x"),
        ("h = x\\nh += 1", "would change x too"),
        ("h = x + 1\\ng = h.view(-1)\\nh.mul_(2)\\ng", "would change g too"),
        ("x[0] = 1", "list it in `mutates`"),
        ("x[:, [0, 2, 1]]", "a list cannot be an index"),
        ("order = 0, 2, 1\\nx[:, order]", "a list cannot be an index"),
        ("x.to('cpu', y.dtype)", "runs on the device of its tensors"),
        ("F.ctc_loss(x, y)", "spell it out"),
        ("np.exp(x)", "np.exp() needs a Python scalar, and this is a tensor; use torch.exp"),
        ("np.where(x, 1, 2)", "unknown function np.where: a formula cannot run NumPy"),
        ("torch.fft.fft(x)", "a formula has nothing from torch.fft"),
        ("for i in range(x.ndim):\\n  x = x * y", "a kernel has no loops"),
        ("cat([x * i for i in y])", "a kernel has no loops"),
        ("with torch.enable_grad():\\n  h = x * y", "can only turn off gradients or autocast"),
        ("if x > 0:\\n  x = y", "use where(condition, a, b)"),
        ("if x.ndim:\\n  return y", "only one arm of this `if` leads to an output"),
        ("if x.ndim:\\n  y\\nx", "or start it with `return`"),
        ("if x.ndim:\\n  a = x\\nelse:\\n  b = y", "the formula has no output"),
        ("if x.ndim:\\n  return x, y, y\\nreturn x, y", "the same number of values"),
        ("if x.ndim:\\n  h = x\\nelse:\\n  h = -x\\nh.mul_(2)", "would change x too"),
        ("raise ValueError('no')\\nx", "every call would raise ValueError('no')"),
        ("self.total = x\\nx", "an op cannot set self.total"),
        ("def f(x, y):\\n  return f(y, x)", "f calls itself"),
        ("def f(x, y):\\n  x + y", "the value of this line is not used"),
        ("def f(x, y):\\n  h = x + y", "returns nothing, and changes none"),
        ("def f(x, y):\\n  return sum(x)", "cannot use Python's sum on a tensor or a shape; use torch.sum"),
        ("def f(self, x, y):\\n  return self.proj(x)", "self.proj is not a method in this source"),
        ("@torch.no_grad()\\ndef f(x, y):\\n  return x", "may change what it computes"),
        ("def g(a):\\n  a += 1\\n  return a\\ng(x) * y", "would change x too"),
        ("def g(a):\\n  b = a * 2\\n  return b\\nh = x + y\\nh.mul_(2) + g(h)", "split it in two"),
        ("torch.complex(x, y)", "the output is complex; end with torch.view_as_real"),
        ("torch.complex(x, y).tanh().real", "tanh() with these arguments has no form for complex"),
        ("torch.complex(x, y).float()", "has no form for complex"),
        ("def f(x, y):\\n  h = x.float()\\n  h *= y\\n  return h + x", "reaches x for some dtypes only"),
        ("def f(x, y):\\n  x.data.add_(y)", "change x itself, and call the op under torch.no_grad()"),
        ("h = x + y\\nh[0][1] = 2", "use one pair of brackets"),
        ("x\\ny", "already the output"),
        ("1 + 2", "does not depend on any tensor"),
        ("x + None", "None is not a number"),
        ("softsign(None)", "in softsign(): "),
        ("x + 1 / 0", "division by zero"),
        ("x + 2 ** 70", "too big for a 64-bit integer"),
        ("x + 9 ** 9 ** 9", "over 1024 bits"),
        ("clamp(x, low=0)", "unknown argument of clamp() low"),
        ("exp(x, y)", "not 2 arguments"),
        ("maximum(x)", "missing its argument other"),
        ("gelu(x, approximate='tan')", "must be one of 'none', 'tanh'"),
        ("x.to(torch.flaot32)", "did you mean float32?"),
        ("x.to(1)", "expected a dtype"),
        ("a, b = x, y, x\\na", "2 names for 3 values"),
        ("x[0]()", "only a function or a method can be called"),
        ("x.__class__", "unknown attribute __class__"),
        ("import os", "expected `name = expression`"),
    ],
)
def test_bad_formula(formula, message):
    error = error_of(f'[f]\nsignature = "x: Tensor, y: Tensor"\nformula = "{formula}"')
    assert error.startswith("ops.toml:3: f.formula: ")
    assert message in error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('promotoin = "default"', "did you mean promotion?"),
        ('promotion = "int_to_flaot"', "did you mean int_to_float?"),
        ('promotion = "default(y)"', "unknown numeric parameter y"),
        ('promotion = ["default", "default"]', "2 promotions for 1 outputs"),
        ('dtypes = ["floting"]', "did you mean floating?"),
        ("dtypes = 3", "expected a string"),
        ('signature = "x: Tensr"', "did you mean Tensor?"),
        ('signature = "x: float"', "no tensor parameter"),
        ('signature = "x: Tensor, x: Tensor"', "declared twice"),
        ('signature = "x: Tensor, out: Tensor"', "every op has its own `out`"),
        ('signature = "x: Tensor, n: int = 0.5"', "is not of its type"),
        ('signature = "x: Tensor, n: int = print(1)"', "must be a number"),
        ('signature = "x: Tensor, *rest"', "*args"),
        ('reference = "relu"', "expected a dotted name"),
        ('requires = ["x > 0"]', "that would wait for the GPU"),
        ('requires = [{condition = "x.ndim == 1", exception = "OSError"}]', "unknown exception"),
        ('grad.y = "grad"', "unknown tensor parameter y"),
        ("domain.x = [2, 1]", "must be [low, high]"),
        ("tolerance.ulps = -1", "not negative"),
        ('aliases = ["../up"]', "cannot name an op"),
        ('foreach = "true"', "expected true or false, without quotes"),
        ("doc = 'unterminated", "not valid TOML"),
        ('signature = ""', "the signature is empty"),
        ('doc =\xa0"x"', "replace the no-break space"),
        ("```", "take out the Markdown fence"),
        ("doc = “curly”", "use straight quotes"),
    ],
)
def test_bad_field(line, message):
    error = error_of(f'[f]\nformula = "x + 1"\n{line}\n')
    assert error.startswith("ops.toml:3: ")
    assert message in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('formula = "x"', "expected a table"),
        ('[f]\ndoc = "x"', "there is no formula"),
        ('[f]\nformula = "x.diagonal()"\ngrad.x = "grad"', "cannot be used with a view"),
        ('[f]\nformula = "x"\ngrad.x = "gard"', "ops.toml:3: f.grad.x: unknown name gard"),
        ('["a/b"]\nformula = "x"', "cannot name an op"),
        ('[f]\nformula = "x"\n[F]\nformula = "x"', "F differs only in case from f"),
        (
            '[f]\nformula = "x"\n[f_out]\nformula = "x"',
            "f_out is already a function of f, at ops.toml:1",
        ),
        ('[f]\nformula = "x"\n[f]\nformula = "x"', "ops.toml:3: not valid TOML: Cannot declare ('f',) twice"),
        ('[f]\nformula = "x"\nformula = "x"\n', "this key is defined twice"),
        ("[f]\nformula = x * 2", "put text in quotes"),
        ('[f]\nformula = "h = x\nh"', "triple quotes"),
        ("[f]\nforeach = True", "in lower case"),
        ('[f]\ndoc = "\\sigma"', "single quotes"),
        ('[f]\ngrad.größe = "grad"', "not ASCII in quotes"),
        ('[f]\nformula = """\nif on:\nx\nelse:\n  -x"""', "ops.toml:4: f.formula: expected an indented"),
        (
            '[f]\nformula = "x"\nsignature = """\nx: Tensor,\ny: Tensr"""',
            "ops.toml:5: f.signature: unknown type",
        ),
        ('[f]\nformula = """\nh = x\ny = h\n  + sigmod(x)"""', "ops.toml:4: f.formula: unknown function"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_file(text, message):
    assert message in error_of(text)


def test_a_formula_is_not_run(tmp_path):
    witness = tmp_path / "witness"
    assert "unknown function open" in error_of(f"[f]\nformula = \"x + open('{witness}', 'w')\"")
    assert not witness.exists()
