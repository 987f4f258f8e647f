"""Registers an op with `torch.library`, for `torch.compile`, export, modes and tensor subclasses."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import torch_private
from ..planning import eager
from ..planning.definition import AUTOCAST, Definition, naming_errors
from ..planning.plan import Plan
from ..shapes import unknown
from .autograd import Autograd

Tensors = tuple[torch.Tensor, ...]
_Slot = tuple[int, str]  # the position of one of the op's parameters, and a kind of value
MAX_SLOTS = 64  # that torch allows
_SHARDED = "torch.distributed.tensor"
# The slot for each type of parameter. Any other type is a Scalar.
_SLOTS = {"Tensor": "Tensor", "Sequence[int]": "SymInt[]", "dtype": "ScalarType", "str": "str"}
_NUMBER = "number"  # the kind of the slot for a number that is in a 0-dim tensor


class DirectCall(NamedTuple):
    """What a compiled graph can run in the place of one call of a library op, without torch's dispatcher."""

    name: str
    arguments: list[Any]  # the op's own
    # The positions, among the library op's results, of those that the functions give.
    results: tuple[int, ...]
    launch: Callable[[Sequence[Any]], Tensors]  # has shortcuts of its own, so it never searches for one
    in_eager: Callable[[Sequence[Any]], Tensors]  # also takes a call that no kernel can


class LibraryOp:
    """Registers an op, and translates between its own arguments and those of its schema.

    A schema has no unions, so a parameter has a slot for each kind of value that it takes. The tensor slots
    come first, then the digest, then the numbers and strings. A backward op always returns all its
    gradients; those that are not wanted are empty.

    Exported programs hold the op's name and its slots, so neither may change from one release to the next.
    A new kind of slot goes at the end and has a default, as those for autocast and for numbers in tensors do.
    """

    def __init__(
        self,
        definition: Definition,
        run: Callable[..., Tensors],
        new_run: Callable[[], Callable[..., Tensors]],
        autograd: Autograd,
        module: str,
        digest: int,
    ) -> None:
        """`run` launches the op on plain tensors, and `new_run` makes another such function."""
        self._definition, self._run_directly, self._autograd = definition, run, autograd
        self._digest, self._knows_dtensor = digest, False
        self._is_backward = definition.is_backward
        required, optional = _slots(definition)
        self._tensor_slots = sum(kind == "Tensor" for _, kind in required)
        declared = list(required.values())
        declared.insert(self._tensor_slots, "int digest")
        self._required = len(declared)
        declared = [*declared, *optional.values()][:MAX_SLOTS]
        self._slots = [*required, *optional][: MAX_SLOTS - 1]
        returns = "Tensor" if definition.results == 1 else f"({', '.join(['Tensor'] * definition.results)})"
        namespace = _identifier(module.rpartition("._kernels.")[0])
        name = definition.variant + definition.name
        self.name = f"gemsgen_{namespace}::{name}"
        schema = f"({', '.join(declared)}) -> {returns}"
        custom = torch.library.custom_op(self.name, self._run, mutates_args=(), schema=schema)
        custom.register_fake(self._fake)
        custom.register_autograd(self._backward, setup_context=self._save)
        self.overload = getattr(getattr(torch.ops, f"gemsgen_{namespace}"), name).default
        # gemsgen's backend asks the ops of stored packages for this, so it has to keep its name and its form.
        self.overload.direct_call = partial(self._direct_call, new_run)
        self.learn_of_dtensor()

    def call(self, arguments: Sequence[Any]) -> Tensors:
        results = self.overload(*self.flatten(arguments))
        results = tuple(results) if isinstance(results, (tuple, list)) else (results,)
        return self._wanted(results, arguments)

    def learn_of_dtensor(self) -> None:
        """Lets a program that calls the library op itself pass it DTensors, once their module is imported."""
        if not self._knows_dtensor and (module := sys.modules.get(_SHARDED)):
            self._knows_dtensor = True
            torch_private.handle_dtensors(module.DTensor, self.overload, self._on_shards)

    def flatten(self, arguments: Sequence[Any]) -> list[Any]:
        """Converts the op's own arguments to those of its schema."""
        placed = {}
        for index, value in enumerate(arguments):
            if value is not None:
                slot, value = self._placed(index, value)
                if slot not in self._slots:
                    name = self._definition.parameters[index].name
                    raise TypeError(f"{self._definition.name}(): argument '{name}' has the wrong type")
                placed[self._slots.index(slot)] = value
        flat = [placed.get(position) for position in range(max([self._required - 2, *placed]) + 1)]
        return [*flat[: self._tensor_slots], self._digest, *flat[self._tensor_slots :]]

    def varying_in_tensor(self, index: int, value: Any) -> Any:
        """Puts a float that has changed between the calls of a compiled function into a 0-dim tensor.

        `torch.compile` would compile again for each value, unless all it does with it is such a product.
        """
        if not (torch.compiler.is_dynamo_compiling() and isinstance(value, float)):
            return value
        from torch.fx.experimental.symbolic_shapes import has_static_value

        is_kept = self._definition.parameters[index].name in self._definition.shaped_by
        if (
            is_kept
            or has_static_value(value)
            or torch_private.is_exporting()
            or (index, _NUMBER) not in self._slots
        ):
            return value
        return torch.ones((), dtype=torch.float64, device="cpu") * value

    def _placed(self, index: int, value: Any) -> tuple[_Slot, Any]:
        """An argument's slot, and what goes in it."""
        if isinstance(value, torch.Tensor):
            kind = "Tensor" if "Tensor" in self._definition.parameters[index].types else _NUMBER
            return (index, kind), value
        if isinstance(value, (list, tuple)):
            return (index, "SymInt[]"), value
        if isinstance(value, (str, torch.memory_format)):
            return (index, "str"), str(value)
        if isinstance(value, torch.dtype):
            return (index, "ScalarType"), value
        value = value.value if type(value) is unknown.Unknown else self.varying_in_tensor(index, value)
        return (index, _NUMBER if isinstance(value, torch.Tensor) else "Scalar"), value

    def _unflatten(self, flat: Sequence[Any]) -> list[Any]:
        parameters = self._definition.parameters
        arguments: list[Any] = [None] * len(parameters)
        values = [*flat[: self._tensor_slots], *flat[self._tensor_slots + 1 :]]
        for (index, kind), value in zip(self._slots, values, strict=False):
            if value is not None:
                # A parameter that takes tensors too has to get this as a number, which promotes differently.
                is_wrapped = kind == _NUMBER and "Tensor" in parameters[index].types
                arguments[index] = unknown.of(value) if is_wrapped else value
        return arguments

    def _wanted(self, each: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Keeps the items whose bits are set in a backward op's last argument. A forward op keeps all."""
        return tuple(
            [item for bit, item in enumerate(each) if not self._is_backward or arguments[-1] >> bit & 1]
        )

    def _padded(self, wanted: Sequence[Any], arguments: Sequence[Any], filler: Any) -> list[Any]:
        """The reverse of `_wanted`: puts `filler()` in the place of each result that is not wanted."""
        remaining = iter(wanted)
        taken = self._wanted(range(self._definition.results), arguments)
        return [next(remaining) if bit in taken else filler() for bit in range(self._definition.results)]

    def _returned(self, results: Sequence[torch.Tensor], arguments: Sequence[Any]) -> Any:
        padded = self._padded(results, arguments, lambda: results[0].new_empty(0))
        return padded[0] if len(padded) == 1 else tuple(padded)

    def _run(self, *flat: Any) -> Any:
        # A subclass has had its turn by now, in its `__torch_function__`.
        arguments = self._unflatten([v.as_subclass(torch.Tensor) if _is_subclass(v) else v for v in flat])
        arguments = [value.read() if type(value) is unknown.Unknown else value for value in arguments]
        return self._returned(self._run_directly(arguments), arguments)

    def _direct_call(self, new_run: Callable[[], Any], flat: Sequence[Any]) -> DirectCall | None:
        """`flat` can hold a graph's nodes. A call with a number in a tensor has to take the library op."""
        given = zip(self._slots[self._required - 1 :], flat[self._required :], strict=False)
        if any(kind == _NUMBER and value is not None for (_, kind), value in given):
            return None
        op, arguments = self._definition, self._unflatten(flat)
        results = self._wanted(range(op.results), arguments)
        return DirectCall(op.name, arguments, results, new_run(), self._in_eager)

    def _in_eager(self, arguments: Sequence[Any]) -> Tensors:
        with naming_errors(self._definition.name):
            plan = Plan(self._definition, arguments)
            call = plan.bind(arguments)
        tensors = (each for each in arguments if isinstance(each, torch.Tensor))
        return tuple(eager.as_new(plan.in_eager(call, arguments), call, tensors))

    def _on_shards(self, *flat: Any) -> Any:
        from . import distributed

        arguments = self._unflatten(flat)
        results = distributed.call(self._definition, self.call, arguments, is_recorded_here=False)
        return self._returned(results, arguments)

    def _fake(self, *flat: Any) -> Any:
        arguments = self._unflatten(flat)
        with naming_errors(self._definition.name):
            plan = Plan(self._definition, arguments)
            metas = plan.results(arguments).metas().values()
        results = [torch.empty_strided(m.shape, m.strides, dtype=m.dtype, device=plan.device) for m in metas]
        return self._returned(results, arguments)

    def _needs(self, ctx: Any) -> list[bool]:
        needed = {
            index
            for (index, _), need in zip(self._slots[: self._tensor_slots], ctx.needs_input_grad, strict=False)
            if need
        }
        return [index in needed for index in range(len(self._definition.parameters))]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arguments = self._unflatten(inputs)
        results = self._wanted(output if isinstance(output, tuple) else (output,), arguments)
        links = self._autograd.edges.of(arguments, self._needs(ctx))
        self._autograd.saving(arguments, links, results).save(ctx, (*arguments,), results)

    def _backward(self, ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        wanted = self._wanted(grads, ctx.others)  # the last of `ctx.others` is a backward op's `wanted`
        found = self._autograd.gradients(ctx, wanted, self._needs(ctx))
        for_tensors = [found[index] for index, _ in self._slots[: self._tensor_slots]]
        return (*for_tensors, *[None] * (len(ctx.needs_input_grad) - self._tensor_slots))


def _slots(op: Definition) -> tuple[dict[_Slot, str], dict[_Slot, str]]:
    """The declarations of the slots that every call fills, and of those that have a default."""
    own = [(index, each) for index, each in enumerate(op.parameters) if each.name != AUTOCAST]
    optional = {
        (i, "str"): "str? autocast=None" for i, each in enumerate(op.parameters) if each.name == AUTOCAST
    }
    required: dict[_Slot, str] = {}
    for number, (index, parameter) in enumerate(own):
        kinds = {_SLOTS.get(name, "Scalar") for name in parameter.types if name != "None"}
        kinds |= {"str" if isinstance(c, str) else "Scalar" for c in parameter.choices if c is not None}
        required |= {
            (index, kind): f"{kind}? {kind.lower().removesuffix('[]')}{number}" for kind in sorted(kinds)
        }
        if parameter.takes_number and not parameter.name.startswith("_"):
            optional[index, _NUMBER] = f"Tensor? number{number}=None"
    return dict(sorted(required.items(), key=lambda item: item[0][1] != "Tensor")), optional


def _is_subclass(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter)


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"_{ord(match[0]):x}_", name)
