"""A kernel spells a conversion only where Triton's own promotion could differ from torch's."""

import itertools

import pytest
import torch
from conftest import DEVICE, assert_identical, program_of, tensor

from gemsgen.ir.graph import Code, device_nodes
from gemsgen.ir.primitives import PRIMITIVES, Typing


def conversions(*args, **keys):
    return sum(node.code is Code.CONVERT for node in device_nodes(program_of(*args, **keys).forward.values))


@pytest.mark.parametrize("formula", ["x * y + x", "sigmoid(x + y) * 2", "where(x > 0, x, x * 2)"])
def test_steps_of_one_dtype_have_none(formula):
    assert conversions(formula, dtypes=["floating"]) == 0


def test_an_op_that_promotes_its_arguments_first_has_none():
    assert conversions("exp(x) * y - sin(y)", promotion="int_to_float") == 0


def test_a_default_of_one_costs_no_step():
    nodes = device_nodes(program_of("F.softplus(x) + y").forward.values)
    assert not {PRIMITIVES["mul"], PRIMITIVES["div"]} & {n.value for n in nodes if n.code is Code.PRIMITIVE}


def test_a_step_that_can_narrow_its_operand_has_one():
    """If x is a 0-dim float64 and y a float32 vector, torch multiplies in float32."""
    assert conversions("x * x * y", dtypes=["floating"]) > 0


@pytest.mark.parametrize(
    "formula", ["full_like(x.double(), 2) ** (x + 1)", "ones_like(x.double()) / (x + 4)"]
)
def test_a_constant_tensor_widens_the_step_that_it_is_in(package_of, formula):
    x = tensor([3.0, 200.0])
    ops = package_of(f'[f]\nsignature = "x: Tensor"\nformula = "{formula}"\ndtypes = ["floating"]').ops
    torch.testing.assert_close(ops.f(x), eval(formula, vars(torch) | {"x": x}), rtol=1e-15, atol=0)


FORMULAS = {
    "product": "x * x * y",
    "sums": "(x + y) * z + (y - z)",
    "mixed_kinds": "x / 3 + y * z",
    "compared": "where(x * 3 < y, z, x)",
}
OPERANDS = [
    (torch.float64, ()),
    (torch.float32, (6,)),
    (torch.int64, ()),
    (torch.int8, (6,)),
    (torch.uint8, (6,)),
]


@pytest.mark.share(2)
@pytest.mark.parametrize("backend", ["kernel", "fallback"])
@pytest.mark.parametrize("name", FORMULAS)
def test_mixed_dtypes_give_eagers_bits(package_of, monkeypatch, name, backend):
    """The values are such that a step in a wider or a narrower dtype than eager's gives other bits."""
    ops = package_of(f'[f]\nsignature = "x: Tensor, y: Tensor, z: Tensor"\nformula = "{FORMULAS[name]}"').ops
    device = DEVICE if backend == "kernel" else "cpu"
    if backend == "fallback":
        monkeypatch.setenv("GEMSGEN_BACKEND", "auto")

    def filled(dtype, shape):
        values = torch.rand(shape, dtype=torch.float64) * 100 + (0 if shape else 200)
        return values.to(dtype)

    combinations = list(itertools.product(OPERANDS, repeat=3))
    for operands in combinations[:: 1 if backend == "fallback" else 7]:
        x, y, z = (filled(*each) for each in operands)
        expected = eval(FORMULAS[name], {"where": torch.where, "x": x, "y": y, "z": z})
        assert_identical(ops.f(x.to(device), y.to(device), z.to(device)).cpu(), expected)


@pytest.mark.parametrize("formula", ["x * maximum(y, z)", "x * minimum(y, z * 1) * y", "x * clamp(y, z)"])
@pytest.mark.parametrize("dtypes", ["", 'dtypes = ["floating"]'])
def test_a_tie_of_0_dim_float64_tensors_is_one_in_a_float32_gradient_too(package_of, formula, dtypes):
    ops = package_of(
        f'[f]\nsignature = "x: Tensor, y: Tensor, z: Tensor"\nformula = "{formula}"\n{dtypes}'
    ).ops
    x, (y, z) = tensor([1.0, 2.0]), (tensor(0.1, torch.float64).requires_grad_() for _ in range(2))
    expected = eval(formula, vars(torch) | {"x": x, "y": y, "z": z})
    got, expected = (torch.autograd.grad(each.sum(), (y, z)) for each in (ops.f(x, y, z), expected))
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=0)


@pytest.mark.share(6)
@pytest.mark.parametrize("backend", ["kernel", "fallback"])
@pytest.mark.parametrize(
    "name", [name for name, row in PRIMITIVES.items() if row.promotes and row.parameters[1:]]
)
def test_a_primitive_that_promotes_takes_a_narrower_operand(package_of, monkeypatch, name, backend):
    """Called by itself, `step` converts as it loads. Inlined, it leaves that to the primitive."""
    row = PRIMITIVES[name]
    wide = "long" if row.accepts and "floating" not in row.accepts else "double"
    narrow = ["x > 1", "x.int()", *["x.float()"] * (wide == "double")]
    pairs = [pair for each in narrow for pair in ((each, f"x.{wide}()"), (f"x.{wide}()", each))]
    operands = iter("ab")
    arguments = [{"condition": "a > b", "alpha": "3"}.get(each) or next(operands) for each in row.parameters]
    ops = package_of(f"""
        [step]
        signature = "a: Tensor, b: Tensor"
        formula = "prims.{name}({", ".join(arguments)})"
        promotion = "{"always_bool" if row.typing is Typing.COMPARE else "default"}"
        [f]
        signature = "x: Tensor"
        formula = "{", ".join(f"step({a}, {b})" for a, b in pairs)}"
    """).ops
    x = tensor([1.1, 2.3, 7.7], torch.float64)
    if backend == "fallback":
        monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
        x = x.cpu()
    for got, pair in zip(ops.f(x), pairs, strict=True):
        assert_identical(got, ops.step(*(eval(each, {"x": x}) for each in pair)))
