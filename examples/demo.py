"""Calls a few generated ops: on the GPU if there is one, and through the interpreter if not."""

import os
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from generated import ops  # noqa: E402

device = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["GEMSGEN_BACKEND"] = "triton" if device == "cuda" else "interpreter"
x = torch.tensor([[-4.0, -1.0], [0.5, 3.0]], device=device)

print(f"Running Triton kernels with the {os.environ['GEMSGEN_BACKEND']} backend on x = {x.tolist()}")
print("  ops.hardswish(x) =", ops.hardswish(x).tolist())
print("  ops.pow(x, 3)    =", ops.pow(x, 3).tolist())
print("  ops.add(x, x.T)  =", ops.add(x, x.T).tolist())
print("  ops.trace(x)     =", ops.trace(x).item())
