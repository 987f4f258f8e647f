"""What the compiler can know about dtypes, which a call decides only at run time.

Torch converts the operands of each step to the step's own dtype. A kernel that spelled out all those
conversions would be hard to read, and most of them either change nothing or are what Triton does by itself.
This module finds those. It has to allow for one rule in which torch and Triton differ: in torch a 0-dim
float64 tensor gives way to a float32 tensor with dimensions, and in Triton the wider operand always wins.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from . import dtypes
from .dtypes import DType, Kind


@dataclass(eq=False)
class DtypeClass:
    """A set of steps that are computed in the same dtype in every call."""

    floor: Kind  # the dtype is of this kind or a higher one, even without the op's dtype checks
    can_be_number: bool  # a call can compute it from Python numbers alone, which are kept in double precision
    operands: frozenset[DtypeClass] = frozenset()  # the classes that it is the direct promotion of, if any
    covers: frozenset[DtypeClass] = frozenset()  # every class promoted into it, directly or not
    constant: DType | None = None  # the dtype itself, if it is known


# Torch promotes an operand by its dtype and by whether it is 0-dim. A Rank says what is known of that: it is
# a set of tensors, and the operand has dimensions if any of them has. None means that it always has some.
Rank = frozenset[Hashable] | None


@dataclass(frozen=True)
class TypeFacts:
    """What is known at build time of one type, as far as it matters to promotion."""

    dtype: DtypeClass
    rank: Rank
    covers: frozenset[tuple[DtypeClass, Rank]] = frozenset()  # the operands that were promoted into it

    def absorbs(self, other: TypeFacts) -> bool:
        """Whether promoting this operand with `other` leaves this one's dtype as it is."""
        return (other.dtype, other.rank) in self.covers or (
            other.dtype is self.dtype and _outranks(self.rank, other.rank)
        )


class Promotions:
    """Makes the `TypeFacts` of each type of one op. Equal derivations give the same `DtypeClass`."""

    def __init__(self) -> None:
        self._classes: dict[Hashable, DtypeClass] = {}
        self._checked: dict[frozenset[DtypeClass], Kind] = {}
        self._ranks: list[tuple[Rank, Rank]] = []
        self.tensor_parameters: frozenset[DtypeClass] = frozenset()  # every call has a tensor among these

    def unrelated(self, key: Hashable, lowest: Kind, can_be_number: bool = False) -> DtypeClass:
        """Returns the class for `key`, which has no known relation to any other class."""
        return self._classes.setdefault(key, DtypeClass(lowest, can_be_number))

    def constant(self, dtype: DType) -> DtypeClass:
        computed = dtypes.FLOAT32 if dtype in (*dtypes.HALVES, *dtypes.FLOAT8S) else dtype
        return self._classes.setdefault(computed, DtypeClass(computed.kind, False, constant=computed))

    def joined(self, operands: Sequence[TypeFacts]) -> TypeFacts:
        """The result of promoting the operands together."""
        deciding: list[TypeFacts] = []
        for operand in operands:
            if not any(other.absorbs(operand) for other in deciding):
                deciding = [*(other for other in deciding if not operand.absorbs(other)), operand]
        # A bool gives way to every other dtype.
        deciding = [each for each in deciding if each.dtype.constant is not dtypes.BOOL] or deciding[:1]
        classes = frozenset(each.dtype for each in deciding)
        if len(classes) == 1 and not any(each.can_be_number for each in classes) or len(deciding) == 1:
            dtype = deciding[0].dtype
        else:
            key = frozenset((each.dtype, each.rank) for each in deciding)
            dtype = self._classes.get(key) or self._classes.setdefault(key, self._promotion_of(classes))
        covers = frozenset(pair for each in operands for pair in ((each.dtype, each.rank), *each.covers))
        return TypeFacts(dtype, rank_of(operands), covers)

    def raised(self, operand: TypeFacts, kind: Kind) -> TypeFacts:
        """Returns the operand after a step with a Python number of that kind, as in `integers * 0.5`."""
        own = operand.dtype
        if self.lowest(own) >= kind:
            return operand
        raised = DtypeClass(kind, own.can_be_number, covers=own.covers | {own})
        dtype = self._classes.setdefault((own, kind), raised)
        return TypeFacts(dtype, operand.rank, operand.covers | {(own, operand.rank)})

    def as_tensor(self, dtype: DtypeClass) -> DtypeClass:
        """The class of a tensor of that dtype, which is not kept in double precision as a number is."""
        return self.unrelated((dtype, "tensor"), self.lowest(dtype)) if dtype.can_be_number else dtype

    def either(self, condition: Hashable, a: TypeFacts, b: TypeFacts) -> TypeFacts:
        """Returns the operand for `a if condition else b`."""
        dtype = a.dtype
        if b.dtype is not dtype:
            lowest, can_be_number = (
                min(map(self.lowest, (dtype, b.dtype))),
                dtype.can_be_number or b.dtype.can_be_number,
            )
            dtype = self.unrelated((condition, dtype, b.dtype), lowest, can_be_number)
        rank = a.rank if a.rank == b.rank else frozenset([(condition, a.rank, b.rank)])
        return TypeFacts(dtype, rank, a.covers & b.covers)

    def lowest(self, dtype: DtypeClass) -> Kind:
        """The lowest kind that the dtype can be of, in a call that passes the checks made so far."""
        checks = (
            kind
            for checked, kind in self._checked.items()
            if kind > dtype.floor and checked - {dtype} <= dtype.covers
        )
        return max(checks, default=dtype.floor)

    def only_widens(self, operand: TypeFacts, highest: Kind, step: TypeFacts) -> bool:
        """Whether converting an operand, of kind `highest` or lower, to its step's dtype cannot narrow it."""
        if highest < self.lowest(step.dtype) or operand.dtype.constant is dtypes.BOOL:
            return True
        if not step.absorbs(operand) or (operand.dtype.can_be_number and not step.dtype.can_be_number):
            return False
        # No float is computed in less than float32.
        return self.outranks(operand, step) or operand.dtype.constant is dtypes.FLOAT32

    def outranks(self, operand: TypeFacts, step: TypeFacts) -> bool:
        """Whether the operand has dimensions whenever the step has, by the checks made so far."""
        rank = operand.rank
        for _ in self._ranks:  # one fact can lead to another, so go over them once for each
            for larger, smaller in self._ranks:
                rank = _broadcast([rank, smaller]) if _outranks(rank, larger) else rank
        return _outranks(rank, step.rank)

    def note_check(self, classes: Iterable[DtypeClass], lowest: Kind) -> None:
        """Records a dtype check: in any call that passes it, `classes` promote to `lowest` or higher."""
        checked = frozenset(classes)
        self._checked[checked] = max(lowest, self._checked.get(checked, lowest))

    def note_ranks(self, larger: Rank, smaller: Rank) -> None:
        """Records a shape check: in any call that passes it, `larger` has dimensions if `smaller` has."""
        self._ranks.append((larger, smaller))

    def _promotion_of(self, classes: frozenset[DtypeClass]) -> DtypeClass:
        covers = classes.union(*(each.covers for each in classes))
        can_be_number = all(each.can_be_number for each in classes) and not self.tensor_parameters <= covers
        return DtypeClass(max(each.floor for each in classes), can_be_number, classes, covers)


def rank_of(operands: Sequence[TypeFacts]) -> Rank:
    """Returns the rank of the operands when they are broadcast together."""
    return _broadcast([operand.rank for operand in operands])


def _broadcast(ranks: Sequence[Rank]) -> Rank:
    return None if None in ranks else frozenset(tensor for rank in ranks for tensor in rank or ())


def with_rank(operand: TypeFacts, rank: Rank) -> TypeFacts:
    """Returns the operand with another rank. It keeps its `covers` only if it cannot have become 0-dim."""
    return replace(operand, rank=rank) if _outranks(rank, operand.rank) else TypeFacts(operand.dtype, rank)


def _outranks(a: Rank, b: Rank) -> bool:
    """Whether `a` has dimensions whenever `b` has."""
    return a is None or (b is not None and b <= a)
