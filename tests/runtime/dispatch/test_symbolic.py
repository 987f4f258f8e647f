"""Numbers and sizes that a compiler keeps symbolic."""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

SPECS = '''
[decayed]
signature = "x: Tensor, y: Tensor, weight: float"
formula = "x + weight * y if weight != 0 else x"

[head]
signature = "x: Tensor, n: int"
formula = "x[:n] / math.sqrt(n)"

[rows]
signature = "x: Tensor, w: Tensor"
formula = """
a, b = F.layer_norm(x, w.shape, w).chunk(2, -1)
torch.cat([b, a * b], -1) * x.mean(0) / math.sqrt(len(x) + 1), x.sum()
"""
'''
BACKENDS = ["aot_eager", "inductor"]


@pytest.fixture(scope="module")
def mine(package_of):
    return package_of(SPECS).ops


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        yield


@pytest.mark.share(2)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_new_learning_rate_or_step_compiles_nothing(ops, backend):
    def update(state, step, lr):
        ops.adamw_foreach(*([each, each.clone()] for each in state), step, lr)
        return ops.mul(state[1].half(), lr), ops.add(state[1], state[1], alpha=lr)

    counter, state = CompileCounterWithBackend(backend), [randn(20), randn(20), randn(20), randn(20).abs()]
    compiled, expected = torch.compile(update, fullgraph=True, backend=counter), [t.clone() for t in state]
    for step in range(1, 13):
        lr = 0.1 * 0.9**step
        assert_close(compiled(state, step, lr), update(expected, step, lr), rtol=0, atol=0)
    assert_close(state, expected, rtol=0, atol=0)
    assert counter.frame_count <= 3


def test_a_changing_float_in_training(ops):
    counter, x = CompileCounterWithBackend("aot_eager"), randn(4, 300).requires_grad_()
    compiled = torch.compile(
        lambda x, eps: ops.rms_norm(x, (300,), None, eps), fullgraph=True, backend=counter
    )
    for eps in (0.1, 0.2, 0.3, 0.4, 0.5):
        found = compiled(x, eps), F.rms_norm(x, (300,), None, eps)
        assert_close(*((y, *torch.autograd.grad(y, x, y)) for y in found))
    assert counter.frame_count <= 3


def test_a_float_that_decides_a_shape_is_compiled_for(mine):
    compiled, x, y = torch.compile(mine.decayed, fullgraph=True, backend="aot_eager"), randn(3), randn(2, 3)
    for weight in (0.5, 0.25, 0.0):
        assert_close(compiled(x, y, weight), x + weight * y if weight else x)


@pytest.mark.parametrize("strict", [False, True])
def test_a_size_as_a_number_stays_dynamic_in_export(ops, mine, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            rows, width = x.shape
            normed = ops.layer_norm(ops.soft_cap(x, rows), (width,), eps=1 / width)
            return mine.head(ops.add(ops.div(normed, rows), x, alpha=width), rows - 1)

    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Model(), (randn(6, 8),), dynamic_shapes=(sizes,), strict=strict).module()
    x = randn(11, 5)
    assert_close(program(x), Model()(x))


@pytest.mark.share(2)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("picked", ["x[keep]", "x[:, :4].repeat(1, 2).narrow(0, 0, keep.sum().item())"])
def test_a_size_that_depends_on_data(mine, backend, picked):
    model = eval(f"lambda x, w, keep: mine.rows({picked}, w)", {"mine": mine})
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    x, w = randn(9, 8).requires_grad_(), randn(8).requires_grad_()
    for count in (5, 1, 0):
        keep = torch.arange(9, device=DEVICE) < count
        found = compiled(x, w, keep), model(x, w, keep)
        assert_close(
            *((y, *torch.autograd.grad(y[0].sin().sum() + y[1], (x, w))) for y in found), equal_nan=True
        )


def test_numbers_and_two_sizes_from_data(ops):
    def model(x, y, keep, other, cap):
        return ops.soft_cap(ops.swiglu(x[keep], y[other]), cap.item()), ops.mul(x, keep.sum().item())

    x, y, keep = randn(6, 4), randn(6, 4), torch.arange(6, device=DEVICE) < 4
    arguments = x, y, keep, keep.flip(0), torch.tensor(0.5, device=DEVICE)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(*arguments), model(*arguments))


def test_a_compiled_norm_saves_its_statistics(ops):
    graphs, x = [], randn(4, 300).requires_grad_()
    torch.compile(lambda x: ops.rms_norm(x, (300,)), backend=lambda graph, _: graphs.append(graph) or graph)(
        x
    )
    assert "_saving_rms_norm" in graphs[0].code
