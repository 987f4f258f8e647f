"""Builds the host nodes for types. A type is the dtype, shape and strides that eager gives a tensor step.

A type is a node for the runtime to evaluate, because dtypes and shapes are known only at the call. What can
be known sooner is kept beside it, as the `TypeFacts` of `promotion.py`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce
from operator import or_

from . import dtypes, host_functions as functions, promotion
from .dtypes import DType, Kind
from .graph import BOOLEAN, FLOAT, INTEGER, Code, Node, arms, either
from .host import Host
from .promotion import DtypeClass, Promotions, TypeFacts

_RAISING = {Kind.FLOATING: functions.INT_TO_FLOAT, Kind.INTEGRAL: functions.BOOL_TO_LONG}
# A call of one of these gives a half only if its first argument is one.
_DTYPE_OF_FIRST = (
    *_RAISING.values(),
    functions.CONTIGUOUS,
    functions.DTYPE_OF,
    functions.ELEMENTWISE,
    functions.FORMATTED,
    functions.OVER,
    functions.OVER_ALL,
    functions.TO_FLOAT32,
    functions.VIEW_OF,
    functions.WIDENED,
)


class Types:
    def __init__(self, host: Host) -> None:
        self.host, self.graph = host, host.graph
        self._promotions = Promotions()
        self._operands: dict[Node, TypeFacts] = {}
        self._classes_of_dtypes: dict[Node, DtypeClass] = {}
        # For the type of each step: the types that were promoted into it, and so cannot change its shape.
        # They are the bits of an integer, by node number, because these sets grow along a chain of steps.
        self._covers: dict[Node, int] = {}
        self.tensors: set[Node] = set()  # the parameters that can be tensors, and views of them
        self._statistics: dict[Node, tuple[Node, Node | None, object]] = {}  # the terms of each, and how
        self._reduced_ranks: set[frozenset[Hashable]] = set()  # of the terms of reductions along dimensions
        self._halves: dict[Node, bool] = {}
        self.dtype_parameters: set[Node] = set()
        self.gradient: Node | None = None  # the type of every step that a gradient takes part in

    # What is known of a type

    def dtype_class(self, type: Node) -> DtypeClass:
        return self._operand(type).dtype

    def lowest(self, type: Node) -> Kind:
        """Returns the lowest kind that the type's dtype can be of."""
        return max(type.bounds[0], self._promotions.lowest(self.dtype_class(type)))

    def is_float(self, value: Node) -> bool:
        """Whether a device node is a float or a complex number in every call."""
        return value.compute is not None and self.lowest(value.compute) >= Kind.FLOATING

    def can_be_bool(self, value: Node) -> bool:
        """Whether a device node is a bool in some call."""
        return value.compute is not None and self.lowest(value.compute) == Kind.BOOL

    def can_be_tensor(self, type: Node) -> bool:
        return any(arm in self._covers or arm in self.tensors for arm in arms(type))

    def is_step(self, type: Node) -> bool:
        """Whether the type is that of a computed tensor, and not of an argument, a view or a number."""
        return type in self._covers

    def compute(self, type: Node) -> Node:
        """Returns the node that tells a kernel the dtype to compute in: a constant if known, else `type`."""
        constant = self.dtype_class(type).constant
        return self.host.constant(constant) if constant else type

    def have_one_dtype(self, a: Node, b: Node) -> bool:
        return self.dtype_class(a) is self.dtype_class(b)

    def is_promoted_from(self, type: Node, operand: Node) -> bool:
        """Whether a type has the operand's dtype or a promotion of that, and so is of no lower kind."""
        own = self.dtype_class(type)
        return self.dtype_class(operand) in {own, *own.covers}

    def only_widens(self, held_as: Node, type: Node, step: Node) -> bool:
        """Whether the conversion of a value of `type` to the dtype of `step` cannot narrow it.

        The kernel holds the value in the dtype of `held_as`. A step of a derivative is allowed to come out
        wider than the gradient's type, so there any tensor passes.
        """
        if step is self.gradient:
            return not self.dtype_class(held_as).can_be_number
        operands = self._operand(type), type.bounds[1], self._operand(step)
        return self.have_one_dtype(type, held_as) and self._promotions.only_widens(*operands)

    def can_be_half(self, type: Node) -> bool:
        """Whether a type or a dtype can be float16 or bfloat16."""
        if type not in self._halves:
            self._halves[type] = type.bounds[1] >= Kind.FLOATING and self._may_give_half(type)
        return self._halves[type]

    def _may_give_half(self, type: Node) -> bool:
        if type.is_constant:
            return type.value in dtypes.HALVES
        if type.code is Code.SELECT:
            return any(map(self.can_be_half, type.args[1:]))
        if type.value in (functions.PROMOTE, functions.PROMOTE_FOR_TENSOR):
            tensors = list(filter(self.can_be_tensor, type.args))
            wide = (each for each in tensors if not self.can_be_half(each))
            return any(map(self.can_be_half, tensors)) and not any(map(self._is_float_with_dims, wide))
        is_first = type.value in _DTYPE_OF_FIRST or (type.code is Code.ATTRIBUTE and type.value == "dtype")
        return self.can_be_half(type.args[0]) if is_first else True

    def can_narrow(self, operand: Node, step: Node) -> bool:
        """Whether eager can round an operand on its way into a step: a 0-dim float, an int or a number."""
        own, whole = self._operand(operand), self._operand(step)
        if operand.bounds[1] is Kind.BOOL or self._is_float_with_dims(operand):
            return False
        is_own = whole.absorbs(own) and self._promotions.outranks(own, whole)
        return own.dtype.can_be_number or operand.bounds[1] < Kind.FLOATING or not is_own

    def _is_float_with_dims(self, type: Node) -> bool:
        """A tensor that the formula reduces along a dimension is taken to have that dimension."""
        rank = self._operand(type).rank
        has_dims = rank is None or any(each <= rank for each in self._reduced_ranks)
        return has_dims and self.lowest(type) >= Kind.FLOATING

    def shape_sources(self, type: Node) -> set[Node]:
        """The tensors whose shapes are broadcast together to give this type's."""
        found, pending, seen = set(), [type], {type}
        while pending:
            node = pending.pop()
            if node.value in (functions.PROMOTE, *_RAISING.values()):
                pending += set(node.args) - seen
                seen.update(node.args)
            elif node.value in functions.AUTOCAST_RULES:
                pending.append(node.args[0])
            elif self.can_be_tensor(node):
                found.add(node)
        return found

    def note_check(self, types: Sequence[Node], lowest: Kind) -> None:
        """Records that every call checks that the common dtype of `types` is of kind `lowest` or higher."""
        # The check looks at numbers only if it is given no tensor.
        tensors = [type for type in types if self.can_be_tensor(type)]
        has_tensor = any(not self.dtype_class(type).can_be_number for type in tensors)
        self._promotions.note_check(map(self.dtype_class, tensors if has_tensor else types), lowest)

    def note_broadcasts(self, type: Node, to: Node) -> None:
        """Records that every call checks that `type` broadcasts to the shape of `to`."""
        self._promotions.note_ranks(self._operand(to).rank, self._operand(type).rank)

    # Tensor arguments and views

    def declare(self, can_be_number: dict[Node, bool]) -> None:
        """Registers the op's tensor parameters, each with whether a call can pass a number instead."""
        for node, is_either in can_be_number.items():
            dtype = self._promotions.unrelated(node, node.bounds[0], is_either)
            self._operands[node] = TypeFacts(dtype, frozenset([node]))
        self.tensors.update(can_be_number)
        self._promotions.tensor_parameters = frozenset(map(self.dtype_class, can_be_number))

    def view(self, type: Node, view: Node, has_dims: bool = False) -> Node:
        """Returns the type of a view of `type`. `has_dims` says that the view cannot be 0-dim."""
        result = self.host.call(functions.VIEW_OF, type, view, bounds=type.bounds)
        self.tensors.add(result)
        rank = None if has_dims else frozenset([result])
        self._operands.setdefault(result, promotion.with_rank(self._operand(type), rank))
        return result

    def noise(self, key: Node, like: Node, stream: int) -> Node:
        result = self.host.call(functions.NOISE, key, like, self.host.constant(stream), bounds=FLOAT)
        self.tensors.add(result)
        self._operands[result] = TypeFacts(
            self._promotions.constant(dtypes.FLOAT32), self._operand(like).rank
        )
        return result

    def positions(self, source: Node) -> Node:
        """Registers a tensor of positions, which are int32 or int64."""
        self.tensors.add(source)
        rank = self._operand(source.args[0]).rank if source.value is functions.POSITIONS else None
        self._operands[source] = TypeFacts(self._promotions.unrelated(source, Kind.INTEGRAL), rank)
        return source

    def projection(self, source: Node) -> Node:
        """Registers the result of a matrix product, whose dtype may be autocast's."""
        self.tensors.add(source)
        self._operands[source] = TypeFacts(self._promotions.unrelated(source, Kind.FLOATING), None)
        return source

    def blank(self, source: Node) -> Node:
        """Registers a tensor that has only a shape, from which `torch.zeros` and its kin take theirs."""
        self.tensors.add(source)
        self._operands[source] = TypeFacts(self._promotions.constant(dtypes.BOOL), frozenset([source]))
        return source

    def declare_dtype(self, parameter: Node) -> None:
        self.dtype_parameters.add(parameter)
        self._classes_of_dtypes[parameter] = self._promotions.unrelated(parameter, Kind.BOOL)

    # Steps

    def promote(self, types: Sequence[Node], lowest: Kind = Kind.BOOL, with_tensor: bool = False) -> Node:
        """The type of a step on `types`, which the caller knows to be of kind `lowest` or higher.

        `with_tensor` says that the step also has a tensor with no say in its dtype, as `where` has.
        """
        types = list(dict.fromkeys(types))
        if self.gradient is not None and self.gradient in types:
            return self.gradient
        types = [type for i, type in enumerate(types) if not self._adds_nothing(type, to=types[:i])]
        tensors = [type for type in types if self.can_be_tensor(type)]
        numbers = {type.bounds for type in types if type not in tensors}
        if (
            len(tensors) == 1
            and self.is_step(tensors[0])
            and not with_tensor
            and numbers in ({FLOAT}, {INTEGER})
        ):
            return self.raised(tensors[0], numbers.pop()[0])
        low = max(lowest, *(type.bounds[0] for type in types))
        operand = self._promoted(types, lowest)
        if with_tensor and operand.dtype.can_be_number:
            function = functions.PROMOTE_FOR_TENSOR
            operand = TypeFacts(self._promotions.as_tensor(operand.dtype), operand.rank)
        else:
            function = functions.PROMOTE
            for candidate in types:
                if candidate.bounds[0] >= lowest and self._is_unchanged(candidate, by=types):
                    # The first operand's memory order wins, even if the dtype is another's.
                    first = next(filter(self.can_be_tensor, types))
                    if first is candidate or len(self.tensors) == 1:
                        return candidate
                    result = self.host.call(function, first, candidate, bounds=candidate.bounds)
                    return self._step(result, self._operand(candidate), [candidate])
        low = max(low, self._promotions.lowest(operand.dtype))
        result = self.host.call(function, *types, bounds=(low, max(low, *(type.bounds[1] for type in types))))
        return self._step(result, operand, types)

    def raised(self, type: Node, kind: Kind) -> Node:
        """The same type, raised to a float if `kind` is FLOATING, or from bool to int64 if INTEGRAL."""
        if self.lowest(type) >= kind:
            return type
        result = self.host.call(_RAISING[kind], type, bounds=(kind, max(kind, type.bounds[1])))
        return self._step(result, self._promotions.raised(self._operand(type), kind), [type])

    def complex_to_float(self, type: Node) -> Node:
        if type.bounds[1] < Kind.COMPLEX:
            return type
        bounds = (min(type.bounds[0], Kind.FLOATING), Kind.FLOATING)
        own = self._operand(type)
        dtype = self._promotions.unrelated(
            (own.dtype, "real"), min(self.lowest(type), Kind.FLOATING), own.dtype.can_be_number
        )
        return self._step(
            self.host.call(functions.COMPLEX_TO_FLOAT, type, bounds=bounds), TypeFacts(dtype, own.rank)
        )

    def with_dtype(self, dtype: Node, shaped_by: Sequence[Node]) -> Node:
        """The type of a step on `shaped_by` whose result has the given dtype."""
        result = self.host.call(functions.ELEMENTWISE, dtype, *shaped_by, bounds=dtype.bounds)
        rank = promotion.rank_of([self._operand(type) for type in shaped_by])
        return self._step(
            result, TypeFacts(self._classes_of_dtypes.get(dtype) or self.dtype_class(dtype), rank)
        )

    def broadcast(self, type: Node, shaped_by: Sequence[Node]) -> Node:
        """Returns `type` broadcast with operands that have no say in the dtype, such as a condition."""
        comparison = self.with_dtype(self.host.constant(dtypes.BOOL), [type])
        if all(each in (type, comparison) or not self.can_be_tensor(each) for each in shaped_by):
            if not self.dtype_class(type).can_be_number:
                return type
        result = self.host.call(functions.ELEMENTWISE, self.dtype_of(type), *shaped_by, bounds=type.bounds)
        rank = promotion.rank_of([self._operand(each) for each in shaped_by])
        return self._step(result, self._as_tensor(type, rank), [type])

    def formatted(self, type: Node, memory_format: Node) -> Node:
        if memory_format is self.host.none:
            return type
        if memory_format.value == "torch.contiguous_format":
            result = self.host.call(functions.CONTIGUOUS, type, bounds=type.bounds)
        else:
            result = self.host.call(functions.FORMATTED, type, memory_format, bounds=type.bounds)
        return self._step(result, self._as_tensor(type, self._operand(type).rank), [type])

    def autocast(self, rule: functions.Function, type: Node, *options: Node) -> Node:
        """The type of a function's result under autocast. It is computed in the same dtype as without."""
        result = self.host.call(rule, type, *options, bounds=type.bounds)
        return self._step(result, self._operand(type), [] if rule is functions.TO_HALF else [type])

    def widened(self, type: Node) -> Node:
        """The type in which a sum or a product takes its terms: int64, unless they are floats."""
        if self.lowest(type) >= Kind.FLOATING:
            return type
        bounds = (max(type.bounds[0], Kind.INTEGRAL), max(type.bounds[1], Kind.INTEGRAL))
        result = self.host.call(functions.WIDENED, type, bounds=bounds)
        if bounds == INTEGER:
            dtype = self._promotions.constant(dtypes.BY_NAME["int64"])
        else:
            dtype = self._promotions.unrelated((self.dtype_class(type), "widened"), bounds[0])
        return self._step(result, TypeFacts(dtype, self._operand(type).rank))

    def statistic(self, terms: Node, dims: Node | None, number: int, is_reduced: bool) -> Node:
        """The type of the op's statistic `number`, over `dims`, or over all the terms if that is None."""
        function = functions.OVER if dims else functions.OVER_ALL if is_reduced else functions.SHAPED_LIKE
        options = *([dims] if dims else []), self.host.constant(number)
        result = self.host.call(function, terms, *options, bounds=terms.bounds)
        self.tensors.add(result)
        self._statistics[result] = terms, dims, function
        rank = frozenset() if function is functions.OVER_ALL else self._operand(terms).rank
        self._reduced_ranks.update([rank] if dims and rank else ())
        return self._step(result, self._as_tensor(terms, rank))

    def whole(self, layout: Node, parts: Sequence[Node]) -> Node:
        """The type of a cat of `parts`."""
        bounds = (max(part.bounds[0] for part in parts), max(part.bounds[1] for part in parts))
        operand = self._promotions.joined([self._as_tensor(part, None) for part in parts])
        return self._step(self.host.attribute(layout, "whole", bounds), operand)

    def rearranged(self, result: Node) -> Node:
        """Registers a step that has the dtype of its first arg and a shape of its own, as `x[index]` has."""
        return self._step(result, self._as_tensor(result.args[0], frozenset([result])))

    def stored(self, target: Node, value: Node) -> Node:
        """The type of `target` after an operation in place."""
        result = self.host.call(functions.STORED, target, value, bounds=either(target, value))
        own = self._operand(target)
        return self._step(result, self._operand(result) if own.dtype.can_be_number else own)

    def select(self, condition: Node, a: Node, b: Node) -> Node:
        """The type of a conditional."""
        result = self.host.select(condition, a, b)
        # For two cats, choose between their layouts, which `bind` needs anyway, and take the type from that.
        if result.code is Code.SELECT and _is_whole(a) and _is_whole(b):
            layout = self.host.select(condition, a.args[0], b.args[0])
            return self._step(self.host.attribute(layout, "whole", result.bounds), self._operand(result))
        if a in self._covers and b in self._covers and result not in self._covers:
            self._covers[result] = (self._covers[a] | _bit(a)) & (self._covers[b] | _bit(b))
        elif a in self.tensors and b in self.tensors:
            self.tensors.add(result)
        return result

    def set_gradient(self, type: Node, same_as: Node | None) -> None:
        """Makes `type` the type of all derivatives. `same_as` is a forward type known to have its dtype."""
        dtype = self.dtype_class(same_as) if same_as else self._promotions.unrelated(type, Kind.FLOATING)
        self.gradient = self._step(type, TypeFacts(dtype, None))

    def dtype_of(self, type: Node) -> Node:
        if type in self._covers:
            dtype = self.host.attribute(type, "dtype", type.bounds)
        else:
            dtype = self.host.call(functions.DTYPE_OF, type, bounds=type.bounds)
        self._classes_of_dtypes[dtype] = self._promotions.as_tensor(self.dtype_class(type))
        return dtype

    def _operand(self, type: Node) -> TypeFacts:
        if type not in self._operands:
            if type.code is Code.SELECT:
                condition, a, b = type.args
                operand = self._promotions.either(condition, self._operand(a), self._operand(b))
            elif isinstance(type.value, DType):
                operand = TypeFacts(self._promotions.constant(type.value), frozenset())
            else:  # a Python number, or a type of which nothing is known
                rank = frozenset([type] if type.value is functions.STORED else [])
                operand = TypeFacts(
                    self._promotions.unrelated(type, type.bounds[0], can_be_number=True), rank
                )
            self._operands[type] = operand
        return self._operands[type]

    def _promoted(self, types: Sequence[Node], lowest: Kind) -> TypeFacts:
        """Promotes the types. A Python number counts only if it can be of a higher kind than the tensors."""
        tensors = [type for type in types if self.can_be_tensor(type)] or types
        operand = self._promotions.joined([self._operand(type) for type in tensors])
        floor = max(lowest, self._promotions.lowest(operand.dtype), *(type.bounds[0] for type in tensors))
        numbers = [type for type in types if type not in tensors and type.bounds[1] > floor]
        if any(low != high for low, high in (number.bounds for number in numbers)):
            return self._promotions.joined([self._operand(type) for type in (*tensors, *numbers)])
        return (
            self._promotions.raised(operand, max(number.bounds[0] for number in numbers))
            if numbers
            else operand
        )

    def _adds_nothing(self, type: Node, to: Sequence[Node]) -> bool:
        """Whether `type` is a statistic, and promoting with it leaves the types `to` as they are."""
        if type not in self._statistics:
            return False
        terms = self._statistics[type][0]
        is_alike = (self._statistics.get(other) == self._statistics[type] for other in to)
        return any(is_alike) or any(
            other is terms or self._covers.get(other, 0) & _bit(terms) for other in to
        )

    def _is_unchanged(self, type: Node, by: Sequence[Node]) -> bool:
        """Whether `type` is a step's type that keeps its dtype and shape when it is promoted with `by`."""
        if type not in self._covers:
            return False
        others = (other for other in by if other is not type and not self._covers[type] & _bit(other))
        return all(other.bounds[1] <= self.lowest(type) and not self.can_be_tensor(other) for other in others)

    def _as_tensor(self, type: Node, rank: promotion.Rank) -> TypeFacts:
        own = self._operand(type)
        dtype = self._promotions.as_tensor(own.dtype)
        return promotion.with_rank(own, rank) if dtype is own.dtype else TypeFacts(dtype, rank)

    def _step(self, result: Node, operand: TypeFacts, promoted: Sequence[Node] = ()) -> Node:
        """Registers `result` as the type of a step, into which the `promoted` types went."""
        self._covers[result] = reduce(or_, (_bit(t) | self._covers.get(t, 0) for t in promoted), 0)
        if result.bounds == BOOLEAN:
            operand = TypeFacts(self._promotions.constant(dtypes.BOOL), operand.rank)
        self._operands[result] = operand
        return result


def _is_whole(type: Node) -> bool:
    return type.code is Code.ATTRIBUTE and type.value == "whole"


def _bit(node: Node) -> int:
    return 1 << node.number
