"""Trains a small transformer twice from the same start: in eager PyTorch, and with generated ops.

    python examples/transformer.py

On a GPU it reports the losses, the step time and the peak memory of both. Without one it runs a
tiny model through Triton's interpreter, and reports the losses alone.
"""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HERE = Path(__file__).parent

# The model's pointwise chains. transformer.toml has the same three lines as specs.
EAGER = SimpleNamespace(
    dynamic_tanh=lambda x, alpha, weight, bias: (weight * torch.tanh(alpha * x) + bias).to(torch.bfloat16),
    swiglu=lambda gate, up: F.silu(gate) * up,
    scaled_residual=lambda x, branch, scale: x + scale * branch,
)
Ops = ModuleType | SimpleNamespace


@dataclass(frozen=True)
class Config:
    width: int
    layers: int
    batch: int
    length: int
    steps: int
    vocabulary: int = 64


class Norm(nn.Module):
    """Dynamic tanh, in place of layer normalisation."""

    def __init__(self, ops: Ops, width: int) -> None:
        super().__init__()
        self.apply_op = ops.dynamic_tanh
        self.alpha = nn.Parameter(torch.full((1,), 0.5))
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_op(x, self.alpha, self.weight, self.bias)


class Block(nn.Module):
    def __init__(self, ops: Ops, width: int) -> None:
        super().__init__()
        self.ops, self.heads = ops, max(1, width // 64)
        self.norms = nn.ModuleList(Norm(ops, width) for _ in range(2))
        self.scales = nn.ParameterList(torch.full((width,), 0.5) for _ in range(2))
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)
        self.down = nn.Linear(3 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = self.ops.scaled_residual(x, self.mix(attended), self.scales[0])
        h = self.norms[1](x)
        return self.ops.scaled_residual(
            x, self.down(self.ops.swiglu(self.gate(h), self.up(h))), self.scales[1]
        )


def train(ops: Ops, config: Config, device: str) -> tuple[list[float], float]:
    """The loss at each step, and the median seconds of a step. The task is to continue a random walk."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(config.vocabulary, config.width),
        *(Block(ops, config.width) for _ in range(config.layers)),
        Norm(ops, config.width),
        nn.Linear(config.width, config.vocabulary),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / config.width, fused=True)
    losses, seconds = [], []
    for _ in range(config.steps):
        moves = torch.randint(1, 4, (config.batch, config.length + 1), device=device)
        tokens = moves.cumsum(1) % config.vocabulary
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    os.environ["GEMSGEN_BACKEND"] = "triton" if device == "cuda" else "interpreter"
    config = Config(1024, 8, 16, 1024, steps=60) if device == "cuda" else Config(16, 1, 4, 16, steps=20)
    with tempfile.TemporaryDirectory() as folder:
        build = ["-m", "gemsgen", "build", str(HERE / "transformer.toml"), "-o", f"{folder}/layers"]
        subprocess.run([sys.executable, *build], cwd=HERE.parent, check=True)
        sys.path.insert(0, folder)
        curves = []
        for name, ops in (("eager", EAGER), ("gemsgen", importlib.import_module("layers.ops"))):
            losses, seconds = train(ops, config, device)
            curves.append(losses)
            shown = [*losses[:: config.steps // 5], losses[-1]]
            line = f"{name:8} loss {' '.join(f'{loss:.3f}' for loss in shown)}"
            if device == "cuda":
                peak = torch.cuda.max_memory_allocated() / 2**30
                line += f"; {1e3 * seconds:.1f} ms a step; peak {peak:.2f} GiB"
                torch.cuda.reset_peak_memory_stats()
            print(line)
    print(f"largest difference in loss: {max(abs(a - b) for a, b in zip(*curves, strict=True)):.4f}")


if __name__ == "__main__":
    main()
