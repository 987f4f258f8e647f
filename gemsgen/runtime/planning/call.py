"""What an op's `bind` function returns: the inputs that one call gives the body, and where its values go.

Wherever a dtype is asked for here, the `Meta` of a step of the formula can be given instead. It means the
dtype in which that step is computed, which is float32 for a half.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..shapes import meta
from ..shapes.meta import Meta
from ..shapes.origins import Matmul, MatmulInput

ADDEND = "+"  # an input whose name has this suffix is a `Load` that is added to the input without the suffix


class Load(NamedTuple):
    """An input that the kernel reads with `load`, which converts it to `step`'s dtype."""

    source: Any  # a tensor's Meta, or the number that a call passes in a tensor's place
    step: Meta | torch.dtype | None = None  # if None, the dtype in which the source itself is computed
    rounded_as: str = ""  # if it is rounded on its way into `step`, as in eager: its role in that step

    @property
    def conversions(self) -> tuple[torch.dtype, ...]:
        """The dtypes that it is converted to in turn: any half that it is rounded to, and then `dtype`."""
        if not (self.rounded_as and type(self.step) is Meta):
            return (self.dtype,)
        first = meta.operand_dtype(self.source, self.step, self.rounded_as)
        return (self.dtype,) if first in (self.dtype, meta.exact_dtype(self.source)) else (first, self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        if self.step is None:
            return meta.compute_dtype(meta.exact_dtype(self.source))
        return meta.computed_in(self.step)


def incoming(grad: Meta | None, step: Meta | torch.dtype | None = None) -> Load | None:
    """The `Load` for the gradient of one of several results. It is None if the loss does not use that one."""
    return None if grad is None else Load(grad, step)


class Reread(NamedTuple):
    """Lets a launch load the gradient of `argument`, if an earlier launch has written that gradient."""

    argument: Any
    incoming: Meta | None  # the gradient is this one under a mask, so it is exact if it has this dtype


class Scalar(NamedTuple):
    """A number that reaches the kernel at run time, in `step`'s dtype."""

    value: Any
    step: Meta | torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return meta.computed_in(self.step)


class Result(NamedTuple):
    """A tensor that a call computes. It takes one of the body's values, or one for each of its pieces.

    The result of a `cat` has pieces, and so has the gradient of an argument that is read through views.
    """

    meta: Any  # a Meta, or None if this call does not need the result
    # The views of the result that the values fill. A piece is None if this call's options leave it out.
    pieces: tuple[Meta | None, ...] = ()
    # For each value, the shape that it has before it is reduced to that of its piece; or None, as above.
    terms: tuple[Meta | None, ...] = ()
    combine: str = "sum"  # how terms are reduced: see `schedules/combining.py`
    peak: Meta | None = None  # for "sum_exp" of `x - peak`: the statistic that is the maximum of `x`
    along: Meta | None = None  # for a scan or a top-k: the positions along the dimension that it goes along
    is_reversed: bool = False  # a scan starts at the end, and a top-k takes the smallest terms
    is_saved: bool = False  # for a statistic: the backward body reads it, so a call may save it
    has_values: bool = True  # False for the gradient of an argument that no result depends on

    @property
    def value_count(self) -> int:
        return len(self.pieces or self.terms) or int(self.has_values)

    @property
    def picks(self) -> bool:
        """Whether one of its values is written by index."""
        return (
            self.meta is not None
            and not self.along
            and any(type(each) is Meta and each.selection.picked for each in self.pieces)
        )


class Destination(NamedTuple):
    """Where one of the body's values is written."""

    value: int  # the value's position among those that the body returns
    result: int  # a position in `Call.computed`
    steps: tuple[Any, ...]  # the steps of `shapes/view_steps.py` that select the piece from the result
    terms: Meta | None  # the shape of the value, if it is reduced to that of the piece


class Run(NamedTuple):
    """One run of a body on a tile. The planner can give a call several: see `core/runs.py`."""

    # For a parameter that does not get the input of its own name: the name of another input, or else the
    # positions of the earlier runs' values that add up to it.
    sources: Mapping[str, str | tuple[int, ...]] = {}
    # Inputs that are positions, each with a length. The run's values are 0 unless each is from 0 up to that.
    window: tuple[tuple[str, int], ...] = ()


class Call(NamedTuple):
    body: Any  # the op's `@triton.jit` function, which computes one tile
    # For each of the body's parameters: a Load, a Scalar, or a compile-time constant such as a flag or a
    # dtype. An input is None if this call's options leave it out of the formula.
    inputs: Mapping[str, Any]
    results: Sequence[Result]  # a backward call's end with the gradients of any projections
    # The results of the formula's reductions, each after those that it reads. Loads find them by their names.
    statistics: Sequence[Result] = ()
    terms: Meta | None = None  # stands for `Result.terms` where all the body's values have one shape
    votes: bool = False  # the body branches on a test of its whole tile, so its warps wait for each other
    cost: int = 0  # about how many divisions, roots and functions such as `exp` an element takes
    backward: Callable[..., Call] | None = None  # binds the backward kernel, given the incoming gradients
    # For each parameter that options can cut off: whether it reaches each result by differentiable steps.
    reaches: Mapping[str, tuple[bool, ...]] = {}
    saved: tuple[Meta, ...] = ()  # statistics that the call returns after its results, for its backward pass
    early: Call | None = None  # a backward call to run with this one, whose results are among `saved`
    checks: bool = True  # whether it checks its indices. A backward call has only those of its forward call.
    runs: tuple[Run, ...] = (Run(),)
    frees: str = ""  # an argument that the caller has no more use for, and that may be left empty

    @property
    def is_heavy(self) -> bool:
        """Whether it has so much arithmetic, or so many runs, that registers hold only a few elements."""
        return self.cost >= 5 or len(self.runs) > 2

    @property
    def computed(self) -> list[Result]:
        """The results and the statistics, in the order of the body's values."""
        return [*self.results, *self.statistics]

    @property
    def picks(self) -> bool:
        """Whether the body reads or writes by index."""
        loads = any(each.selection.picked for each in self.tensors().values())
        return loads or any(result.picks for result in self.computed)

    @property
    def run_length(self) -> int:
        """How many values one run of the body gives."""
        return sum(result.value_count for result in self.computed) or 1

    def wanted(self) -> dict[int, Meta]:
        """The results that the call returns, by their positions. A projection's gradient is never one."""
        results = enumerate(result.meta for result in self.results)
        return {index: each for index, each in results if each is not None and not is_projection(each)}

    def metas(self) -> dict[int, Meta]:
        """The tensors that the call returns: those of `wanted`, and `saved` from -1 down."""
        return self.wanted() | {~index: statistic for index, statistic in enumerate(self.saved)}

    def load(self, name: str) -> Load:
        """How a launch converts the tensor that it reads for this input."""
        given = self.inputs[name]
        return given if type(given) is Load else Load(given.incoming)

    def tensors(self) -> dict[str, Meta]:
        """The tensors that the body loads, by the names of its parameters."""
        loads = ((name, each.source) for name, each in self.inputs.items() if type(each) is Load)
        return {name: source for name, source in loads if type(source) is Meta}

    def loading(self, sources: Mapping[str, Any]) -> Call:
        """The call in which these parameters of the body load other tensors, or numbers."""
        loads = {name: self.inputs[name]._replace(source=source) for name, source in sources.items()}
        return self._replace(inputs={**self.inputs, **loads})

    def projections(self) -> dict[str, Meta]:
        """The projections that the call loads or has a gradient for, whole and by name."""
        views = (*self.tensors().values(), *(each.meta for each in self.results))
        return {each.name: meta.whole_projection(each) for each in views if is_projection(each)}

    def wants(self, input: MatmulInput) -> bool:
        """Whether a backward call returns the gradient of the argument behind one of a matmul's inputs."""
        names = (result.meta.name for result in self.results if result.meta is not None)
        return not input.is_detached and input.tensor.name in names

    def destinations(self) -> Iterator[Destination]:
        """Yields a destination for each of the body's values that this call has."""
        value = 0
        for index, result in enumerate(self.computed):
            for position in range(result.value_count):
                piece = result.pieces[position] if result.pieces else result.meta
                terms = result.terms[position] if result.terms else self.terms
                if result.meta is not None and type(piece) is Meta and not (result.terms and terms is None):
                    steps = piece.selection.steps if result.pieces else ()
                    yield Destination(value + position, index, steps, terms)
            value += result.value_count


def is_projection(value: Any) -> bool:
    return type(value) is Meta and isinstance(value.origin, Matmul)


def early_name(gradient: Meta) -> str:
    """The name in `Call.saved` for a result of `Call.early`."""
    return f"gradient of {gradient.name}"
