"""Expressions get the parentheses that they need, and keep their meaning when they are wrapped."""

import ast

import pytest
from hypothesis import given, strategies as st

from gemsgen.emit import text
from gemsgen.emit.text import Text

A, B, C = map(Text, "abc")


@pytest.mark.parametrize(
    ("built", "code"),
    [
        (text.binary("+", text.binary("*", A, B), C), "a * b + c"),
        (text.binary("*", text.binary("+", A, B), C), "(a + b) * c"),
        (text.binary("+", A, text.binary("+", B, C)), "a + (b + c)"),  # floats do not associate
        (text.binary("==", text.binary("<", A, B), C), "(a < b) == c"),
        (text.binary("**", text.literal(-1), A), "(-1) ** a"),
        (text.suffixed(text.binary("-", A, B), ".to(c)"), "(a - b).to(c)"),
        (text.tuple_of([A]), "(a,)"),
    ],
)
def test_parentheses(built, code):
    assert built.code == code


def test_a_long_sum_is_wrapped_at_its_operators():
    long = Text("x" * 60)
    lines = text.binary("-", text.binary("+", long, long), A).affixed("y = ").lines()
    assert lines == ["y = (", f"    {long.code}", f"    + {long.code}", "    - a", ")"]


def _combined(parts):
    """Each example is a Text, and the same expression with parentheses round everything."""
    symbols = st.sampled_from(["+", "-", "*", "/", "**", "<", "&", "|", "and", "or"])
    return st.one_of(
        st.builds(
            lambda s, a, b: (text.binary(s, a[0], b[0]), f"({a[1]} {s} {b[1]})"), symbols, parts, parts
        ),
        st.builds(lambda s, a: (text.unary(s, a[0]), f"({s} {a[1]})"), st.sampled_from(["-", "not"]), parts),
        st.builds(lambda a, b: (text.call("max", a[0], b[0]), f"max({a[1]}, {b[1]})"), parts, parts),
        st.builds(
            lambda t, a, b: (text.conditional(t[0], a[0], b[0]), f"({a[1]} if {t[1]} else {b[1]})"),
            *[parts] * 3,
        ),
    )


NAMES = st.sampled_from(["a", "b" * 20, "c" * 35]).map(lambda name: (Text(name), name))


@given(st.recursive(NAMES, _combined, max_leaves=12))
def test_any_expression_means_the_same_on_one_line_and_on_several(example):
    built, explicit = example
    wrapped = "\n".join(built.affixed("y = ").lines())
    assert ast.dump(ast.parse(wrapped)) == ast.dump(ast.parse(f"y = {built.code}"))
    if " and " not in explicit and " or " not in explicit:  # Python's parser flattens a chain of these
        assert ast.dump(ast.parse(built.code)) == ast.dump(ast.parse(explicit))


@given(st.text(max_size=300))
def test_any_string_stays_the_same_string(value):
    scope = {}
    exec("\n".join([*text.literal(value).affixed("y = ").lines(), f"z = {text.docstring(value)}"]), scope)
    assert scope["y"] == scope["z"] == value
