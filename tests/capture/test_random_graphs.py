"""Random functions give what eager gives, at three sizes. `--graphs N` tries more of them."""

from itertools import count

from support.compiled import (
    compiled,
    strict,  # noqa: F401
)
from support.random_graphs import difference, function_of, observed, source_of

ROWS = (4, 6, 3)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("number", range(metafunc.config.getoption("graphs")))


def is_fair(seed):
    """Whether autograd takes the function, and Dynamo's graph of it means the same."""
    try:
        wanted = observed(function_of(seed), seed, ROWS[0], count=3)
    except RuntimeError:  # it changes a tensor that a gradient needs, or mixes dtypes
        return False
    if "register_hook" not in source_of(seed):
        return True
    # Dynamo registers a hook on an argument after the graph has run, and so after any change in place.
    traced = torch.compile(function_of(seed), backend="eager")
    return difference(observed(traced, seed, ROWS[0], count=3), wanted, False) is None


def test_a_random_graph_does_what_eager_does(number):
    seed = next(filter(is_fair, count(number * 1000)))
    fast, source = compiled(function_of(seed)), source_of(seed)
    for rows in ROWS:
        got, wanted = (observed(each, seed, rows) for each in (fast, function_of(seed)))
        found = difference(got, wanted, "autocast" in source)
        assert found is None, f"seed {seed}, {rows} rows: {found}\n{source}"
