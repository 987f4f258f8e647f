"""The tests run real kernels: on the GPU if there is one, and through the interpreter if not."""

import ast
import gc
import os
import sys
import textwrap
import zlib
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
import tomlkit
import torch
from hypothesis import HealthCheck, settings

from gemsgen.autodiff.reverse import with_backward
from gemsgen.bench import layers
from gemsgen.ir.simplify import simplified
from gemsgen.package import build, manifest, render
from gemsgen.package.importing import import_ops
from gemsgen.spec import library
from gemsgen.translate.translation import Translation
from gemsgen.validate import run
from gemsgen.validate.oracle import Oracle
from gemsgen.validate.trial import Trial

ROOT = Path(__file__).parent.parent
PYTHONPATH = os.pathsep.join([str(ROOT), *sys.path])  # a child process imports as this one does
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis mixes in the constants of the modules imported so far, which differ with the order of the tests.
patch("hypothesis.internal.conjecture.providers.is_local_module_file", lambda path: False).start()
torch.set_num_threads(1)
# With `kernels` installed, transformers would wrap some of its functions in modules, and could fetch kernels.
os.environ.update(USE_HUB_KERNELS="NO", HF_HUB_OFFLINE="1")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="every op and target, not a seeded share")
    parser.addoption("--formulas", type=int, default=16, help="how many random formulas to try")
    parser.addoption("--graphs", type=int, default=5, help="how many random graphs to give the backend")


def pytest_collection_modifyitems(config, items):
    """Of a test marked `share(n)`, a plain run takes the same one case in n, and the ids in `always`."""

    def is_kept(item):
        if config.getoption("exhaustive"):
            return True
        if not (share := item.get_closest_marker("share")):
            return not item.get_closest_marker("exhaustive")
        is_named = any(item.name.endswith(f"[{each}]") for each in share.kwargs.get("always", ()))
        return is_named or zlib.crc32(item.name.encode()) % share.args[0] == 0

    config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
    items[:] = filter(is_kept, items)
    gc.freeze()  # or else each full collection would go through all of torch's and transformers' objects
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def no_fallback():
    """So that eager PyTorch can never pass a test in a kernel's place."""
    torch.manual_seed(0)
    with run.comparing(DEVICE):
        yield


def rendered(text):
    return render.render_package(library.load({Path("ops.toml"): textwrap.dedent(text)}))


def program_of(formula, signature="x: Tensor, y: Tensor", **keys):
    """The IR of one op, as the emit stage gets it."""
    text = tomlkit.dumps({"f": {"signature": signature, "formula": formula, **keys}})
    specs = library.load({Path("ops.toml"): text})
    return simplified(with_backward(Translation(specs["f"], specs, library.built_in())))


def function_of(name, formula, signature="x: Tensor, y: Tensor", **keys):
    """The lines of one function of the module of an op `f`, without its header and its indent."""
    text = tomlkit.dumps({"f": {"signature": signature, "formula": formula, **keys}})
    source = rendered(text)["_kernels/f.py"]
    (function,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == name)
    return [line[4:] for line in source.splitlines()[function.body[0].lineno - 1 : function.end_lineno]]


@dataclass
class Package:
    folder: Path

    def __post_init__(self):
        self.ops = import_ops(self.folder)
        self.entries = manifest.read(self.folder).ops

    def source(self, name):
        return (self.folder / "_kernels" / f"{name}.py").read_text(encoding="utf-8")

    def validate(self, name):
        (report,) = run.validate(self.folder, [name], DEVICE, quick=True)
        return report

    def assert_valid(self, name):
        report = self.validate(name)
        assert report.ok, "\n".join(report.lines())

    def assert_agrees(self, name, /, **arguments):
        """One call, judged as the validator judges it. Every argument has to be given."""
        assert Trial(self.ops, Oracle(self.entries[name], self.entries), DEVICE).check(arguments) is None


@pytest.fixture(scope="session")
def package_of(tmp_path_factory):
    def make(text):
        folder = tmp_path_factory.mktemp("package") / "generated"
        build.write(rendered(text), folder)
        return Package(folder)

    return make


@pytest.fixture(scope="session")
def built_in():
    return Package(ROOT / "generated")


@pytest.fixture(scope="session")
def layer_package(package_of):
    return package_of(layers.SPECS.read_text())


@pytest.fixture(scope="session")
def ops(built_in):
    return built_in.ops


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_identical(got, expected):
    """The same dtype, shape and values, down to the sign of zero."""
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    if got.is_floating_point():
        assert torch.equal(got.signbit() & ~got.isnan(), expected.signbit() & ~expected.isnan())
