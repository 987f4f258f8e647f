"""Derives an op's backward pass in reverse mode. The backward kernel recomputes whatever it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

from ..errors import Mistake, Origin
from ..ir import dtypes, host_functions as functions, projections
from ..ir.conditions import ALWAYS, loosened, merged, narrowed
from ..ir.dtypes import Kind
from ..ir.graph import FLOAT, Code, Node, argument_of, arms, device_nodes, passed_on
from ..ir.primitives import CONDITION, INTEGERS, LACKING, PRIMITIVES, Primitive
from ..ir.program import Backward, Gradient, Kernel, Piece, Program, Reduction, Result
from ..spec.formula import Formula, parse_formula
from ..translate import intrinsics, view_pushdown
from ..translate.translation import Translation, reporting
from ..translate.values import Override, Value
from . import saved_results
from .accumulation import Accumulator, GradientTerm
from .connections import connected, holds_for_any_tensor, loaded, reaching
from .spaces import Spaces


def with_backward(translation: Translation) -> Program:
    """The translated op with its backward pass, unless no result can be a float."""
    program = translation.program
    if all(result.type.bounds[1] < Kind.FLOATING for result in program.forward.results):
        return program
    with reporting(translation.spec):
        return replace(program, backward=_Reverse(translation).derive())


class _Reverse:
    def __init__(self, translation: Translation) -> None:
        self.translation, self.builder = translation, translation.builder
        self.host, self.types, self.names = self.builder.host, self.builder.types, self.builder.names
        self.forward = translation.program.forward
        self.nodes = device_nodes(self.forward.values)
        self.projections = projections.loaded_by(self.nodes)
        self.terms: dict[Node, list[GradientTerm]] = defaultdict(list)
        # For each node whose gradient needs a LACKING derivative: which derivative that is.
        self.lacking: dict[Node, str] = {}
        count = len(self.forward.values)
        self.grads = [
            self.builder.graph.node(Code.PARAMETER, value=f"_grad{index}") for index in range(count)
        ]
        self.type = self._gradient_type()
        self.accumulator = Accumulator(self.builder, self.type)
        self.spaces = Spaces(self.builder, self.forward, self.accumulator, self.type)
        # Without spaces, all the incoming gradients of one call of the backward kernel have one shape.
        self.has_spaces = self.spaces.has_reductions or self._pieces_may_differ()
        # For each reduction: the terms of the gradient for each view of its statistic.
        self.reads: dict[Reduction, dict[Node, list[GradientTerm]]] = defaultdict(dict)

    def derive(self) -> Backward:
        sources = self._seed()
        self._propagate()
        reached = [node for node, terms in self.terms.items() if node.code is Code.LOAD and terms]
        loads = sorted(reached, key=lambda node: node.number)
        feeding = [loaded(connected(value)) for value in self.forward.values]
        by_result = [reaching(piece.value for piece in result.pieces) for result in self.forward.results]
        tensors = {name: value for name, value in self.translation.arguments.items() if value.device}

        stored = self._worth_storing(loads)

        def result_for(name: str, label: str, fed_by: Iterable[int]) -> Result:
            own = [load for load in loads if argument_of(load.args[0]) == name]
            # The runtime asks for this gradient only if an incoming gradient that feeds it is present.
            present = frozenset(sources[index] for index in fed_by)
            for load in own:
                self.terms[load] = self.accumulator.tested(self.terms[load], present)
            return self._result(label, tensors[name], own, stored)

        results, gradients = [], []
        for name in tensors:
            routes = {name, *self._projections_of(name)}
            fed_by = [index for index, names in enumerate(feeding) if routes & names]
            results.append(result_for(name, name, fed_by))
            lacking = next((why for node, why in self.lacking.items() if routes & loaded([node])), "")
            reaches = [merged([path for key in sorted(routes) for path in each[key]]) for each in by_result]
            is_fixed = all(holds_for_any_tensor(guard, tensors[name].type) for guard in reaches if guard)
            gradients.append(Gradient(name, (), tuple(fed_by), lacking, tuple(reaches), not is_fixed))
        for name, projection in projections.loaded_by(loads).items():
            tensors[name] = self.builder.load(projection)
            result = result_for(name, self.names.of(projection), range(len(sources)))
            results.append(replace(result, when=merged([path for p in result.pieces for path in p.when])))
        first = self.translation.results[0]
        # A sole incoming gradient has the shape of its result, whose memory order counts too.
        is_whole = [piece.view for piece in self.forward.pieces] == [None]
        terms = self.host.call(functions.PROMOTE, *self.grads, *([first.type] if is_whole else []))
        unfed = {f"grad_{gradient.of}" for gradient in gradients if not gradient.fed_by}
        used = [tuple(p for p in result.pieces if p.when and result.name not in unfed) for result in results]
        if any(used):  # or else the body, which has to return something, keeps its zeros
            results = [replace(result, pieces=own) for result, own in zip(results, used, strict=True)]
        kernel, saved = (
            Kernel(tuple(results), None if self.has_spaces else terms),
            dict[int, Node](),
        )
        if self.spaces.has_reductions:
            kernel, saved = saved_results.substituted(self.builder, self.forward, kernel)
        by_name = dict(zip(tensors, kernel.results, strict=True))
        gradients = [replace(gradient, reads=self._read_by(gradient.of, by_name)) for gradient in gradients]
        return Backward(tuple(self.grads), kernel, tuple(gradients), saved)

    def _pieces_may_differ(self) -> bool:
        """Whether the results' pieces may differ in shape, in a formula with a cat or with a table.

        A part of a cat, or a table, could broadcast to the shape of a result that it is not read for.
        """
        first, *others = self.translation.results
        assert first.device is not None
        if others:
            return self.forward.has_cat or any(node.code is Code.TAKE for node in self.nodes)
        return self.forward.has_cat and not view_pushdown.has_even_pieces(first.device)

    def _gradient_type(self) -> Node:
        """Returns the type that derivatives are computed in: the common one of the op's tensors.

        It is float64 if the formula casts to that or computes in it.
        """
        host, types = self.host, self.types
        tensors = [value.type for value in self.translation.arguments.values() if value.device]
        type = host.call(functions.GRADIENT_TYPE, host.tuple_of(self.grads), *tensors, bounds=FLOAT)
        self.names.hints[type] = "grad_type"
        double = host.constant(dtypes.FLOAT64)
        cast_to = [dtype for node in self.nodes if node.code is Code.CAST for dtype in arms(node.args[1])]
        first, *others = (result.type for result in self.forward.results)
        own = types.dtype_class(first)
        if double in cast_to or any(node.compute is double for node in self.nodes):
            types.set_gradient(type, same_as=double)
        elif not others and all(types.dtype_class(each) in own.covers | {own} for each in tensors):
            types.set_gradient(type, same_as=first)
        else:
            types.set_gradient(type, same_as=None)
        return type

    def _seed(self) -> list[Node]:
        """Gives each value of the forward kernel its incoming gradient.

        An incoming gradient is absent if the loss does not depend on its result, or if its shape differs from
        that of the others in this launch. This returns, for each value, the incoming gradient to test for
        presence. Pieces of one shape are present or absent together, so they all use the first.
        """
        sources: list[Node] = []
        for value, result in zip(self.translation.results, self.forward.results, strict=True):
            own = self.grads[len(sources) :][: len(result.pieces)]
            assert value.device is not None
            for index, (piece, grad) in enumerate(zip(result.pieces, own, strict=True)):
                space = (piece.view or result.type) if self.has_spaces else None
                sources.append(own[0] if view_pushdown.has_even_pieces(value.device) else grad)
                # Only a float result has a gradient, so a cast that ends the formula can pass it on untested.
                node = piece.value.args[0] if piece.value.code is Code.CAST else piece.value
                self.names.hints[grad] = self._incoming_name(
                    node, result.name + f"_part{index}" * bool(own[1:])
                )
                seed = self._as_gradient(self.builder.load(grad))
                self.terms[node].append(GradientTerm(seed, (), frozenset(sources[-1:]), True, space))
        return sources

    def _incoming_name(self, node: Node, otherwise: str) -> str:
        arguments = self.translation.arguments
        if len(self.grads) == 1:
            return "grad_out" if "grad" in arguments else "grad"
        inner, *others = {passed_on(arm) for arm in arms(passed_on(node))}  # a cat has converted its parts
        name = self.names.own.get(node) or (otherwise if others else self.names.own.get(inner, otherwise))
        return f"grad_new_{name}" if name in arguments else f"grad_{name}"

    def _propagate(self) -> None:
        """Pushes the gradients back through the graph, until `terms` holds only those of the loads."""
        # Visit the whole graph, as an op's `grad` can send a gradient to a node that its formula never reads.
        for node in reversed(list(self.builder.graph)):
            if node.code in (Code.LOAD, Code.SCALAR) or not node.compute:
                continue
            terms = self.terms.pop(node, [])
            if node.compute.bounds[1] >= Kind.FLOATING and (terms or node.code is Code.REDUCE):
                self._push(node, terms)

    def _push(self, node: Node, terms: Sequence[GradientTerm]) -> None:
        """Hands a node's gradient on to its args."""
        if node.code in (Code.CONVERT, Code.ROUND):
            self.terms[node.args[0]] += terms
        elif node.code is Code.TAKE:
            self.terms[node.args[0]] += terms
            self.spaces.indices[node.args[0].args[0]] = node.args[1:]
        elif node.code is Code.REDUCE:
            self.reads[node.value][node.args[0]] = list(terms)
            if node.args[0] is node.value.statistic:  # this read is the first, so the others have had theirs
                self._through_reduction(node)
        elif node.code is Code.CAST and (self.types.is_float(node) or _casts_back(node)):
            self.terms[node.args[0]] += terms
        elif node.code is Code.CAST:
            is_float = intrinsics.attribute(
                self.builder, self.builder.scalar(node.args[1]), "is_floating_point"
            )
            for term in terms:
                self._add(node.args[0], is_float.type, term)
        elif isinstance(node.value, Override):
            override: Override = node.value
            for term, result in self._for_override(node, terms):
                self._hand_on(term, self._by_override(override, term.value, result))
            if any(value.device and name not in override.spec.grad for name, value in override.scope.items()):
                self.terms[node.args[0]] += self._grouped(terms, node)
        elif node.code is Code.SELECT:
            for term in self._grouped(self.spaces.per_row(node, terms), node):
                self._hand_on(term, self._by_arm(node, term.value))
        elif node.code is Code.PRIMITIVE:
            for term in self._grouped(self.spaces.per_row(node, terms), node):
                self._hand_on(term, self._by_table(node, term.value))

    def _grouped(self, terms: Sequence[GradientTerm], node: Node) -> list[GradientTerm]:
        return [
            each for own in self.spaces.apart(terms).values() for each in self.accumulator.grouped(own, node)
        ]

    def _hand_on(self, term: GradientTerm, parts: Sequence[tuple[Node, Node, Value]]) -> None:
        for arg, condition, part in parts:
            self._add(arg, condition, term._replace(value=self._as_gradient(part)))

    def _through_reduction(self, node: Node) -> None:
        """Spreads the gradient of a statistic over its terms."""
        reduction: Reduction = node.value
        summed = self.spaces.summed(node, reduction.statistic, self.reads.pop(reduction))
        for term in self._grouped(summed, node):
            for part, terms in zip(reduction.parts, node.args[1:], strict=True):
                terms, *index = terms.args if terms.code is Code.PLACE else (terms,)
                viewed = reduce(partial(self.spaces.viewed, index=index), part.cuts, term.value)
                summed_from = None if reduction.along else term.summed_from  # a scan takes each term once
                own = self.spaces.spread(term._replace(value=viewed, summed_from=summed_from), part.terms)
                grad = own.value
                if reduction.combine == "sum_exp":
                    assert terms.compute is not None
                    slope = self.builder.graph.node(
                        Code.PRIMITIVE, terms, value=PRIMITIVES["exp"], compute=terms.compute
                    )
                    grad = self.builder.step("mul", grad, self._value(slope))
                elif reduction.along:
                    grad = self._through_scan(node, grad)
                elif part.slope and reduction.combine == "stored":
                    grad = self.builder.step("where", self._value(part.slope, CONDITION), 0, grad)
                elif part.slope:
                    grad = self.builder.step("mul", grad, self._value(part.slope))
                self.terms[terms].append(own._replace(value=self._as_gradient(grad)))

    def _through_scan(self, node: Node, grad: Value) -> Value:
        """The gradient of the terms of a `cumsum` or a `logcumsumexp` is a scan in the other direction."""
        if node.value.combine == "cumsum":
            return self.spaces.scanned_back(node, grad)
        # Each term gets the later gradients times exp(term - result), which are added up as logarithms.
        step, terms, result = self.builder.step, self._value(node.args[1]), self._value(node)

        def of_sign(part: Value) -> Value:
            is_left_out = step("le", part, 0)
            logarithms = step("sub", step("log", step("where", is_left_out, 1, part)), result)
            logarithms = step("where", is_left_out, -1e38, logarithms)  # -inf would spoil a second derivative
            return step("exp", step("add", self.spaces.scanned_back(node, logarithms), terms))

        return step("sub", of_sign(grad), of_sign(step("neg", grad)))

    def _for_override(self, node: Node, terms: Sequence[GradientTerm]) -> list[tuple[GradientTerm, Value]]:
        """The `grad` and the `result` for an op's `grad` formulas, in the space of that op's terms."""
        reducing, result, sources = node.value.reducing, self._value(node), self.builder.shapes.sources
        if not reducing or sources(reducing.terms) <= sources(reducing.result):
            return [(term, result) for term in self._grouped(terms, node)]
        if reducing.is_viewed:
            raise Mistake(
                f"{node.value.spec.name} reduces and has a `grad`, so its result cannot be viewed here"
            )
        own = self._grouped(self.spaces.summed(node, reducing.result, {reducing.result: terms}), node)
        restored = partial(self.spaces.viewed, view=reducing.unsqueezed)
        return [
            (term._replace(value=restored(term.value), space=reducing.terms), restored(result))
            for term in own
        ]

    def _add(self, node: Node, condition: Node, term: GradientTerm) -> None:
        self.terms[node] += [term._replace(path=path) for path in narrowed((term.path,), condition, True)]

    def _as_gradient(self, value: Value) -> Value:
        return self.builder.converted(value, self.type)

    # Each `_by_` rule returns (arg, condition, gradient) triples: where the condition holds, that arg of the
    # node gets that gradient.

    def _by_arm(self, node: Node, grad: Value) -> list[tuple[Node, Node, Value]]:
        condition, a, b = node.args
        return [(a, condition, grad), (b, self.host.not_(condition), grad)]

    def _by_table(self, node: Node, grad: Value) -> list[tuple[Node, Node, Value]]:
        primitive: Primitive = node.value
        scope = {
            role: self._value(arg, role) for role, arg in zip(primitive.parameters, node.args, strict=True)
        }
        scope |= {"grad": grad, "result": self._value(node)}
        if primitive.name == "mul" and node.args[0] is node.args[1]:
            return [
                (
                    node.args[0],
                    self.host.true,
                    self.builder.step("mul", self.builder.step("mul", grad, 2), scope["input"]),
                )
            ]
        parts = []
        for arg, role, text in zip(node.args, primitive.parameters, primitive.derivatives, strict=False):
            if text == LACKING:
                self.lacking |= dict.fromkeys(connected(arg), f"{primitive.name} by its {role}")
            elif text and arg.code is not Code.SCALAR:
                parts.append(
                    (arg, self.host.true, self._evaluate(None, _derivative(primitive.name, text), scope))
                )
        return parts

    def _by_override(self, override: Override, grad: Value, result: Value) -> list[tuple[Node, Node, Value]]:
        spec, inputs = override.spec, override.scope
        scope = {**inputs, "grad": grad, "result": result}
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
                        (value.device, present, self._evaluate(override, formula, scope | {name: known}))
                    )
        return parts

    def _evaluate(self, override: Override | None, formula: Formula, scope: Mapping[str, Value]) -> Value:
        before = len(self.builder.draws), self.builder.views, len(self.builder.reduced)
        value = self.translation.evaluate(override.spec if override else None, formula, scope)
        if (len(self.builder.draws), self.builder.views, len(self.builder.reduced)) != before:
            raise formula.error(
                formula.result, "a gradient's formula cannot use views, reductions or random numbers"
            )
        if isinstance(value, tuple):
            raise formula.error(formula.result, "a gradient is one value, not a tuple or a list")
        if value.parts:
            raise formula.error(formula.result, "a gradient is real, and this one is complex")
        return value

    def _value(self, node: Node, role: str = "") -> Value:
        """A step of the forward pass, as an operand of a derivative."""
        builder = self.builder
        if role in INTEGERS and node.compute:
            return builder.tensor(node, node.compute)
        if role == CONDITION:
            return builder.tensor(node, self.types.with_dtype(self.host.constant(dtypes.BOOL), [self.type]))
        assert node.compute is not None
        is_number = node.is_literal or (
            node.code is Code.SCALAR and self.types.lowest(node.compute) < Kind.FLOATING
        )
        return self._as_gradient(
            builder.scalar(node.args[0]) if is_number else builder.tensor(node, node.compute)
        )

    def _worth_storing(self, loads: Sequence[Node]) -> dict[object, Value]:
        """The gradients of the tables that indices pick from before a norm or the like, each by its terms.

        Their sums go through the rows in sorted order, where each term would take the steps of its row again.
        """
        found: dict[object, Value] = {}
        tables = {node.args[0] for node in self.nodes if node.code is Code.TAKE and node.value}
        for load in filter(tables.__contains__, loads) if len(self.grads) == 1 else ():
            for space, terms in self.spaces.apart(self.terms[load]).items():
                reads = (
                    n
                    for n in device_nodes(filter(None, (t.value.device for t in terms)))
                    if n.code is Code.REDUCE
                )
                if space and tuple(terms) not in found and any(each.value.dims for each in reads):
                    found[tuple(terms)] = self.spaces.stored(load, terms, space)
        return found

    def _result(
        self, name: str, argument: Value, loads: Sequence[Node], stored: Mapping[object, Value]
    ) -> Result:
        """The gradient of an argument, with a piece for each view of it that is read, in each space."""
        assert argument.device is not None
        is_whole = list(loads) in ([], [argument.device])
        pieces = []
        for load in loads or [argument.device]:
            unused = {argument.type if self.has_spaces else None: list[GradientTerm]()}
            for space, terms in (self.spaces.apart(self.terms[load]) or unused).items():
                total = stored.get(tuple(terms)) or self.accumulator.total(terms, (), load)
                value = self.spaces.placed(total, load.args[0]).device
                assert value is not None
                when = (
                    ALWAYS if load is argument.device and not space else merged([term.path for term in terms])
                )
                needed = narrowed(loosened(when), argument.is_none, False)
                pieces.append(Piece(value, None if is_whole else load.args[0], when, space, needed))
        return Result(f"grad_{name}", argument.type, tuple(pieces))

    def _projections_of(self, name: str) -> list[str]:
        """The projections that pass a gradient on to a parameter."""
        pairs = self.projections.items()
        return [key for key, each in pairs if name in projections.arguments(each, detached=False)]

    def _read_by(self, name: str, results: Mapping[str, Result]) -> tuple[str, ...]:
        """The parameters whose elements a gradient needs. `results` has those of projections too."""
        routes = [key for key in (name, *self._projections_of(name)) if key in results]
        read = loaded(device_nodes(piece.value for key in routes for piece in results[key].pieces))
        for key in self.projections.keys() & {*read, *routes}:
            read |= projections.arguments(self.projections[key], detached=True)
        return tuple(each.value for each in self.translation.program.parameters if each.value in read)


def _casts_back(cast: Node) -> bool:
    """Whether it is `f(x).to(x.dtype)`. That dtype is then a float whenever a gradient is asked for."""
    dtype = cast.args[1]
    if dtype.value is not functions.DTYPE_OF or dtype.args[0].code is not Code.PARAMETER:
        return False
    return loaded(connected(cast)) <= {dtype.args[0].value}


@cache
def _derivative(primitive: str, text: str) -> Formula:
    return parse_formula(text, Origin("primitives.py", "", primitive))
