"""Run by test_distributed.py, as `python -m support.ranks PACKAGE RANKS SHARE`: ops on DTensors."""

import sys
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from conftest import ROOT, Package
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

from .ahead_of_time import launches_of
from .subjects import Subject, has_float8, weights

ROWS, COLUMNS, COPY = Shard(0), Shard(1), Replicate()


@contextmanager
def without_talking():
    with CommDebugMode() as communication:
        yield
    assert communication.get_total_counts() == 0


def norm(x, w):
    return F.layer_norm(x, w.shape, w)


def layer(x, w):
    return F.silu(x) * w


class Rank:
    def __init__(self, folder, mesh):
        self.ops, self.built_in, self.mesh = Package(folder).ops, Package(ROOT / "generated"), mesh
        torch.manual_seed(0)
        self.x, self.w = torch.randn(5, 6, requires_grad=True), torch.randn(6, requires_grad=True)

    def spread(self, tensor, *placements):
        whole = distribute_tensor(tensor.detach(), self.mesh, placements, src_data_rank=None)
        return whole.requires_grad_(tensor.requires_grad)

    def check(self, op, eager, placements, result_at, tensors=None):
        """Compares with one process. Returns how often the ranks talked, and where the gradients are."""
        tensors = tensors or (self.x, self.w)
        args = [
            self.spread(t, *(p if isinstance(p, tuple) else [p]))
            for t, p in zip(tensors, placements, strict=True)
        ]
        result_at = result_at if isinstance(result_at, tuple) else (result_at,)
        trained, expected = (
            [index for index, each in enumerate(tensors) if each.requires_grad],
            eager(*tensors),
        )
        seed = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1))
        shared_seed = self.spread(seed, *(COPY if each.is_partial() else each for each in result_at))

        def both_ways():
            y = op(*args)
            return y, *torch.autograd.grad(y, [args[index] for index in trained], shared_seed)

        y, *grads = found = both_ways()
        assert y.placements == result_at
        wanted = expected, *torch.autograd.grad(expected, [tensors[index] for index in trained], seed)
        assert_close([each.full_tensor() for each in found], wanted, rtol=1e-4, atol=1e-4)
        with CommDebugMode() as communication, torch.compiler.set_stance("force_eager"):
            both_ways()
        return communication.get_total_counts(), [each.placements[0] for each in grads]

    def pointwise(self):
        ops, x, w = self.ops, self.x, self.w
        assert self.check(ops.layer, layer, (ROWS, COPY), ROWS) == (0, [ROWS, Partial()])
        assert self.check(ops.layer, layer, (COLUMNS, ROWS), COLUMNS) == (0, [COLUMNS, ROWS])
        assert self.check(ops.layer, layer, (ROWS, COPY), ROWS, (x[:1].detach().requires_grad_(), w))[0] == 0
        self.check(ops.layer, layer, (ROWS, ROWS), ROWS)
        self.check(lambda *a: torch.add(*ops.pair(*a)), lambda x, w: w.exp() + x * w, (ROWS, COPY), ROWS)
        direct = ops.layer.library_op, ops.layer.library_arguments
        assert self.check(lambda *a: direct[0](*direct[1](a)), layer, (ROWS, COPY), ROWS) == (
            0,
            [ROWS, Partial()],
        )

        partial = DTensor.from_local(x.detach() * (0.25 + 0.5 * dist.get_rank()), self.mesh, [Partial()])
        assert_close(ops.layer(partial, self.spread(w, COPY)).full_tensor(), layer(x, w))
        with pytest.raises(RuntimeError, match="'x' is a DTensor, and 'w' is not"):
            ops.layer(self.spread(x, ROWS), w)

        strided = (_StridedShard(0, split_factor=2),)
        shard = torch.randn(4, 6) + dist.get_rank()
        whole = DTensor.from_local(shard, self.mesh, strided, shape=torch.Size((8, 6)), stride=(6, 1))
        with without_talking(), torch.no_grad():
            found = ops.layer(whole, whole), ops.norm(whole, self.spread(w, COPY))
        assert [each.placements for each in found] == [strided] * 2
        assert_close([each.to_local() for each in found], [layer(shard, shard), norm(shard, w)])

    def reductions(self):
        ops, x, w = self.ops, self.x, self.w
        assert self.check(ops.energy, lambda x, w: (w * x * x).sum(), (ROWS, COPY), Partial())[0] == 0
        assert_close(ops.diagonal_energy(self.spread(x, ROWS)).full_tensor(), (x.diagonal() ** 2).sum())
        wide, square = (torch.randn(shape, requires_grad=True) for shape in ((3, 300), (6, 6)))
        for tensors in ((x, w), (square, w), (wide, wide[0].detach())):  # the last saves statistics
            assert self.check(ops.norm, norm, (ROWS, COPY), ROWS, tensors)[0] == 0
        labelled = wide, torch.tensor([7, 0, 299])
        losses = torch.nn.CrossEntropyLoss(reduction="none")
        assert self.check(ops.losses, losses, (ROWS, ROWS), ROWS, labelled)[0] == 0
        for op, eager in ((ops.norm, norm), (ops.centered, lambda x, w: (x - x.mean()) * w)):
            for tensor in (x, square):  # a reduced dimension is cut
                self.check(op, eager, (COLUMNS, ROWS), COPY, (tensor, w))
        self.check(ops.shifted, lambda x: x.softmax(-1).T + x[1:2], (ROWS,), COPY, (square,))

    def indices(self):
        ops, x, i = self.ops, self.x, torch.tensor([4, 0, 0, 3, 1])
        assert self.check(ops.looked_up, F.embedding, (ROWS, COPY), ROWS, (i, x)) == (0, [Partial()])
        formulas = (
            (ops.looked_up, F.embedding, (i, x)),
            (ops.routed, lambda x, i: x.index_add(0, i, x.softmax(-1).topk(6).values), (x, i)),
            (ops.scanned, lambda x: x.cumsum(0) + F.pad(x, (0, 0, 1, -1)), (x,)),
        )
        for (op, eager, tensors), dim in product(formulas, (0, -1)):
            spread = [self.spread(each, Shard(dim % each.ndim)) for each in tensors]
            got, expected = op(*spread).full_tensor(), eager(*tensors)
            assert_close(got, expected)
            (grad,) = torch.autograd.grad(got.sin().sum(), [each for each in spread if each.requires_grad])
            assert_close(grad.full_tensor(), torch.autograd.grad(expected.sin().sum(), x)[0])

    def random_numbers(self):
        ops, ones = self.ops, torch.ones(8, 256, requires_grad=True)
        for seed in (5, dist.get_rank()):
            for placement in (ROWS, COLUMNS, COPY):
                torch.manual_seed(seed)
                y = ops.noisy(x := self.spread(ones, placement))
                assert y.placements == (placement,)
                # The gradient arrives in another placement, and still gets the same mask.
                assert_close(
                    torch.autograd.grad(y, x, self.spread(ones, COLUMNS))[0].full_tensor(), y.full_tensor()
                )
                dist.all_gather(shards := [torch.empty_like(y.to_local()) for _ in range(2)], y.to_local())
                agreement = (shards[0] == shards[1]).float().mean()
                assert agreement == 1 if placement == COPY else 0.4 < agreement < 0.6
            shared = ops.jittered(self.spread(ones, ROWS), self.spread(ones[0], COPY))
            assert shared.placements == (ROWS,) and len(shared.full_tensor().unique(dim=0)) == 1
            assert ops.drop_path(self.spread(ones, COLUMNS)).full_tensor().std(1).max() == 0
        with without_talking():
            ops.noisy(self.spread(ones, ROWS))

    def lists(self):
        ops = self.built_in.ops
        wanted = [torch.randn(shape) for shape in ((6, 8), (1, 8), (3,), (1,), (4, 2))]
        params, grads = ([self.spread(f(each), ROWS) for each in wanted] for f in (torch.clone, torch.cos))
        means, squares = ([torch.zeros_like(each) for each in params] for _ in range(2))
        assert len(launches_of(ops, lambda: ops.adamw_foreach(params, grads, means, squares, 1))) == 1
        version = params[0]._version
        with without_talking():
            assert ops.adamw_foreach(params, grads, means, squares, 1, torch.tensor(0.05))[1] is params[1]
        assert params[0]._version > version
        for each in wanted:
            each.grad = each.cos()
        torch.optim.AdamW(wanted, lr=0.05).step()
        assert_close([each.full_tensor() for each in params], wanted)
        mixed = [*grads[:-1], grads[-1].redistribute(placements=[COPY])]
        found = [each.full_tensor() for each in self.ops.layer_foreach(params, mixed)]
        assert_close(found, [layer(each, each.grad) for each in wanted])

    def compiled(self):
        for op, eager in ((self.ops.layer, layer), (self.ops.norm, norm)):
            model = torch.compile(lambda x, w, op=op: op(x, w), fullgraph=True, backend="aot_eager")
            self.check(model, eager, (ROWS, COPY), ROWS)
        y = torch.compile(lambda x: self.ops.noisy(x), fullgraph=True, backend="aot_eager")(
            x := self.spread(torch.ones(8, 256, requires_grad=True), ROWS)
        )
        assert not torch.equal(*y.full_tensor().chunk(2))
        assert_close(torch.autograd.grad(y, x, x)[0].to_local(), y.to_local())

        counter, soft_cap, x = (
            CompileCounterWithBackend("aot_eager"),
            self.built_in.ops.soft_cap,
            self.x.detach(),
        )
        capped = torch.compile(lambda x, cap: soft_cap(x, cap), fullgraph=True, backend=counter)
        for cap in (0.5, 0.7, 0.9, 1.1, 1.3):
            assert_close(capped(self.spread(x, ROWS), cap).full_tensor(), cap * (x / cap).tanh())
        assert counter.frame_count <= 3

    def every_op(self, share):
        entries = self.built_in.entries
        for name in [name for name, op in entries.items() if not (op.random or op.answers)][::share]:
            torch.manual_seed(0)
            subject = Subject(self.built_in, name)
            try:
                expected = subject.derivatives(subject.ours, 1)
            except NotImplementedError:
                continue
            for dim in (0, -1):
                leaves = [
                    self.spread(t, Shard(dim % t.ndim) if t.ndim else COPY).requires_grad_(
                        t.is_floating_point()
                    )
                    for t in subject.tensors
                ]
                results = [each.float().full_tensor() for each in subject.ours(*leaves)]
                got = [[each.detach() for each in results], *self.gradients(subject, results, leaves)]
                message = f"{name}, cut along {dim}: {{}}".format
                assert_close(got, expected[: len(got)], rtol=1e-4, atol=1e-4, equal_nan=True, msg=message)

    def gradients(self, subject, results, leaves):
        live = [each for each in results if each.requires_grad]
        if live and not has_float8(subject):
            varied = [leaf for leaf in leaves if leaf.requires_grad]
            found = torch.autograd.grad(live, varied, list(map(weights, live)), allow_unused=True)
            yield [
                torch.zeros(v.shape) if g is None else g.full_tensor()
                for v, g in zip(varied, found, strict=True)
            ]

    def two_dimensions(self):
        both = (ROWS, COLUMNS), (COPY, ROWS)
        assert self.check(self.ops.layer, layer, both, (ROWS, COLUMNS))[0] == 0
        assert (
            self.check(self.ops.energy, lambda x, w: (w * x * x).sum(), both, (Partial(), Partial()))[0] == 0
        )
        assert self.check(self.ops.norm, norm, ((ROWS, ROWS), (COPY, COPY)), (ROWS, ROWS))[0] == 0
        self.check(self.ops.norm, norm, both, (ROWS, COPY))
        torch.manual_seed(dist.get_rank())
        y = self.ops.noisy(self.spread(torch.ones(2, 256), COPY, ROWS)).to_local()
        dist.all_gather(shards := [torch.empty_like(y) for _ in range(4)], y)
        assert [torch.equal(shards[0], each) for each in shards] == [True, False, True, False]


def main(rank, folder, ranks, share):
    dist.init_process_group("gloo", f"file://{folder.parent}/store", rank=rank, world_size=ranks)
    this = Rank(folder, init_device_mesh("cpu", (2,) if ranks == 2 else (2, 2)))
    if ranks == 2:
        this.pointwise(), this.reductions(), this.indices(), this.random_numbers()
        torch.manual_seed(0)
        this.lists(), this.compiled(), this.every_op(share)
    else:
        this.two_dimensions()
    dist.destroy_process_group()
    print("rank is done", flush=True)


if __name__ == "__main__":
    ranks = int(sys.argv[2])
    torch.multiprocessing.spawn(main, (Path(sys.argv[1]), ranks, int(sys.argv[3])), nprocs=ranks)
