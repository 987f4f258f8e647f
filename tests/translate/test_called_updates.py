"""Updates that only some calls make, and updates by the ops that a formula calls."""

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn, rendered
from torch import nn
from torch.testing import assert_close

import gemsgen
from gemsgen.errors import SpecError
from gemsgen.package import changes
from gemsgen.spec import library
from gemsgen.spec.signature import spell

SPECS = '''
[observe]
signature = "x: Tensor, peak: Tensor | None, is_on: bool = True"
formula = """
if is_on and peak is not None:
    peak = maximum(peak, x.abs().amax())
x * 2
"""
mutates = ["peak"]
shapes = { x = [3, 4], peak = [1] }

[both]
signature = "x: Tensor, peak: Tensor | None, is_on: bool"
formula = """
h = observe(x, peak, is_on)
h = h if peak is None else h + peak
if x.ndim > 1:
    h = h.observe(peak=peak)
h
"""

[outer]
signature = "x: Tensor, top: Tensor"
formula = "both(x + 1, top, True) + 1"
shapes = { x = [3, 4], top = [1] }

[count]
signature = "x: Tensor, peak: Tensor | None, total: Tensor | Scalar"
formula = """
total = total + x
if peak is not None:
    peak = maximum(peak, x)
x * 2
"""
mutates = ["peak", "total"]

[frozen]
formula = "F.batch_norm(x, mean, var)"

[declared]
formula = "F.batch_norm(x, mean, var, training=True)"
mutates = ["var", "mean"]
'''


@pytest.fixture(scope="module")
def package(package_of):
    return package_of(SPECS)


def observe(x, peak, is_on=True):
    if is_on and peak is not None:
        peak.copy_(torch.maximum(peak, x.abs().amax()))
    return x * 2


def both(x, peak, is_on):
    h = observe(x, peak, is_on)
    h = h if peak is None else h + peak
    return observe(h, peak) if x.ndim > 1 else h


@pytest.mark.parametrize("function", [observe, both])
@pytest.mark.parametrize("shape", [(3,), (2, 3)])
@pytest.mark.parametrize(("has_peak", "is_on"), [(True, True), (True, False), (False, True)])
def test_a_call_updates_what_python_would(package, function, shape, has_peak, is_on):
    x, outcomes = randn(*shape), []
    for each in (getattr(package.ops, function.__name__), function):
        peak = torch.zeros(1, device=DEVICE) if has_peak else None
        outcomes.append((each(x, peak, is_on), peak, has_peak and peak._version > 0))
    assert_close(*outcomes)


def test_an_update_reaches_through_several_ops(package):
    x, ours, eager = randn(2, 3), *torch.zeros(2, 1, device=DEVICE)
    assert_close((package.ops.outer(x, ours), ours), (both(x + 1, eager, True) + 1, eager))


@pytest.mark.parametrize("name", ["observe", "outer", "count"])
def test_the_validator_follows_updates(package, name):
    package.assert_valid(name)


def test_only_a_call_that_can_update_adds_to_mutates(package):
    found = {name: set(package.entries[name].mutates) for name in ("outer", "frozen", "declared")}
    assert found == {"outer": {"top"}, "frozen": set(), "declared": {"mean", "var"}}
    specs = library.load({package.folder / "ops.toml": SPECS})
    assert not list(changes._differences(package.entries, specs))


def test_a_number_cannot_be_updated(package):
    with pytest.raises(TypeError, match="'total' is written to"):
        package.ops.count(randn(3), None, 0.0)


def test_an_op_can_wrap_the_built_in_of_its_name(package_of):
    parameters = library.built_in()["batch_norm"].parameters
    op = package_of(f"""
        [batch_norm]
        signature = "{spell(parameters)}"
        formula = "batch_norm({", ".join(each.name for each in parameters)})"
        reference = "F.batch_norm"
    """).ops.batch_norm
    x, ours, eager = randn(4, 3), *torch.ones(2, 2, 3, device=DEVICE)
    assert_close((op(x, *ours, training=True), ours), (F.batch_norm(x, *eager, training=True), eager))


CALL = "F.batch_norm(x, mean, var, training=True)"


@pytest.mark.parametrize(
    ("formula", "keys", "message"),
    [
        (CALL.replace("mean", "mean[1:]"), "", "by its own name"),
        (f"m = mean * 1\n{CALL.replace('mean', 'm')}", "", "by its own name"),
        (f"mean = mean.float()\n{CALL}", "", "cannot also assign to mean"),
        (f"row = mean[None]\n{CALL} + row", "", "gives mean a second name"),
        (f"mean + {CALL}", "", "a line of its own"),
        (f"{CALL} if x.ndim > 1 else x", "", "outside any conditional"),
        (CALL, "foreach = true", "an op with `foreach`"),
        ("F.relu(x)", 'mutates = ["x"]', "never assigns to x"),
        ("step(x)", '[step]\nformula = "x = x + 1"\nmutates = ["x"]', "returns one of them"),
    ],
)
def test_an_update_that_could_be_missed_is_refused(formula, keys, message):
    with pytest.raises(SpecError, match=message):
        rendered(f'[f]\nformula = """{formula}"""\n{keys}')


@pytest.mark.parametrize("is_used", [True, False])
def test_a_decorated_function_updates_a_layer(is_used, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMSGEN_CACHE_DIR", str(tmp_path))

    def block(norm, x):
        h = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.training)
        return F.relu(h) if is_used else x[1:]

    ours, eager, op = nn.BatchNorm1d(3).to(DEVICE), nn.BatchNorm1d(3).to(DEVICE), gemsgen.op(block)
    for training in (True, False):
        x = randn(5, 3)
        assert_close(op(ours.train(training), x), block(eager.train(training), x))
        assert_close(ours.state_dict(), eager.state_dict())
