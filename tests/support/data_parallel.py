"""Trains a compiled model on two ranks under DDP and under FSDP2, beside the same model in eager.

python -m support.data_parallel
"""

import copy
import gc
import tempfile
import warnings
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gemsgen
from gemsgen.capture import fusing


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(8), nn.Linear(8, 16), nn.Linear(8, 8)

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        h, places = (F.silu(gate) * up)[:, None], torch.arange(x.shape[1])
        return x + self.down(F.scaled_dot_product_attention(h, h, h, places <= places[:, None])[:, 0])


def with_ddp(model):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 500  # buckets so small that Dynamo splits the graph
    return DistributedDataParallel(model, bucket_cap_mb=0.0005)


def with_fsdp(model):
    for block in model:
        fully_shard(block)
    return fully_shard(model)


def gradients(model, run):
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        run(torch.randn(2, 4, 8)).square().mean().backward()
    return [getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()]


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    warnings.simplefilter("error", gemsgen.SpecWarning)
    for wrap in (with_ddp, with_fsdp):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = nn.Sequential(Block(), Block(), Block())
        eager, ours = wrap(copy.deepcopy(model)), wrap(model)
        with patch.object(fusing, "rewrite", wraps=fusing.rewrite) as spy:
            got = gradients(ours, torch.compile(ours, backend=gemsgen.backend))
        torch.testing.assert_close(got, gradients(eager, eager))
        regions = [len(call.args[1]) for call in spy.call_args_list if call.args[1]]
        print(f"{wrap.__name__} has {sum(regions)} regions in {len(regions)} graphs\n", end="", flush=True)
    gc.collect()  # a model that is left holds the group, whose threads can abort the process as it exits
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(main, (folder,), 2)
