"""Derives an op's backward pass on the IR, in reverse mode. It recomputes whatever it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce

from . import dtypes, intrinsics
from .calls import Override
from .dtypes import Kind
from .errors import Origin
from .formula import Formula, parse_formula
from .guards import ALWAYS, Path, narrowed, simplified
from .ir import BOOLEAN, Code, Mark, Node, Output, Program, reachable
from .primitives import CONDITION, LACKING, PRIMITIVES, Primitive
from .spec import Spec
from .translate import Translation, reporting
from .values import Value

Term = tuple[Path, Value]  # a part of a node's gradient, and the options under which it arises


@dataclass(frozen=True)
class Gradient:
    of: str  # a parameter
    reads: tuple[str, ...]  # the parameters whose elements it needs
    outputs: tuple[int, ...]  # those whose gradients can reach it
    views: tuple[str, ...]  # if it is of a view of the parameter: the methods that make it
    lacking: str  # a derivative that it needs and that is not implemented, if there is one


@dataclass(frozen=True)
class Derived:
    program: Program  # its outputs' types are the tensors that they are the gradients of
    gradients: tuple[Gradient, ...]


def differentiate(spec: Spec, own: Mapping[str, Spec], built_in: Mapping[str, Spec]) -> Derived | None:
    """None if no result can be a float."""
    # A result with a gradient is a float, and then so is the dtype that `promotion` gives.
    floating = len(spec.promotion) == 1 and spec.promotion[0].kind != "always_bool"
    translation = Translation(spec, own, built_in, Kind.FLOATING if floating else Kind.BOOL)
    if all(result.type.bounds[1] < Kind.FLOATING for result in translation.results):
        return None
    with reporting(spec):
        return _Reverse(translation).derive()


class _Reverse:
    def __init__(self, translation: Translation) -> None:
        self.translation, self.builder, self.host = translation, translation.builder, translation.builder.host
        self.terms: dict[Node, list[Term]] = defaultdict(list)
        self.lacking: dict[Node, str] = {}  # the nodes that a lacking derivative would reach
        results = translation.results
        self.nodes = [
            n for n in reachable(result.device for result in results if result.device) if n.on_device
        ]
        self.grad_names = [f"_grad{index}" for index in range(len(results))] if results[1:] else ["_grad"]
        self.grads = [self.builder.graph.node(Code.PARAMETER, value=name) for name in self.grad_names]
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
        if any(node.compute is double for node in self.nodes):
            return self.host.with_dtype(double, [])
        inputs = [value.type for value in self.translation.arguments.values() if value.device]
        return self.host.new_gradient_type([*self.grads, *inputs])

    def derive(self) -> Derived:
        host, results = self.host, self.translation.results
        for result, grad in zip(results, self.grads, strict=True):
            absent = host.python("{0} is None", grad, bounds=BOOLEAN)
            seed = self._value(self.builder.convert(self.builder.load(grad), self.type))
            assert result.device is not None
            self.terms[result.device].append((((absent, False),) if results[1:] else (), seed))
        # An op's `grad` can send a gradient to an argument that its formula never reads.
        while pending := [node for node in self.terms if node.code is not Code.LOAD]:
            node = max(pending, key=lambda each: each.number)
            if node.compute and node.compute.bounds[1] >= Kind.FLOATING and node.code is not Code.SCALAR:
                self._push(node, self.terms[node])
            del self.terms[node]
        loads = {node for node in (*self.nodes, *self.terms) if node.code is Code.LOAD}
        loads |= {
            v.device
            for v in self.translation.arguments.values()
            if v.device and not self._is_viewed(v, loads)
        }
        connected = [_connected(result.device) for result in results if result.device]
        outputs, gradients = [], []
        for load in sorted(loads, key=lambda node: node.number):
            value = self._total(self.terms[load], ()).device
            assert value is not None
            name, views = _origin(load.args[0])
            read = {_origin(n.args[0])[0] for n in reachable([value]) if n.code is Code.LOAD}
            fed_by = tuple(index for index, nodes in enumerate(connected) if load in nodes)
            reads = tuple(parameter for parameter in self.translation.arguments if parameter in read)
            gradients.append(Gradient(name, reads, fed_by, views, self.lacking.get(load, "")))
            outputs.append(Output(value, load.args[0], "_".join(["grad", name, *views])))
        terms = results[0].terms or host.call(
            "meta.promote", *self.grads, *([] if results[1:] else [results[0].type])
        )
        return Derived(self.translation.program(self.grad_names, outputs, terms, ()), tuple(gradients))

    @staticmethod
    def _is_viewed(argument: Value, loads: set[Node]) -> bool:
        assert argument.device is not None
        return any(_origin(load.args[0])[0] == argument.device.args[0].value for load in loads)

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
        value = self.translation.evaluate(spec, formula, scope)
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


def _origin(source: Node) -> tuple[str, tuple[str, ...]]:
    """The parameter that a load reads, and the views on the way."""
    if source.code is Code.PARAMETER:
        return source.value, ()
    name, views = _origin(source.args[0])
    return name, (*views, source.value.removeprefix("meta.").partition("(")[0])
