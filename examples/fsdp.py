"""Trains a small model with generated ops and the generated AdamW under FSDP2, on two ranks and on one.

    python examples/fsdp.py

The ranks are CPU processes, and the kernels run in Triton's interpreter.
"""

import gc
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

os.environ["GEMSGEN_BACKEND"] = "interpreter"
sys.path.insert(0, str(Path(__file__).parent.parent))

from generated import ops  # noqa: E402
from generated.optim import AdamW  # noqa: E402

RANKS, STEPS, WIDTH, CLASSES = 2, 5, 16, 11


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.Parameter(torch.ones(WIDTH))
        self.gate = nn.Parameter(torch.ones(1, WIDTH))  # has one row, so the second rank's shard is empty
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = ops.swiglu_packed(self.up(ops.rms_norm(x, (WIDTH,), self.norm)))
        return ops.addcmul(x, self.down(hidden), self.gate)


def train(rank: int | None) -> tuple[list[float], list[torch.Tensor]]:
    """Returns the losses and the trained parameters. Without a rank, one process takes the whole batch."""
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(), nn.Linear(WIDTH, CLASSES))
    x, labels = torch.randn(8, WIDTH), torch.randint(CLASSES, (8,))
    if rank is not None:
        mesh = init_device_mesh("cpu", (RANKS,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        x, labels = x.chunk(RANKS)[rank], labels.chunk(RANKS)[rank]
    optimizer, losses = AdamW(model.parameters(), lr=0.02), torch.zeros(STEPS)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = ops.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses[step] = loss.detach()
    if rank is None:
        return losses.tolist(), [each.detach() for each in model.parameters()]
    dist.all_reduce(losses)
    return (losses / RANKS).tolist(), [each.detach().full_tensor() for each in model.parameters()]


def main(rank: int, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    losses, parameters = train(rank)
    gc.collect()  # a model that is left holds the group, whose threads can abort the process as it exits
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        alone, expected = train(None)
        print("two ranks  ", *(f"{loss:.4f}" for loss in losses))
        print("one process", *(f"{loss:.4f}" for loss in alone))
        gap = max((a - b).abs().max().item() for a, b in zip(parameters, expected, strict=True))
        print(f"largest difference in a parameter: {gap:.1e}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (f"{folder}/store",), nprocs=RANKS)
