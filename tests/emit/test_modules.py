"""A generated module reads as if a person had written it."""

import ast
import importlib
import re

import pytest
import torch
from conftest import ROOT, assert_identical, function_of, randn
from support.ahead_of_time import launches_of

from gemsgen.emit.text import WIDTH
from gemsgen.package import manifest

MODULES = {path.stem: path.read_text() for path in (ROOT / "generated" / "_kernels").glob("[a-z]*.py")}
PROMOTED = {"promotion": "default", "dtypes": ["floating"]}


def test_a_kernel_has_the_formulas_names_and_steps():
    assert function_of("f_kernel", "gap = x - y\nsize = sqrt(gap)\nsize * gap + 1", **PROMOTED) == [
        "x = load(x, at)",
        "y = load(y, at)",
        "gap = x - y",
        "size = fn.sqrt(gap)",
        "return size * gap + 1",
    ]


@pytest.mark.parametrize(
    ("scalar", "name"),
    [("1 - beta", "one_minus_beta"), ("beta * beta", "beta_squared"), ("1 / beta", "inverse_beta")],
)
def test_a_scalar_that_the_host_computes_is_named_for_what_it_is(scalar, name):
    lines = function_of("f_kernel", f"x * ({scalar})", "x: Tensor, beta: float", **PROMOTED)
    assert lines[-1] == f"return x * {name}"


def test_an_option_has_one_if_however_many_steps_it_decides():
    formula = "a = x + y if flag else x\nb = x * y if flag else y\na * b"
    assert function_of("f_kernel", formula, "x: Tensor, y: Tensor, flag: bool", **PROMOTED)[2:] == [
        "if FLAG:",
        "    a = x + y",
        "    b = x * y",
        "else:",
        "    a = x",
        "    b = y",
        "return a * b",
    ]


def test_a_name_that_is_made_from_a_number_is_an_identifier():
    assert function_of("f_kernel", "((x + x).flip(-1) % 1e-3) / (x * (x * x)) - y > 0")


def test_the_loads_come_first_even_for_an_optional_tensor():
    formula = "x = x * x\nx = x if bias is None else x + bias\nx * x"
    assert function_of("f_kernel", formula, "x: Tensor, bias: Tensor | None", **PROMOTED)[1:] == [
        "bias = load(bias, at)",
        "x = x * x",
        "x = x + bias if HAS_BIAS else x",
        "return x * x",
    ]


def test_a_name_is_not_taken_over_while_its_value_is_needed():
    lines = function_of("f_kernel", "old = x\nx = x * y\nx - old", **PROMOTED)
    assert lines[2:] == ["new_x = x * y", "return new_x - x"]


@pytest.mark.share(3)
@pytest.mark.parametrize("name", ["fast", "FAST", "has_y", "out_dtype", "compute", "inputs", "backward"])
def test_an_option_can_have_the_name_of_another_input(package_of, name):
    def result(name):
        signature = f"x: Tensor, y: Tensor | None, {name}: bool"
        formula = f"h = gelu(x) if {name} else x\\nh if y is None else h * y"
        ops = package_of(f'[f]\nsignature = "{signature}"\nformula = "{formula}"').ops
        return ops.f(x, None, True), ops.f(x.half(), x, False)

    x = randn(256)
    assert_identical(*map(torch.cat, (result(name), result("option"))))


def test_a_long_formula_is_wrapped():
    formula = " + ".join(f"where(x > {i}, exp(y * {i}.5), x)" for i in range(9))
    for function in ("f_kernel", "f_backward_kernel", "bind"):
        assert max(map(len, function_of(function, formula))) <= WIDTH - 4


def functions_in(source):
    return {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}


def test_a_built_in_op_has_one_body_each_way_for_each_computation():
    for name, source in MODULES.items():
        stems = [f"{name}_soft", f"{name}_not_soft"] if name == "cross_entropy" else [name]
        bodies = [key for key, function in functions_in(source).items() if function.decorator_list]
        both_ways = [f"{stem}{way}_kernel" for stem in stems for way in ("", "_backward")]
        assert bodies in (both_ways, both_ways[:1])


CHOICES = {
    "flag": ("x: Tensor, y: Tensor, use_kl: bool", "use_kl", [True, False], ["use_kl", "not_use_kl"]),
    "literal": ("x: Tensor, y: Tensor, kind: Literal['kl', 'l2']", "kind == 'kl'", ["kl", "l2"], None),
    "optional": (
        "x: Tensor, y: Tensor, t: float | None",
        "t is not None",
        [2.0, None],
        ["with_t", "without_t"],
    ),
}


@pytest.mark.parametrize("kind", CHOICES)
def test_an_option_between_two_computations_gives_each_its_own_bodies(package_of, kind):
    signature, test, values, labels = CHOICES[kind]
    formula = f"(x.log_softmax(-1) * y).sum(-1) if {test} else (x * x).mean(-1)"
    package = package_of(f'[f]\nsignature = "{signature}"\nformula = "{formula}"')
    binds = {name.removeprefix("bind_") for name in functions_in(package.source("f")) if "bind_" in name}
    assert len(binds) == 2 and binds == set(labels or binds)
    x, y = randn(3, 300).requires_grad_(), randn(3, 300).requires_grad_()
    for value, wanted in zip(values, [(x.log_softmax(-1) * y).sum(-1), (x * x).mean(-1)], strict=True):
        results = package.ops.f(x, y, value), wanted
        got, expected = ([r, *torch.autograd.grad(r.sum(), (x, y), allow_unused=True)] for r in results)
        torch.testing.assert_close(got, expected)


def test_no_name_is_just_numbered():
    nodes = (node for source in MODULES.values() for node in ast.walk(ast.parse(source)))
    names = {getattr(node, "id", None) or getattr(node, "arg", None) or "" for node in nodes}
    assert [each for each in names if re.fullmatch(r"\w+_\d+|T\d+", each)] == []


def test_no_function_has_over_30_parameters():
    functions = (each for source in MODULES.values() for each in functions_in(source).values())
    assert [function.name for function in functions if len(function.args.args) > 30] == []


def test_a_body_names_its_values_and_gives_none_that_a_call_lacks():
    lines = function_of(
        "f_backward_kernel", "x.sum(-1) if w is None else x.sum(-1) * w", "x: Tensor, w: Tensor | None"
    )
    assert "return Gradients(" in "\n".join(lines) and "fn.const(0" not in "\n".join(lines)
    assert re.search(r"grad_w=.* if HAS_W else \(\)", "\n".join(lines))


def test_a_gather_is_one_load():
    lines = function_of("f_kernel", "x.float().gather(-1, y)")
    assert sum("load(" in line for line in lines) == 2 and not any("reduced." in line for line in lines)


def test_a_formulas_name_survives_a_view():
    lines = function_of("f_kernel", "size = sqrt(x * x + y)\n(size * x).flatten()", dtypes=["floating"])
    assert any(line.startswith("size = ") for line in lines)


def test_a_condition_leaves_out_the_tests_that_follow_from_another():
    formula = "x.sum() if p == 2 else x.prod() if p == 1 else x.amax()"
    source = "\n".join(function_of("bind", formula, "x: Tensor, p: int", dtypes=["floating"]))
    assert "if p == 1 else" in source and "p != 2 and" not in source


def test_the_built_in_modules_stay_short():
    lengths = {name: source.count("\n") for name, source in MODULES.items()}
    files = {name: op.file for name, op in manifest.read(ROOT / "generated").ops.items()}
    row_wise = [
        name
        for name in lengths
        if files[name] == "norms.toml" or re.search("_norm|^quantize|^nll|^cross", name)
    ]
    pairs = "cosine_embedding|gaussian_nll|hinge|margin|pairwise|poisson|rotary_qk"
    assert sum(lengths.pop(name) for name in list(lengths) if re.search(pairs, name)) <= 2_400
    assert lengths.pop("batch_norm") + lengths.pop("instance_norm") <= 1_500
    assert sum(lengths.pop(name) for name in list(lengths) if re.match("moe_|causal_", name)) <= 900
    assert sum(lengths.pop(name, 0) for name in row_wise) <= 4_400
    assert sum(lengths.values()) <= 15_000
    assert MODULES["rotary"].count("\n") <= 250


@pytest.mark.parametrize("name", ["k", "averages", "views", "ndim", "reads_shapes"])
def test_a_parameters_name_does_not_decide_how_an_op_is_batched(package_of, name):
    ops = package_of(f'[f]\nsignature = "x: Tensor, {name}: float"\nformula = "x * {name}"').ops
    assert len(launches_of(ops, lambda: torch.func.vmap(lambda x: ops.f(x, 2.0))(torch.ones(5, 3)))) == 1


@pytest.mark.parametrize("formula", ["x * x.ndim", "x / x.shape[0]", "x[::2]", "x * x.numel()"])
def test_an_op_that_reads_shapes_sees_those_of_one_sample(package_of, formula):
    ops, batch = package_of(f'[f]\nformula = "{formula}"').ops, randn(5, 3)
    assert importlib.import_module(f"{ops.__package__}._kernels.f")._definition.reads_shapes
    torch.testing.assert_close(torch.func.vmap(ops.f)(batch), torch.func.vmap(lambda x: eval(formula))(batch))
