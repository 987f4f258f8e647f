"""The built-in ops cover ATen's, and match eager on a seeded share of PyTorch's own test inputs."""

import json
import random
import tomllib

import pytest
import torch
from click.testing import CliRunner
from conftest import DEVICE, ROOT

from gemsgen.cli import main
from gemsgen.conformance import page, results, run
from gemsgen.conformance.checks import Checker
from gemsgen.package import manifest
from gemsgen.validate.oracle import Oracle, call
from gemsgen.validate.search import working_case

PACKAGE = ROOT / "generated"
OPS = manifest.read(PACKAGE).ops
# The first is random. Torch takes complex input for all of them, though for `mse_loss` only with a weight.
REAL_ONLY = ("dropout", "mse_loss", "nan_to_num", "normalize", "pairwise_distance", "rms_norm")
FUNCTIONS = (ROOT / "tests" / "conformance" / "functions.toml").read_text()
RECORD = ROOT / "docs" / "conformance.json"


def test_every_pointwise_op_of_aten_has_a_spec():
    names = {name.removeprefix("aten::").partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    packets = {name: getattr(torch.ops.aten, name, None) for name in names if "::" not in name}
    tagged = {
        name
        for name, packet in packets.items()
        if packet and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
    }
    assert len(tagged) > 200
    assert tagged - {function for op in OPS.values() for function in op.functions} == set()


@pytest.mark.parametrize("name", [op.name for op in OPS.values() if op.stands_for_aten])
@pytest.mark.share(16)
def test_a_share_of_the_database(name):
    """One of the op's dtypes, and its error inputs. `gemsgen conform` runs it all."""
    pairs = run.pairs(PACKAGE, [name], DEVICE)
    if not pairs:
        pytest.skip("the database has no entry for it")
    typed = random.Random(name).choice([pair for pair in pairs if pair.dtype])
    done = [run.check(PACKAGE, DEVICE, pair, share=6) for pair in pairs if pair is typed or not pair.dtype]
    assert sum(pair.samples.get("reference inputs", 0) for pair in done) > 0
    assert results.Run(DEVICE.type, {}, done).unlisted() == []


@pytest.fixture(scope="module")
def functions(package_of):
    return package_of(FUNCTIONS).folder


@pytest.mark.parametrize("name", tomllib.loads(FUNCTIONS))
@pytest.mark.share(4, always=["conv1d", "embedding", "index_fill"])
def test_a_function_of_the_language_on_a_share_of_the_database(functions, name):
    pairs = run.pairs(functions, [name], DEVICE, ["float32"])
    done = [run.check(functions, DEVICE, pair, share=24) for pair in pairs]
    assert done and results.Run(DEVICE.type, {}, done).unlisted() == []


def test_a_wrong_op_fails_the_run(package_of, tmp_path):
    wrong = package_of('[sin]\nsignature = "input: Tensor"\nformula = "input"\nreference = "torch.sin"')
    arguments = ["--package", wrong.folder, "--dtype", "float32", "--share", 8, "--json", tmp_path / "r.json"]
    result = CliRunner().invoke(main, ["conform", *map(str, arguments)])
    assert result.exit_code == 1 and "FAILED sin, float32, reference inputs: differs" in result.output
    assert json.loads((tmp_path / "r.json").read_text())["pairs"][0]["findings"]


def test_every_run_draws_the_same_samples(monkeypatch):
    """The database takes this op's margin from Python's generator, and its tensors from torch's."""
    drawn = []
    monkeypatch.setattr(Checker, "_oracles", lambda self, check, given, *_: drawn.append([*given]) or ())
    pair = results.Pair("nn.functional.hinge_embedding_loss", "hinge_embedding_loss", "float32")
    for _ in range(2):
        run.check(PACKAGE, DEVICE, pair)
    first, second = (
        [(s.input.tolist(), s.kwargs.get("margin")) for s in each] for each in (drawn[1], drawn[4])
    )
    assert first == second and any(margin for _, margin in first)


def test_the_recorded_run_is_of_every_op_and_has_only_listed_findings():
    recorded = results.read(RECORD)
    assert recorded.device == "cuda" and recorded.unlisted() == []
    assert not any(map(recorded.pending, recorded.planned))
    assert {pair.op for pair in run.pairs(PACKAGE, list(OPS), DEVICE)} <= set(recorded.planned) <= set(OPS)


def test_the_page_of_ops_is_up_to_date():
    assert page.render(OPS, results.read(RECORD)) == (ROOT / "docs" / "conformance.md").read_text()


@pytest.mark.share(2)
@pytest.mark.parametrize(
    "name", [op.name for op in OPS.values() if op.reference and op.name not in REAL_ONLY]
)
def test_complex_input_gets_eagers_answer_or_is_refused_as_in_torch(ops, monkeypatch, name):
    monkeypatch.setenv("GEMSGEN_BACKEND", "auto")
    oracle = Oracle(OPS[name], OPS)
    arguments = {
        key: torch.randn(3, 3, dtype=torch.complex128) if value is torch.float32 else
        torch.ones(3, 3, dtype=value) if isinstance(value, torch.dtype) else value
        for key, value in dict(working_case(oracle).arguments).items()
    }  # fmt: skip
    try:
        expected = oracle.in_eager(arguments)
    except (RuntimeError, TypeError, ValueError):
        with pytest.raises((RuntimeError, TypeError)):
            call(getattr(ops, name), OPS[name], arguments)
    else:
        got = call(getattr(ops, name), OPS[name], arguments)
        torch.testing.assert_close(torch.as_tensor(got), expected[0], equal_nan=True)
