"""Cuts a graph into regions. Each step joins the regions of those that feed it, if it may.

Random numbers must not depend on those cuts, because checkpointing can run a function again through another
graph: one with gradients, or one for any size. So every step that draws gets an op, even alone, no region has
two such steps, and they keep their order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch.fx import Node

from ..errors import Mistake
from ..runtime.planning.projections.blocks import block_bytes
from . import examples, trial
from .matching import Pattern
from .parts import Part, is_closed, parts_of
from .region import Region, eager_bytes, view_chain
from .spelling import Spelling, spelled
from .steps import Steps

MAX_STEPS, MAX_INPUTS = 48, 16  # of a region, which keeps a kernel's values in its registers
# A region has to save this share of the bytes of its graph's steps, with those that equal it. A smaller one
# would not repay the time that its kernels take to compile, nor that of a call on the host.
LEAST_SHARE = 0.002
LARGE_SUM, FEW_TERMS = 2**20, 16  # the elements of a short sum, and the most terms of each


class Fusion(NamedTuple):
    region: Region
    spelling: Spelling
    part: Part | None = None  # with a package, the call of the package's op


class Partition:
    def __init__(self, steps: Steps, package: Sequence[Pattern] | None = None, is_head: bool = False) -> None:
        """With a `package`, each region is cut down to the parts that the package's ops can stand for."""
        self.steps, self._package = steps, package
        self._least_projection = 0 if is_head else block_bytes()
        self.left_out = dict(steps.left_out)  # why no region holds a step
        self.apart: dict[tuple[Node, Node], str] = {}  # why a step is not in the region of one that feeds it
        # What eager moves for each step whose time the memory decides.
        self.bytes = {
            node: eager_bytes(steps, node)
            for node in (*steps.computing, *steps.left_out)
            if not steps.effects[node].is_matmul
        }
        self._regions: dict[Node, Region] = {}
        self._find(steps.computing)
        self._least_saving = LEAST_SHARE * sum(self.bytes.values())
        self.wholes = self.fusions = self._worthwhile()  # the regions as they are without a package
        self.lacking: list[Fusion] = []  # the wholes of which the package leaves steps that an op should have
        if package is not None:
            self.fusions = [part for whole in self.wholes for part in self._cut_down(whole, package)]
        fused = {node for each in self.fusions for node in each.region.computing}
        for node in fused:
            self.left_out.pop(node, None)
        for node, region in self._regions.items():
            if node not in fused and node in self.bytes:
                amount = "too few" if region.saved_bytes > 0 else "no"
                self.left_out.setdefault(node, f"an op would save {amount} bytes")

    def leave_out(self, fusion: Fusion, reason: str) -> None:
        self.fusions = [each for each in self.fusions if each is not fusion]
        self.left_out |= dict.fromkeys(fusion.region.computing, reason)

    def tails(self, region: Region) -> list[Fusion]:
        """For each output that a matmul would save, the formula that could compute it again instead."""
        steps, found = self.steps, []
        for output in region.outputs:
            readers, tail = steps.readers(output), region.tail(output)
            is_saved = any(
                steps.effects[each].is_matmul and examples.needs_gradient(each) for each in readers
            )
            is_cheap = not (tail.draws or tail.updated) and set(tail.computing).isdisjoint(steps.products)
            if is_saved and is_cheap and not self._failure(tail):
                found.append(self._with_op(Fusion(tail, spelled(tail))))
        return found

    def _with_op(self, tail: Fusion) -> Fusion:
        for part in parts_of(tail.region, tail.spelling, self._package or ()):
            if (part.region.computing, part.region.outputs) == (tail.region.computing, tail.region.outputs):
                return Fusion(part.region, spelled(part.region), part)
        return tail

    def _distinct(self, nodes: Iterable[Node] | None = None) -> list[Region]:
        regions = self._regions.values() if nodes is None else filter(None, map(self._regions.get, nodes))
        return list({id(region): region for region in regions}.values())

    def _find(self, nodes: Sequence[Node]) -> None:
        self._grow(nodes, is_careful=False)
        for region in self._distinct(nodes):
            if _could_gain(region) and self._failure(region):
                self._grow(region.computing, is_careful=True)
        self._join_linears(nodes)
        for node in self.steps.products:
            if examples.byte_count(node) > self._least_projection and node not in self._regions:
                self._absorb(node)

    def _cut_down(self, whole: Fusion, package: Sequence[Pattern]) -> list[Fusion]:
        """Takes the parts that save most. So autocast's casts stay outside an op that lacks them."""
        taken = []
        for node in whole.region.computing:
            del self._regions[node]
        for part in parts_of(whole.region, whole.spelling, package):
            region = part.region
            is_free = self._regions.keys().isdisjoint(region.computing) and is_closed(region)
            if is_free and _could_gain(region) and not (self._is_circular(region) or self._failure(region)):
                self._regions.update(dict.fromkeys(region.computing, region))
                taken.append(Fusion(region, spelled(region), part))
        rest = [node for node in whole.region.computing if node not in self._regions]
        self._grow([node for node in rest if node not in self.steps.products], is_careful=False)
        if not taken or any(e.draws or e.saved_bytes > self._least_saving for e in self._distinct(rest)):
            self.lacking.append(whole)
        for node in rest:
            self._regions.pop(node, None)
            self.left_out[node] = "the package has no op for it"
        return taken

    def _grow(self, nodes: Sequence[Node], is_careful: bool) -> None:
        """Only if it `is_careful` does it try the formula after each step."""
        among = set(Region(self.steps, nodes).computing)
        for node in among:
            self._regions.pop(node, None)
        for node in nodes:
            region = Region(self.steps, [node])
            if node is not region.computing[0]:
                continue
            if is_careful and (reason := self._failure(region)):
                self.left_out[node] = reason
                continue
            self._regions.update(dict.fromkeys(region.computing, region))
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

    def _join_linears(self, nodes: Sequence[Node]) -> None:
        """Linears of one input share a launch if their weights have one shape, as for keys and values."""
        steps, firsts = self.steps, dict[object, Node]()
        for node in filter(steps.is_small_linear, filter(self._regions.__contains__, nodes)):
            input, weight = steps.calls[node].args[:2]
            first = firsts.setdefault((input, examples.looks(examples.of(weight)), steps.stretch[node]), node)
            if self._regions[first] is self._regions[node]:
                continue
            both = Region(steps, [*self._regions[first].computing, *self._regions[node].computing])
            if not (_is_full(both) or both.draws[1:] or self._is_circular(both) or self._failure(both)):
                self._regions.update(dict.fromkeys(both.computing, both))

    def _absorb(self, product: Node) -> None:
        """Joins a matmul and all the regions that read its many elements, if an op can do that in blocks."""
        steps, both = self.steps, Region(self.steps, [product])
        while wide := [
            n for n in both.outputs if examples.element_count(n) >= examples.element_count(product)
        ]:
            readers = {reader for node in wide for reader in steps.readers(node)} - {*both.computing}
            if not readers or not readers <= self._regions.keys():
                return
            both = Region(
                steps, [*both.computing, *(n for r in self._distinct(readers) for n in r.computing)]
            )
        is_apart = len({steps.stretch[node] for node in both.computing}) > 1
        if both.outputs and not (
            is_apart or both.draws[1:] or self._is_circular(both) or self._failure(both)
        ):
            self._regions.update(dict.fromkeys(both.computing, both))

    def _obstacle(self, both: Region, earlier: Region, producer: Node, node: Node) -> str | None:
        steps = self.steps
        if steps.stretch[producer] != steps.stretch[node]:
            return "a change in place, a change of mode or an unknown call lies between them"
        if both.draws[1:]:
            return "each random step has a region of its own"
        if any(map(steps.is_watched, (each for each in both.computing if _is_used_in(both, each)))):
            return "an unknown call gets the tensor between them, and may want its whole gradient"
        widest = max(map(examples.element_count, (*earlier.computing, *earlier.inputs)))
        if widest < examples.element_count(node) and not set(both.outputs).isdisjoint(earlier.computing):
            return "the value between them is broadcast, and other steps need it too"
        if not examples.of(producer).is_floating_point() and widest < max(
            map(examples.element_count, both.inputs)
        ):
            return "the indices or the mask between them are smaller than the data"
        if steps.is_small_linear(node):
            return "a linear would compute the value between them again for each row of its weight"
        if (
            steps.name_of(node) == "roll"
            and examples.needs_gradient(node)
            and trial.reduces(spelled(earlier))
        ):
            return "an op would keep the gradient between a reduction and a roll in float32"
        if _is_short_sum(producer):
            return "the value between them is a sum of a few large tensors, which an op would keep in float32"
        if _is_full(both):
            return f"the region has {MAX_STEPS} steps or {MAX_INPUTS} inputs already"
        return "a step that no formula has lies between them too" if self._is_circular(both) else None

    def _is_circular(self, region: Region) -> bool:
        """Whether one of its inputs needs one of its results, once every region is a single call."""
        own, stretch, draw_before = set(region.computing), self.steps.stretch, self.steps.draw_before

        def needed_by(each: Region) -> list[Node]:
            return [*each.inputs, *(draw_before[node] for node in each.draws if node in draw_before)]

        seen, pending = set[Node](), needed_by(region)
        while pending:
            if (node := pending.pop()) in own:
                return True
            if node in seen or stretch[node] != stretch[region.computing[0]]:
                continue
            if other := self._regions.get(node):
                seen.update(other.computing)
                pending += needed_by(other)
            else:
                seen.add(node)
                pending += [*node.all_input_nodes, *([draw_before[node]] if node in draw_before else [])]
        return False

    def _failure(self, region: Region) -> str | None:
        try:
            trial.check(region, spelled(region))
        except Mistake as mistake:
            return str(mistake)
        return None

    def _worthwhile(self) -> list[Fusion]:
        fusions = [Fusion(region, spelled(region)) for region in self._distinct() if _could_gain(region)]
        saved = Counter[str]()
        for region, spelling, _ in fusions:
            saved[spelling.key] += region.saved_bytes
        return [
            each for each in fusions if each.region.draws or saved[each.spelling.key] >= self._least_saving
        ]


def _is_short_sum(node: Node) -> bool:
    """Whether a step reduces to a result so large that a later step could not take it for a statistic."""
    count, terms = (
        examples.element_count(node),
        max(map(examples.element_count, examples.tensor_inputs(node)), default=0),
    )
    return LARGE_SUM <= count < terms <= count * FEW_TERMS


def _is_full(region: Region) -> bool:
    return len(region.computing) > MAX_STEPS or len(region.inputs) > MAX_INPUTS


def _could_gain(region: Region) -> bool:
    return bool(region.outputs and (region.draws or region.saved_bytes > 0))


def _is_used_in(region: Region, node: Node) -> bool:
    return not set(node.users).isdisjoint(region.nodes)
