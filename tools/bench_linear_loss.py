"""Times a projection and its cross entropy, forward and backward, beside the peers. It needs a GPU.

python tools/bench_linear_loss.py [ROWS WIDTH CLASSES]
"""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from gemsgen import ops

Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
SIZES, STEPS = (8192, 2048, 128256), 15


def in_eager(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


def losses() -> dict[str, Loss]:
    found: dict[str, Loss] = {"eager": in_eager, "torch.compile": torch.compile(in_eager)}
    if importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
        found["Liger-Kernel"] = liger.liger_fused_linear_cross_entropy
    return found | {"gemsgen": ops.linear_cross_entropy}


def main(rows: int, width: int, classes: int) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        hidden = torch.randn(rows, width).bfloat16().requires_grad_()
        weight = (torch.randn(classes, width) * 0.02).bfloat16().requires_grad_()
        target = torch.randint(classes, (rows,))

    def step(loss: Loss, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        value = loss(leaves[0], leaves[1], target)
        return value.detach(), *torch.autograd.grad(value, leaves)

    exact = step(in_eager, hidden.float(), weight.float())
    print(f"{rows} x {width} by {classes} classes, in bfloat16, on an {torch.cuda.get_device_name()}")
    print(f"{'':<14}{'ms':>7}{'extra GiB':>11}   errors against float32: loss, input's and weight's gradient")
    for name, loss in losses().items():
        pairs = zip(step(loss, hidden, weight), exact, strict=True)
        errors = "  ".join(f"{((a.float() - b).norm() / b.norm()).item():.1e}" for a, b in pairs)
        del pairs
        torch.cuda.reset_peak_memory_stats()
        before, times = torch.cuda.memory_allocated(), []
        for _ in range(STEPS):
            start = time.perf_counter()
            step(loss, hidden, weight)[0].item()  # which waits for the backward pass too
            times.append(time.perf_counter() - start)
        extra = (torch.cuda.max_memory_allocated() - before) / 2**30
        print(f"{name:<14}{1e3 * statistics.median(times):>7.1f}{extra:>11.2f}   {errors}", flush=True)


if __name__ == "__main__":
    main(*(map(int, sys.argv[1:]) if sys.argv[1:] else SIZES))
