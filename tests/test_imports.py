"""Imports run one way: from a later stage to an earlier one, and never in a circle."""

import ast
import graphlib
import subprocess
import sys
from importlib.util import resolve_name

import pytest
from conftest import ROOT

# A module may import from its own folder, and from those before it in its list.
COMPILER = "errors limits resources ir spec translate autodiff emit package"
COMPILER += " validate conformance live ops capture fine_tuning models bench cli"
RUNTIME = "lang torch_private shapes arithmetic special schedules launch planning dispatch"

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "gemsgen").rglob("*.py")
    if not path.stem.startswith("__")
}


def imports_of(module):
    """The project's modules that it imports anywhere, even inside a function."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            found.update([base, *(f"{base}.{name.name}" for name in node.names)])
        elif isinstance(node, ast.Import):
            found.update(name.name for name in node.names)
    return found & MODULES.keys()


IMPORTS = {module: imports_of(module) for module in MODULES}


def place(module):
    """Whether it is of the runtime, and how late it comes there or in the compiler."""
    _, first, *rest = module.split(".")
    return (
        (True, RUNTIME.split().index(rest[0]))
        if first == "runtime"
        else (False, COMPILER.split().index(first))
    )


def test_the_imports_are_found():
    assert "gemsgen.ir.graph" in IMPORTS["gemsgen.emit.kernel"]
    assert "gemsgen.runtime.dispatch.routing" in IMPORTS["gemsgen.runtime.dispatch.op"]


def test_no_module_imports_a_later_stage():
    late = [(a, b) for a in MODULES for b in IMPORTS[a] if place(a)[0] == place(b)[0] and place(b) > place(a)]
    assert late == []


def test_the_compiler_and_the_runtime_do_not_import_each_other():
    """A generated package holds a copy of the runtime, and has to work without gemsgen."""
    crossing = [(a, b) for a in MODULES for b in IMPORTS[a] if place(a)[0] != place(b)[0]]
    assert sorted(crossing) == [
        ("gemsgen.capture.after_autograd.dry_run", "gemsgen.runtime.launch.compilation"),  # notes launches
        ("gemsgen.capture.before_autograd.eager_meaning", "gemsgen.runtime.planning.projections.blocks"),
        (
            "gemsgen.capture.before_autograd.padding",
            "gemsgen.runtime.planning.projections.matmuls",
        ),  # pads alike
        ("gemsgen.capture.few_products", "gemsgen.runtime.planning.core.few_terms"),  # the most taps
        ("gemsgen.capture.fusing", "gemsgen.runtime.lang"),  # asks where kernels can run
        ("gemsgen.capture.fusing", "gemsgen.runtime.planning.plan"),
        ("gemsgen.capture.matching", "gemsgen.runtime.shapes.meta"),  # asks whether an op takes a dtype
        (
            "gemsgen.capture.partition",
            "gemsgen.runtime.planning.projections.blocks",
        ),  # asks for the size of a block
        ("gemsgen.capture.trial", "gemsgen.runtime.shapes.meta"),  # calls an op's `bind`
        ("gemsgen.live.questions", "gemsgen.runtime.shapes.meta"),  # asks whether two tensors overlap
        ("gemsgen.live.questions", "gemsgen.runtime.shapes.overlap"),
        ("gemsgen.live.reads", "gemsgen.runtime.torch_private"),  # asks whether a transform is active
    ]


def test_no_modules_form_a_circle():
    try:
        graphlib.TopologicalSorter(IMPORTS).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" -> ".join(error.args[1]))


def test_a_build_imports_neither_torch_nor_triton(tmp_path):
    code = f"""
import sys
from gemsgen.cli import main
main(["build", "specs/fused.toml", "-o", {str(tmp_path / "generated")!r}], standalone_mode=False)
print({{"torch", "triton"}} & set(sys.modules))
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout.endswith("set()\n"), run.stdout + run.stderr
