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

    def check_rows(op, eager, placements, result_at, tensors=(x, w)):
        """Compares with one process, and returns how often the ranks had to talk."""
        args, expected = list(map(spread, tensors, placements)), eager(*tensors)
        trained = [index for index, each in enumerate(tensors) if each.requires_grad]
        seed = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1))
        shared_seed = spread(seed, result_at)
        with CommDebugMode() as communication:
            y = op(*args)
            grads = torch.autograd.grad(y, [args[index] for index in trained], shared_seed)
        assert y.placements == (result_at,)
        wanted = torch.autograd.grad(expected, [tensors[index] for index in trained], seed)
        assert_close([each.full_tensor() for each in (y, *grads)], [expected, *wanted], rtol=1e-4, atol=1e-4)
        return communication.get_total_counts()

    def norm(x, w):
        return F.layer_norm(x, w.shape, w)

    def losses(logits, target):
        return F.cross_entropy(logits, target, reduction="none")

    wide, square = (torch.randn(shape, requires_grad=True) for shape in ((3, 300), (6, 6)))
    by_rows = (Shard(0), Replicate())
    assert check_rows(ops.norm, norm, by_rows, Shard(0)) == 0
    assert check_rows(ops.norm, norm, by_rows, Shard(0), (square, w)) == 0
    assert check_rows(ops.norm, norm, by_rows, Shard(0), (wide, wide[0].detach())) == 0  # saves statistics
    assert (
        check_rows(ops.losses, losses, (Shard(0), Shard(0)), Shard(0), (wide, torch.tensor([7, 0, 299]))) == 0
    )
    for op, eager in ((ops.norm, norm), (ops.centered, lambda x, w: (x - x.mean()) * w)):
        for tensor in (x, square):  # a reduced dimension is cut
            assert_close(op(spread(tensor, Shard(1)), spread(w, Shard(0))).full_tensor(), eager(tensor, w))
    assert_close(ops.shifted(spread(square, Shard(0))).full_tensor(), square.softmax(-1).T + square[1:2])
    dist.destroy_process_group()
    print("rank is done", flush=True)


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
