"""Random functions give what eager gives, at three sizes. `--graphs N` tries more of them."""

import re
from itertools import count

import torch
from support.compiled import (
    compiled,
    strict,  # noqa: F401
)
from support.random_graphs import difference, function_of, observed, source_of

ROWS = (4, 6, 3)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("number", range(metafunc.config.getoption("graphs")))


def is_fair(seed):
    """Whether autograd takes the function, and torch's own tracers keep its meaning.

    They refuse a change in place to the result of a Function. And a hook on an argument that the graph
    changes sees none of the gradient from inside the graph.
    """
    try:
        wanted = observed(function_of(seed), seed, ROWS[0], uses_all=True)
        if not re.search("register_hook|Doubling", source_of(seed)):
            return True
        traced = observed(torch.compile(function_of(seed), backend="aot_eager"), seed, ROWS[0], uses_all=True)
    except RuntimeError:  # it changes a tensor that a gradient needs, or mixes dtypes
        return False
    return difference(traced, wanted, False) is None


def test_a_random_graph_does_what_eager_does(number):
    seed = next(filter(is_fair, count(number * 1000)))
    fast, source = compiled(function_of(seed)), source_of(seed)
    for rows in ROWS:
        got, wanted = (observed(each, seed, rows) for each in (fast, function_of(seed)))
        found = difference(got, wanted, "autocast" in source)
        assert found is None, f"seed {seed}, {rows} rows: {found}\n{source}"
