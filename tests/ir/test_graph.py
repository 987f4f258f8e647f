"""The graph, the folding of host values, and the conditions under which a node is needed."""

import pytest

from gemsgen.errors import Mistake
from gemsgen.ir.conditions import ALWAYS, guards, implies, merged, narrowed
from gemsgen.ir.graph import Code, Graph, reachable
from gemsgen.ir.host import Host
from gemsgen.ir.scalars import MATH


@pytest.fixture
def host():
    return Host(Graph())


def parameters(host, names):
    return [host.graph.node(Code.PARAMETER, value=name) for name in names]


def test_equal_nodes_are_one_object(host):
    (k,) = parameters(host, "k")
    assert host.apply(MATH["sqrt"], [k]) is host.apply(MATH["sqrt"], parameters(host, "k"))


def test_constants_that_python_calls_equal_stay_apart(host):
    assert len({host.constant(value) for value in (1, 1.0, True, 0, 0.0, -0.0, False)}) == 7


def test_each_node_comes_after_its_args(host):
    a, b = parameters(host, "ab")
    root = host.apply(MATH["sqrt"], [b])
    assert reachable([host.select(a, root, b)]) == [a, b, root, host.select(a, root, b)]


def test_constants_are_folded(host):
    assert host.apply(MATH["sqrt"], [host.constant(16)]) is host.constant(4.0)
    with pytest.raises(Mistake, match="cannot be worked out"):
        host.apply(MATH["sqrt"], [host.constant(-1)])


def test_a_conditional_that_is_decided_is_its_arm(host):
    flag, a, b = parameters(host, ["flag", "a", "b"])
    assert host.select(host.true, a, b) is host.select(host.false, b, a) is host.select(flag, a, a) is a
    assert host.select(host.not_(flag), a, b) is host.select(flag, b, a)


def test_a_step_is_needed_only_in_its_own_arm(host):
    flag, k = parameters(host, ["flag", "k"])
    root, log = host.apply(MATH["sqrt"], [k]), host.apply(MATH["log"], [k])
    found = guards([(host.select(flag, root, log), ALWAYS)])
    assert (found[root], found[log]) == ((((flag, True),),), (((flag, False),),))


def test_a_step_of_both_arms_is_always_needed(host):
    flag, k = parameters(host, ["flag", "k"])
    root = host.apply(MATH["sqrt"], [k])
    assert guards([(host.select(flag, root, host.apply(MATH["log"], [root])), ALWAYS)])[root] == ALWAYS


def test_the_second_operand_of_an_and_waits_for_the_first(host):
    flag, k = parameters(host, ["flag", "k"])
    root = host.apply(MATH["sqrt"], [k])
    assert guards([(host.and_(flag, root), ALWAYS)])[root] == (((flag, True),),)
    assert guards([(host.or_(flag, root), ALWAYS)])[root] == (((flag, False),),)


def test_paths_are_joined_and_dropped(host):
    a, b = parameters(host, "ab")
    both, only_a = ((a, True), (b, True)), ((a, True), (b, False))
    assert merged([both, only_a]) == (((a, True),),) == merged([both, ((a, True),)])
    assert narrowed((both,), a, False) == ()
    assert implies((both,), (((a, True),),)) and not implies((((a, True),),), (both,))
