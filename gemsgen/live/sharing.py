"""Keeps a decorated function's tensors sharing memory as they would in Python.

An op's results are all new tensors. So a result that is a view of an argument, or of another result, is left
out of the op, and torch makes it after the call.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, combinations, count
from typing import Any

import torch
from torch.func import debug_unwrap

from ..errors import GemsgenError
from ..spec.aliases import (
    MAY_COPY,
    MAY_STAY_EXPANDED,
    PAIR,
    elements_read,
    field_of,
    is_expansion,
    is_in_place,
    is_split,
    is_view_or_copy,
    may_copy,
    may_overlap,
    method_of,
    operand_of,
    sources_of,
    steps_to,
)
from ..spec.in_place import changed_name
from ..spec.python.frames import names_in
from . import questions

Holds = Callable[[Sequence[ast.stmt], ast.expr], bool]  # says whether a test holds after some statements
_SOURCE = "source__"


class Views:
    """Follows the results of statements back to the tensors that they may be views of."""

    def __init__(
        self, statements: Sequence[ast.stmt], tensors: Collection[str], results: Sequence[ast.expr]
    ) -> None:
        self._tensors, self._numbers = tensors, count()
        self._current: dict[str, str] = {}  # each assignment gets a name of its own here
        self._values: dict[str, list[ast.expr]] = {}  # what each of those names may have been assigned
        self._mentions: dict[str, list[ast.Name]] = {}  # the nodes in `statements` that each stands for
        nodes = [node for root in (*statements, *results) for node in ast.walk(root)]
        self.has_arms = any(isinstance(each, ast.If | ast.IfExp) for each in nodes)
        self._may_overlap = self.has_arms or any(map(may_overlap, nodes))
        self._detaches = any(method_of(each) == "detach_" for each in nodes)
        self._statements = self._renamed_all(statements)
        self._results = [self._renamed(each) for each in results]
        self._returned = self._whole_results(lambda _: True)

    def _whole_results(self, keeps: Callable[[ast.expr], bool]) -> dict[str, int]:
        """The names of the values that are returned whole, each with the first result that is that value."""
        found: dict[str, int] = {}
        for index, result in enumerate(self._results):
            if isinstance(result, ast.Name) and not self._leads_to(result, self._tensors, keeps):
                found.setdefault(result.id, index)
        return found

    def shared_locals(self, holds: Holds) -> list[str]:
        """The locals that are no results, but that several results may be views of, other than by a split.

        If such a local's name is later assigned again, the statements get another name for that local.
        """
        found = dict[str, set[int]]()
        for own, sharers in self._viewed_locals():
            if not any(sharers <= each for each in found.values()) and self._is_tensor(own, holds):
                found[own] = sharers
        return list(map(self._lasting_name, found))

    def _viewed_locals(self) -> Iterator[tuple[str, set[int]]]:
        """The same locals, the last one first, with their sharers. Such a local may also hold a tuple."""
        for own in reversed(self._values):
            if len(sharers := self._sharers(own)) > 1:
                is_covered = self._leads_to(ast.Name(own), [*self._tensors, *self._returned], lambda _: False)
                if not is_covered and (self._may_overlap or not self._are_parts(sharers, own)):
                    yield own, sharers

    def overlap(self, views: Collection[int], holds: Holds) -> bool:
        """Whether results overlap in a tensor that the op cannot return as it is.

        That tensor is expanded, or is a temporary that has been split, or is an item of a tuple.
        """
        own = {index: each for index, each in enumerate(self._results) if index not in views}
        viewed = (index for name, index in self._returned.items() if self._sharers(name) & set(views))
        for result in (own[index] for index in viewed if index in own):
            if any(map(is_expansion, self._steps_to(result, MAY_STAY_EXPANDED))):
                return True
        steps = {index: self._steps_to(each, MAY_COPY) for index, each in own.items()}
        causes = {index: set(filter(may_overlap, each)) for index, each in steps.items()}
        is_possible = (
            any(one & other for one, other in combinations(causes.values(), 2))
            or any(causes[index] and any(map(is_split, steps[index])) for index in own)
            or any(
                len(sharers & own.keys()) > 1 and not self._is_tensor(name, holds)
                for name, sharers in self._viewed_locals()
                if not self._are_fields(sharers, name)
            )
        )
        test = ast.Call(ast.Name(questions.ARE_APART), list(own.values()), [])
        return is_possible and not holds(self._statements, test)

    def _steps_to(self, value: ast.expr, past: Collection[str]) -> set[ast.expr]:
        """As `steps_to`, and on through the locals."""
        steps = set(steps_to(value, past))
        earlier = (each for step in steps for each in self._values.get(getattr(step, "id", ""), ()))
        return steps.union(*(self._steps_to(each, past) for each in earlier))

    def _are_fields(self, sharers: set[int], pair: str) -> bool:
        """Whether those results are just the local's two fields, as in `best.values, best.indices`."""
        fields = [self._results[index] for index in sharers]
        own = {field_of(each) for each in fields if getattr(getattr(each, "value", None), "id", "") == pair}
        return len(fields) == 2 and own == set(PAIR)

    def computed_locals(self, views: Collection[int], holds: Holds) -> list[str]:
        """The computed tensors that are no results, but that the views need, as for a shape or a dtype."""
        found, wanted = list[str](), names_in(self._results[index] for index in views)
        for own in (each for each in reversed(self._values) if each in wanted and each not in self._returned):
            is_view = self._leads_to(ast.Name(own), [*self._tensors, *self._returned], lambda _: True)
            if not is_view and self._is_tensor(own, holds):
                found.append(own)
            else:
                wanted |= names_in(self._values[own])
        return list(map(self._lasting_name, found))

    def _is_tensor(self, own: str, holds: Holds) -> bool:
        return holds(self._statements, ast.parse(f"torch.is_tensor({own})", mode="eval").body)

    def _sharers(self, own: str) -> set[int]:
        """The positions of the results that may be views of a local."""
        return {i for i, each in enumerate(self._results) if self._leads_to(each, [own], lambda _: True)}

    def _are_parts(self, sharers: set[int], whole: str) -> bool:
        """Whether each of those results has another part of one split of the local, or of a view of it."""
        for split in (value for own in self._values.values() for value in own if is_split(value)):
            parts = [self._sharers(name) & sharers for name, own in self._values.items() if own[0] is split]
            are_apart = all(len(each) <= 1 for each in parts) and sorted(chain(*parts)) == sorted(sharers)
            if are_apart and self._leads_to(split, [whole], lambda _: True):
                return True
        return False

    def _lasting_name(self, own: str) -> str:
        for node in self._mentions[own] if own not in self._current.values() else ():
            node.id = own
        return self._mentions[own][0].id

    def positions(self, holds: Holds) -> list[int]:
        """The positions of the results that are views. `maker` then goes by the same answers."""

        def keeps(call: ast.expr) -> bool:
            source = operand_of(call)  # which is evaluated once, as a view is a new object each time
            on_source = copy.deepcopy(call, {id(source): ast.Name(_SOURCE)})
            statements = [*self._statements, ast.Assign([ast.Name(_SOURCE)], source)]
            return holds(statements, ast.Compare(on_source, [ast.Is()], [ast.Name(_SOURCE)]))

        self._returned = self._whole_results(keeps)

        def is_view(index: int, result: ast.expr) -> bool:
            others = [name for name, first in self._returned.items() if first != index]
            return self._leads_to(result, [*self._tensors, *others], keeps)

        return [index for index, result in enumerate(self._results) if is_view(index, result)]

    def can_wait(self, views: Collection[int], may_change_later: bool) -> bool:
        """Whether the views are the same if torch takes them after the op, and so after all its changes.

        `may_change_later` says that a tensor may be changed in place after a view of it has been taken.
        """
        _, steps, results = self._after(views)
        roots = [*self._tensors, *self._returned]
        read = (name for step in (*steps, *results) for name in elements_read(step))
        nodes = [node for step in (*steps, *results) for node in ast.walk(step)]
        computes = any(self._leads_to(name, roots, lambda _: True) for name in read)
        computes |= any(method_of(node) in questions.FACTORIES for node in nodes)
        may_differ = self._detaches or any(map(is_view_or_copy, nodes))
        return not (computes or (may_change_later and may_differ))

    def maker(
        self, views: Collection[int], parameters: Sequence[str]
    ) -> tuple[Callable[..., Any], list[str]]:
        """A function that gives all the results, from the op's and then from the parameters in the list."""
        given, steps, results = self._after(views)
        names = names_in([*steps, *results])
        used = [name for name in parameters if name in names]
        return questions.function_of([*given, *used], steps, ast.Tuple(results)), used

    def _after(self, views: Collection[int]) -> tuple[list[str], list[ast.stmt], list[ast.expr]]:
        """Names for the op's results, the statements that follow the op, and then all the results."""
        own = [index for index in range(len(self._results)) if index not in views]
        given = {index: f"result__{index}" for index in own}
        made = {name: given[index] for name, index in self._returned.items() if index in given}
        statements = [new for each in self._statements for new in self._after_op(each, made)]
        results = [
            ast.Name(given[i]) if i in given else without_updates(r) for i, r in enumerate(self._results)
        ]
        return [*given.values()], questions.needed(statements, names_in(results)), results

    def _after_op(self, statement: ast.stmt, made: dict[str, str]) -> list[ast.stmt]:
        """The op has made the changes in place, and has computed the values in `made`."""
        match statement:
            case ast.With(items=items, body=body):
                inner = [new for each in body for new in self._after_op(each, made)]
                return [ast.With(items, inner)] if inner else []
            case ast.Assign(targets=[ast.Name() | ast.Tuple() as target], value=value):
                names = [each.id for each in getattr(target, "elts", [target])]
                if own := [ast.Assign([ast.Name(n)], ast.Name(made[n])) for n in names if n in made]:
                    others = ast.Tuple([ast.Name("unused__" if each in made else each) for each in names])
                    return [ast.Assign([others], without_updates(value)), *own] if names[1:] else [*own]
        if (changed := changed_name(statement)) and self._leads_to(
            ast.Name(changed), [*self._tensors, *made], lambda _: True
        ):
            return []
        return [] if isinstance(statement, ast.Expr) else [without_updates(statement)]

    def _leads_to(self, value: ast.expr, roots: Collection[str], keeps: Callable[[ast.expr], bool]) -> bool:
        """`keeps` says whether a step that may copy returns its tensor itself."""
        for source in sources_of(value):
            if isinstance(source, ast.Name):
                earlier = self._values.get(source.id, ())
                if source.id in roots or any(self._leads_to(each, roots, keeps) for each in earlier):
                    return True
            elif isinstance(source, ast.Attribute) and source.attr in PAIR:
                if self._leads_to(source.value, roots, keeps):
                    return True
            elif may_copy(source) and self._leads_to(operand_of(source), roots, keeps) and keeps(source):
                return True
        return False

    def _renamed_all(self, statements: Sequence[ast.stmt], is_conditional: bool = False) -> list[ast.stmt]:
        found: list[ast.stmt] = []
        for statement in statements:
            match statement:
                case ast.With(items=items, body=body):
                    found.append(ast.With(items, self._renamed_all(body, is_conditional)))
                case ast.If(test=test, body=body, orelse=orelse):
                    arms = (self._renamed_all(arm, True) for arm in (body, orelse))
                    found.append(ast.If(self._renamed(test), *arms))
                case ast.Assign(targets=[ast.Name() | ast.Tuple() as target], value=value):
                    found.append(self._assignment(target, self._renamed(value), is_conditional))
                case _:
                    found.append(self._renamed(statement))
        return found

    def _assignment(self, target: ast.expr, value: ast.expr, is_conditional: bool) -> ast.stmt:
        """Under a condition, a name may still hold its earlier value afterwards."""
        names = getattr(target, "elts", [target])
        are_apart = isinstance(target, ast.Tuple) and len(getattr(value, "elts", ())) == len(names)
        for position, name in enumerate(names):
            earlier = [self._renamed(name)] if is_conditional else []
            self._current[name.id] = f"{name.id}__{next(self._numbers)}"
            own = getattr(value, "elts", ())[position] if are_apart else value
            self._values[self._current[name.id]] = [own, *earlier]
        return ast.Assign([self._renamed(target)], value)

    def _renamed(self, root: Any) -> Any:
        renamed = copy.deepcopy(root)
        for old, new in zip(ast.walk(root), ast.walk(renamed), strict=True):
            if isinstance(old, ast.Name) and isinstance(new, ast.Name):
                new.id = self._current.get(old.id, old.id)
                self._mentions.setdefault(new.id, []).append(old)
        return renamed


def without_updates(root: Any) -> Any:
    return _Unchanged().visit(copy.deepcopy(root))


class _Unchanged(ast.NodeTransformer):
    """Turns `x.mul_(2)` into `x`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and is_in_place(node.func.attr):
            return self.visit(node.func.value)
        return self.generic_visit(node)


def twins(changed: tuple[bool, ...], *tensors: torch.Tensor) -> tuple[tuple[int, int], ...]:
    """The pairs of positions that have the same elements, where one of the two is changed in place.

    Raises if two tensors share only some elements.
    """
    pairs = [(i, j) for i, j in combinations(range(len(tensors)), 2) if changed[i] or changed[j]]
    if torch.compiler.is_compiling() or not all([type(each) in questions.PLAIN for each in tensors]):
        return tuple([(i, j) for i, j in pairs if tensors[i] is tensors[j]])
    storages = [debug_unwrap(each).untyped_storage() for each in tensors]
    return tuple(
        (i, j) for i, j in pairs if storages[i] is storages[j] and _are_twins(tensors[i], tensors[j])
    )


def _are_twins(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Under `vmap` and its kin, only the tensors inside the wrappers have memory."""
    inner = [debug_unwrap(each) for each in (a, b)]
    first, second = map(questions.placed, inner)
    is_trained = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if a is b or (first == second and inner[0] is a and inner[1] is b and not is_trained):
        return True
    if not questions.are_apart(*inner):
        raise GemsgenError(
            "a tensor that the function changes in place shares memory with another that it reads;"
            " clone() one of them"
        )
    return False
