"""Prints the CPU time and peak memory of `gemsgen build`, each in a new process, as its input grows.

python tools/build_scaling.py [a word of the cases to run]
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path


def op(formula: str, name: str = "f", signature: str = "x: Tensor, y: Tensor, on: bool") -> str:
    return f'[{name}]\nsignature = "{signature}"\nformula = """{formula}"""\n'


def many_ops(count: int) -> str:
    return "".join(op(f"F.gelu(x + {i}) * y.sigmoid()", f"f{i}") for i in range(count))


def chain(step: str) -> Callable[[int], str]:
    return lambda count: op("\n".join(f"x = {step}" for _ in range(count)))


def doubling(first: str) -> Callable[[int], str]:
    def text(count: int) -> str:
        rest = (op(f"f{i}(f{i}(x))", f"f{i + 1}", "x: Tensor") for i in range(count))
        return op(first, "f0", "x: Tensor") + "".join(rest)

    return text


CASES: dict[str, tuple[Callable[[int], str], tuple[int, ...]]] = {
    "ops": (many_ops, (1, 200, 2000)),
    "terms of a sum": (lambda count: op(" + ".join(f"{i} * x" for i in range(count))), (100, 300, 900)),
    "lines of arithmetic": (chain("y * x.sin() + 1"), (100, 200, 400)),
    "lines with a call": (chain("relu(x) - y"), (100, 200, 400)),
    "lines with a conditional": (chain("x.sin() if on else x + y"), (100, 200, 400)),
    "lines with a view": (chain("x[1:] + y"), (900,)),
    "doubling ops": (doubling("sin(x)"), (40,)),
    "doubling ops with a view": (doubling("x[1:]"), (40,)),
    "9 ** 9 ** 9": (lambda _: op("x + 9 ** 9 ** 9"), (1,)),
}


def measure(text: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "ops.toml")
        spec.write_text(text, encoding="utf-8")
        command = [sys.executable, "-m", "gemsgen", "build", str(spec), "-o", f"{folder}/generated"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as build:
            assert build.stderr is not None
            refusal = build.stderr.read().partition("\n")[0].rpartition("ops.toml")[2]
            usage = os.wait4(build.pid, 0)[2]
    return f"{usage.ru_utime + usage.ru_stime:6.2f} s {usage.ru_maxrss / 1024:5.0f} MiB  {refusal}"


if __name__ == "__main__":
    for name, (text, sizes) in CASES.items():
        for size in sizes if " ".join(sys.argv[1:]) in name else ():
            print(f"{size:>5} {name:<26}{measure(text(size))}", flush=True)
