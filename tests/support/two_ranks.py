"""Run by test_pytorch.py: the ops of the package in the given folder, on DTensors over two processes."""

import importlib
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close


def main(rank, folder):
    os.environ.update(GEMSGEN_BACKEND="interpreter", GLOO_SOCKET_IFNAME="lo")
    sys.path.insert(0, folder)
    ops = importlib.import_module("generated.ops")
    ops.layer(torch.ones(1), torch.ones(1))  # before DTensor is imported; `energy` is first used after

    from torch.distributed.tensor import (
        DTensor,
        Partial,
        Replicate,
        Shard,
        distribute_tensor,
        init_device_mesh,
    )
    from torch.distributed.tensor.debug import CommDebugMode

    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    x, w, grad = torch.randn(5, 6, requires_grad=True), torch.randn(6, requires_grad=True), torch.randn(5, 6)
    expected = F.silu(x) * w
    wanted = torch.autograd.grad(expected, (x, w), grad)

    def spread(tensor, placement):
        return distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_(tensor.requires_grad)

    compiled = torch.compile(ops.layer, fullgraph=True, backend="aot_eager")
    for layer in (ops.layer, compiled):
        for dim, w_at, w_grad_at in ((0, Replicate(), Partial()), (1, Shard(0), Shard(0))):
            args, seed = (spread(x, Shard(dim)), spread(w, w_at)), spread(grad, Shard(dim))
            layer(*args)
            with CommDebugMode() as communication:
                y = ops.layer(*args)
                grads = torch.autograd.grad(y, args, seed)
            assert communication.get_total_counts() == 0
            assert [each.placements for each in (y, *grads)] == [(Shard(dim),), (Shard(dim),), (w_grad_at,)]
            y = layer(*args)
            assert_close(
                [each.full_tensor() for each in (y, *torch.autograd.grad(y, args, seed))], [expected, *wanted]
            )

    partial = DTensor.from_local(x.detach() * (0.25 + 0.5 * rank), mesh, [Partial()])
    assert_close(ops.layer(partial, spread(w, Replicate())).full_tensor(), expected)

    args = spread(x, Shard(0)), spread(w, Replicate())
    total = ops.energy(*args)
    assert total.placements == (Partial(),)
    assert_close(total.full_tensor(), (w * x * x).sum())
    assert_close(torch.autograd.grad(total.full_tensor(), args)[1].full_tensor(), (x * x).sum(0))
    assert_close(ops.diagonal_energy(args[0]).full_tensor(), (x.diagonal() ** 2).sum())
    dist.destroy_process_group()
    print("rank is done", flush=True)


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
