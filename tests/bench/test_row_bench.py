"""The parts of `bench --rows` that need no GPU."""

import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE

from gemsgen.bench import cases, liger, measure, peers, report, rows, steps, timing, warming
from gemsgen.bench.cases import Case, Input
from gemsgen.bench.results import Results, Row
from gemsgen.validate.samples import dense

# In µs at 2,960 GB/s, worked out apart from the code under test.
FLOORS = {
    "llama_rms_norm": 227,
    "add_rms_norm": 453,
    "layer_norm": 227,
    "qk_head_norm": 227,
    "gated_rms_norm": 453,
    "qk_norm_rope": 228,
    "channels_first_layer_norm": 260,
    "softmax": 227,
    "softmax_wide": 1775,
    "scaled_masked_softmax": 912,
    "cross_entropy": 1065,
    "selective_log_softmax": 1065,
    "token_entropy": 1065,
    "kl_distill_loss": 1775,
    "per_token_fp8": 68,
    "rms_norm_fp8": 68,
    "masked_mean_loss": 260,
    "advantage_whitening": 51,
    "qk_norm_rope_interleaved": 193,
    "group_norm_silu": 283,
    "softcapped_cross_entropy": 1063,
    "jsd_distill_loss": 1775,
    "swiglu_group_fp8": 128,
}
SMALL = {case.name: replace(case, device="cpu") for case in rows.formulas(small=True)}
SCALE = Case(
    cases.ROWS,
    "scale",
    "scale",
    (Input(dense(5, 7)), Input(dense(7))),
    trained=("x", "weight"),
    source="def scale(x, weight):\n    return x * weight",
    device=DEVICE.type,
)


def eager_step(case, arguments, forward=None):
    named = dict(zip(case.eager.__code__.co_varnames, arguments, strict=False))
    leaves = steps.leaves(case, named)
    return named, steps.with_backward(forward() if forward else lambda: case.eager(*arguments), leaves)


@pytest.fixture(scope="module")
def scale_package(package_of):
    return package_of('[scale]\nsignature = "x: Tensor, weight: Tensor"\nformula = "x * weight"').folder


def test_the_floors_at_the_real_shapes():
    found = {}
    for case in rows.formulas():
        arguments = [
            torch.empty(each.view.shape, dtype=each.dtype, device="meta") if type(each) is Input else each
            for each in case.arguments
        ]
        named, _ = eager_step(case, arguments)
        results = timing.as_tuple(case.eager(*arguments))
        gradients = [named[name] for name in case.trained]
        found[case.name] = steps.floor_bytes(named, [*results, *gradients]) / 2.96e6
    assert found == pytest.approx(FLOORS, abs=1)


def test_each_norm_has_eight_widths_of_the_same_size():
    found = [case for case in rows.cases() if case.group == cases.WIDTHS]
    assert len(found) == 16
    for case in found:
        count, width = case.arguments[0].view.shape
        assert 0 <= 2**26 - count * width < width and case.arguments[1].view.shape == (width,)
    assert {case.name: case.trained for case in found}["LayerNorm, 1152"] == ("x", "weight", "bias")


@pytest.mark.parametrize("name", SMALL)
def test_the_check_passes_eagers_rounding_but_not_a_small_fault(name):
    case = SMALL[name]
    arguments = case.make()
    wide = [each.float() if getattr(each, "dtype", None) is torch.bfloat16 else each for each in arguments]
    exact, result = (timing.as_tuple(eager_step(case, each)[1]()) for each in (wide, arguments))
    assert timing.agrees(result, exact) and timing.agrees_in_norm(result, exact)
    assert not timing.agrees_in_norm([*result[:-1], result[-1] * 1.05], exact)


def test_the_check_notices_one_wrong_element_in_a_wide_row(monkeypatch):
    monkeypatch.setattr(timing, "_CHUNK", 50_000)
    probabilities = torch.rand(2, 128_256).softmax(-1)
    gradient = probabilities - F.one_hot(torch.tensor([3, 128_000]), 128_256)
    assert timing.agrees_in_norm(gradient.bfloat16(), [gradient])
    assert not timing.agrees_in_norm(probabilities.bfloat16(), [gradient])


@pytest.mark.parametrize("name", ["cross_entropy", "selective_log_softmax"])
def test_ligers_cross_entropy_overwrites_only_a_copy(name):
    def overwriting(logits, target, loss_dtype, in_place=False, **options):
        loss = F.cross_entropy(logits.to(loss_dtype), target, **options)
        logits.data.zero_()
        return loss

    case, module = SMALL[name], SimpleNamespace(liger_cross_entropy=overwriting)
    arguments = case.make()
    _, step = eager_step(case, arguments, lambda: liger.CALLS[name](module, *arguments))
    first, second = step(), step()
    torch.testing.assert_close(first, eager_step(case, arguments)[1]())
    assert second[1].shape == arguments[0].shape


def test_our_step_gives_the_result_and_the_gradients(scale_package):
    step, floor_bytes = measure.our_step(SCALE, scale_package)
    assert [each.shape for each in step()] == [(5, 7), (5, 7), (7,)]
    assert floor_bytes == 2 * (5 * 35 + 3 * 7)


def test_a_peer_that_fails_or_is_wrong_gets_a_note(scale_package, monkeypatch):
    def failing(*_, **__):
        raise RuntimeError("no compiler\nand more")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: failing)
    monkeypatch.setattr(peers, "_from_liger", lambda _, given: {"Liger": lambda: given[0] * given[1].flip(0)})
    monkeypatch.setattr(measure, "_gpu_works", lambda: True)
    monkeypatch.setattr(timing, "kernel_time", lambda step, calls: 5.0)
    monkeypatch.setattr(timing, "peak_memory", lambda step: 64)
    row = measure.measure(SCALE, scale_package, 2.0, {})
    assert row.skipped == {"compile": "RuntimeError: no compiler", "Liger": "wrong result"}
    assert (row.floor, row.times) == (196, {"eager": 5, "gemsgen": 5})
    assert row.peaks == {"eager": 64, "gemsgen": 64}


@pytest.mark.parametrize("is_like_eager", [True, False])
def test_a_result_is_right_if_it_has_eagers_own_roundings(package_of, monkeypatch, is_like_eager):
    """Eager rounds the product to bfloat16, and that shows in a float32 result."""
    formula = "x * weight + torch.zeros_like(x, dtype=torch.float32)"
    folder = package_of(f'[scale]\nsignature = "x: Tensor, weight: Tensor"\nformula = "{formula}"').folder
    case = replace(SCALE, trained=(), source=f"def scale(x, weight):\n    return {formula}")

    def peer(_, given):
        return {"Liger": lambda: case.eager(*given) * (1 if is_like_eager else 1.01)}

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(peers, "_from_liger", peer)
    monkeypatch.setattr(timing, "kernel_time", lambda step, calls: 5.0)
    monkeypatch.setattr(timing, "peak_memory", lambda step: 64)
    row = measure.measure(case, folder, 2.0, {})
    assert row.skipped == ({} if is_like_eager else {"Liger": "wrong result"})


def test_only_the_tuning_of_the_warm_up_is_forgotten(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (folder := tmp_path / "ab").mkdir()
    for name in ("old.best_config", "new.best_config", "kernel.py"):
        (folder / name).touch()
    os.utime(folder / "old.best_config", (0, 0))
    warming.forget_tuning(time.time() - 60)
    assert {file.name for file in folder.iterdir()} == {"old.best_config", "kernel.py"}


def test_the_tables(capsys):
    times, peaks = {"compile": 150, "Liger": 125, "gemsgen": 110}, {"compile": 2**22, "gemsgen": 2**21}
    measured = [
        Row(cases.ROWS, "a", 100, times, {}, peaks),
        Row(cases.ROWS, "b", 10, {"gemsgen": 11}, {}, {"gemsgen": 2**20}),
    ]
    report.show(Results({}, 3000, measured, []))
    lines = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()
    ]
    assert ["a", "100.0", "150.0", "125.0", "110.0", "1.10", "0.88"] in lines
    assert ["b", "10.0", "-", "-", "11.0", "1.10", "-"] in lines
    assert ["a", "4.0", "2.0", "0.500"] in lines and ["b", "-", "1.0", "-"] in lines


@pytest.mark.gpu
def test_peak_memory_counts_temporaries_but_not_inputs():
    x = torch.zeros(2**16, device=DEVICE)
    assert timing.peak_memory(lambda: (x + 1) * 2) == 2 * x.nbytes
