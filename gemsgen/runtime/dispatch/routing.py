"""Routes the calls that autograd, a transform or a tracer has to see: to a Function, or to a library op.

Both routes are needed. Through a `torch.library` op, `torch.func.jvp` gives zeros and `torch.func.grad`
raises. An `autograd.Function` with a `jvp` breaks the graph of `torch.compile`. Both end in the same launch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import torch_private
from ..planning import out_arguments
from ..planning.definition import Definition, Parameter, naming_errors
from ..planning.plan import Plan
from ..shapes import unknown
from . import batching, direct, early, edges
from .autograd import Autograd, Saving, Unsaved
from .edges import Links
from .library import LibraryOp
from .shortcuts import PLAIN, Recording, can_stand_in

Tensors = tuple[torch.Tensor, ...]
_ROUTERS: dict[str, Router] = {}  # by the names of their library ops, as a graph can hold only a name


def is_needed(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a call on these plain tensors has to go through a `Router`."""
    return _needs_library_op(tensors) or torch_private.is_transformed() or _is_recorded(tensors)


def check_is_tensor(op: Definition, name: str, written: Any) -> None:
    if not isinstance(written, torch.Tensor):
        raise TypeError(
            f"{op.name}(): argument '{name}' is written to, so it must be a"
            f" Tensor, not {type(written).__name__}"
        )


@dataclass(frozen=True)
class Router:
    """Takes one op's calls through the part of PyTorch that has to see them."""

    definition: Definition
    run: Callable[..., Any]  # `Op.run`: a new call of the op, which may itself be routed
    run_directly: Callable[..., Tensors]  # a launch on plain tensors, which PyTorch does not see
    autograd: Autograd
    library_op: LibraryOp
    batched: Callable[[bool], Callable[..., Any]]  # gives the `run` of a variant of `batching.py`
    saving: Router | None  # for the variant of `saving.py`, if the op has one

    def __post_init__(self) -> None:
        _ROUTERS[self.library_op.name] = self

    def call(self, arguments: Sequence[Any], outs: Tensors, in_place: bool) -> Any:
        op = self.definition
        with naming_errors(op.name):
            arguments = [_admitted(*pair) for pair in zip(op.parameters, arguments, strict=True)]
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        if op.takes_numbers and not tensors and not outs:
            return self.run((torch.tensor(arguments[0], device="cpu"), *arguments[1:]))
        if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
            with naming_errors(op.name):
                Plan(op, arguments)  # which raises the error for such a tensor
        arguments = self._kept_from_writes(arguments, outs, in_place)
        if torch_private.is_transformed():
            # Dynamo cannot compile this under a transform, and would then try each function that it calls.
            results = torch.compiler.disable(_transformed)(self, arguments)
            return self._delivered(results, outs, in_place)
        links = (
            self.autograd.edges.of(arguments, edges.needs_of(arguments)) if torch.is_grad_enabled() else ()
        )
        arguments = edges.only(frozenset().union(*links), arguments) if links else arguments
        if not _needs_library_op(tensors):
            router, arguments = self._for(arguments)
            function, *first = router._recorder(arguments, links)
            results = function(*first, *arguments)
        elif any(map(torch_private.is_dtensor, tensors)):
            results = self._on_shards(arguments)
        else:
            results = self._by_library_op(arguments)
        return self._delivered(results, outs, in_place)

    def is_plainly_recorded(self, arguments: Sequence[Any]) -> bool:
        """Whether only plain autograd has to see a call, and `call` would leave its arguments as they are."""
        pairs = list(zip(self.definition.parameters, arguments, strict=True))
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        return (
            not (_needs_library_op(tensors) or torch_private.is_transformed())
            and all("Tensor" in each.types for each, value in pairs if isinstance(value, torch.Tensor))
            and can_stand_in(arguments)
        )

    def record(self, recording: Recording) -> tuple[Any, Links]:
        """The `Record` of `shortcuts.py` for such a call. Only its links can depend on a number."""
        op, tape, own = self.definition, recording.tape, recording.arguments
        stand_ins, call = recording.stand_ins(), None
        if self.autograd.edges.depend_on_options:
            with naming_errors(op.name):
                call = direct.varied(Plan(op, own), recording).bind(stand_ins)
        links = self.autograd.edges.of(own, edges.needs_of(own), call)
        router, arguments = self._for(edges.only(frozenset().union(*links), own))
        given = [
            name if new is old else tape.perform(torch.Tensor.detach, name)
            for name, new, old in zip(recording.named(stand_ins), arguments, own, strict=False)
        ]
        recording.require_scalars()
        results = tape.perform(*router._recorder(arguments, links), *given, *arguments[len(own) :])
        return tape.perform(operator.getitem, results, 0 if op.results == 1 else slice(op.results)), links

    def _recorder(self, arguments: Sequence[Any], links: Links) -> tuple[Any, ...]:
        """The function that runs such a call under plain autograd, and what it takes before the arguments."""
        links += (frozenset(),) * (self.definition.results - len(links))  # for what is only saved
        first, *others = savings = [self.autograd.saving(arguments, each) for each in edges.apart(links)]
        return (
            (_recorded_apart, self.run_directly, savings) if others else (_record, self.run_directly, first)
        )

    def call_traced(self, arguments: Sequence[Any], outs: Tensors, in_place: bool) -> Any:
        """The same as `call`, written with only what Dynamo can trace."""
        if torch_private.is_transformed():
            return torch.compiler.disable(Router.call)(self, arguments, outs, in_place)
        arguments = self._kept_from_writes(arguments, outs, in_place)
        arguments = edges.only(self.autograd.edges.can_be_linked, arguments)
        if not any([torch_private.is_dtensor(value) for value in arguments]):
            return self._delivered(self._by_library_op(arguments), outs, in_place)
        given = {}
        for index, (parameter, value) in enumerate(zip(self.definition.parameters, arguments, strict=True)):
            # The cuts of an op that reads shapes can depend on its numbers, so those stay as they are.
            is_free = not self.definition.reads_shapes and "Tensor" not in parameter.types
            if value is not None:
                given[parameter.name] = self.library_op.varying_in_tensor(index, value) if is_free else value
        return self._delivered(
            torch_private.call_in_graph(_on_shards, self.library_op.name, given), outs, in_place
        )

    def call_and_update(self, arguments: Sequence[Any]) -> Any:
        """Runs a call out of place, and copies each update to its argument, unless it has no elements."""
        op = self.definition
        found = self.run(tuple(self._kept_from_writes(arguments, self._saved_targets(arguments), True)))
        results = list(found) if op.results > 1 else [found]
        for index, target in enumerate(op.targets):
            if target is not None:
                if results[index].shape != (0,):
                    check_is_tensor(op, op.parameters[target].name, arguments[target])
                    self._write(index, results[index], arguments[target], in_place=True)
                results[index] = arguments[target]
        return tuple(results) if op.results > 1 else results[0]

    def _saved_targets(self, arguments: Sequence[Any]) -> Tensors:
        """The tensors that the op may update, and that autograd would save."""
        op = self.definition
        kinds = [type(value) for value in arguments if isinstance(value, torch.Tensor)]
        is_plain = all([each in torch_private.PLAIN_OR_TRACED for each in kinds])
        saves_all = torch_private.is_transformed() or not is_plain
        read = [name for each in op.gradients for name in each.reads]
        saved = [i for i in op.targets if i is not None and (saves_all or op.parameters[i].name in read)]
        return tuple([arguments[i] for i in saved if isinstance(arguments[i], torch.Tensor)])

    def _on_shards(self, arguments: Sequence[Any]) -> Tensors:
        from . import distributed

        self.library_op.learn_of_dtensor()
        return distributed.call(self.definition, self.run, arguments)

    def _by_library_op(self, arguments: Sequence[Any]) -> Tensors:
        router, arguments = self._for(arguments)
        return router.library_op.call(arguments)

    def _for(self, arguments: Sequence[Any]) -> tuple[Router, Sequence[Any]]:
        """The router of the variant that a call runs, and the arguments for that."""
        if self.saving is None or not _is_recorded(arguments) or torch_private.is_exporting():
            return self, arguments
        # Which statistics are saved follows from the sizes and the numbers, so those have to be known.
        for parameter, value in zip(self.definition.parameters, arguments, strict=True):
            if isinstance(value, torch.Tensor):
                if "Tensor" not in parameter.types or _has_unknown_size(value):
                    return self, arguments
        if self.definition.projects:
            return self.saving, [*arguments, early.wanted(self.definition, arguments)]
        return self.saving, arguments

    def _kept_from_writes(self, arguments: Sequence[Any], outs: Tensors, in_place: bool) -> Sequence[Any]:
        """Copies each argument that is about to change, as the backward pass needs its old values."""
        # Under a transform, a tensor does not show whether autograd records it further out.
        is_hidden = in_place and torch_private.is_transformed()
        if not outs or not (is_hidden or _is_recorded([*arguments, *outs])):
            return arguments
        if not in_place:
            raise RuntimeError(
                f"{self.definition.name}(): out= does not support autograd, but an argument requires grad"
            )
        for out in outs:
            old = out.clone()
            arguments = [old if value is out else value for value in arguments]
        return arguments

    def _delivered(self, results: Tensors, outs: Tensors, in_place: bool) -> Any:
        """Copies results to the `out=` or in-place tensors, if any, and returns what the call returns."""
        op = self.definition
        results = results[: op.results]
        if outs:
            places = [i for i in range(len(results)) if not in_place or op.targets[i] is not None]
            if len(outs) != len(places):
                raise TypeError(f"{op.name}(): argument 'out' must hold {len(places)} tensors")
            for index, out in zip(places, outs, strict=True):
                self._write(index, results[index], out, in_place)
            results = tuple([outs[places.index(i)] if i in places else r for i, r in enumerate(results)])
        return results[0] if len(results) == 1 else results

    def _write(self, index: int, result: torch.Tensor, out: torch.Tensor, in_place: bool) -> None:
        if index in self.definition.unrecorded:
            result, out = result.detach(), out.detach()
        out_arguments.copy_into(self.definition.name, result, out, in_place)


class _Recorded(torch.autograd.Function):
    """The Function for plain autograd. A `setup_context` would make its `apply` several times slower."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensors], saving: Saving, *arguments: Any) -> Tensors:
        results = run(arguments)
        saving.save(ctx, arguments, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.saving.autograd.gradients(ctx, grads, ctx.needs_input_grad[2:])


_record = torch_private.plain_apply(_Recorded)


def _recorded_apart(run: Callable[..., Tensors], savings: Sequence[Saving], *arguments: Any) -> Tensors:
    """Runs a call once, and gives a node of its own to each group of results that share no input."""
    with torch.no_grad():
        plain = run(arguments)
    results = list(plain)
    for saving in savings:
        own = edges.only(frozenset().union(*saving.links), arguments)
        recorded = _record(lambda _: tuple([each.detach() for each in plain]), saving, *own)
        results = [
            new if linked else old for old, new, linked in zip(results, recorded, saving.links, strict=True)
        ]
    return tuple(results)


class _Transformable(torch.autograd.Function):
    """The Function for `torch.func` and forward-mode autograd."""

    @staticmethod
    def forward(router: Router, *arguments: Any) -> Tensors:
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        return (
            router.library_op.call(arguments)
            if _needs_library_op(tensors)
            else router.run_directly(arguments)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        router, *arguments = inputs
        saving = router.autograd.saving(arguments, router.autograd.edges.possible, output)
        ctx.save_for_forward(*saving.save(ctx, inputs[1:], output))
        ctx.results = [Unsaved(result.shape, result.dtype) for result in output]
        ctx.device = output[0].device

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.saving.autograd.gradients(ctx, grads, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return ctx.saving.autograd.tangents(ctx, tangents, ctx.results, ctx.device)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], router: Router, *arguments: Any
    ) -> tuple[Tensors, tuple[int, ...]]:
        op, dims = router.definition, in_dims[1:]
        if op.projects:
            results = batching.one_by_one(router.run, arguments, dims, info.batch_size)
        else:
            results = batching.mapped(op, router.batched, arguments, dims, info.batch_size)
        return results, (0,) * len(results)


def _transformed(router: Router, arguments: Sequence[Any]) -> Any:
    kinds = set(torch_private.transforms())
    if "Functionalize" not in kinds:
        return _Transformable.apply(router, *arguments)
    # That transform takes no Function, and the others take no library op.
    if len(kinds) == 1:
        return router.library_op.call(arguments)
    with naming_errors(router.definition.name):
        plan = Plan(router.definition, arguments)
        return tuple(plan.in_eager(plan.bind(arguments), arguments))


def _on_shards(name: str, given: dict[str, Any]) -> Tensors:
    router = _ROUTERS[name]
    return router._on_shards([given.get(each.name) for each in router.definition.parameters])


def _admitted(parameter: Parameter, value: Any) -> Any:
    """Checks an argument. A number in a CPU tensor is read now, as it may change before the backward."""
    if type(value) in PLAIN and "Tensor" not in parameter.types and not is_needed([value]):
        if not unknown.stays_on_device(value, value.device):
            return parameter.number_in(value)
    return parameter.admit(value)


def _needs_library_op(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a mode, a tracer, a subclass or the meta device has to see the call as one op."""
    return torch_private.is_observed() or any(
        type(t) not in PLAIN or t.is_meta or torch_private.is_wrapper(t) for t in tensors
    )


def _has_unknown_size(tensor: torch.Tensor) -> bool:
    """Whether one of its sizes depends on data. A tracer knows of any other size whether it is above 1."""
    is_traced = torch.compiler.is_dynamo_compiling() or type(tensor) not in PLAIN
    return is_traced and any([torch_private.guarded(size > 1) is None for size in tensor.shape])


def _is_recorded(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(v, torch.Tensor) and v.requires_grad for v in values)
