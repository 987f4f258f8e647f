"""The parts of the benchmark that need no GPU."""

import json
import signal

import pytest
import torch
from click.testing import CliRunner
from conftest import DEVICE

from gemsgen.bench import cases, measure, report, run, timing
from gemsgen.bench.results import Results, Row
from gemsgen.cli import main
from gemsgen.errors import GemsgenError
from gemsgen.validate.samples import dense

RESULTS = Results(
    {"GPU": "Example", "torch": "2"},
    3000,
    [
        Row("forward", "a[1:]", 100, {"eager": 400, "gemsgen": 100}, {"compile": "wrong result"}),
        Row("forward", "b", 10, {"eager": 10, "gemsgen": 12.1}, {}),
    ],
    [],
)


def test_the_suite_has_its_26_forward_cases():
    assert sum(case.group == cases.FORWARD for case in cases.suite()) == 26


def test_the_floor_counts_each_element_once():
    x = torch.empty(8, 10)
    assert timing.bytes_to_move([x[:, :5], x[0].expand(8, 10), 3]) == 4 * (40 + 10)


def test_a_wrong_result_is_not_timed():
    x = torch.randn(64, 64)
    assert timing.agrees(x.bfloat16(), [x])
    assert not timing.agrees(x.T.bfloat16(), [x])
    assert not timing.agrees(x * torch.nan, [x])


@pytest.mark.parametrize("name", ["add", "equal", "gaussian_nll_loss"])
def test_a_reference_that_reads_values_on_the_host_is_timed_as_it_is(built_in, name):
    op, values = built_in.entries[name], cases.Input(dense(4), torch.float32, (1, 2))
    arguments = tuple(values if each.can_be_tensor else each.default for each in op.parameters)
    case = cases.Case(cases.FORWARD, name, name, arguments, device=DEVICE.type)
    steps = measure.all_steps(case, built_in.folder)
    assert ("compile" in steps) == (name == "add")
    assert timing.agrees(steps["gemsgen"](), timing.as_tuple(steps["eager"]()))


def test_the_table(capsys):
    report.show(RESULTS)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()]
    assert ["a[1:]", "100.0", "400.0", "100.0", "1.00", "0.25"] in rows
    assert ["geometric mean over the floor", "1", "2.000", "1.100", "", ""] in rows


def test_the_chart(tmp_path):
    report.plot(RESULTS, tmp_path / "chart.svg")
    assert "a[1:]" in (tmp_path / "chart.svg").read_text()
    with pytest.raises(GemsgenError, match="must end in .png"):
        report.check_can_plot(tmp_path / "chart.txt")


def test_an_interrupted_suite_keeps_what_it_has_measured(tmp_path, monkeypatch):
    def suite(results):
        results.rows.append(RESULTS.rows[0])
        signal.raise_signal(signal.SIGTERM)
        results.rows.append(RESULTS.rows[1])

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(run, "suite", suite)
    handler = signal.getsignal(signal.SIGTERM)
    result = CliRunner().invoke(main, ["bench", "--suite", "--json", str(tmp_path / "kept.json")])
    signal.signal(signal.SIGTERM, handler)
    assert result.exit_code != 0 and "a[1:]" in result.output
    assert [row["case"] for row in json.loads((tmp_path / "kept.json").read_text())["rows"]] == ["a[1:]"]
