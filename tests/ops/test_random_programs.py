"""Random formulas, dtypes, layouts and values, forward and backward, against eager.

`--formulas N` tries N formulas, a quarter as many with reductions and half as many that index or scan.
`--exhaustive` also compiles each for a GPU. Each fault that was found this way has a test of its own.
"""

from contextlib import nullcontext

import pytest
from hypothesis import given, seed, settings, strategies as st
from support.ahead_of_time import compile_what_is_interpreted
from support.random_programs import Bench, calls, faults, formulas
from support.random_rows import indexed_formulas, row_formulas

SHARDS = 4


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("random") / "generated")


@pytest.mark.parametrize("shard", range(SHARDS))
def test_matches_eager(request, bench, shard):
    compare(request, bench, shard, formulas(), -(-request.config.getoption("formulas") // SHARDS))


@pytest.mark.parametrize("shard", range(SHARDS // 4))
def test_reductions_match_eager(request, bench, shard):
    compare(request, bench, shard, row_formulas(), -(-request.config.getoption("formulas") // SHARDS))


@pytest.mark.parametrize("shard", [1])
def test_indexing_matches_eager(request, bench, shard):
    compare(request, bench, shard, indexed_formulas(), -(-request.config.getoption("formulas") // 2))


def compare(request, bench, shard, strategy, wanted):
    compared = set()
    exhaustive = request.config.getoption("exhaustive")
    failed = []  # after the first failure every example runs, so that it can be shrunk

    # Hypothesis repeats most formulas with other calls, and only the first time counts.
    @seed(shard)
    @settings(max_examples=12 * wanted + 50)
    @given(strategy, st.lists(calls(), min_size=2, max_size=2))
    def check(formula, some_calls):
        if formula not in compared and (len(compared) < wanted or failed):
            ops, oracle = bench.add(formula)
            found = [fault for call in some_calls for fault in faults(ops, oracle, call)]
            failed.extend(filter(None, found))
            assert not any(found), next(filter(None, found))
            compared.update([formula] if found else [])

    with compile_what_is_interpreted(bench.package) if shard % 4 == 0 or exhaustive else nullcontext():
        check()
    assert len(compared) == wanted
