"""`gemsgen.op` and `gemsgen.load`, as a notebook uses them."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, randn, tensor

import gemsgen


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMSGEN_CACHE_DIR", str(tmp_path / "my caché"))
    return tmp_path / "my caché"


def assert_same_with_gradients(function, reference):
    given = [randn(3, 5).requires_grad_(), randn(5).requires_grad_()]
    got, expected = ((y := f(*given), torch.autograd.grad(y.sum(), given)) for f in (function, reference))
    torch.testing.assert_close(got, expected)


def test_forward_backward_and_in_place():
    swiglu = gemsgen.op("F.silu(gate) * up")
    assert_same_with_gradients(swiglu, lambda gate, up: F.silu(gate) * up)
    assert gemsgen.op("F.silu(gate) * up") is swiglu
    x = tensor([100.0])
    assert swiglu.in_place(x, 2) is x and x.item() == 200


def test_mutates_and_foreach():
    step = gemsgen.op(
        """
        p = p
            - lr * g
        """,
        "p: Tensor, g: Tensor, lr: float = 0.5",
        mutates=("p",),
        foreach=True,
        dtypes=[torch.float32, torch.half],
    )
    parameters = [tensor([1.0]), tensor([2.0, 3.0])]
    step(parameters[0], tensor([1.0]))
    step.foreach(parameters, [tensor([1.0]), tensor([1.0, 2.0])], lr=2)
    assert [p.tolist() for p in parameters] == [[-1.5], [0, -1]]


def test_two_ops_of_one_name_compile_whole():
    first, second = gemsgen.op("x * y.sin()", name="mine"), gemsgen.op("x - y", name="mine")
    both = torch.compile(lambda x, y: first(second(x, y), y), backend="aot_eager", fullgraph=True)
    assert_same_with_gradients(both, lambda x, y: (x - y) * y.sin())


def test_load_takes_text_files_and_folders_and_sees_edits(tmp_path):
    path, x = tmp_path / "ops.toml", tensor([1.0])
    for factor in (2, 3):
        path.write_text(f'[f]\nformula = "x * {factor}"')
        for specs in (path.read_text(), path, str(path), [path], tmp_path):
            assert gemsgen.load(specs).f(x).item() == factor


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"formula": "sigmod(x)"}, "op.formula: unknown function sigmod: did you mean sigmoid"),
        ({"formula": "x", "promotoin": "default"}, "did you mean promotion"),
        ({"formula": "x", "name": "../up"}, "cannot name an op"),
        ({"formula": "x", "doc": object()}, "a spec holds strings"),
        ({"formula": torch.nn.ReLU()}, "decorate its `forward`"),
    ],
)
def test_a_mistake_is_a_gemsgen_error_and_caches_nothing(cache, keys, message):
    with pytest.raises(gemsgen.GemsgenError, match=message):
        gemsgen.op(**keys)
    assert not cache.exists()


def test_a_second_process_renders_nothing():
    gemsgen.op("x * 41")
    script = "import gemsgen, torch; gemsgen.package.render.render_package = None\n"
    script += "print(gemsgen.op('x * 41')(torch.tensor(2)))"
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=ROOT,
        env=os.environ | {"GEMSGEN_BACKEND": "auto"},
        capture_output=True,
    )
    assert done.stdout == b"tensor(82)\n", done.stderr


def test_threads_get_one_function():
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(gemsgen.op, ["x * 44"] * 4))) == 1


def test_a_change_anywhere_in_gemsgen_builds_the_package_again(tmp_path, cache):
    for folder in ("gemsgen", "templates", "specs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)

    def build():
        subprocess.run(
            [sys.executable, "-c", "import gemsgen; gemsgen.load('[f]\\nformula = \"x\"')"], cwd=tmp_path
        )
        return len(list(cache.iterdir()))

    assert build() == build() == 1
    deepest = max((tmp_path / "gemsgen" / "runtime").rglob("*.py"), key=lambda path: len(path.parts))
    deepest.write_text(deepest.read_text() + "\n")
    assert build() == 2


def test_a_warning_comes_from_the_cache_too():
    for _ in range(2):
        with pytest.warns(gemsgen.SpecWarning, match="is an xor") as caught:
            gemsgen.op("x * (2^3)")
        assert [each.filename for each in caught] == [__file__]


def test_one_error_has_all_the_mistakes():
    with pytest.raises(gemsgen.SpecError, match=r"(?s)2 mistakes.*f\.formula: unknown.*g\.formula: invalid"):
        gemsgen.load('[f]\nformula = "sigmod(x)"\n[g]\nformula = "x +"')
