"""Compiles the kernels of a call for a GPU that need not be there."""

import importlib
import os
import re
import subprocess
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget


def launches_of(ops, call):
    """The launches that `call()` plans for CPU tensors. Nothing is run."""
    interpreter = importlib.import_module(f"{ops.__package__}._runtime.launch.interpreter")
    found = []
    with (
        patch.dict(os.environ, GEMSGEN_BACKEND="interpreter"),
        patch.object(interpreter, "interpret", found.append),
    ):
        call()
    return found


def compiled(ops, call, arch=90):
    compiler = importlib.import_module(f"{ops.__package__}._runtime.launch.compilation")
    target = GPUTarget("hip", arch, 64) if isinstance(arch, str) else GPUTarget("cuda", arch, 32)
    return [compiler.compile_launch(launch, target) for launch in launches_of(ops, call)]


def access_widths(kernel, kind):
    """The bytes that each of the kernel's global loads ("ld") or stores ("st") moves."""
    found = re.findall(rf"\b{kind}\.global[\w.:]*?(?:\.v(\d))?\.[bfu](\d+)\b", kernel.asm["ptx"])
    ahead = (
        re.findall(r"cp\.async\.c[ag]\.shared\.global .*?\], (0x\w+)", kernel.asm["ptx"])
        if kind == "ld"
        else []
    )
    return [int(count or 1) * int(bits) // 8 for count, bits in found] + [int(size, 16) for size in ahead]


def stack_bytes(kernel, tmp_path):
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compile_what_is_interpreted(package):
    """The interpreter takes some code that the compiler does not."""
    interpreter = importlib.import_module(f"{package}._runtime.launch.interpreter")
    compiler = importlib.import_module(f"{package}._runtime.launch.compilation")
    interpret = interpreter.InterpretedLauncher

    def both(launch):
        compiler.compile_launch(launch, GPUTarget("cuda", 90, 32))
        return interpret(launch)

    return patch.object(interpreter, "InterpretedLauncher", both)
