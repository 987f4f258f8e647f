"""Any bytes give a spec error, or else a package whose modules compile and name nothing undefined.

GEMSGEN_FUZZ_SCALE=100 tries a hundred times as many inputs.
"""

import ast
import builtins
import json
import os
import re
import symtable
import tomllib

import pytest
import tomlkit
from conftest import ROOT
from hypothesis import given, settings, strategies as st

from gemsgen.errors import GemsgenError
from gemsgen.ir import scalars
from gemsgen.ir.primitives import PRIMITIVES
from gemsgen.package import render
from gemsgen.spec import library, op_spec
from gemsgen.translate import intrinsics, random_functions, views

many = settings(max_examples=100 * int(os.environ.get("GEMSGEN_FUZZ_SCALE", 1)))

REAL = [
    tomlkit.dumps({name: table})
    for text in library.read_files([ROOT / "specs"]).values()
    for name, table in tomllib.loads(text).items()
]
SIGNATURE = (
    "x: Tensor, y: Tensor | Scalar, b: Tensor | None, k: float, n: int, on: bool, m: Literal['a', 'b']"
)
ATOMS = """
x x x x y y b k n on m grad result 0 1 2 -1 0.5 1e400 1j True None ... 'a' b'' () [] inf x.shape x.dtype
x.ndim x.device torch.int32 torch.bool torch.complex64 math.pi torch.channels_last 2**63 2**1023 größe
""".split()
BINARY = [*"+ - * / // % ** << >> & | ^ @ < <= == != and or in is".split(), "is not", "not in"]
SPECIAL = sorted(
    {name for each in (intrinsics, random_functions, views) for name in each.FUNCTIONS | each.METHODS}
)
FUNCTIONS = sorted({*library.built_in(), *PRIMITIVES, *scalars.MATH})
KEYWORDS = (
    "axis device dim dtype keepdim alpha min other inplace approximate rounding_mode reduction out".split()
)
TOKENS = [
    *ATOMS,
    *BINARY,
    *"\n\n\n()[]{},.:;=#\\'\"~\t\f\0“",
    *"if else not return lambda := += -> def f h".split(),
]
TOKENS += "sum relu relu_ Tensor Scalar float int Literal Optional ｉｆ Ｎone __debug__".split()


def extended(inner):
    name = st.sampled_from([*SPECIAL, *scalars.BUILTINS, "isinstance", "item"]) | st.sampled_from(FUNCTIONS)
    keyword = st.builds("{}={}".format, st.sampled_from(KEYWORDS), inner)
    arguments = st.builds(
        lambda a, b: ", ".join(a + b), st.lists(inner, max_size=3), st.lists(keyword, max_size=1)
    )
    shapes = [
        "-{}",
        "~{}",
        "(not {})",
        "{}[{}]",
        "{}[{}:{}]",
        "{}[..., {}]",
        "({}, {})",
        "[*{}, {}]",
        "{}.shape",
        "{}.mT",
        "({}).add_({})",
        "(x * {}).sum({})",
    ]
    return st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(BINARY), inner),
        st.builds("({} if {} else {})".format, inner, st.sampled_from(["on", "b is None"]) | inner, inner),
        st.builds("{}{}({})".format, st.sampled_from(["", "", "torch.", "math.", "prims."]), name, arguments),
        st.builds("({}).{}({})".format, inner, name, arguments),
        st.builds(str.format, st.sampled_from(shapes), inner, inner, inner),
    )


expressions = st.recursive(st.sampled_from(ATOMS), extended, max_leaves=6)
layouts = st.sampled_from(
    ["{}", "x * {}", "y = {}\n{}", "k, y = {}\n{}", "x = {}\n- {}", "{}, {}"]
    + ["h = {}\nh += {}", "x.mul_({})\n{}", "h = x.copy_({})\nk *= {}\nh"]
)
formulas = st.builds(str.format, layouts, expressions, expressions)
soup = st.lists(st.sampled_from(TOKENS), max_size=10).map(" ".join)
types = st.sampled_from("Tensor Tensor Scalar float int bool None".split()) | expressions.map(
    "Literal[{}]".format
)
signatures = st.builds(
    "x: Tensor, {}{}: {}{}".format,
    st.sampled_from(["", "*, "]),
    st.sampled_from(["y", "y", "math", "ｉｆ"]),
    st.lists(types, min_size=1, max_size=2).map(" | ".join),
    st.just("") | expressions.map(" = {}".format),
)
words = st.sampled_from(
    [
        *ATOMS,
        *op_spec.PROMOTIONS,
        *"floating half default(x) torch.sin condition exception message ulps".split(),
    ]
)
values = st.recursive(
    st.one_of(words, st.text(max_size=5), st.integers(), st.floats(), st.booleans(), st.dates()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=5,
)


def undefined_names(source):
    module = symtable.symtable(source, "module", "exec")
    defined = {each.get_name() for each in module.get_symbols() if each.is_assigned() or each.is_imported()}
    scopes = [module]
    for scope in scopes:
        scopes += scope.get_children()
    used = {
        s.get_name() for scope in scopes for s in scope.get_symbols() if s.is_global() and s.is_referenced()
    }
    return used - defined - set(dir(builtins))


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Builds a file, and gives the message if it is refused."""
    path = tmp_path_factory.mktemp("fuzz") / "ops.toml"

    def build(data=None, **table):
        if data is not None:
            path.write_bytes(data)
        try:
            texts = library.read_files([path]) if data is not None else {path: tomlkit.dumps({"f": table})}
            files = render.render_package(library.load_some(texts))
        except GemsgenError as error:
            return str(error)
        for name, text in files.items():
            if name.endswith((".py", ".pyi")) and not name.startswith("_runtime/"):
                compile(text.encode(), name, "exec")
                assert not undefined_names(text), text
        for op in json.loads(ast.parse(files["_manifest.py"].encode()).body[-1].value.value)["ops"]:
            for formula in (op["formula"], *op["grad"].values(), *(text for text, _ in op["requires"])):
                ast.parse(formula)
        return ""

    return build


@many
@given(st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"[f]\n", b"[f]\nformula = '"]), st.binary())
def test_bytes(outcome, start, rest):
    outcome(start + rest)


@many
@given(st.sampled_from(REAL), st.data())
def test_mutations_of_real_specs(outcome, text, data):
    pieces = re.findall(r"\w+|.", text, re.DOTALL)
    for _ in range(data.draw(st.integers(1, 2))):
        at = data.draw(st.integers(0, len(pieces) - 1))
        pieces[at] = data.draw(st.sampled_from(["", *pieces]) | st.sampled_from(TOKENS))
    outcome("".join(pieces).encode())


@many
@given(st.dictionaries(st.sampled_from(op_spec.KEYS), values, min_size=1, max_size=2))
def test_any_value_for_any_key(outcome, keys):
    outcome(**{"formula": "x = x * y", **keys})


@many
@given(st.sampled_from(["formula", "signature", "requires", "grad"]), soup)
def test_token_soup(outcome, key, text):
    outcome(**{"formula": "x * y", key: {"x": text} if key == "grad" else text})


OPTIONS = [{}, {"signature": None}, {"mutates": "x"}, {"foreach": True}, {"dtypes": "floating"}]
OPTIONS += [{"promotion": "int_to_float"}, {"promotion": "no_opmath(y)"}, {"grad": {"x": "grad * result"}}]


@many
@given(formulas, st.sampled_from(OPTIONS))
def test_expressions_as_formulas(outcome, formula, options):
    table = {"signature": SIGNATURE, "formula": formula, **options}
    outcome(**{key: value for key, value in table.items() if value})


@many
@given(st.sampled_from(["requires", "x", "y", "b"]), formulas)
def test_expressions_as_gradients_and_conditions(outcome, key, text):
    keys = {"requires": text} if key == "requires" else {"grad": {key: text}}
    outcome(signature=SIGNATURE, formula="x * y if b is None else x + b", **keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"formula": "x * pow(n)"}, "pow() takes 2 arguments, not 1"),
        ({"formula": "x * pow(n, n, n)"}, "pow() takes 2 arguments, not 3"),
        ({"formula": "() = x"}, "expected `name = expression`"),
        ({"signature": "ｉｆ: Tensor", "formula": "ｉｆ"}, "one of Python's keywords"),
        ({"data": b'["a (at 1"]\n["a (at 1"]'}, "ops.toml:2: not valid TOML: Cannot declare"),
    ],
)
def test_inputs_that_once_failed(outcome, keys, message):
    assert message in outcome(**{"signature": SIGNATURE, **keys})


@many
@given(signatures, st.sampled_from(["x", "x * y", "x if y else -x", "x if y is None else x + y"]))
def test_signatures(outcome, signature, formula):
    outcome(signature=signature, formula=formula)
