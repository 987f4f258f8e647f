"""`override()`: existing code reaches the kernels through ATen, and the originals come back."""

import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, assert_identical, randn, tensor

from gemsgen.conformance import database

KEY = DEVICE.type.upper()


def root(package):
    return sys.modules[package.ops.__package__]


@pytest.fixture(scope="module")
def override(built_in):
    return root(built_in).override


@pytest.fixture(scope="module")
def impostor(package_of):
    """A wrong `exp`, to show whose kernel ran, and a `sin` that does not claim to be torch's."""
    return root(
        package_of("""
        [exp]
        signature = "input: Tensor"
        formula = "full_like(input, 7)"
        reference = "torch.exp"

        [sin]
        formula = "x * 0"
        """)
    )


def test_the_kernel_runs_in_every_form_and_then_no_more(impostor):
    x, sevens = tensor([0.0, 0.0]), tensor([7.0, 7.0])
    before = torch._C._dispatch_dump("aten::exp.out")
    with impostor.override() as handle:
        assert handle.ops == ("exp",)
        results = [x.exp(), x.clone().exp_(), torch.exp(x, out=x.new_empty(0)), torch.ops.aten.exp(x)]
    for result in results:
        assert_identical(result, sevens)
    assert handle.served == {"exp": 4} and not handle.passed_on
    assert_identical(x.exp(), tensor([1.0, 1.0]))
    assert torch._C._dispatch_dump("aten::exp.out") == before


def test_handles_can_be_undone_in_any_order_and_twice(impostor, override):
    x = tensor([0.0])
    first, second = override(only=["exp"]), impostor.override()
    try:
        assert x.exp().item() == 7
        first.undo()
        assert x.exp().item() == 7
        third = override(only="exp")
        second.undo()
        assert x.exp().item() == 1 and third.served == {"exp": 1}
        third.undo()
    finally:
        for handle in (first, second, first):
            handle.undo()
    assert x.exp().item() == 1 and third.served == {"exp": 1}


def test_an_error_in_the_block_restores_the_originals(impostor):
    with pytest.raises(KeyError), impostor.override():
        raise KeyError
    assert tensor([0.0]).exp().item() == 1


def test_only_and_exclude(override):
    x = randn(3)
    with override(only=["add", "multiply", "tanh"], exclude=["tanh"]) as handle:
        (x * x + x).tanh().sin()
    assert handle.ops == ("add", "mul") and handle.served == {"add": 1, "mul": 1}
    with pytest.raises(ValueError, match="'exclude' names 'tahn'"):
        override(exclude=["tahn"])


def test_what_no_kernel_can_run_goes_to_the_original(override):
    z, x, flags = torch.randn(3, dtype=torch.complex64, device=DEVICE), randn(3), tensor([True, False])
    calls = [lambda: z * 2, lambda: x * 1j, lambda: torch.ops.aten.elu(x, 1, 2), lambda: flags**True]
    expected = [call() for call in calls]
    with override(only=["mul", "elu", "pow"]) as handle:
        results = [call() for call in calls]
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert handle.served == {"pow": 1} and handle.passed_on == {"mul": 2, "elu": 1}


@pytest.mark.parametrize(
    "call",
    [
        lambda: randn(2) + randn(3),
        lambda: torch.neg(randn(2), out=randn(2).double()),
        lambda: tensor([1]).add_(0.5),
        lambda: randn(1).expand(3).add_(1),
        lambda: randn(1).add_(randn(3)),
    ],
)
def test_a_bad_call_gets_torchs_own_error(override, call):
    with pytest.raises(RuntimeError) as torchs:
        call()
    with override(only=["add", "neg"]), pytest.raises(RuntimeError) as ours:
        call()
    assert str(ours.value) == str(torchs.value)


def test_python_scalars_promote_as_before_and_a_write_bumps_the_version_once(override):
    x, count = tensor([1.0], torch.float16), tensor([3], torch.int8)
    with override(only=["add", "mul"]) as handle:
        results = [x * 0.5, count * 2, count * 0.5, x.add_(2, alpha=3)]
    assert [r.dtype for r in results] == [torch.float16, torch.int8, torch.float32, torch.float16]
    assert [r.item() for r in results] == [0.5, 6, 1.5, 7] and x._version == 1
    assert handle.served == {"mul": 3, "add": 1}


def test_ops_that_aten_decomposes_are_left_alone(override):
    names, x = ["softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "nll_loss"], randn(3, 4)
    with override(only=names) as handle:
        got = torch.softmax(x, 1, out=torch.empty_like(x))
    assert handle.ops == () and not handle.served
    assert_identical(got, x.softmax(1))


def test_other_threads_are_served(impostor):
    results = []
    with impostor.override():
        thread = threading.Thread(target=lambda: results.append(tensor([0.0]).exp().item()))
        thread.start()
        thread.join()
    assert results == [7]


def test_a_model_trains_as_in_eager(override):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", device=DEVICE)
    x, target = randn(5, 2, 8), randn(5, 2, 8)

    def step():
        loss = F.mse_loss(F.silu(layer(x)).tanh() * 2, target)
        return loss, torch.autograd.grad(loss, list(layer.parameters()))

    expected = step()
    with override() as handle:
        got = step()
    torch.testing.assert_close(got, expected)
    assert {"add", "gelu", "gelu_backward", "mse_loss", "mul", "silu", "tanh_backward"} <= set(handle.served)


@pytest.mark.exhaustive
def test_every_op_with_a_kernel_in_aten_is_served_and_right(built_in, override):
    unserved = set()
    with override() as everything:
        pass
    for info, op in database.entries(built_in.entries).values():
        dtype = torch.float32 if torch.float32 in info.supported_dtypes(DEVICE.type) else torch.int32
        if op.name not in everything.ops or dtype not in info.supported_dtypes(DEVICE.type):
            continue
        sample = next(s for s in info.sample_inputs(str(DEVICE), dtype) if 1 < s.input.numel() < 1000)
        expected = info.op(sample.input, *sample.args, **sample.kwargs)
        with override(only=op.name) as handle:
            got = info.op(sample.input, *sample.args, **sample.kwargs)
        torch.testing.assert_close(got, expected, equal_nan=True, rtol=1e-4, atol=1e-5, msg=op.name)
        unserved |= set() if handle.served else {op.name}
    # Torch makes no call at all for the conjugate of a real tensor.
    assert unserved <= {"conj_physical"} and len(everything.ops) > 160


def test_a_package_with_no_built_in_op_says_that_it_replaces_nothing(package_of):
    with pytest.warns(UserWarning, match="replaces nothing, as this package has no op") as caught:
        with root(package_of('[f]\nformula = "x"')).override() as handle:
            assert handle.ops == ()
    assert caught[0].filename == __file__


def test_without_a_gpu_it_says_that_it_replaces_nothing(impostor, monkeypatch):
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="replaces nothing, as it needs Triton and a GPU"):
        assert impostor.override().ops == ()
