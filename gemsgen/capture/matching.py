"""Finds where a user's op can stand for the steps of a region.

The op's formula has to be the same as those steps, but for these differences. A parameter can stand for any
tensor or constant of its type. A run of casts and reshapes can stand for any run that has the same effect on
the tensor that was seen, so `y.to(x.dtype)` matches `y.to(torch.bfloat16)`, or `y` alone in float32.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import torch

from ..errors import Mistake
from ..package.manifest import Entry
from ..runtime.shapes import meta
from ..runtime.shapes.meta import Meta
from ..spec.formula import Formula
from ..spec.op_spec import Spec
from ..spec.signature import REQUIRED
from . import terms
from .terms import CONSTANT, PARAMETER, Term

_CASTS = (".to()", ".type_as()", ".float()", ".double()", ".half()", ".bfloat16()")
_RESHAPES = (".flatten()", ".squeeze()", ".unsqueeze()")


class Pattern(NamedTuple):
    """An op of the user's, as terms."""

    name: str
    parameters: tuple[Term, ...]
    results: tuple[Term, ...]
    dtypes: Sequence[str]  # as in the spec

    @property
    def ends_in_cast(self) -> bool:
        return self.results[0].head in _CASTS


class Match(NamedTuple):
    """All its terms are the region's, or constants."""

    arguments: tuple[Term, ...]  # one for each of the op's parameters
    results: tuple[Term, ...]
    computed: frozenset[Term]  # the steps that the op does the work of


def patterns_of(ops: Sequence[tuple[Spec | Entry, Formula]]) -> list[Pattern]:
    """Those of the ops of one package whose formulas say all that they do, forward and backward."""
    plain = [(op, formula) for op, formula in ops if not (op.promotion or op.grad or _writes(op, formula))]
    functions = {
        name: terms.Function(op.parameters, formula.body, formula.result)
        for op, formula in plain
        for name in (op.name, *op.aliases)
    }
    found = []
    for op, _ in plain:
        parameters = tuple(Term(PARAMETER, value=each) for each in op.parameters)
        callees = {name: each for name, each in functions.items() if name not in (op.name, *op.aliases)}
        with suppress(Mistake):
            results = terms.results_of(functions[op.name], parameters, callees)
            found.append(Pattern(op.name, parameters, results, op.dtypes))
    return found


def _writes(op: Spec | Entry, formula: Formula) -> bool:
    """Whether it does more to an argument in `mutates` than pass it to one call, as a region would."""
    uses = [getattr(node, "id", "") for node in formula.nodes()]
    return any(name in formula.assigned() or uses.count(name) > 1 for name in filter(None, op.mutates))


def computed_in(results: Sequence[Term]) -> list[Term]:
    return [term for term in terms.walk(results) if term.seen and term.seen.is_computed]


def matches(pattern: Pattern, candidates: Sequence[Term]) -> Iterator[Match]:
    """Yields the ways in which the op's results can be some of the `candidates`."""

    def extended(state: _State, results: tuple[Term, ...]) -> Iterator[Match]:
        if len(results) == len(pattern.results):
            yield from filter(None, [state.finished(pattern, results)])
            return
        for candidate in (each for each in candidates if each not in results):
            for further in state.unified([(pattern.results[len(results)], candidate)]):
                yield from extended(further, (*results, candidate))

    return extended(_State({}, ()), ())


def is_whole_match(pattern: Pattern, results: Sequence[Term]) -> bool:
    """Whether the op can stand for the whole region that has these results."""
    steps = frozenset(computed_in(results))
    return len(pattern.results) == len(results) and any(
        each.computed == steps for each in matches(pattern, results)
    )


class _State(NamedTuple):
    """A match so far. In each pair the op's term comes first, and the region's second."""

    met: Mapping[Term, Term]
    # These are as `_run_of` gives them, and their effects are compared last.
    runs: tuple[tuple[list[Term], list[Term]], ...]

    def unified(self, pairs: Sequence[tuple[Term, Term]]) -> Iterator[_State]:
        met, pending = dict(self.met), list(pairs)
        while pending:
            wanted, found = pending.pop()
            ours, theirs = _run_of(wanted), _run_of(found)
            if wanted.head != PARAMETER and found.seen and (ours[1:] or theirs[1:]):
                # A parameter can also be a tensor in the middle of the region's run.
                for length in range(len(theirs), 0 if ours[-1].head == PARAMETER else len(theirs) - 1, -1):
                    state = _State(met, (*self.runs, (ours, theirs[:length])))
                    yield from state.unified([*pending, (ours[-1], theirs[length - 1])])
                return
            if wanted in met and (found.seen or wanted.head == PARAMETER):
                if not _are_same(met[wanted], found):
                    return
            elif (operands := _paired(wanted, found, met)) is None:
                return
            else:
                met[wanted] = found
                pending += operands
        yield _State(met, self.runs)

    def finished(self, pattern: Pattern, results: tuple[Term, ...]) -> Match | None:
        met = dict(self.met)
        try:
            if not all(_have_same_effect(ours, theirs, met) for ours, theirs in self.runs):
                return None
        # The op's run does not suit the tensor.
        except (AttributeError, LookupError, RuntimeError, TypeError):
            return None
        if any(each not in met and each.value.default is REQUIRED for each in pattern.parameters):
            return None
        arguments = tuple(met.get(each) or terms.default_of(each.value) for each in pattern.parameters)
        inside = [found for wanted, found in met.items() if wanted.head != PARAMETER]
        inside += [term for _, theirs in self.runs for term in theirs[:-1]]
        computed = frozenset(term for term in inside if term.seen and term.seen.is_computed)
        is_sound = computed.issuperset(results) and computed.isdisjoint(terms.walk(arguments))
        return Match(arguments, results, computed) if is_sound and _accepts(pattern, arguments) else None


def _accepts(pattern: Pattern, arguments: Sequence[Term]) -> bool:
    tensors = [Meta(each.seen.dtype, each.seen.shape, (), "") for each in arguments if each.seen]
    try:
        meta.accept(pattern.dtypes, pattern.name, *tensors)
    except NotImplementedError:
        return not pattern.dtypes
    return True


def _paired(wanted: Term, found: Term, met: Mapping[Term, Term]) -> list[tuple[Term, Term]] | None:
    """The pairs of operands that have to match too, or None if the two terms cannot match."""
    if wanted.head == PARAMETER:
        return [] if terms.takes(wanted.value, found) else None
    if wanted.head == CONSTANT:
        return [] if _are_same(wanted, found) else None
    keywords = dict(found.keywords)
    if found.seen:
        if any(term is found and other.head != PARAMETER for other, term in met.items()):
            return None  # the op would compute twice what the region computes once, which may be a draw
        left_out = wanted.keywords.keys() & found.seen.defaults.keys() - keywords.keys()
        keywords |= {key: terms.constant(found.seen.defaults[key]) for key in left_out}
    if (wanted.head, len(wanted.parts), wanted.keywords.keys()) != (
        found.head,
        len(found.parts),
        keywords.keys(),
    ):
        return None
    return [
        *zip(wanted.parts, found.parts, strict=True),
        *((wanted.keywords[k], keywords[k]) for k in keywords),
    ]


def _are_same(a: Term, b: Term) -> bool:
    return a is b or (a.head == b.head == CONSTANT and repr(a.value) == repr(b.value))


def _run_of(term: Term) -> list[Term]:
    """The casts and reshapes that end in a term, from the last to the first, and then their source."""
    is_cast = term.head in _CASTS and len(term.operands) <= 2 and term.keywords.keys() <= {"dtype"}
    is_reshape = term.head in _RESHAPES and all(each.head == CONSTANT for each in term.operands[1:])
    return [term, *_run_of(term.parts[0])] if is_cast or is_reshape else [term]


def _have_same_effect(ours: Sequence[Term], theirs: Sequence[Term], met: dict[Term, Term]) -> bool:
    """Tries the op's run on a meta tensor.

    A parameter that only a cast reads gets the region's dtype, or the tensor that the region takes that from.
    """
    likes = [each for term in theirs[:-1] for each in term.operands[1:] if each.seen]
    seen = [term.seen for term in theirs if term.seen]

    def value_of(term: Term) -> Any:
        if term.head == PARAMETER and "dtype" in term.value.types:
            return met.setdefault(term, terms.constant(seen[0].dtype)).value
        if term.head == PARAMETER and term.value.can_be_tensor and term not in met:
            met[term] = likes[0]
        if term.head == CONSTANT:
            return term.value
        if term.head == ".dtype":
            return value_of(term.parts[0]).dtype
        if term in met:
            tensor: Any = met[term].seen
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if not _run_of(term)[1:]:
            raise KeyError(term)
        source, *args = map(value_of, term.parts)
        return getattr(source, term.head[1:-2])(*args, **{k: value_of(v) for k, v in term.keywords.items()})

    def casts(tensors: Sequence[Any]) -> list[torch.dtype]:
        return [dtype for dtype, _ in groupby(each.dtype for each in tensors)]

    tensors = list(map(value_of, ours))
    return casts(tensors) == casts(seen) and tensors[0].shape == seen[0].shape
