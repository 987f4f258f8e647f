"""Formulas that reduce a matrix product, which is computed a block of rows at a time."""

import pytest
import tomlkit
import torch
import torch.nn.functional as F
from conftest import DEVICE, program_of, randn
from torch.utils._python_dispatch import TorchDispatchMode

from gemsgen import SpecError
from gemsgen.validate import run

BATCH, LENGTH, WIDTH, CLASSES = 3, 7, 8, 21
SHAPES = {
    "h": (BATCH, LENGTH, WIDTH),
    "w": (CLASSES, WIDTH),
    "b": (CLASSES,),
    "teacher_h": (BATCH, LENGTH, 5),
    "teacher_w": (CLASSES, 5),
    "short_h": (4, WIDTH),
    "columns": (WIDTH, CLASSES),
    "scale": (),
    "shift": (BATCH, 1, CLASSES),
    "p": (BATCH, LENGTH, CLASSES),
}
# Each formula's parameters, its text, and how often a forward and a backward pass compute the projection.
FORMULAS = {
    "cross_entropy_of": ("h w t", "F.cross_entropy(F.linear(h, w).float().flatten(0, -2), t.flatten())", 1),
    "shifted": (
        "h w b t",
        "F.cross_entropy(F.linear(h, w, b)[:, :-1].reshape(-1, w.shape[0]), t[:, 1:].reshape(-1))",
        1,
    ),
    "classes_second": ("h w t", "F.cross_entropy((h @ w.T).transpose(1, 2), t, label_smoothing=0.1)", 1),
    "class_weights": (
        "h w b t",
        "F.cross_entropy((h @ w.T).flatten(0, 1), t.flatten(), b.detach().exp())",
        1,
    ),
    "z_loss": (
        "h columns t",
        "z = 3 * torch.tanh(h @ columns / 3)\nlse = z.logsumexp(-1)\n"
        "(lse - z.gather(-1, t[..., None])[..., 0] + 0.1 * lse**2).mean(), (z.argmax(-1) == t).sum()",
        1,
    ),
    "by_row": ("h w t", "F.linear(h, w).log_softmax(-1).gather(-1, t[..., None])", 2),
    "preference": (
        "h w t",
        "sums = F.linear(h, w).log_softmax(-1).gather(-1, t[..., None]).sum((1, 2))\n"
        "-F.logsigmoid(sums[:1] - sums[1:]).mean()",
        2,
    ),
    "distillation": (
        "h w teacher_h teacher_w",
        "p = F.linear(teacher_h.detach(), teacher_w.detach()).softmax(-1)\n"
        "-(p * F.linear(h, w).log_softmax(-1)).sum(-1).mean()",
        None,
    ),
    "two_lengths": (
        "h short_h w scale",
        "(h @ w.T * scale).amax(-1).sum() * (short_h @ w.T * scale).var()",
        None,
    ),
    "soft_targets": ("h w p scale shift", "(p * (h @ w.T * scale + shift).log_softmax(-1)).sum(-1)", 2),
    "several_indices": ("h w top", "F.linear(h, w).log_softmax(-1).gather(-1, top).exp().sum()", 1),
    "across_rows": ("h w", "F.linear(h, w).softmax(1).square().sum(-1)", None),
    "pooled": ("h w", "F.linear(h, w).relu().log1p().amax(1)", None),
    "all_at_once": ("h w", "F.linear(h, w).logsumexp((0, 1, 2))", None),
    "linear_in_it": ("h w b", "F.linear(h, w, b).sum(-1)", 1),
    "some_rows": ("h w", "F.linear(h, w).flip(0)[1:, ::2, 3:].logsumexp(-1)", None),
    "viewed_operands": ("h w", "(h.transpose(0, 1)[1:] @ w[2:].flip(0).T).logsumexp(-1).sum()", 1),
    "used_again": ("h w", "F.linear(h, w).logsumexp(-1).sum() + h.square().sum() + w.abs().mean()", 1),
    "with_itself": ("short_h", "(short_h @ short_h.T).logsumexp(-1).mean()", 1),
}
OTHERS = {
    "optional": {
        "signature": "h: Tensor, w: Tensor, b: Tensor | None = None, projects: bool = True",
        "formula": "wide_b = None if b is None else b.double()\n"
        "(F.linear(h.double(), w.double(), wide_b) if projects else h).logsumexp(-1).sum()",
    },
    "neighbours": {
        "signature": "h: Tensor, w: Tensor",
        "formula": "z = h @ w.T\n(z[:, 1:] - z[:, :-1]).square().sum()",
    },
    "dropped": {"signature": "h: Tensor, w: Tensor", "formula": "F.dropout(h @ w.T, 0.5).sum(-1)"},
}


def source(name):
    parameters, formula, _ = FORMULAS[name]
    *steps, result = formula.splitlines()
    return "\n    ".join([f"def {name}({', '.join(parameters.split())}):", *steps, f"return {result}"])


def in_eager(name):
    scope = {"torch": torch, "F": F}
    exec(source(name), scope)
    return scope[name]


@pytest.fixture(scope="module")
def package(package_of):
    specs = {
        name: {"signature": ", ".join(f"{each}: Tensor" for each in parameters.split()), "formula": formula}
        for name, (parameters, formula, _) in FORMULAS.items()
    }
    return package_of(tomlkit.dumps(specs | OTHERS))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Room for five rows of a projection in float32, and of its gradient."""
    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", str(5 * 24 * 4 * 2))


def arguments_of(name, dtype=torch.float32):
    indices = {"t": (BATCH, LENGTH), "top": (BATCH, LENGTH, 2)}
    return [
        torch.randint(CLASSES, indices[each], device=DEVICE)
        if each in indices
        else randn(*SHAPES[each], dtype=dtype).requires_grad_()
        for each in FORMULAS[name][0].split()
    ]


def trained(function, arguments, **options):
    """The results, and then the gradient of the first for each tensor that needs one."""
    results = function(*arguments)
    first, *_ = results = results if isinstance(results, tuple) else (results,)
    grad = torch.linspace(0.3, 1.7, first.numel(), device=DEVICE).view(first.shape).to(first.dtype)
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    return [*results, *torch.autograd.grad(first, leaves, grad, allow_unused=True, **options)]


def assert_all_close(got, expected, tolerance=3e-5):
    assert [each is None for each in got] == [each is None for each in expected]
    for a, b in zip(got, expected, strict=True):
        if a is not None:
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance * max(b.abs().max().item(), 1e-3))


@pytest.fixture
def matmuls(monkeypatch):
    """The shape of the result of each matmul that computes a projection."""
    shapes = []

    def counting(function):
        def counted(*operands, out):
            shapes.extend([out.shape] if out.shape[-1] > WIDTH else [])
            return function(*operands, out=out)

        return counted

    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, counting(getattr(torch, name)))
    return shapes


@pytest.mark.share(2)
@pytest.mark.parametrize("name", FORMULAS)
def test_results_and_gradients_are_eagers(package, matmuls, name):
    arguments, times = arguments_of(name), FORMULAS[name][2]
    assert_all_close(trained(getattr(package.ops, name), arguments), trained(in_eager(name), arguments))
    assert all(rows <= 10 for rows, _ in matmuls)
    if times and name not in ("viewed_operands", "with_itself"):
        assert sum(rows for rows, _ in matmuls) == times * BATCH * LENGTH
        assert {columns for _, columns in matmuls} == {24}


@pytest.mark.parametrize(("name", "most"), [("cross_entropy_of", 7), ("shifted", 4), ("soft_targets", 4)])
def test_a_gradient_takes_its_projections_memory_only_if_nothing_else_needs_that(
    package, matmuls, name, most
):
    """`shifted` leaves rows that have to be zeros, and other gradients of `soft_targets` read the logits."""
    arguments = arguments_of(name)
    results = getattr(package.ops, name)(*arguments)
    forward = len(matmuls) * bool(results.ndim)
    results.sum().backward()
    assert max(rows for rows, _ in matmuls[forward:]) in (most, most + 1)


@pytest.mark.parametrize(
    ("rows", "name"), [(1, "with_itself"), (15, "shifted"), (15, "preference"), (99, "z_loss")]
)
def test_blocks_of_one_row_of_several_sequences_and_of_all(package, monkeypatch, rows, name):
    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", str(rows * 24 * 8 * 2 // (8 if rows == 1 else 1)))
    arguments = arguments_of(name, torch.float64)  # a plan keeps its blocks, and no other test has this one
    assert_all_close(trained(getattr(package.ops, name), arguments), trained(in_eager(name), arguments), 1e-6)


@pytest.mark.parametrize("name", FORMULAS)
def test_the_eager_fallback_gives_the_same(package, monkeypatch, name):
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    arguments = [each.detach().cpu().requires_grad_(each.requires_grad) for each in arguments_of(name)]
    results = [getattr(package.ops, name)(*arguments), in_eager(name)(*arguments)]
    losses = [(each[0] if isinstance(each, tuple) else each).square().sum() for each in results]
    leaves = [each for each in arguments if each.requires_grad]
    assert_all_close(*([loss, *torch.autograd.grad(loss, leaves, allow_unused=True)] for loss in losses))


@pytest.mark.parametrize("name", ["shifted", "by_row"])
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_operand_gets_no_gradient(package, name, frozen):
    arguments = arguments_of(name)
    arguments[frozen].requires_grad_(False)
    assert_all_close(trained(getattr(package.ops, name), arguments), trained(in_eager(name), arguments))


@pytest.mark.parametrize("name", ["shifted", "by_row"])
def test_a_second_backward_pass_and_a_second_derivative(package, name):
    arguments, found = arguments_of(name), []
    for function in (getattr(package.ops, name), in_eager(name)):
        loss = function(*arguments).sum()
        first, second = (torch.autograd.grad(loss * n, arguments[:2], retain_graph=True) for n in (1, 3))
        (grad,) = torch.autograd.grad(loss, arguments[0], create_graph=True)
        found.append([*first, *second, *torch.autograd.grad(grad.square().sum(), arguments[:2])])
    assert_all_close(*found)


def test_autocast_gives_the_product_its_dtype(package):
    arguments = arguments_of("cross_entropy_of")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, expected = (
            trained(f, arguments) for f in (package.ops.cross_entropy_of, in_eager("cross_entropy_of"))
        )
    assert_all_close(got[:1], expected[:1])
    assert_all_close(got, expected, 2e-2)
    plain = trained(package.ops.cross_entropy_of, arguments)
    assert_all_close(plain, trained(in_eager("cross_entropy_of"), arguments))
    assert not torch.allclose(got[1], plain[1], rtol=1e-4)


def test_a_loss_scale_reaches_float16_gradients_before_they_are_rounded(package):
    h, w, t = arguments_of("cross_entropy_of", torch.float16)
    h = (h.detach() * 1e-4).requires_grad_()
    got, expected = (
        torch.autograd.grad(f(h, w, t) * 2**14, w)
        for f in (package.ops.cross_entropy_of, in_eager("cross_entropy_of"))
    )
    assert_all_close(got, expected, 3e-3)


def test_many_blocks_do_not_add_up_their_rounding_errors(package, monkeypatch):
    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", "1")
    h = torch.ones(300, 1, WIDTH, device=DEVICE, dtype=torch.bfloat16)
    w, b = (randn(*SHAPES[name], dtype=torch.bfloat16).requires_grad_() for name in "wb")
    with torch.no_grad():
        loss = package.ops.linear_in_it(h[:1], w, b)
    grads = torch.autograd.grad(package.ops.linear_in_it(h, w, b), (w, b), loss.new_ones(300, 1))
    assert all(each.eq(300).all() for each in grads)  # a bfloat16 total would stop at 256


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("projects", [False, True])
def test_options_decide_whether_there_is_a_projection(package, has_bias, projects):
    def eager(h, w, b, projects):
        z = F.linear(h.double(), w.double(), None if b is None else b.double()) if projects else h
        return z.logsumexp(-1).sum()

    h, w, b = arguments_of("linear_in_it")
    arguments = [h, w, b if has_bias else None, projects]
    got, expected = trained(package.ops.optional, arguments), trained(eager, arguments)
    assert [each is None for each in got] == [each is None for each in expected]
    assert_all_close(*([each for each in both if each is not None] for both in (got, expected)))


def test_the_backward_pass_draws_the_same_random_numbers(package):
    h, w, _ = arguments_of("linear_in_it")
    total = package.ops.dropped(h, w).sum()
    assert not torch.allclose(total, (h @ w.T).sum())
    torch.testing.assert_close((torch.autograd.grad(total, h)[0] * h).sum(), total, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(0, 7, WIDTH), (3, 0, WIDTH), (WIDTH,)])
def test_no_rows_and_a_single_one(package, shape):
    _, *others = arguments_of("linear_in_it")
    arguments = [randn(*shape).requires_grad_(), *others]
    got, expected = (trained(f, arguments) for f in (package.ops.linear_in_it, in_eager("linear_in_it")))
    torch.testing.assert_close(got, expected)


def test_vmap_out_and_a_compiled_graph(package):
    h, w, t = arguments_of("cross_entropy_of")
    op, eager = package.ops.cross_entropy_of, in_eager("cross_entropy_of")
    per_sample = (torch.func.vmap(torch.func.grad(f, (0, 1)), (0, None, 0))(h, w, t) for f in (op, eager))
    assert_all_close(*per_sample)
    out = torch.empty((), device=DEVICE)
    assert op(h.detach(), w.detach(), t, out=out) is out
    assert_all_close([out], [eager(h, w, t)])
    compiled = torch.compile(lambda *each: op(*each) * 2, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_all_close(trained(compiled, [h, w, t]), trained(lambda *each: eager(*each) * 2, [h, w, t]))


def test_a_mode_sees_one_op(package):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    seen, arguments = [], arguments_of("by_row")
    with Listing(), torch.no_grad():
        package.ops.by_row(*arguments)
    assert seen == ["by_row"]


def test_rows_that_a_block_cannot_separate_are_refused_unless_all_fit(package, monkeypatch):
    h, w, _ = arguments_of("linear_in_it")
    with pytest.raises(NotImplementedError, match="combines different rows of a projection"):
        package.ops.neighbours(h, w)
    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", "100000")
    assert_all_close([package.ops.neighbours(h, w)], [(h @ w.T).diff(dim=1).square().sum()])


def test_a_bad_call_names_its_cause(package, monkeypatch):
    h, w, b = arguments_of("linear_in_it")
    for message, arguments in {
        "'h' is torch.float32 and 'w' is torch.float16": (h, w.half(), b),
        "'w' projects rows of size 7, but 'h' has shape": (h, w[:, 1:], b),
        "needs 2 dimensions, but 'w' has 1": (h, w[0], b),
        r"'b' has shape \[20\], but needs \[21\]": (h, w, b[1:]),
        "not implemented for int64": (h.long(), w.long(), b.long()),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            package.ops.linear_in_it(*arguments)
    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", "1 GB")
    with pytest.raises(ValueError, match="GEMSGEN_BLOCK_BYTES must be a whole number"):
        package.ops.linear_in_it(h[:2], w, b)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("z = x @ y\nz.softmax(-1)", "only if it reduces that"),
        ("F.linear(x.relu(), y).sum()", "takes only arguments"),
        ("F.linear(x @ y, y).sum()", "takes only arguments"),
        ("F.linear(x, 2).sum()", "takes tensors"),
    ],
)
def test_what_no_blocks_could_compute_is_refused_at_build_time(formula, message):
    with pytest.raises(SpecError, match=message):
        program_of(formula)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["cross_entropy_of", "z_loss"])
def test_the_validator_finds_shapes_for_a_projection(package, monkeypatch, name):
    monkeypatch.delenv("GEMSGEN_BLOCK_BYTES")
    (report,) = run.validate(package.folder, [name], DEVICE, quick=True)
    assert report.ok, "\n".join(report.lines())


def test_the_validator_passes_a_product_that_is_unspaced_or_in_another_op(package_of, monkeypatch):
    """Torch's matmul takes a vector for `w` too, which the op has to refuse."""
    monkeypatch.delenv("GEMSGEN_BLOCK_BYTES")
    keys = {"signature": "h: Tensor, w: Tensor", "dtypes": ["float32"]}
    specs = {
        "inner": keys | {"formula": "(h@w.T).logsumexp(-1)"},
        "outer": keys | {"formula": "-inner(h, w)"},
    }
    (report,) = run.validate(package_of(tomlkit.dumps(specs)).folder, ["outer"], DEVICE, quick=True)
    assert report.ok and report.gradients, "\n".join(report.lines())


def test_under_autocast_an_early_gradient_waits_in_the_half(built_in):
    hidden, weight = (randn(*shape).requires_grad_() for shape in ((24, 8), (40, 8)))
    target, saved = torch.randint(40, (24,), device=DEVICE), []
    with torch.autocast(DEVICE.type, torch.bfloat16):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t), t)[1], lambda t: t):
            got = built_in.ops.linear_cross_entropy(hidden, weight, target)
        wanted = F.cross_entropy(F.linear(hidden, weight), target)
    assert [each.dtype for each in saved if each.shape == weight.shape] == [torch.float32, torch.bfloat16]
    grads = (torch.autograd.grad(3 * each, (hidden, weight)) for each in (got, wanted))
    torch.testing.assert_close(*grads, rtol=0.03, atol=0.01)
