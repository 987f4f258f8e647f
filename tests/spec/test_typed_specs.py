"""Specs as people save and type them build as clean ones do, and what they wrote stays text."""

import ast
import keyword
import os
from pathlib import Path

import pytest
import tomlkit
import torch
from conftest import DEVICE, ROOT, Package, randn, rendered
from support.ahead_of_time import compiled

from gemsgen.errors import SpecError, SpecWarning
from gemsgen.package import build, render
from gemsgen.spec import library

CLEAN = {"signature": "x: Tensor, b: Tensor, c: Tensor", "formula": "x * b + c"}


def spec(name="f", /, **keys):
    return tomlkit.dumps({name: keys})


def built(**keys):
    return rendered(spec(**CLEAN | keys))


def built_from(path):
    return render.render_package(library.load_some(library.read_files([path])))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    text = '# é\n[f]\nformula = """\nh = größe * 2\nh\n"""\n'
    folder = tmp_path / "mes spécs (1)"
    (folder / ".ipynb_checkpoints").mkdir(parents=True)
    (folder / ".ipynb_checkpoints" / "ops-checkpoint.toml").write_text(text)
    (folder / "ops.toml").write_text("\ufeff" + text, encoding=encoding, newline=newline)
    assert built_from(folder) == rendered(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_other_encodings_are_named_as_the_cause(tmp_path, encoding):
    (tmp_path / "ops.toml").write_text('[f]\nformula = "x" # é', encoding=encoding)
    with pytest.raises(SpecError, match="save the file as UTF-8"):
        built_from(tmp_path)


@pytest.mark.parametrize(
    ("key", "typed", "clean"),
    [
        ("promotion", " Int_To_FLOAT ( x , b ) ", "int_to_float(x, b)"),
        ("dtypes", ["torch.float16", "HALF", "Floating"], ["float16", "floating"]),
        ("dtypes", "half, torch.BFloat16", ["float16", "bfloat16"]),
        (
            "signature",
            "\n  x: torch.Tensor,  # in\n\n  b: Tensor,\n  c: Tensor  # last\n",
            CLEAN["signature"],
        ),
        ("signature", f"({CLEAN['signature']})", CLEAN["signature"]),
        ("signature", f"def f({CLEAN['signature']}) -> Tensor:", CLEAN["signature"]),
        ("formula", "\n\t  h = x * b\n    h + c  \n\n", "h = x * b\nh + c"),
        ("formula", "y = x * b\n+ c", "y = x * b + c"),
        ("formula", "y = x * b  # first\n\n  # second\n  - c", "y = x * b - c"),
        ("formula", "y = x * b\n-c\ny * y", "y = x * b -c\ny * y"),
        ("formula", "y = x * b\n+ c\n-y", "y = x * b + c\n-y"),
        ("formula", "x * b\n-c\n+ 1", "x * b -c + 1"),
        ("formula", "return x * b +\nc", "return x * b + c"),
        ("formula", "y =\nx -\nb\n* c\ny", "y = x - b * c\ny"),
        ("formula", "y = (x +\nb)\n.sin()\n.clamp(min=0)", "y = (x +\nb).sin().clamp(min=0)"),
        ("formula", "x\nif x.ndim\nelse b", "x if x.ndim else b"),
        ("formula", "p, q = x,\nb\np + c,\nq", "p, q = x, b\np + c, q"),
        ("requires", "x.ndim > 0\nand b.ndim > 0", "x.ndim > 0 and b.ndim > 0"),
        ("grad", {"x": "g = grad * b\n+ c"}, {"x": "g = grad * b + c"}),
    ],
)
def test_as_typed(key, typed, clean):
    assert built(**{key: typed}) == built(**{key: clean})


def code_of(formula):
    """Without the docstring, which quotes the formula as it was typed."""
    source = built(formula=formula)["_kernels/f.py"]
    return source[source.index("@triton.jit") :]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("# why\n\nreturn x * b + c  # because", "x * b + c"),
        ("(x * b\n+ c)", "x * b + c"),
        ("x * b \\\n  + c", "x * b + c"),
        ("m = x - b\n-F.logsigmoid(m).mean()", "m = x - b\nreturn -F.logsigmoid(m).mean()"),
        ("m = x - b\n- m\n+ c", "m = x - b\nreturn -m + c"),
        ("x = x * b\n-x", "x = x * b\nreturn -x"),
        ("m = x - b\n.5 * m", "m = x - b\nreturn 0.5 * m"),
    ],
)
def test_the_same_code(typed, clean):
    assert code_of(typed) == code_of(clean)


@pytest.mark.parametrize(
    "formula", ["y = x * b\n-c", "y = x * b\n+ y * c", "x = x * b\n- x", "c = x * b\n- c", "y = x\n- b\n- y"]
)
def test_a_line_with_two_readings_is_refused(formula):
    with pytest.raises(SpecError, match="could be the output, or go on with the line above"):
        built(formula=formula)


def test_the_validator_reads_a_continued_formula(package_of):
    package = package_of(spec(formula="y = x * b  # first\n\n- c\n.sin()"))
    package.assert_agrees("f", x=randn(4), b=randn(4), c=randn(4))


def test_xor_of_integers_builds():
    with pytest.warns(SpecWarning):
        files = built(formula="x ^ 2", dtypes="integral")
    assert "^" in files["_kernels/f.py"].partition("@triton.jit")[2]


def test_text_reaches_the_user_unchanged(package_of):
    text = '''a """ \'\'\' \\n \\N{x} {{ 7 * 7 }} {% raw %} {# {0} %s é\r\n\tcuts.x \u2028\0 \\"'''
    signature = f"""x: Tensor, q: Literal['"', {text!r}] = '"', k: float = math.inf, r: Literal['"'] = '"'"""
    requires = {"condition": f"q != {text!r}", "message": text}
    ops = package_of(spec(signature=signature, formula='x # """ {{ x }} \\', doc=text, requires=requires)).ops
    assert ops.f.__doc__ == text
    with pytest.raises(RuntimeError) as caught:
        ops.f(randn(2), text)
    assert str(caught.value) == f"f(): {text}"


def test_an_infinite_choice(package_of):
    x = randn(4)
    ops = package_of(spec(signature="x: Tensor, p: Literal[1, math.inf]", formula="x if p == 1 else -x")).ops
    assert torch.equal(ops.f(x, float("inf")), -x)


@pytest.mark.parametrize(
    "name",
    ["a\nraise SystemExit\n", 'a"""\'\\', "coding=utf-7 +AAo-1+AC8-0", "{{ 1 }}", os.fsdecode(b"caf\xe9")],
)
def test_a_files_name_is_only_a_comment(tmp_path, name):
    text = spec(formula="x + 1")
    build.write(render.render_package(library.load({Path(f"{name}.toml"): text})), tmp_path / "generated")
    module = ast.parse((tmp_path / "generated" / "_kernels" / "f.py").read_bytes())
    assert ast.dump(module) == ast.dump(ast.parse(rendered(text)["_kernels/f.py"]))
    assert Package(tmp_path / "generated").entries["f"].file == f"{name}.toml"


def names_in_generated_code():
    """What the checked-in modules use without taking it from a spec, and what a kernel's author might."""
    names = set("tl torch mask offsets pid n at call bind inputs backward range name fn".split())
    names |= {"COMPUTE", "FAST", "OUT_DTYPE"}
    names |= set("grad result value scalar out0 grad_x f_kernel self function print größe µ 变".split())
    for op in ("adamw", "bias_dropout_add", "gelu", "lerp", "mse_loss", "rotary"):
        nodes = list(ast.walk(ast.parse((ROOT / "generated" / "_kernels" / f"{op}.py").read_bytes())))
        own = {node.arg for node in nodes if isinstance(node, ast.arg)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        names |= {node.id for node in nodes if isinstance(node, ast.Name)} - own
    return sorted(name for name in names if name[0] != "_" and not keyword.iskeyword(name))


@pytest.mark.parametrize("half", [0, 1])
def test_any_name_for_a_parameter(package_of, half):
    names = names_in_generated_code()[half::2]
    signature = ", ".join(f"{name}: Tensor" for name in names)
    formula = " + ".join(f"{name} * {i}" for i, name in enumerate(names))
    f = package_of(spec(signature=signature, formula=formula)).ops.f
    given = [randn(4).requires_grad_() for _ in names]
    result = f(**dict(zip([ast.parse(name).body[0].value.id for name in names], given, strict=True)))
    torch.testing.assert_close(result, sum(i * x for i, x in enumerate(given)), rtol=1e-4, atol=1e-3)
    assert [grad[0].item() for grad in torch.autograd.grad(result.sum(), given)] == list(range(len(names)))


def test_any_name_for_a_local(package_of):
    names = [*names_in_generated_code(), "out", "_", "_op", "_grad", "__debug__", "__name__", "ｉｆ"]
    lines = [f"{name} = {before}.sin() * k" for before, name in zip(["x", *names], names, strict=False)]
    ops = package_of(spec(signature="x: Tensor, k: float", formula="\n".join(lines))).ops
    expected = x = randn(4).requires_grad_()
    for _ in names:
        expected = expected.sin() * 1.01
    for got, wanted in (
        (result := ops.f(x, 1.01), expected),
        [torch.autograd.grad(y.sum(), x) for y in (result, expected)],
    ):
        torch.testing.assert_close(got, wanted)


def test_odd_names_compile_for_a_gpu(package_of):
    ops = package_of(spec(formula="range = größe * bind\ncall = range * range\ncall * call")).ops
    (kernel,) = compiled(ops, lambda: ops.f(torch.ones(4), torch.ones(4)))
    assert ".entry f_linear" in kernel.asm["ptx"]


def test_a_name_is_the_same_in_every_key():
    micro, mu = "\u00b5", "\u03bc"
    keys = {"grad": {micro: "grad"}, "domain": {micro: [0, 1]}, "promotion": f"default({micro})"}
    (op,) = library.load(
        {Path("a.toml"): spec(formula=f"{micro} = -{micro}", mutates=micro, **keys)}
    ).values()
    assert [*op.grad, *op.domain, *op.promotion[0].arguments, *op.mutates] == [mu] * 4


def test_an_op_can_share_a_name_with_the_packages_own_parts(package_of):
    names = "ops override call torch load bind manifest tl range getattr globals".split()
    ops = package_of("".join(spec(name, formula=f"x * {i}") for i, name in enumerate(names))).ops
    x = torch.ones(1, device=DEVICE, requires_grad=True)
    assert [torch.autograd.grad(getattr(ops, name)(x), x)[0].item() for name in names] == list(
        range(len(names))
    )


@pytest.mark.parametrize(
    "name",
    [*"../up a/b a\\b a.b /abs __init__ _index class größe nul CON Aux com1 name NoneType".split(), ""],
)
def test_names_that_no_op_can_have(name):
    with pytest.raises(SpecError, match="cannot name an op"):
        rendered(spec(name, formula="x"))
