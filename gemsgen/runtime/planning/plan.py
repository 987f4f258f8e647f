"""A plan: all that follows from a call's dtypes, layouts and devices."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from .. import torch_private
from ..lang import HAVE_TRITON
from ..launch.arguments import TYPES
from ..shapes import meta, unknown
from ..shapes.meta import Meta
from ..shapes.unknown import Outcome, Unknown
from . import eager, executable, out_arguments
from .call import Call, Load, Scalar
from .core import pieces
from .core.layout import VECTOR_BYTES
from .core.operands import Buffer, Storage
from .definition import Definition, naming_errors
from .executable import Executable, Frame, key_of, numbers_of

BACKENDS = ("auto", "interpreter", "triton")
MAX_EXECUTABLES = 64  # for one plan, which needs another when a scalar changes a branch of the formula
Run = Callable[[Sequence[Any]], Any]  # takes the arguments
Choice = tuple[Call, Callable[[], torch.Tensor]]  # a call, and whether it is the right one
# A view of a freed storage has its offset for an address, so only a tensor below this can lack memory.
LOW_ADDRESS = 2**40
_NUMBERS = meta.Scalar | unknown.Symbolic


class Plan:
    """Serves calls with the same dtypes, layouts and devices. It is for one thread.

    The arguments are the op's own, followed by any tensors to write the results to. A plan keeps none of
    their tensors.
    """

    def __init__(
        self, op: Definition, arguments: Sequence[Any], in_place: bool = False, bumps: bool = True
    ) -> None:
        """`bumps` says whether to bump the version counters of written tensors, for autograd."""
        self.op, self.in_place, self.bumps = op, in_place, bumps
        self._apart: Plan | None = None  # the out-of-place plan that `_run_apart` uses
        self.executables: dict[tuple[Any, ...], Executable] = {}
        count = len(op.parameters)
        out_names = _out_names(len(arguments) - count)
        if in_place:
            out_names = [op.parameters[index].name for index in op.targets if index is not None]
        names = [parameter.name for parameter in op.parameters] + out_names
        tensors = {i: value for i, value in enumerate(arguments) if isinstance(value, torch.Tensor)}
        self.metas = {i: _describe(tensor, names[i]) for i, tensor in tensors.items()}
        self.inputs = [i for i in tensors if i < count and "Tensor" in op.parameters[i].types]
        self.outs = [i for i in tensors if i >= count]
        self.device = _device({names[i]: tensors[i] for i in self.inputs})
        self.gpu = self.device.index if self.device.type == "cuda" else None
        self.by_value = [i for i in self.inputs if tensors[i].device != self.device]
        # The 0-dim tensors that are passed for numbers, whose values can differ in every call.
        self.numbers = [i for i in tensors if i < count and i not in self.inputs]
        for index in self.numbers:
            op.parameters[index].admit(tensors[index])
        self.unknown = [i for i in self.numbers if unknown.stays_on_device(tensors[i], self.device)]
        self.backend = backend()

    def bind(self, arguments: Sequence[Any], given: Mapping[int, Any] | None = None) -> Call:
        """Checks the op's own arguments, and calls the op's `bind` function with a `Meta` for each tensor.

        `given` has values to pass in place of those, by their positions.
        """
        values, given = [], given or self.metas
        for index, parameter in enumerate(self.op.parameters):
            if index in self.numbers:
                values.append(parameter.number_in(arguments[index], index in self.unknown))
            else:
                value = parameter.admit(arguments[index])
                values.append(given.get(index, value))
        call = self.op.bind(*values)
        for name, each in call.inputs.items():
            if type(each) is Load and each.source is None:
                raise TypeError(f"argument '{name}' is None, but the formula uses its value")
            if type(each) is Scalar and not isinstance(each.value, _NUMBERS):
                raise TypeError(f"'{name}' is {each.value!r}, but the formula uses it as a number")
            if type(each) is Unknown:  # a flag, which is a constant of the kernel
                call = call._replace(inputs={**call.inputs, name: bool(each)})
        return call._replace(reaches={name: tuple(map(bool, each)) for name, each in call.reaches.items()})

    def outcomes(
        self, arguments: Sequence[Any], given: Mapping[int, Any] | None = None
    ) -> list[Outcome[Call]]:
        """Binds the call for each way that the conditions on its unknown numbers can go.

        At least one of these has a result, and the results of all have the same shapes and dtypes.
        """
        found = unknown.outcomes(partial(self.bind, arguments, given), _traced_sizes) or []
        calls = [outcome.result for outcome in found if outcome.result]
        if found and not calls:
            raise found[0].error or AssertionError
        if not calls or (calls[1:] and len(set(map(_looks, calls))) > 1):
            return [Outcome([], self.bind(arguments, given))]  # which has to read the numbers
        return found

    def possible_calls(self, arguments: Sequence[Any]) -> list[Call]:
        """Binds a call that is not to be run. A tracer gets as few guards as possible."""
        given = {
            i: m._replace(shape=unknown.of(m.shape), strides=unknown.of(m.strides))
            for i, m in self.metas.items()
        }
        own = [
            unknown.of(tuple(v) if type(v) is list else v) if i not in given else v
            for i, v in enumerate(arguments)
        ]
        return [outcome.result for outcome in self.outcomes(own, given) if outcome.result]

    def results(self, arguments: Sequence[Any]) -> Call:
        """Binds a call of which only the results are of interest."""
        call = self.possible_calls(arguments)[0]
        return call._replace(
            results=unknown.unwrapped(call.results), saved=unknown.unwrapped(call.saved), statistics=()
        )

    def in_eager(self, call: Call, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return eager.compute(call, self._input_tensors(arguments), self.device)

    def run(self, arguments: Sequence[Any]) -> Any:
        """Binds a call, finds or compiles its kernels, and runs them on the current GPU."""
        with naming_errors(self.op.name):
            if self.unknown:
                (call, _), *others = choices = checked(self.outcomes(arguments))
            else:
                call, others = self.bind(arguments), []
            run = self._prepared(call, arguments, choices if others else ())
        return run(arguments)

    def executable(self, call: Call, arguments: Sequence[Any]) -> Executable | Run:
        """The kernels of a call, or else what has to run in their place."""
        key = key_of(call)
        if key not in self.executables:
            if other := self._instead_of_kernels(call, arguments):
                return other
            if len(self.executables) >= MAX_EXECUTABLES:
                self.executables.clear()
            self.executables[key] = self._new_executable(call, arguments)
        return self.executables[key]

    def _prepared(self, call: Call, arguments: Sequence[Any], choices: Sequence[Choice] = ()) -> Run:
        found: Any = self._instead_of_kernels(call, arguments, choices) if choices else None
        found = found or self.executable(call, arguments)
        values = {self.metas[index].name: arguments[index].item() for index in self.by_value}
        return (
            partial(self._run_steps, found, numbers_of(call, values)) if type(found) is Executable else found
        )

    def _run_steps(self, steps: Executable, numbers: Mapping[str, Any], arguments: Sequence[Any]) -> Any:
        return steps.run(Frame(self.by_name(arguments), self._addresses(arguments), numbers))

    def by_name(self, values: Any) -> dict[str, Any]:
        """The items of `values` that are at the positions of the tensor arguments."""
        return {tensor.name: values[index] for index, tensor in self.metas.items()}

    def _addresses(self, arguments: Sequence[Any]) -> dict[str, int]:
        return {name: tensor.data_ptr() for name, tensor in self.by_name(arguments).items()}

    def _new_executable(self, call: Call, arguments: Sequence[Any]) -> Executable:
        def storage(index: int) -> Storage:
            return Storage(arguments[index].data_ptr() % VECTOR_BYTES, arguments[index].is_neg())

        inputs = {self.metas[i].name: storage(i) for i in self.inputs if i not in self.by_value}
        if call.projections():
            from .projections import steps

            return steps.of_call(self.op.name, call, self.gpu, inputs)
        outs = {key: Buffer(self.metas[index], storage(index)) for key, index in self._written(call).items()}
        return executable.of_call(
            self.op.name, call, self.gpu, inputs, outs, self._overlaps(call), self.bumps
        )

    def _written(self, call: Call) -> dict[int, int]:
        """Maps the position of each result that is written to an argument to the index of that argument."""
        keys = list(call.metas()) if self.outs else []
        if self.in_place:
            keys = [key for key, target in zip(keys, self.op.targets, strict=False) if target is not None]
        if len(keys) != len(self.outs):
            raise TypeError(f"argument 'out' must hold {len(call.results)} tensors")
        return dict(zip(keys, self.outs, strict=True))

    def obstacle(self, call: Call, arguments: Sequence[Any]) -> str | None:
        """The reason why this call cannot run as a kernel, or None if it can."""
        if not HAVE_TRITON:
            return "triton is not installed (with a CPU build of torch on Linux, run `pip install triton`)"
        if self.device.type != ("cpu" if self.backend == "interpreter" else "cuda"):
            return f"the tensors are on {self.device}"
        if not all(has_memory(arguments[i]) for i in self.inputs):
            return "a tensor has no memory"
        return _unsupported(call, [self.metas[i] for i in self.outs])

    def _instead_of_kernels(
        self, call: Call, arguments: Sequence[Any], choices: Sequence[Choice] = ()
    ) -> Run | None:
        """Checks the outputs, and returns what has to run in place of a plain launch, if anything."""
        for index, tensor in self.metas.items():
            if not has_memory(arguments[index]) and not torch_private.is_zero_flag(arguments[index]):
                raise RuntimeError(f"the storage of argument '{tensor.name}' has been freed")
        written = self._written(call)
        for key, index in written.items():
            out_arguments.check(call.results[key].meta, self.metas[index], self.device, arguments[index])
        obstacle = self.obstacle(call, arguments)
        if obstacle and self.backend != "auto":
            raise RuntimeError(f"GEMSGEN_BACKEND={self.backend} cannot run this call: {obstacle}")
        if any(self.metas[index].shape != call.results[key].meta.shape for key, index in written.items()):
            return partial(self._resize_and_run, call)
        if choices:
            return partial(self._run_and_copy, call, partial(self._run_each, choices))
        if obstacle:
            return partial(self._run_and_copy, call, partial(self._run_eager, call))
        if (written and call.projections()) or (
            self.in_place
            and not all(pieces.can_replace(call, k, self.metas[i].name) for k, i in written.items())
        ):
            return partial(self._run_and_copy, call, partial(self._run_apart, call))
        return None

    def _input_tensors(self, arguments: Sequence[Any]) -> dict[str, torch.Tensor]:
        return {self.metas[index].name: arguments[index] for index in self.inputs}

    def _resize_and_run(self, call: Call, arguments: Sequence[Any]) -> Any:
        for key, index in self._written(call).items():
            if arguments[index].shape != (result := call.results[key].meta).shape:
                out_arguments.resize(self.op.name, arguments[index], result, self._input_tensors(arguments))
        return Plan(self.op, arguments, self.in_place, self.bumps).run(arguments)

    def _run_and_copy(self, call: Call, compute: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Computes new tensors first, and only then writes to any argument."""
        out_arguments.check_overlaps(
            self.op.name, self._overlaps(call, at_once=False), self._addresses(arguments)
        )
        results = dict(zip(call.metas(), compute(arguments), strict=True))
        results |= {key: arguments[index].copy_(results[key]) for key, index in self._written(call).items()}
        return tuple(results.values()) if len(results) > 1 else results.popitem()[1]

    def _run_eager(self, call: Call, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
        return eager.as_new(self.in_eager(call, arguments), call, self._input_tensors(arguments).values())

    def _run_apart(self, call: Call, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
        """Runs the op out of place, for a call that would overwrite what it has yet to read."""
        own = arguments[: len(self.op.parameters)]
        plan = self._apart = self._apart or Plan(self.op, own)
        results = plan._prepared(call, own)(own)
        return results if isinstance(results, tuple) else (results,)

    def _run_each(self, choices: Sequence[Choice], arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
        """Runs each arm of a condition that only the GPU can decide, and lets that choose the results."""
        results = self._run_apart(choices[0][0], arguments)
        for call, holds in choices[1:]:
            for result, other in zip(results, self._run_apart(call, arguments), strict=True):
                torch.where(holds(), other, result, out=result)
        return results

    def _overlaps(self, call: Call, at_once: bool = True) -> list[out_arguments.Overlap]:
        """The pairs of tensors whose addresses each call has to check for overlap.

        `at_once` says that results are written while arguments are still being read.
        """
        placed = [index for index in self.inputs + self.outs if index not in self.by_value]
        tensors = {index: self.metas[index] for index in placed}
        keys = {index: key for key, index in self._written(call).items()}
        return out_arguments.possible_overlaps(
            tensors, list(keys), lambda out, name: not at_once or pieces.can_replace(call, keys[out], name)
        )


def checked(outcomes: Sequence[Outcome[Call]]) -> list[Choice]:
    """Returns the outcomes that have a call. The GPU checks that none of the others is the true one."""
    for outcome in outcomes:
        if outcome.error:
            torch_private.assert_on_device(~outcome.holds().any(), str(outcome.error))
    return [(outcome.result, outcome.holds) for outcome in outcomes if outcome.result]


def has_memory(tensor: torch.Tensor) -> bool:
    """False if the tensor's storage has been freed, as FSDP does, and for torch's zeros without memory."""
    return not tensor.numel() or (
        not torch_private.is_zero_flag(tensor) and tensor.untyped_storage().nbytes() > 0
    )


def backend() -> str:
    name = os.environ.get("GEMSGEN_BACKEND", "").strip().lower() or "auto"
    if name not in BACKENDS:
        raise ValueError(f"GEMSGEN_BACKEND must be one of {', '.join(BACKENDS)}, not {name!r}")
    return name


def _looks(call: Call) -> str:
    """The dtypes and shapes of a call's results, and where the parts of any cat lie in them."""
    parts = [
        steps for _, result, steps, _ in call.destinations() if result < len(call.results) and call.backward
    ]
    return repr([parts, *((result.dtype, result.shape) for result in call.metas().values())])


def _traced_sizes(call: Call) -> list[Any]:
    """What a traced graph relies on: each result's dtype and shape, and the parts that cut its gradient."""
    parts = [piece for result in call.results if call.backward for piece in result.pieces]
    return [
        [(result.dtype, result.shape) for result in call.wanted().values()],
        [(piece.shape, piece.selection.offset) for piece in parts if type(piece) is Meta],
    ]


def _out_names(count: int) -> list[str]:
    return ["out"] if count == 1 else [f"out[{index}]" for index in range(count)]


def _describe(tensor: torch.Tensor, name: str) -> Meta:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise NotImplementedError(f"argument '{name}' must be a dense tensor, not sparse or nested")
    return meta.describe(tensor, name)


def _device(tensors: dict[str, torch.Tensor]) -> torch.device:
    """The device that all the inputs are on. As in torch, a 0-dim CPU tensor can go with any device."""
    if not tensors:
        raise TypeError("at least one argument must be a Tensor")
    placed = {name: t.device for name, t in tensors.items() if t.ndim or not t.is_cpu}
    first = next(iter(placed), None)
    for name, device in placed.items():
        if first is not None and device != placed[first]:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but '{first}' is on"
                f" {placed[first]} and '{name}' is on {device}"
            )
    return torch.device("cpu") if first is None else placed[first]


def _unsupported(call: Call, outs: list[Meta]) -> str | None:
    inputs = [given.source if type(given) is Load else given for given in call.inputs.values()]
    steps = [given.step for given in call.inputs.values() if type(given) in (Load, Scalar)]
    for value in (*inputs, *steps, *call.metas().values(), *outs):
        dtype = meta.dtype_of(value) if type(value) in (Meta, complex) else value
        if isinstance(dtype, torch.dtype) and dtype not in TYPES:
            return f"there is no kernel for {dtype}"
    return None
