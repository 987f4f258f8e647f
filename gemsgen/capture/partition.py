"""Cuts a graph into regions. Each step joins the regions of those that feed it, if it may."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from ..errors import Mistake
from ..runtime.planning.blocks import block_bytes
from . import examples, trial
from .region import Region, view_chain
from .spelling import Spelling, spelled
from .steps import Steps

MAX_STEPS, MAX_INPUTS = 48, 16  # of a region, which keeps a kernel's values in its registers
# A region has to save this share of the bytes of its graph's steps, with those that equal it. A smaller one
# would not repay the time that its kernels take to compile, nor that of a call on the host.
LEAST_SHARE = 0.002


class Fusion(NamedTuple):
    region: Region
    spelling: Spelling


class Partition:
    def __init__(self, graph: Graph) -> None:
        self.steps = steps = Steps(graph)
        self.left_out = dict(steps.left_out)  # why no region can hold a step
        self.apart: dict[tuple[Node, Node], str] = {}  # why a step is not in the region of one that feeds it
        self._regions: dict[Node, Region] = {}
        self._grow(steps.computing, is_careful=False)
        for region in self._distinct():
            if region.saved_bytes > 0 and self._failure(region):
                self._grow(region.computing, is_careful=True)
        for node in steps.products:
            if examples.byte_count(node) > block_bytes():
                self._absorb(node)
        # The bytes of all that eager does between the matmuls, as far as a formula could do it too.
        self.total_bytes = sum(Region(steps, [node]).eager_bytes for node in steps.computing)
        self.fusions = self._worthwhile()

    def _distinct(self) -> list[Region]:
        return list({id(region): region for region in self._regions.values()}.values())

    def _grow(self, nodes: Sequence[Node], is_careful: bool) -> None:
        """Makes regions of these nodes. Only if it `is_careful` does it try the formula after each step."""
        for node in nodes:
            self._regions.pop(node, None)
        among = set(nodes)
        for node in nodes:
            region = Region(self.steps, [node])
            if is_careful and (reason := self._failure(region)):
                self.left_out[node] = reason
                continue
            self._regions[node] = region
            for producer in (view_chain(self.steps, node, each)[-1] for each in examples.tensor_inputs(node)):
                other = self._regions.get(producer)
                if producer not in among or other is None or other is self._regions[node]:
                    continue
                both = Region(self.steps, [*other.computing, *self._regions[node].computing])
                if reason := self._obstacle(both, other, producer, node) or (
                    self._failure(both) if is_careful else None
                ):
                    self.apart[producer, node] = reason
                else:
                    self._regions.update(dict.fromkeys(both.computing, both))

    def _absorb(self, product: Node) -> None:
        """Adds a matmul to the only region that reads it, if the op can then compute it in blocks."""
        for region in self._distinct():
            both = Region(self.steps, [product, *region.computing])
            if not _is_used_in(both, product) or product in both.outputs:
                continue
            is_apart = self.steps.stretch[product] != self.steps.stretch[region.computing[0]]
            if not (is_apart or self._failure(both)):
                self._regions.update(dict.fromkeys(both.computing, both))
                del self.left_out[product]

    def _obstacle(self, both: Region, earlier: Region, producer: Node, node: Node) -> str | None:
        steps = self.steps
        if steps.stretch[producer] != steps.stretch[node]:
            return "a change in place, a change of mode or an unknown call lies between them"
        if any(map(steps.is_watched, (each for each in both.computing if _is_used_in(both, each)))):
            return "the tensor between them leaves the graph, and a hook may want its whole gradient"
        widest = max(map(examples.element_count, (*earlier.computing, *earlier.inputs)))
        if widest < examples.element_count(node) and not set(both.outputs).isdisjoint(earlier.computing):
            return "the value between them is broadcast, and other steps need it too"
        if not examples.of(producer).is_floating_point() and widest < max(
            map(examples.element_count, both.inputs)
        ):
            return "the indices or the mask between them are smaller than the data"
        if len(both.computing) > MAX_STEPS or len(both.inputs) > MAX_INPUTS:
            return f"the region has {MAX_STEPS} steps or {MAX_INPUTS} inputs already"
        return "a step that no formula has lies between them too" if self._is_circular(both) else None

    def _is_circular(self, region: Region) -> bool:
        """Whether one of its inputs needs one of its results, once every region is a single call."""
        own, stretch = set(region.computing), self.steps.stretch
        seen, pending = set(), list(region.inputs)
        while pending:
            if (node := pending.pop()) in own:
                return True
            other = self._regions.get(node)
            if node not in seen and stretch[node] == stretch[region.computing[0]]:
                seen.add(node)
                pending += other.inputs if other else node.all_input_nodes
        return False

    def _failure(self, region: Region) -> str | None:
        try:
            trial.check(region, spelled(region))
        except Mistake as mistake:
            return str(mistake)
        return None

    def _worthwhile(self) -> list[Fusion]:
        regions = [region for region in self._distinct() if region.saved_bytes > 0 and region.outputs]
        fusions = [Fusion(region, spelled(region)) for region in regions]
        saved: dict[str, int] = {}
        for region, spelling in fusions:
            saved[spelling.key] = saved.get(spelling.key, 0) + region.saved_bytes
        return [each for each in fusions if saved[each.spelling.key] >= LEAST_SHARE * self.total_bytes]


def _is_used_in(region: Region, node: Node) -> bool:
    return not set(node.users).isdisjoint(region.nodes)
