"""Writes the files of one release into a folder that already holds its `specs.toml` and `names.toml`.

Run it from a checkout of that release, with the oldest supported torch, so that every later one can load
the programs: `PYTHONPATH=. python path/to/write.py FOLDER`.
"""

import ast
import importlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import gemsgen
import gemsgen.cli


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def export(function, path):
    program = torch.export.export(Function(function), (torch.randn(4, 16), torch.randn(8)))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of the machine that ran this
    torch.export.save(program, path)


def write_programs(ops, folder):
    def forward(x, angle):
        turned = ops.turn(ops.scaled_swish(x, 0.5, 2.0), angle)
        return ops.squared_error(turned, ops.square(x))

    def force(x, angle):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(ops.turn(ops.scaled_swish(x), angle), x, x.detach().cos())[0]

    cube = gemsgen.op("x ** 3 * k", signature="x: Tensor, k: float = 2.0", name="cube")
    export(forward, folder / "forward.pt2")
    export(force, folder / "backward.pt2")
    export(lambda x, angle: cube(x), folder / "live.pt2")


def write_models(folder):
    """A saved model that holds each kind of op that pickle stores as a spec."""

    def gated(x, gate=2.0):
        return x * torch.sigmoid(gate * x)

    model = torch.nn.Module()
    model.cube = gemsgen.op("x ** 3 * k", signature="x: Tensor, k: float = 2.0", name="cube")
    model.gated = gemsgen.op(gated)
    model.mixed = gemsgen.load(folder / "names.toml").mixed
    torch.save(model, folder / "model.pt")
    x = torch.linspace(-1, 2, 6)
    results = {name: getattr(model, name)(x).tolist() for name in ("cube", "gated", "mixed")}
    (folder / "results.json").write_text(json.dumps({"x": x.tolist(), **results}) + "\n")


def interface():
    """What a program can be written against: gemsgen's names, its commands and the built-in ops."""
    stubs = Path(gemsgen.__file__).parent.parent / "generated" / "ops.pyi"
    commands = gemsgen.cli.main.commands.items()
    return {
        "names": gemsgen.__all__,
        "flags": [f"{name} {flag}" for name, each in commands for p in each.params for flag in p.opts],
        "functions": [
            ast.unparse(each) for each in ast.parse(stubs.read_text()).body if hasattr(each, "args")
        ],
    }


def main(folder):
    with tempfile.TemporaryDirectory() as root:
        build = ["-m", "gemsgen", "build", folder / "specs.toml", "-o", Path(root, "generated")]
        subprocess.run([sys.executable, *build], check=True)
        shutil.make_archive(folder / "generated", "zip", root, "generated")
        sys.path.insert(0, root)
        write_programs(importlib.import_module("generated.ops"), folder)
    write_models(folder)
    (folder / "interface.json").write_text(json.dumps(interface(), indent=0) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
