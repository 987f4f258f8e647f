"""The validator on formulas that index, pad, scan or rank: it fails just the wrong kernels."""

import math
import tomllib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, ROOT

from gemsgen.runtime.shapes import reductions
from gemsgen.validate import eager_indexing, indexing
from gemsgen.validate.case import GRADIENT, error_of
from gemsgen.validate.cases import cases
from gemsgen.validate.judging import outcomes_of
from gemsgen.validate.oracle import Oracle
from gemsgen.validate.search import natural_case

REALISTIC = (ROOT / "gemsgen" / "bench" / "indexed.toml").read_text()
SPECS = {
    "rows": ("tokens: Tensor, i: Tensor", "tokens[i]"),
    "slots": ("x: Tensor, i: Tensor, k: int = 8", "row = i // k\nx[row]"),
    "offset": ("x: Tensor, i: Tensor, j: Tensor", "x[i + j]"),
    "chosen": ("x: Tensor, w: Tensor", "w[x.argmax(-1)]"),
    "sliced": ("x: Tensor, y: Tensor", "n = y.shape[0] - 1\nx[n, : len(y)]"),
    "along": ("x: Tensor, i: Tensor", "torch.take_along_dim(x, indices=i, dim=-1)"),
    "added": ("x: Tensor, i: Tensor, y: Tensor", "x.scatter_add(0, i, y)"),
    "copied": ("x: Tensor, i: Tensor, y: Tensor", "x.index_copy(1, i, y)"),
    "cached": (
        "cache: Tensor, pos: Tensor, new: Tensor",
        "cache[:, pos] = new\ncache",
        'mutates = ["cache"]',
    ),
    "running": ("x: Tensor", "x.cumsum(-1)"),
    "counted": ("x: Tensor", "(x > 0).float().cumsum(-1) <= 3"),
    "products": ("x: Tensor, w: Tensor", "(x * w).cumprod(-1)"),
    "best": ("x: Tensor, w: Tensor", "(x * w).topk(2)"),
    "filtered": ("x: Tensor, w: Tensor", "F.conv1d(x, w, padding='same', groups=x.shape[1])"),
}


@pytest.fixture(scope="module")
def package(package_of):
    tables = (
        "\n".join([f'[{name}]\nsignature = "{signature}"\nformula = """\n{formula}\n"""', *more])
        for name, (signature, formula, *more) in SPECS.items()
    )
    return package_of("\n".join([REALISTIC, *tables]))


def oracle_of(package, name):
    return Oracle(package.entries[name], package.entries)


@pytest.mark.share(24, always=["cached", "experts_dispatch"])
@pytest.mark.parametrize("name", [*tomllib.loads(REALISTIC), *SPECS])
def test_a_right_kernel_passes(package, name):
    report = package.validate(name)
    assert report.ok and report.gradients >= 10, "\n".join(report.lines())


@pytest.mark.parametrize(
    ("name", "indices"),
    [
        ("rows", {"i"}),
        ("slots", {"i"}),
        ("along", {"i"}),
        ("cached", {"pos"}),
        ("chosen", set()),
        ("sliced", None),
    ],
)
def test_the_formula_shows_which_parameters_are_indices(package, name, indices):
    used = indexing.uses(package.entries[name])
    assert (used.indices if used.is_indexing else None) == indices


@pytest.mark.parametrize(
    ("name", "shapes", "counts"),
    [
        ("slots", [(20, 48), (4, 6)], {"i": 160}),
        ("offset", [(20, 48), (4, 6), (4, 6)], {"i": 10, "j": 10}),
        ("along", [(4, 6, 48), (4, 6, 1)], {"i": 48}),
        ("cached", [(4, 6, 48), (3,), (4, 3, 48)], {"pos": 6}),
        ("causal_conv_silu", [(4, 6, 48), (48, 1, 5), (48,)], {}),
    ],
)
def test_it_finds_shapes_and_the_range_of_an_index(package, name, shapes, counts):
    case = natural_case(oracle_of(package, name))
    assert list(case.shapes.values()) == shapes
    assert {key: each.count for key, each in case.indices.items()} == counts


@pytest.mark.parametrize("name", ["slots", "offset", "copied"])
def test_no_case_has_an_index_out_of_range_or_writes_twice(package, name):
    oracle = oracle_of(package, name)
    found = cases(oracle, quick=True)
    assert len(found) > 40 and not any(error_of(oracle, case) for case in found)
    for index in (case.build(oracle.op, DEVICE)["i"] for case in found if name == "copied"):
        assert len(index.unique()) == len(index)


def last_of_equals(x, w):
    values, indices = eager_indexing.topk((x * w).flip(-1), 2)
    return values, x.shape[-1] - 1 - indices


def unsummed_gradient(tokens, i):
    is_first = i.flatten().unsqueeze(1).eq(i.flatten()).int().argmax(1) == torch.arange(
        i.numel(), device=DEVICE
    )
    rows = tokens[i.flatten()].flatten(1)
    return torch.where(is_first[:, None], rows, rows.detach()).view_as(tokens[i])


def restarted(x):
    return torch.cat([part.cumsum(-1) for part in x.split(4096, -1)], -1)


WRONG = {
    "a negative index clamped": ("rows", lambda tokens, i: tokens[i.clamp(min=0)], ""),
    "a repeated row's gradient not summed": ("rows", unsummed_gradient, GRADIENT),
    "only the first rows in reach": ("slots", lambda x, i, k: x[i.clamp(max=99) // k], ""),
    "a replacement for a sum": ("added", lambda x, i, y: x + torch.zeros_like(x).scatter(0, i, y), ""),
    "the other rows lost": ("copied", lambda x, i, y: torch.zeros_like(x).index_copy(1, i, y), ""),
    "a lost carry": ("running", restarted, "16385)"),
    "a scan in float16": ("running", lambda x: x.cumsum(-1).half().float(), ""),
    "a count off by one": ("counted", lambda x: (x > 0).float().cumsum(-1) < 3, ""),
    "a tie for the last index": ("best", last_of_equals, "ties"),
    "a flipped filter": ("filtered", lambda x, w: F.conv1d(x, w.flip(-1), None, 1, "same", 1, len(w)), ""),
}


@pytest.mark.parametrize(("name", "function", "case"), WRONG.values(), ids=WRONG)
def test_a_wrong_kernel_fails(package, name, function, case):
    oracle = oracle_of(package, name)
    plain = [
        each
        for each in cases(oracle, quick=True)
        if each.layout == "in order" and set(each.arguments.values()) <= {torch.float32, torch.int64, 8}
        if each.shapes and all(map(math.prod, each.shapes.values())) and case in each.describe()
    ]
    outcomes = outcomes_of(SimpleNamespace(**{name: function}), oracle, DEVICE, plain)
    assert " gives " in next(each.detail for each in outcomes if each.verdict == "failed")


@pytest.mark.gpu
def test_an_index_out_of_range_does_not_reach_the_gpu(package):
    arguments = {"tokens": torch.ones(3, 4, device=DEVICE), "i": torch.tensor([3], device=DEVICE)}
    with pytest.raises(IndexError):
        oracle_of(package, "rows").expected(arguments)
    torch.cuda.synchronize()


def test_the_limits_of_topk_are_those_of_the_runtime():
    """The validator shares no code with the runtime."""
    for name in ("MOST_RANKED", "WIDEST_RANKED"):
        assert getattr(eager_indexing, name) == getattr(reductions, name)
