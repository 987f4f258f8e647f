"""Derives an op's backward pass on the IR, in reverse mode. It recomputes whatever it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce

from ..errors import Origin
from ..ir import dtypes
from ..ir.conditions import ALWAYS, Path, narrowed, simplified
from ..ir.dtypes import Kind
from ..ir.graph import BOOLEAN, Code, Mark, Node, Output, Program, argument_of, arms, device_nodes
from ..ir.primitives import CONDITION, LACKING, PRIMITIVES, Primitive
from ..spec.formula import Formula, parse_formula
from ..spec.op_spec import Spec
from ..translate import intrinsics
from ..translate.builder import Override, Value
from ..translate.translation import Translation, reporting

Term = tuple[Path, Value]  # a part of a node's gradient, and the options under which it arises


@dataclass(frozen=True)
class Gradient:
    of: str  # a parameter
    reads: tuple[str, ...]  # the parameters whose elements it needs
    outputs: tuple[int, ...]  # those of the forward kernel whose gradients can reach it
    lacking: str  # a derivative that it needs and that is not implemented, if there is one


@dataclass(frozen=True)
class Derived:
    program: Program  # its results' types are the tensors that they are the gradients of
    gradients: tuple[Gradient, ...]
    owners: tuple[int, ...]  # if the forward kernel writes pieces of a cat: the result of each


def differentiate(spec: Spec, own: Mapping[str, Spec], built_in: Mapping[str, Spec]) -> Derived | None:
    """None if no result can be a float."""
    translation = Translation(spec, own, built_in, for_gradients=True)
    if all(result.type.bounds[1] < Kind.FLOATING for result in translation.results):
        return None
    with reporting(spec):
        return _Reverse(translation).derive()


class _Reverse:
    def __init__(self, translation: Translation) -> None:
        self.translation, self.builder, self.host = translation, translation.builder, translation.builder.host
        self.terms: dict[Node, list[Term]] = defaultdict(list)
        self.lacking: dict[Node, str] = {}  # the nodes that a lacking derivative would reach
        outputs = translation.outputs
        self.nodes = device_nodes(output.value for output in outputs)
        # Whether a gradient comes for each of several results, or for each piece of one.
        self.in_parts = len(outputs) > 1 or (bool(outputs[0].piece_of) and not translation.results[0].terms)
        names = [f"_grad{index}" for index in range(len(outputs))] if outputs[1:] else ["_grad"]
        self.grads = [self.builder.graph.node(Code.PARAMETER, value=name) for name in names]
        self.type = self.host.gradient_type = self._gradient_type()
        self.zero = self._value(self.builder.convert(self.builder.scalar(self.host.constant(0)), self.type))

    def _gradient_type(self) -> Node:
        """The op's own, if it computes everything in one float dtype."""
        computes = {node.compute for node in self.nodes if node.compute and node.compute.bounds != BOOLEAN}
        if (
            len(computes) == 1
            and not (only := computes.pop()).is_constant
            and only.bounds[0] >= Kind.FLOATING
        ):
            return only
        double = self.host.constant(dtypes.FLOAT64)
        cast_to = (dtype for node in self.nodes if node.code is Code.CAST for dtype in arms(node.args[1]))
        if double in cast_to or any(node.compute is double for node in self.nodes):
            return self.host.with_dtype(double, [])
        inputs = [value.type for value in self.translation.arguments.values() if value.device]
        return self.host.new_gradient_type([self.host.tuple_of(self.grads), *inputs])

    def derive(self) -> Derived:
        host, translation = self.host, self.translation
        self._propagate()
        loads = {node for node in (*self.nodes, *self.terms) if node.code is Code.LOAD}
        connected = [_connected(output.value) for output in translation.outputs]
        outputs, results, gradients = [], {}, []
        for name, argument in translation.arguments.items():
            if argument.device is None:
                continue
            own = sorted((n for n in loads if argument_of(n.args[0]) == name), key=lambda node: node.number)
            own = [load for load in own if self.terms[load]] or [argument.device]
            results[f"grad_{name}"] = argument.type
            pieces = [self._piece(load, name) for load in own]
            read = device_nodes(piece.value for piece in pieces)
            names = {argument_of(node.args[0]) for node in read if node.code is Code.LOAD}
            fed_by = (i for i, nodes in enumerate(connected) if any(_loads(node, name) for node in nodes))
            lacking = next((why for node, why in self.lacking.items() if _loads(node, name)), "")
            reads = tuple(parameter for parameter in translation.parameters if parameter in names)
            gradients.append(Gradient(name, reads, tuple(fed_by), lacking))
            outputs += pieces
        if [output.type for output in outputs] == list(results.values()):
            outputs = [replace(output, piece_of="") for output in outputs]
        first, forward = translation.results[0], translation.forward()
        terms = first.terms or host.call(
            "meta.promote", *self.grads, *([] if self.in_parts else [first.type])
        )
        program = replace(
            forward,
            parameters=(*(grad.value for grad in self.grads), *forward.parameters),
            outputs=tuple(outputs),
            results=results,
            terms=terms,
            draws=None,
            checks=(),
        )
        owners = [
            list(forward.results).index(o.piece_of) for o in forward.outputs if o.piece_of and not first.terms
        ]
        return Derived(program, tuple(gradients), tuple(owners))

    def _propagate(self) -> None:
        """Leaves each load's gradient in `terms`."""
        host, cut = self.host, self.translation.results[0].cut
        for output, grad in zip(self.translation.outputs, self.grads, strict=True):
            absent = host.python("{0} is None", grad, bounds=BOOLEAN)
            seed = self._value(
                self.builder.convert(self.builder.load(host.view(grad, cut) if cut else grad), self.type)
            )
            self.terms[output.value].append((((absent, False),) if self.in_parts else (), seed))
        # An op's `grad` can send a gradient to an argument that its formula never reads.
        for node in reversed(list(self.builder.graph)):
            if node.code is Code.LOAD or node not in self.terms:
                continue
            if node.compute and node.compute.bounds[1] >= Kind.FLOATING and node.code is not Code.SCALAR:
                self._push(node, self.terms[node])
            del self.terms[node]

    def _piece(self, load: Node, name: str) -> Output:
        """The gradient of what one load reads. A view has none under options that leave it out."""
        host, source, terms = self.host, load.args[0], self.terms[load]
        value = self._total(terms, ()).device
        assert value is not None
        if source.code is not Code.PARAMETER:
            tests = (
                [test if wanted else host.not_(test) for test, wanted in p]
                for p in simplified([p for p, _ in terms])
            )
            arises = reduce(host.or_, (reduce(host.and_, path, host.true) for path in tests), host.false)
            source = host.select(arises, source, host.constant(None))
        return Output(value, source, f"grad_{self.translation.names.get(load, name)}", f"grad_{name}")

    def _push(self, node: Node, terms: Sequence[Term]) -> None:
        """Hands a node's gradient on to its args."""
        if node.code is Code.SELECT:
            for path, value in terms:
                for arm, taken in ((node.args[1], True), (node.args[2], False)):
                    self.terms[arm] += [(each, value) for each in narrowed((path,), node.args[0], taken)]
        elif node.code is Code.CONVERT:
            self.terms[node.args[0]] += terms
        elif node.code is Code.CAST:
            dtype = self.builder.scalar(node.args[1])
            inexact = intrinsics.attribute(self.builder, dtype, "is_floating_point").type
            self.terms[node.args[0]] += [
                (p, value) for path, value in terms for p in narrowed((path,), inexact, True)
            ]
        elif node.code is Code.PRIMITIVE or isinstance(node.value, Override):
            for path, grad in self._grouped(terms):
                rule = self._by_table if node.code is Code.PRIMITIVE else self._by_override
                for arg, within, part in rule(node, grad):
                    part = self._value(self.builder.convert(part, self.type))
                    self.terms[arg] += [(each, part) for each in narrowed((path,), within, True)]

    def _grouped(self, terms: Sequence[Term]) -> list[Term]:
        """One sum if some term arises whenever any does. Otherwise a step that is not evaluated under
        the other options would be needed under them."""
        paths = list(dict.fromkeys(path for path, _ in terms))
        for path in paths:
            if all(set(path) <= set(other) for other in paths):
                return [(path, self._total(terms, path))]
        common = tuple(test for test in paths[0] if all(test in other for other in paths)) if paths else ()
        guard = simplified(paths)
        if guard in (ALWAYS, (common,)):
            return [(common, self._total(terms, common))]
        return [(path, self._total([term for term in terms if term[0] == path], path)) for path in paths]

    def _total(self, terms: Sequence[Term], known: Path) -> Value:
        """The sum of the terms that arise, given that the tests in `known` hold."""
        rest = [(tuple(test for test in path if test not in known), value) for path, value in terms]
        parts = [value for path, value in rest if not path]
        while open_terms := [term for term in rest if term[0]]:
            condition = open_terms[0][0][0][0]
            arms = [[t for t in open_terms if t[0][0] == (condition, taken)] for taken in (True, False)]
            a, b = (
                self._total(arm, ((condition, taken),))
                for arm, taken in zip(arms, (True, False), strict=True)
            )
            parts.append(self.builder.select(condition, a, b))
            rest = [term for term in open_terms if term[0][0][0] is not condition]
        return (
            reduce(lambda a, b: self.builder.primitive(PRIMITIVES["add"], [a, b]), parts)
            if parts
            else self.zero
        )

    def _by_table(self, node: Node, grad: Value) -> list[tuple[Node, Node, Value]]:
        """For each arg: the arg, the condition on which it has a gradient, and the gradient."""
        primitive: Primitive = node.value
        scope = {
            role: self._value(arg, role) for role, arg in zip(primitive.parameters, node.args, strict=True)
        }
        scope |= {"grad": grad, "result": self._value(node)}
        parts = []
        for arg, role, text in zip(node.args, primitive.parameters, primitive.derivatives, strict=False):
            if text == LACKING:
                self.lacking |= dict.fromkeys(_connected(arg), f"{primitive.name} by its {role}")
            elif text and arg.code is not Code.SCALAR:
                part = self._evaluate(None, _derivative(primitive.name, text), scope)
                parts.append((arg, self.host.true, part))
        return parts

    def _by_override(self, node: Node, grad: Value) -> list[tuple[Node, Node, Value]]:
        spec, inputs = node.value.spec, node.value.scope
        scope = {**inputs, "grad": grad, "result": self._value(node)}
        parts = []
        for name, formula in spec.grad.items():
            value = inputs[name]
            if value.device is not None:
                present = self.host.not_(value.is_none)
                if not value.loaded:
                    present = self.host.and_(present, self.host.not_(value.is_scalar))
                with self.builder.assuming(present):
                    known = replace(value, is_none=self.host.false)
                    parts.append(
                        (value.device, present, self._evaluate(spec, formula, scope | {name: known}))
                    )
        if any(value.device and name not in spec.grad for name, value in inputs.items()):
            parts.append((node.args[0], self.host.true, grad))
        return parts

    def _evaluate(self, spec: Spec | None, formula: Formula, scope: Mapping[str, Value]) -> Value:
        before = len(self.builder.draws), self.builder.views
        value = self.translation.evaluate(spec, formula, scope)
        if (len(self.builder.draws), self.builder.views) != before:
            raise formula.error(formula.result, "a gradient's formula cannot use views or random numbers")
        if isinstance(value, tuple):
            raise formula.error(formula.result, "a gradient is one value, not a tuple")
        return value

    def _value(self, node: Node, role: str = "") -> Value:
        """A step of the forward pass, as an operand of the backward one."""
        if role == CONDITION:
            return self.builder.tensor(
                node, self.host.with_dtype(self.host.constant(dtypes.BOOL), [self.type])
            )
        source = (
            self.builder.scalar(node.args[0])
            if node.code is Code.SCALAR
            else self.builder.tensor(node, self.type)
        )
        return self.builder.tensor(self.builder.convert(source, self.type), self.type)


def _connected(output: Node) -> set[Node]:
    """The nodes that autograd would pass a gradient to under some options, even if it is zero."""
    found, pending = set(), [output]
    while pending:
        node = pending.pop()
        if node in found or not node.on_device:
            continue
        found.add(node)
        if isinstance(node.value, Override):
            pending += filter(None, (node.value.scope[name].device for name in node.value.spec.grad))
        if not isinstance(node.value, Mark) and node.compute and node.compute.bounds[1] >= Kind.FLOATING:
            pending += node.args
    return found


@cache
def _derivative(primitive: str, text: str) -> Formula:
    return parse_formula(text, Origin("primitives.py", "", primitive))


def _loads(node: Node, name: str) -> bool:
    return node.code is Code.LOAD and argument_of(node.args[0]) == name
