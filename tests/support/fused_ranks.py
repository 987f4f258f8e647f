"""Trains a fused language model on two ranks under DDP and under FSDP2, beside the same model in eager.

python -m support.fused_ranks
"""

import gc
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gemsgen

from .language_models import notes, padded, pair, tiny


def with_ddp(model):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 2000  # buckets so small that Dynamo splits the graph
    return DistributedDataParallel(model, bucket_cap_mb=0.002, find_unused_parameters=True)


def with_fsdp(model):
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def gradients(model):
    torch.manual_seed(dist.get_rank())
    for lengths in ((7, 3), (4, 9, 2 + dist.get_rank())):
        (output := model(**padded(lengths))).loss.backward()
    return [getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()], output


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    warnings.simplefilter("error", gemsgen.SpecWarning)
    for wrap in (with_ddp, with_fsdp):
        (got, output), (wanted, _) = (gradients(wrap(each)) for each in pair(tiny()))
        torch.testing.assert_close(got, wanted, rtol=2e-4, atol=2e-5)
        assert "flat row" in notes() and " because " not in notes() and "were read" not in notes(), notes()
        print(f"{wrap.__name__} follows eager\n", end="", flush=True)
    with pytest.raises(gemsgen.GemsgenError, match="logits=True"):
        output.logits.sum()
    del output, _
    gc.collect()  # a model that is left holds the group, whose threads can abort the process as it exits
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(main, (folder,), 2)
