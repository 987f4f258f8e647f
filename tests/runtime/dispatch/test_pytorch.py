"""A user's ops in PyTorch's machinery. The kernels run in all of it; nothing falls back to eager."""

import io
import math  # noqa: F401 (for the formulas that are evaluated)
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, ROOT, randn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

SPECS = '''
[layer]
signature = """x: Tensor, w: Tensor, b: Tensor | Scalar | None = None, k: float = 0.5,
               mode: Literal['a', 'b'] = 'a'"""
formula = """
h = F.silu(x) * w if mode == 'a' else torch.tanh(x * k) * w
h if b is None else h + b
"""

[pair]
signature = "x: Tensor, w: Tensor"
formula = "w.exp(), x * w, x > 0"

[energy]
signature = "x: Tensor, w: Tensor"
formula = "(w * x * x).sum()"

[diagonal_energy]
signature = "x: Tensor"
formula = "(x.diagonal() ** 2).sum()"
'''
EAGER = {
    "layer": lambda x, w: F.silu(x) * w,
    "pair": lambda x, w: (w.exp(), x * w, x > 0),
    "energy": lambda x, w: (w * x * x).sum(),
}


@pytest.fixture(scope="module")
def mine(package_of):
    return package_of(SPECS).ops


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs(rows=3, columns=5, dtype=torch.float32):
    return randn(rows, columns, dtype=dtype).requires_grad_(), randn(columns, dtype=dtype).requires_grad_()


def loss_of(function):
    def loss(*args):
        results = function(*args)
        results = results if isinstance(results, tuple) else (results,)
        return sum(result.sin().sum() for result in results if result.is_floating_point())

    return loss


def assert_trains_alike(function, reference, *args):
    ours, theirs = loss_of(function)(*args), loss_of(reference)(*args)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, args), torch.autograd.grad(theirs, args))


@pytest.mark.parametrize("name", EAGER)
def test_first_and_second_order(mine, name):
    args = inputs(2, 3, torch.float64)
    assert torch.autograd.gradcheck(loss_of(getattr(mine, name)), args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss_of(getattr(mine, name)), args, fast_mode=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(mine, reentrant):
    x, w = inputs()
    checkpoint(loss_of(mine.layer), x, w, use_reentrant=reentrant).backward()
    assert_close((x.grad, w.grad), torch.autograd.grad(loss_of(EAGER["layer"])(x, w), (x, w)))


def test_in_place(mine):
    def in_place(x, w):
        h = x * 1
        version = h._version
        assert mine.layer_(h, w) is h and h._version > version
        return h

    x, w = inputs()
    assert_trains_alike(in_place, EAGER["layer"], x, w)
    with pytest.raises(RuntimeError, match="a leaf Variable that requires grad"):
        mine.layer_(x, w)
    with pytest.raises(RuntimeError, match="out= does not support autograd"):
        mine.layer(x, w, out=randn(3, 5))


def test_a_changed_input_is_noticed(mine):
    x, w = inputs()
    h = x * 1
    loss = mine.layer(h, w).sum()
    h.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_recording(mine, mode):
    x, w = inputs()
    assert mine.layer(x, w).requires_grad
    with mode():
        assert not mine.layer(x, w).requires_grad
        expected = EAGER["layer"](x, w)
        assert_close(mine.layer_(x, w), expected)


@pytest.mark.parametrize(
    ("name", "more"),
    [("layer", (None, 0.5, "a")), ("layer", (2, 0.25, "b")), ("pair", ()), ("energy", ())],
)
def test_opcheck(mine, name, more):
    op, (x, w) = getattr(mine, name), inputs()
    flipped = x.detach().T.contiguous().T.requires_grad_()
    assert set(
        torch.library.opcheck(op.library_op, tuple(op.library_arguments((flipped, w, *more)))).values()
    ) == {"SUCCESS"}


def test_meta_and_fake_tensors(mine):
    x = torch.empty(5, 3, dtype=torch.bfloat16, device="meta").T.requires_grad_()
    y = mine.layer(x, torch.empty(5, device="meta"))
    assert (y.is_meta, y.dtype, y.stride()) == (True, torch.float32, (1, 3))
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.bfloat16
    with FakeTensorMode():
        assert mine.layer(torch.empty(2, 1, device=DEVICE), torch.empty(7, device=DEVICE), 1.5).shape == (
            2,
            7,
        )
        with pytest.raises(RuntimeError, match="must match the size"):
            mine.layer(torch.empty(2), torch.empty(3))


def test_a_mode_sees_one_op_each_way(mine):
    seen, (x, w) = [], inputs()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    plain = x.detach(), w.detach()
    mine.layer(*plain)
    with Recording():
        mine.layer(*plain)
        assert seen == ["layer.default"]
        mine.layer(x, w).sum().backward()
    assert "_layer_backward.default" in seen


@pytest.mark.parametrize("name", EAGER)
def test_compile_with_dynamic_shapes_and_backward(package_of, name):
    fresh = package_of(SPECS).ops
    model = torch.compile(
        lambda x, w: getattr(fresh, name)(x * 1, w), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert_trains_alike(model, EAGER[name], *inputs(3, 5, torch.float64))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, columns in ((7, 4), (2, 9), (6, 6)):
            assert_trains_alike(model, EAGER[name], *inputs(rows, columns, torch.float64))


def test_inductor_and_every_form(mine):
    def model(x, w):
        h = mine.layer_(x * 1, w, 2, mode="b")
        return mine.layer(input=h, w=w, b=mine.layer_out(x.detach(), w.detach(), torch.empty_like(h)))

    assert_trains_alike(torch.compile(model, fullgraph=True), model, *inputs())


@pytest.mark.parametrize("strict", [False, True])
def test_export(mine, strict):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(randn(5))

        def forward(self, x):
            return mine.layer(x, self.w, 1.5, mode="b")

    model, file = Model(), io.BytesIO()
    program = torch.export.export(
        model, (randn(3, 5),), dynamic_shapes=({0: torch.export.Dim("rows")},), strict=strict
    )
    assert mine.layer.library_op in [node.target for node in program.graph.nodes]
    torch.export.save(program, file)
    x = randn(8, 5)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x))


TRANSFORMS = {
    "grad": lambda f, x, w: torch.func.grad(loss_of(f), (0, 1))(x, w),
    "jvp": lambda f, x, w: torch.func.jvp(loss_of(f), (x, w), (x.cos(), w.cos())),
    "vmap": lambda f, x, w: torch.func.vmap(f, (0, None))(x, w),
    "vmap over columns": lambda f, x, w: torch.func.vmap(f, (1, 0))(x, w),
    "per-sample gradients": lambda f, x, w: torch.func.vmap(torch.func.grad(loss_of(f), 1), (0, None))(x, w),
    "jacrev": lambda f, x, w: torch.func.jacrev(loss_of(f), (0, 1))(x, w),
    "jacfwd": lambda f, x, w: torch.func.jacfwd(loss_of(f), 1)(x, w),
    "hessian": lambda f, x, w: torch.func.hessian(loss_of(f), 1)(x, w),
}


@pytest.mark.parametrize("name", EAGER)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_func(mine, name, transform):
    args = [each.detach() for each in inputs(dtype=torch.float64)]
    assert_close(TRANSFORMS[transform](getattr(mine, name), *args), TRANSFORMS[transform](EAGER[name], *args))


def test_func_on_an_op_with_a_view(mine):
    x = randn(4, 3, 3)
    assert_close(
        torch.func.vmap(torch.func.grad(mine.diagonal_energy))(x), 2 * x * torch.eye(3, device=DEVICE)
    )


def test_forward_mode_is_never_silent_zeros(mine):
    x, w = (each.detach() for each in inputs())
    expected = torch.func.jvp(lambda v: EAGER["layer"](v, w), (x,), (x,))[1]
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(mine.layer(forward_ad.make_dual(x, x), w)).tangent, expected)
    compiled = torch.compile(
        lambda: torch.func.jvp(lambda v: mine.layer(v, w), (x,), (x,))[1], backend="aot_eager"
    )
    assert_close(compiled(), expected)


def test_mixed_dtypes_under_autocast(mine):
    x, w = inputs()
    matrix = randn(5, 5)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        h = x @ matrix
        ours, theirs = mine.layer(h, w), EAGER["layer"](h.float(), w)
    assert (h.dtype, ours.dtype) == (torch.bfloat16, torch.float32)
    assert_close(torch.autograd.grad(ours.sum(), (h, w)), torch.autograd.grad(theirs.sum(), (h, w)))


@pytest.mark.exhaustive
def test_the_example_follows_the_eager_model():
    run = subprocess.run(
        [sys.executable, ROOT / "examples" / "transformer.py"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    first, *_, last = map(float, re.search(r"gemsgen +loss ([\d. ]+)", run.stdout)[1].split())
    assert last < 0.9 * first
    assert float(re.search(r"difference in loss: (\S+)", run.stdout)[1]) < 0.05


@pytest.mark.parametrize(
    "formula",
    [
        "F.mse_loss(x, w.expand_as(x))",
        "(x * w).sum(-1).mean() / len(x)",
        "x * w * x.shape[-1] ** -0.5 + math.sqrt(x.numel())",
        "(x * w).repeat(1, 2)[:, : x.shape[1]]",
    ],
)
def test_a_dynamic_size_as_a_number(package_of, formula):
    f = package_of(f'[f]\nsignature = "x: Tensor, w: Tensor"\nformula = "{formula}"').ops.f
    model = torch.compile(lambda x, w: f(x, w), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, columns in ((3, 5), (7, 4)):
        assert_trains_alike(model, eval(f"lambda x, w: {formula}"), *inputs(rows, columns, torch.float64))


@pytest.mark.parametrize(
    ("name", "eager"), [("xlogy", torch.xlogy), ("special_xlog1py", torch.special.xlog1py)]
)
def test_forward_mode_where_a_gradient_of_zero_is_special(ops, name, eager):
    x, y = randn(4), randn(4).abs()
    for jvp in (torch.func.jvp, torch.autograd.functional.jvp):
        assert_close(jvp(getattr(ops, name), (x, y), (y, x))[1], jvp(eager, (x, y), (y, x))[1])
