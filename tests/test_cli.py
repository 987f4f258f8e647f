"""The commands, run in a user's own folder."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from conftest import DEVICE, ROOT, Package, tensor

from gemsgen.cli import main
from gemsgen.validate.run import Report

HARDSWISH = ("new-op", "hardswish", "--formula", "x * clamp(x + 3, 0, 6) / 6")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gemsgen(*args, status=0):
    result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def tree():
    files = (path for path in Path().rglob("*") if "__pycache__" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in files}


def test_the_checked_in_package_is_up_to_date():
    assert "is up to date" in gemsgen("build", ROOT / "specs", "-o", ROOT / "generated", "--check")


def test_check_finds_stale_missing_and_left_over_files_and_writes_nothing():
    write("specs/a.toml", '[f]\nformula = "x"\n[g]\nformula = "x"')
    gemsgen("build", "specs")
    write("specs/a.toml", '[f]\nformula = "x + 1"\n[h]\nformula = "x"')
    before = tree()
    output = gemsgen("build", "specs", "--check", status=1)
    for line in ("stale: _kernels/f.py", "left over: _kernels/g.py", "missing: _kernels/h.py"):
        assert line in output
    assert tree() == before
    gemsgen("build", "specs")
    gemsgen("build", "specs", "--check")


def test_a_spec_error_changes_no_file():
    write("specs/a.toml", '[f]\nformula = "x"')
    gemsgen("build", "specs")
    write("specs/b.toml", '[g]\nformula = "sigmod(x)"')
    before = tree()
    assert "specs/b.toml:2: g.formula: unknown function sigmod: did you mean sigmoid?" in gemsgen(
        "build", "specs", status=1
    )
    assert tree() == before


def test_one_run_reports_every_bad_spec_and_no_op_that_only_calls_one():
    ops = {
        "unknown": 'formula = "sigmod(x)"',
        "unparsed": 'formula = "x +"\naliases = ["other_name"]',
        "good": 'formula = "x"',
        "bad_key": 'formula = "x"\ndtype = "int8"',
        "bad_grad": 'formula = "x"\ngrad.x = "nope(grad)"',
        "caller": 'formula = "other_name(x)"',
        "callers_caller": 'formula = "caller(x)"',
        "inliner": 'formula = "unknown(x)"',
        "far_caller": 'formula = "far(x)"',
    }
    write("specs/a.toml", "".join(f"[{name}]\n{keys}\n" for name, keys in ops.items()))
    write("specs/b.toml", "[far]\nformula = x")
    write("specs/c.toml", '[good]\nformula = "-x"')
    output = gemsgen("build", "specs", status=1)
    assert output.startswith("Error: the specs have 6 mistakes\n")
    assert re.findall(r"^specs/(\S+ [\w. ]+)", output, re.MULTILINE) == [
        "a.toml:2: unknown.formula",
        "a.toml:4: unparsed.formula",
        "a.toml:10: bad_key.dtype",
        "a.toml:13: bad_grad.grad.x",
        "b.toml:2: not valid TOML",
        "c.toml:1: good",
    ]


def test_a_warning_goes_to_stderr_and_the_op_is_still_built():
    write("specs/a.toml", '[f]\nformula = "x * (2^7)"')
    result = CliRunner().invoke(main, ["build", "specs", "--package", "mine"])
    assert result.stdout == "Built 1 op into mine\n"
    assert result.stderr.startswith("Warning: specs/a.toml:2: f.formula: ^ is an xor")
    assert result.stderr.endswith("\n    x * (2^7)\n          ^\n")


def test_build_refuses_a_folder_with_someone_elses_files():
    write("specs/a.toml", '[f]\nformula = "x"')
    gemsgen("build", "specs")
    write("generated/notes.txt", "mine")
    before = tree()
    assert "gemsgen did not write (notes.txt)" in gemsgen("build", "specs", status=1)
    assert "gemsgen did not write" in gemsgen("build", "specs", "-o", "specs", status=1)
    assert tree() == before


def test_a_failed_write_leaves_the_old_package(monkeypatch):
    write("specs/a.toml", '[f]\nformula = "x"')
    gemsgen("build", "specs")
    write("specs/a.toml", '[f]\nformula = "x + 1"')
    before, real = tree(), Path.write_bytes

    def full_disk(path, data):
        if path.name == "ops.py":
            raise OSError(28, "No space left on device")
        return real(path, data)

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    assert "No space left on device" in gemsgen("build", "specs", status=1)
    assert tree() == before


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (("build", "nowhere"), 1, "nowhere: no such file or folder"),
        (("build", "."), 1, "there are no ops"),
        (("build",), 2, "Missing argument"),
        (("list",), 1, "run `gemsgen build specs/` first"),
        (("show", "sigmod", "--package", ROOT / "generated"), 1, "did you mean sigmoid?"),
        (("validate", "--device", "tpu", "--package", ROOT / "generated"), 1, "unknown device tpu"),
        (
            ("validate", "--json", "no/where.json", "--package", ROOT / "generated"),
            1,
            "no folder no",
        ),
        (("new-op", "f"), 2, "Missing option '--formula'"),
        (("new-op", "f", "--formula", "x", "--domain", "x=0..1"), 2, "expected [NAME=]LOW,HIGH"),
        (("new-op", "f", "--formula", "x", "--domain", "0,1", "--domain", "x=0,2"), 2, "name a parameter"),
        (("new-op", "f", "--formula", "x", "--domain", "x=1"), 1, "must be [low, high]"),
        (("bench", "--suite", "add"), 2, "take no OPS"),
    ],
)
def test_bad_usage(args, status, message):
    assert message in gemsgen(*args, status=status)


def test_new_op_builds_and_validates():
    output = gemsgen(*HARDSWISH)
    assert ("the GPU" if DEVICE.type == "cuda" else "Triton's interpreter") in output
    assert Package(Path("generated")).ops.hardswish(tensor([3.0])).item() == 3
    gemsgen("build", "specs", "--check")


def test_new_op_offers_force_and_keeps_the_rest_of_the_file():
    mine = '# Mine\n[first]\nformula = "x"  # as it is\n\n[hardswish]\nformula = "x"\n\n'
    mine += '# Last\n[z]\nformula = "x"\n'
    write("specs/mine.toml", mine)
    output = gemsgen(*HARDSWISH, status=1)
    assert "already defined at specs/mine.toml:5; pass --force" in output
    gemsgen(*HARDSWISH, "--force")
    keys = f'signature = "x: Tensor | Scalar"\nformula = "{HARDSWISH[-1]}"'
    expected = mine.replace('[hardswish]\nformula = "x"', f"[hardswish]\n{keys}")
    assert Path("specs/mine.toml").read_text() == expected


@pytest.mark.share(2)
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("f", "--formula", "sigmod(x)"), "did you mean sigmoid?"),
        (("../f", "--formula", "x"), "cannot name an op"),
        (("f", "--formula", "x + 1", "--reference", "torch.relu"), "smallest failing input: x="),
        (("f", "--formula", "log(1 + x)", "--reference", "torch.log1p"), "it is the formula that differs"),
        (("f", "--formula", "x", "--reference", "torch.nn.SiLU"), "returns no tensor"),
    ],
)
def test_a_failed_new_op_leaves_nothing(args, message):
    assert message in gemsgen("new-op", *args, status=1)
    assert tree() == {}


def test_new_op_does_not_drop_ops_that_were_built_from_elsewhere():
    write("mine/a.toml", '[f]\nformula = "x"')
    gemsgen("build", "mine")
    before = tree()
    assert "not under specs (f)" in gemsgen(*HARDSWISH, status=1)
    assert tree() == before


def test_validate_reports_and_exits_1():
    faulty = '[wrong]\nformula = "x"\nreference = "torch.neg"\ndtypes = "int8"'
    write("a.toml", f'[right]\nformula = "-x"\n{faulty}')
    gemsgen("build", "a.toml", "-o", "kernels")
    output = gemsgen("validate", "--package", "kernels", "--quick", "-j", 2, "--json", "r.json", status=1)
    assert "FAILED: wrong" in output
    right, wrong = json.loads(Path("r.json").read_text())["ops"]
    assert right["ok"] and right["passed"] > 30 and wrong["failures"]


def test_list_and_show():
    assert "trace(input: Tensor)\n" in gemsgen("list", "--package", ROOT / "generated")
    shown = gemsgen("show", "pow_scalar", "--package", ROOT / "generated")
    assert "promotion: bool_to_long of input, exponent" in shown
    assert "@triton.jit\ndef pow_kernel(" in shown
    assert "def pow_backward_kernel(" in shown and "grad:      input: " in shown


@pytest.mark.skipif(DEVICE.type == "cuda", reason="there is a GPU")
def test_bench_without_a_gpu_says_so():
    assert "bench needs a GPU" in gemsgen("bench", "--suite", status=1)


@pytest.mark.gpu
def test_bench_times_a_users_op():
    write("a.toml", '[f]\nsignature = "x: Tensor, k: float = 2"\nformula = "x.tanh() * k"')
    gemsgen("build", "a.toml")
    assert "forward and backward" in gemsgen("bench", "--json", "b.json", "--plot", "b.png")
    for row in json.loads(Path("b.json").read_text())["rows"]:
        assert set(row["times"]) >= {"eager", "compile", "gemsgen"}
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")


def test_a_new_op_keeps_one_that_was_added_while_it_was_validated(monkeypatch):
    def validate(package, names, *_, **__):
        return names == ["g"] or gemsgen("new-op", "g", "--formula", "x + 1")

    monkeypatch.setattr("gemsgen.cli._validate", validate)
    gemsgen("new-op", "f", "--formula", "x * 2")
    assert "up to date (2 ops)" in gemsgen("build", "specs", "--check")


@pytest.fixture
def unvalidated(monkeypatch):
    """For tests of what the commands do before and after they run kernels."""
    report = Report("f", 1, 0, {}, [], [], 0, 1)
    monkeypatch.setattr("gemsgen.validate.run.validate", lambda *_: [report])


def test_every_command_takes_a_package_but_the_one_that_only_rewrites_specs():
    options = {name: {o for p in each.params for o in p.opts} for name, each in main.commands.items()}
    assert [name for name in options if "--package" not in options[name]] == ["migrate"]


def test_new_op_writes_its_flags_and_the_signature_where_it_is_told_to(unvalidated):
    flags = "--dtypes floating --domain b=-1,2.5 --domain a=[0,1] --shapes a=4,8"
    flags += " --specs ops.toml --package my/ops"
    assert "from my.ops import ops" in gemsgen("new-op", "f", "--formula", "b * a", *flags.split())
    assert Path("ops.toml").read_text().splitlines() == [
        "[f]",
        'signature = "b: Tensor | Scalar, a: Tensor | Scalar"',
        'formula = "b * a"',
        'dtypes = "floating"',
        "domain = { b = [-1, 2.5], a = [0, 1] }",
        "shapes = { a = [4, 8] }",
    ]
    gemsgen("build", "ops.toml", "--package", "my/ops", "--check")


def test_build_and_new_op_warn_once_of_swapped_parameters(unvalidated):
    write("specs/f.toml", '[f]\nformula = "a - b"')
    assert "Warning" not in gemsgen("build", "specs")
    write("specs/f.toml", '[f]\nformula = "-b + a"')
    output = gemsgen("build", "specs")
    assert output.startswith("Warning: specs/f.toml:1: f: its parameters have changed")
    assert re.findall(r"(was|now): f\((.).*, (.)", output) == [("was", "a", "b"), ("now", "b", "a")]
    assert gemsgen("new-op", "f", "--formula", "a - b", "--force").count("Warning") == 1


def test_validate_does_not_pass_a_package_that_is_older_than_its_specs(unvalidated):
    write("specs/a.toml", '[f]\nformula = "x"')
    gemsgen("build", "specs")
    assert "all passed" in gemsgen("validate")
    write("specs/b.toml", '[g]\nformula = "x"')  # which may be meant for another package
    output = gemsgen("validate")
    assert "Warning: generated has nothing from specs/b.toml" in output and "all passed" not in output
    assert "not built: g" in gemsgen("validate", "--specs", "specs", status=1)
    assert "all passed" in gemsgen("validate", "--specs", "specs/a.toml")
    write("specs/a.toml", '[f]\nformula = "-x"')
    assert "older than its specs; run `gemsgen build` first\n  changed: f" in gemsgen("validate", status=1)
    Path("generated").rename("mine")
    assert "changed: f" in gemsgen("validate", "--package", "mine", status=1)
    Path("specs/a.toml").unlink()
    assert "all passed" in gemsgen("validate", "--package", "mine")


MODEL = """
import os
from torch import nn
from torch.nn.functional import softplus
from elsewhere import rotate

os.mkdir("ran")
FLOOR = -1 / 4

def floored(x):
    return x.clamp(min=FLOOR)

class Base(nn.Module):
    def __init__(self, eps=1e-6):
        self.weight, self.eps = nn.Parameter(torch.ones(1)), eps

    def forward(self, x):
        return softplus(x) * self.weight + self.eps

class Left(Base): pass
class Right(Base):
    def forward(self, x):
        return super().forward(x + 1)
class Layer(Left, Right):
    @gemsgen.op(dtypes=[torch.float32])
    def forward(self, x, out=False):
        if out:
            x = floored(x)
        return super().forward(x)

def bad(x):
    return floored(x).argsort(0)

def imported(x):
    return rotate(x)
"""


def test_new_op_takes_a_method_from_a_file_that_it_does_not_run():
    write("model.py", MODEL)
    output = gemsgen("new-op", "layer", "--from", "model.py:Layer.forward")
    assert "ops.layer(x: Tensor, out_2: bool = False, *, weight: Tensor, eps: float)" in output
    assert 'dtypes = ["torch.float32"]' in Path("specs/layer.toml").read_text() and not Path("ran").exists()
    got = Package(Path("generated")).ops.layer(tensor([-9.0]), True, weight=tensor([2.0]), eps=1.0)
    assert got.item() == pytest.approx(2 * 1.136871 + 1)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("model.py:bad", "model.py:32: f: argsort needs a whole row in order"),
        ("model.py:imported", "model.py:35: f: elsewhere.rotate is from a module that is not read"),
        ("model.py:flored", "did you mean floored?"),
        ("model.py:Layer.backward", "Layer has no method backward"),
        ("model.py", "expected FILE.py:FUNCTION"),
        ("broken.py:f", "broken.py:1: this cannot be parsed as Python"),
    ],
)
def test_new_op_names_what_it_cannot_take_from_a_file(target, message):
    write("model.py", MODEL)
    write("broken.py", "def f(:")
    assert message in gemsgen("new-op", "f", "--from", target, status=1)
    assert not Path("specs").exists()
