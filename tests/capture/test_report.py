"""A user can see what the backend does, and steer it."""

import tomllib

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from support.compiled import (
    Recorded,
    calls_left,
    compiled,
    example,
    profiled,
    strict,  # noqa: F401
)

import gemsgen
from gemsgen.capture import region_ops


def test_the_report_has_the_regions_and_a_profile_shows_them():
    model, arguments = example()
    fast = compiled(model)
    ran = profiled(lambda: fast(*arguments).backward())
    counts = {each.name: each.count for each in gemsgen.report().regions}
    assert counts == {"add_norm": 2, "gated_layer": 3, "fused_norm": 1, "tanh_cross_entropy": 1}
    assert ran["gemsgen::gated_layer_backward"] == 3 and ran["gemsgen::tanh_cross_entropy"] == 1
    assert ("linear", "it is a matmul", 7) in [(e.step, e.reason, e.count) for e in gemsgen.report().left_out]


def test_every_step_that_is_left_out_has_a_reason_and_counts_in_the_share():
    def function(x, index):
        return F.relu(x.put(index, x[0])).tril().sin() * 2

    found = gemsgen.scan(function, randn(8, 4), torch.arange(4, device=DEVICE))
    assert {each.step: each.reason for each in found.left_out} == {
        "put": "a formula has no such function",
        "tril": "a formula has no such function",
        "relu": "an op would save no bytes",
    }
    # Five steps each read and write 128 bytes, and `put` reads its indices and values too.
    assert (found.fused_bytes, found.total_bytes) == (512, 1328) and "hold 39%" in repr(found)


def test_a_projection_is_no_part_of_the_share(monkeypatch):
    monkeypatch.setenv("GEMSGEN_BLOCK_BYTES", "256")
    found = gemsgen.scan(lambda h, w: (h @ w.T).tanh().sum(-1), randn(10, 4), randn(9, 4))
    assert "@" in found.to_toml() and found.fused_bytes == found.total_bytes


def test_a_sum_of_a_few_large_tensors_ends_its_region():
    def function(outputs, gates, stream):
        return F.rms_norm(stream + (outputs * gates).sum(1), (2048,))

    shapes = (4096, 8, 2048), (4096, 8, 1), (4096, 2048)
    found = gemsgen.scan(function, *(torch.empty(shape, device="meta") for shape in shapes))
    formulas = [each["formula"] for each in tomllib.loads(found.to_toml()).values()]
    assert sorted((".sum(" in each, "rms_norm" in each) for each in formulas) == [
        (False, True),
        (True, False),
    ]


def test_scan_takes_meta_tensors():
    def function(q, gate):
        places = torch.arange(q.shape[2], device=q.device)
        return F.silu(gate) * F.scaled_dot_product_attention(q, q, q, places <= places[:, None])

    found = gemsgen.scan(function, *(torch.empty(64, 32, 512, 128, device="meta") for _ in "qg"))
    assert [each.spec["shapes"]["gate"] for each in found.regions] == [[64, 32, 512, 128]]


def test_an_excluded_region_stays_in_eager():
    model, arguments = example()
    calls = calls_left(model, *arguments, compiler=Recorded(exclude=["gated_layer", "gated"]))
    assert calls.count("silu") == 3 and "rsqrt" not in calls
    assert "its region gated_layer is excluded" in repr(gemsgen.report())
    assert repr(gemsgen.report()).endswith(".\nNo region is named gated, which is excluded.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"exlude": []}}, "did you mean exclude"),
        ({"options": {"exclude": 3}}, "a list of the names"),
        ({"options": {"check": "no"}}, "True or False"),
        ({"options": {"strict": True}}, "needs the option 'package'"),
        ({"mode": "reduce_overhead"}, "did you mean reduce-overhead"),
    ],
)
def test_a_bad_option_is_named(settings, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **settings)(randn(2))


def test_a_check_passes_and_changes_nothing():
    def function(x, total):
        torch._foreach_add_([total], 1)
        return F.dropout(F.silu(x) * total @ x.T) * 2

    def step(**options):
        torch.manual_seed(0)
        total = torch.zeros(8, device=DEVICE)
        return compiled(function, options=options)(x, total), total

    x = randn(4, 8).requires_grad_()
    torch.testing.assert_close(step(check=True), step())
    assert "was not checked, because it draws" in repr(gemsgen.report())


@pytest.mark.parametrize(
    ("wrong", "what"),
    [
        (lambda x, y: x * y, "result 0"),
        (lambda x, y: F.silu(x) * (y.detach() + (y - y.detach()) * 1.01), "gradient"),
    ],
)
def test_a_check_finds_a_wrong_op(wrong, what):
    def function(x, y):
        return F.silu(x) * y

    arguments = [randn(4, 8).requires_grad_() for _ in "xy"]
    compiled(function, options={"check": True})(*arguments)
    region_ops._built.update({key: op._replace(function=wrong) for key, op in region_ops._built.items()})
    torch.compiler.reset()
    with pytest.raises(gemsgen.GemsgenError, match=f"test_report.py.* another {what}"):
        compiled(function, options={"check": True})(*arguments)
