"""Decides which of a graph's regions become ops, as the options ask, and puts those ops in."""

from __future__ import annotations

from collections.abc import Container, Sequence

from torch.fx import Graph, Node

from ..errors import GemsgenError, warn
from ..runtime.lang import HAVE_TRITON
from ..runtime.planning.plan import backend
from . import effects, examples, naming, record, region_ops, trial
from .options import Options
from .partition import Fusion, Partition
from .rewriting import Replacement, rewrite
from .steps import Steps


class Fuser:
    def __init__(self, options: Options) -> None:
        self._options, package = options, options.package
        folder = package if package is None or options.is_scan else region_ops.folder_of(package)
        self._patterns = None if folder is None else region_ops.patterns_in(folder)
        self._builds = package is None or options.is_scan  # a scan does not run the user's package
        self._lack: str | None = None  # the message about the forward pass's regions that the package lacks
        # The types of device on which an op runs kernels. Anywhere else an op is slower than the steps.
        own = () if not HAVE_TRITON else ("cpu",) if backend() == "interpreter" else ("cuda",)
        self.devices = (*effects.DEVICE_TYPES, "meta") if options.is_scan else own

    def fuse(self, graphs: Sequence[Steps], outermost: Steps | None) -> None:
        """Fuses the steps that the model's source has. The ops of all the graphs are one package.

        The `outermost` of them is given if `after_autograd` follows, which can choose what to save.
        """
        with record.lock:
            partitions = [Partition(steps, self._patterns, self._options.is_head) for steps in graphs]
            self._lack = self._lack_in(partitions)
            if self._lack and not self._options.is_scan:
                warn(self._lack)
            for each in partitions:
                self._exclude(each)
                record.findings.add(each)
            self._replace(partitions, outermost)

    def fuse_gradients(self, graph: Graph, gradients: Container[Node]) -> None:
        """Fuses the sums, casts and copies among those nodes of a backward pass."""
        steps = Steps(graph, {}, self.devices)
        steps.computing = [node for node in steps.computing if node in gradients]
        with record.lock:
            partition = Partition(steps, self._patterns)
            if not self._lack:  # or else these include the gradients of steps that an op should have
                self._lack_in([partition])
            self._exclude(partition)
            record.findings.add_regions(partition)
            self._replace([partition], None)

    def _lack_in(self, partitions: Sequence[Partition]) -> str | None:
        """Says which regions the package lacks, unless they are excluded. Raises under `strict`."""
        lacking = set()
        for partition in partitions:
            for whole in partition.wholes:
                found = record.findings.named(whole)
                if any(each is whole for each in partition.lacking) and not self._excluded_name(whole):
                    found.is_lacking = True
                    lacking.add(f"{found.name} at {found.place}" if found.place.file else found.name)
        listed = "\n    ".join(["`gemsgen scan -o` adds their specs to a file", *sorted(lacking)])
        if lacking and self._options.strict:
            raise GemsgenError(f"the package has no op for these regions, and 'strict' is set; {listed}")
        return f"the package has no op for these regions, which stay in eager; {listed}" if lacking else None

    def _exclude(self, partition: Partition) -> None:
        met = record.findings.excluded
        met |= {name: met.get(name, False) for name in self._options.exclude}
        wholes = {node: whole for whole in partition.wholes for node in whole.region.computing}
        for fusion in partition.fusions:
            if name := self._excluded_name(fusion) or self._excluded_name(wholes[fusion.region.computing[0]]):
                partition.leave_out(fusion, f"its region {name} is excluded")
            elif self._options.check and fusion.region.draws:
                name = record.findings.named(fusion).name
                record.note(f"{name} was not checked, because it draws other random numbers than eager.")

    def _excluded_name(self, fusion: Fusion) -> str | None:
        own = record.findings.named(fusion).name, naming.of_region(fusion.region)
        names = [
            name for name in self._options.exclude if name in (*own, fusion.part and fusion.part.op.name)
        ]
        record.findings.excluded |= dict.fromkeys(names, True)
        return next(iter(names), None)

    def _replace(self, partitions: Sequence[Partition], outermost: Steps | None) -> None:
        # Only the outermost graph gets tails, since checkpointing computes all of an inner one again.
        tails = {f.region: p.tails(f.region) for p in partitions if p.steps is outermost for f in p.fusions}
        wanted = [fusion for each in partitions for fusion in each.fusions]
        wanted += [tail for own in tails.values() for tail in own]
        for fusion in wanted:
            record.findings.named(fusion)
        ops = region_ops.built(wanted, record.findings) if self._builds else {}

        def replacement(fusion: Fusion) -> Replacement:
            if fusion.part and not self._builds:
                function = region_ops.of_package(self._options.package, fusion.part.op)
                return Replacement(fusion.region, function, fusion.part.arguments)
            op = ops[fusion.spelling.key]
            return Replacement(fusion.region, op.function, trial.arranged(fusion.spelling, op.order))

        def with_choices(fusion: Fusion) -> Replacement:
            region = fusion.region
            own = [replacement(each) for each in tails.get(region, ()) if each.part or self._patterns is None]
            is_forward_only = region.has_free_gradient and any(map(examples.needs_gradient, region.outputs))
            return replacement(fusion)._replace(tails=own, is_forward_only=is_forward_only)

        for each in partitions:
            replacements = map(with_choices if outermost else replacement, each.fusions)
            rewrite(each.steps, list(replacements), self._options)
