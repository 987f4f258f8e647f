"""A compiled graph has the true size of each result, or raises, where a size depends on data."""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from torch.testing import assert_close

ROWS = 9
# Each has to be right for every number of rows of `x` that eager takes. `y` has 3 rows.
TRUE_SIZES = [
    "x[:5] * 2",
    "x[2:] * 2",
    "x[-3:] * 2",
    "x[:-2] * 2",
    "x[1:7:2] * 2",
    "x[-6:-1:3] * 2",
    "x[::2] * 2",
    "x[1:] - x[:-1]",
    "x[:5].softmax(0) + x[:5].mean(0)",
    "x.T[:, :5] * 2",
    "x.narrow(0, 1, 2) * 2",
    "x.narrow(0, -2, 2) * 2",
    "x.chunk(2)[0] * 2",
    "x.chunk(3)[1] * 2",
    "a, b = x.chunk(2); b * 2",
    "a, b = x.split(4); b * 2",
    "a, b, c = x.tensor_split(3); b * 2",
    "x.diagonal() * 2",
    "x.diagonal(-2) * 2",
    "x[-1] * 2",
    "x.flatten()[3:14] * 2",
    "x.flip(0) * 2",
    "x.repeat(2, 1) * 2",
    "x + y",
    "torch.cat([x, y]) * 2",
    "x * 2 if len(x) > 4 else x * 3",
    "h = x.clone(); h[:, :2] = 0; h",
]
# The size of each is right for the numbers of rows that are listed. For the others, the graph has to raise.
CHECKED_SIZES = {
    "x.squeeze() * 2": [0, *range(2, ROWS + 1)],
    "x.squeeze(0) * 2": [0, *range(2, ROWS + 1)],
    "x * 2 if len(x) > 4 else x[:2] * 2": [0, 1, 2, *range(5, ROWS + 1)],
    "x.double() if len(x) == 3 else x * 2": [0, 1, 2, *range(4, ROWS + 1)],
    "torch.cat([x, y]) if len(x) > 4 else torch.cat([x[:1], y, y])": range(5, ROWS + 1),
}
FORMULAS = [*TRUE_SIZES, *CHECKED_SIZES, "x * y", "h = x.clone(); h[:2] = 0; h"]


@pytest.fixture(scope="module")
def op_of(package_of):
    texts = (formula.replace("; ", "\\n") for formula in FORMULAS)
    tables = (f'[f{i}]\nsignature = "x: Tensor, y: Tensor"\nformula = "{f}"' for i, f in enumerate(texts))
    ops = package_of("\n".join(tables)).ops
    return lambda formula: getattr(ops, f"f{FORMULAS.index(formula)}")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        yield


def in_eager(formula):
    *statements, result = formula.split("; ")
    scope = {"torch": torch, "F": F}
    exec(f"def f(x, y): {'; '.join([*statements, f'return {result}'])}", scope)
    return scope["f"]


def on_picked_rows(function):
    def model(x, y, keep):
        result = function(x[keep], y)
        return result.sin().sum(), x.new_full((), result.numel()), result.ndim

    return model


def first(count):
    return torch.arange(ROWS, device=DEVICE) < count


def with_gradient(model, x, *others):
    results = model(x, *others)
    return *results, *torch.autograd.grad(results[0], x)


@pytest.mark.share(8)
@pytest.mark.parametrize(
    ("formula", "backend"),
    [*((formula, "aot_eager") for formula in TRUE_SIZES), (TRUE_SIZES[0], "inductor")],
)
def test_the_graph_has_the_true_size(op_of, formula, backend):
    compiled = torch.compile(on_picked_rows(op_of(formula)), fullgraph=True, backend=backend)
    x, y, compared = randn(ROWS, 4).requires_grad_(), randn(3, 4), 0
    for count in range(ROWS + 1):
        try:
            expected = with_gradient(on_picked_rows(in_eager(formula)), x, y, first(count))
        except (IndexError, RuntimeError, ValueError):
            with pytest.raises((IndexError, RuntimeError, ValueError)):
                compiled(x, y, first(count))
            continue
        assert_close(with_gradient(compiled, x, y, first(count)), expected)
        compared += 1
    assert compared > 1


@pytest.mark.parametrize(
    ("formula", "backend"),
    [*((formula, "aot_eager") for formula in CHECKED_SIZES), ("x.squeeze() * 2", "inductor")],
)
def test_the_graph_raises_where_it_has_another_size(op_of, formula, backend):
    compiled = torch.compile(on_picked_rows(op_of(formula)), fullgraph=True, backend=backend)
    x, y = randn(ROWS, 4), randn(3, 4)
    for count in range(ROWS + 1):
        if count in CHECKED_SIZES[formula]:
            assert_close(compiled(x, y, first(count)), on_picked_rows(in_eager(formula))(x, y, first(count)))
        else:
            with pytest.raises(RuntimeError, match="u0"):
                compiled(x, y, first(count))


def test_two_sizes_from_data_that_are_broadcast(op_of):
    def model(x, keep, other):
        return x.new_full((), op_of_two(x[keep], x[other]).shape[0])

    op_of_two, x = op_of("x * y"), randn(ROWS, 4)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for counts in [(4, 4), (4, 1), (1, 1), (0, 0), (0, 1)]:
        assert compiled(x, *map(first, counts)) == counts[0]
    with pytest.raises(RuntimeError, match="u0"):
        compiled(x, first(1), first(4))


def test_an_exported_program_checks_its_size_too(op_of):
    squeezed = op_of("x.squeeze(0) * 2")

    class Model(torch.nn.Module):
        def forward(self, x, keep):
            return squeezed(x[keep], x).sum(0)

    x = randn(ROWS, 4)
    program = torch.export.export(Model(), (x, first(4))).module()
    assert_close(program(x, first(3)), x[:3].sum(0) * 2)
    with pytest.raises(RuntimeError, match="u0"):
        program(x, first(1))


def test_a_size_that_cannot_be_traced_raises_at_once(op_of):
    model = on_picked_rows(op_of("h = x.clone(); h[:2] = 0; h"))
    with pytest.raises(Exception, match="data-dependent"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(randn(ROWS, 4), randn(3, 4), first(4))


def test_usual_ops_add_no_assertion(ops):
    def model(x, keep, weight):
        hidden = ops.swiglu_packed(ops.layer_norm(x[keep], (4,), weight))
        return ops.cross_entropy(hidden, hidden.argmax(-1))

    graphs, arguments = [], (randn(ROWS, 4), first(4), randn(4))
    torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(*arguments)
    assert "Ne(" not in graphs[0].code and "Eq(" not in graphs[0].code
