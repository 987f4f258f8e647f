"""Decides which of a graph's regions become ops, as the options ask, and puts those ops in."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from torch.fx import Graph, Node

from ..errors import warn
from ..runtime.lang import HAVE_TRITON
from ..runtime.planning.plan import backend
from . import examples, record, region_ops, trial
from .findings import base_name
from .options import Options
from .partition import Fusion, Partition
from .region_ops import RegionOp
from .rewriting import Replacement, rewrite
from .steps import Steps


class Fuser:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._given = None if options.package is None else region_ops.of_package(options.package)
        # The types of device on which an op runs kernels. Anywhere else an op is slower than the steps.
        self.devices = () if not HAVE_TRITON else ("cpu",) if backend() == "interpreter" else ("cuda",)

    def fuse(self, graphs: Sequence[Steps], outermost: Steps | None) -> None:
        """Fuses the steps that the model's source has. The ops of all the graphs are one package.

        The `outermost` of them is given if `after_autograd` follows, which can choose what to save.
        """
        with record.lock:
            partitions = [Partition(steps, self._given, self._options.is_head) for steps in graphs]
            if lacking := sorted({name for each in partitions for name in self._leave_out(each)}):
                listed = "\n    ".join(["see `gemsgen scan`", *lacking])
                warn(f"the package has no op for these regions, which stay in eager; {listed}")
            for each in partitions:
                record.findings.add(each)
            self._replace(partitions, outermost)

    def fuse_gradients(self, graph: Graph, gradients: Container[Node]) -> None:
        """Fuses the sums, casts and copies among those nodes of a backward pass."""
        steps = Steps(graph, {}, self.devices)
        steps.computing = [node for node in steps.computing if node in gradients]
        with record.lock:
            self._leave_out(partition := Partition(steps))
            record.findings.add_regions(partition)
            self._replace([partition], None)

    def _leave_out(self, partition: Partition) -> list[str]:
        """Drops the regions that are excluded, and those that the package lacks, which it returns."""
        lacking, met = [], record.findings.excluded
        met |= {name: met.get(name, False) for name in self._options.exclude}
        for fusion in partition.fusions:
            found, op = record.findings.named(fusion), (self._given or {}).get(fusion.spelling.key)
            names = (found.name, base_name(fusion), op and op.function.__name__)
            if excluded := [name for name in self._options.exclude if name in names]:
                partition.leave_out(fusion, f"its region {excluded[0]} is excluded")
                met |= dict.fromkeys(excluded, True)
            elif self._given is not None and op is None:
                partition.leave_out(fusion, f"the package has no op for its region {found.name}")
                lacking.append(f"{found.name} at {found.place}")
            elif self._options.check and fusion.region.draws:
                record.note(
                    f"{found.name} was not checked, because it draws other random numbers than eager."
                )
        return lacking

    def _replace(self, partitions: Sequence[Partition], outermost: Steps | None) -> None:
        # Only the outermost graph gets tails, since checkpointing computes all of an inner one again.
        tails = {f.region: p.tails(f.region) for p in partitions if p.steps is outermost for f in p.fusions}
        wanted = [fusion for each in partitions for fusion in each.fusions]
        wanted += [tail for own in tails.values() for tail in own]
        ops = region_ops.built(wanted, record.findings) if self._given is None else self._given

        def with_choices(fusion: Fusion) -> Replacement:
            region = fusion.region
            own = [_replacement(each, ops) for each in tails.get(region, ()) if each.spelling.key in ops]
            is_forward_only = region.has_free_gradient and any(map(examples.needs_gradient, region.outputs))
            return _replacement(fusion, ops)._replace(tails=own, is_forward_only=is_forward_only)

        for each in partitions:
            replacements = [with_choices(f) if outermost else _replacement(f, ops) for f in each.fusions]
            rewrite(each.steps, replacements, self._options.check)


def _replacement(fusion: Fusion, ops: Mapping[str, RegionOp]) -> Replacement:
    op = ops[fusion.spelling.key]
    return Replacement(fusion.region, op.function, trial.arranged(fusion.spelling, op.order))
