"""Registers an op with `torch.library`, for `torch.compile`, export, modes and tensor subclasses."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..planning.call import Call
from ..planning.definition import Definition, naming_errors
from ..planning.plan import Plan
from . import sharding
from .autograd import Autograd

Tensors = tuple[torch.Tensor, ...]
_SHARDED = "torch.distributed.tensor"
_SLOTS = {
    "Tensor": "Tensor",
    "Sequence[int]": "SymInt[]",
    "dtype": "ScalarType",
}  # any other type is a Scalar


class LibraryOp:
    """Registers an op, and translates between its own arguments and those of its schema.

    A schema has no unions, so a parameter has a slot for each kind of value that it takes. The tensor slots
    come first, then the digest, then the numbers and strings. A backward op always returns all its
    gradients; those that are not wanted are empty.

    Exported programs hold the op's name and its slots, so neither may change from one release to the next.
    """

    def __init__(
        self,
        definition: Definition,
        run: Callable[..., Tensors],
        autograd: Autograd,
        module: str,
        digest: int,
    ) -> None:
        """`run` launches the op on plain tensors."""
        self._definition, self._run_directly, self._autograd = definition, run, autograd
        self._digest, self._knows_sharding = digest, False
        self._is_backward = definition.is_backward
        self._slots: list[tuple[int, str]] = []  # each is a parameter's position and a type in the schema
        for index, parameter in enumerate(definition.parameters):
            kinds = {_SLOTS.get(name, "Scalar") for name in parameter.types if name != "None"}
            kinds |= {"str" if isinstance(c, str) else "Scalar" for c in parameter.choices if c is not None}
            self._slots += [(index, kind) for kind in sorted(kinds)]
        self._slots.sort(key=lambda slot: slot[1] != "Tensor")
        self._tensor_slots = sum(kind == "Tensor" for _, kind in self._slots)
        declared = [f"{kind}? {kind.lower().removesuffix('[]')}{index}" for index, kind in self._slots]
        declared.insert(self._tensor_slots, "int digest")
        returns = "Tensor" if definition.results == 1 else f"({', '.join(['Tensor'] * definition.results)})"
        namespace, name = _identifier(module.rpartition("._kernels.")[0]), definition.name
        name = f"_saving_{name}" if definition.is_saving else name
        custom = torch.library.custom_op(
            f"gemsgen_{namespace}::{name}",
            self._run,
            mutates_args=(),
            schema=f"({', '.join(declared)}) -> {returns}",
        )
        custom.register_fake(self._fake)
        custom.register_autograd(self._backward, setup_context=self._save)
        self.overload = getattr(getattr(torch.ops, f"gemsgen_{namespace}"), name).default
        if _SHARDED in sys.modules:
            self._teach_sharding()

    def call(self, arguments: Sequence[Any]) -> Tensors:
        if not torch.compiler.is_dynamo_compiling() and not self._knows_sharding and _SHARDED in sys.modules:
            self._teach_sharding()
        results = self.overload(*self.flatten(arguments))
        results = tuple(results) if isinstance(results, (tuple, list)) else (results,)
        return self._wanted(results, arguments)

    def flatten(self, arguments: Sequence[Any]) -> list[Any]:
        """Converts the op's own arguments to those of its schema."""
        flat, placed = [], []
        for index, kind in self._slots:
            value = arguments[index]
            value = str(value) if isinstance(value, torch.memory_format) else value
            own = _slot_for(value)
            flat.append(value if own == kind else None)
            placed += [index] if own == kind else []
        for index, parameter in enumerate(self._definition.parameters):
            if arguments[index] is not None and index not in placed:
                raise TypeError(f"{self._definition.name}(): argument '{parameter.name}' has the wrong type")
        return [*flat[: self._tensor_slots], self._digest, *flat[self._tensor_slots :]]

    def _unflatten(self, flat: Sequence[Any]) -> list[Any]:
        arguments: list[Any] = [None] * len(self._definition.parameters)
        values = [*flat[: self._tensor_slots], *flat[self._tensor_slots + 1 :]]
        for (index, _), value in zip(self._slots, values, strict=True):
            if value is not None:
                arguments[index] = value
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

    def _bind(self, arguments: Sequence[Any]) -> tuple[Call, torch.device]:
        with naming_errors(self._definition.name):
            plan = Plan(self._definition, arguments)
            return plan.bind(arguments), plan.device

    def _run(self, *flat: Any) -> Any:
        arguments = self._unflatten(flat)
        return self._returned(self._run_directly(arguments), arguments)

    def _fake(self, *flat: Any) -> Any:
        arguments = self._unflatten(flat)
        call, device = self._bind(arguments)
        results = [
            torch.empty_strided(r.shape, r.strides, dtype=r.dtype, device=device)
            for r in call.metas().values()
        ]
        return self._returned(results, arguments)

    def _needs(self, ctx: Any) -> list[bool]:
        needed = {index for (index, _), need in zip(self._slots, ctx.needs_input_grad, strict=False) if need}
        return [index in needed for index in range(len(self._definition.parameters))]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arguments = self._unflatten(inputs)
        results = self._wanted(output if isinstance(output, tuple) else (output,), arguments)
        self._autograd.save(ctx, arguments, results, self._needs(ctx))

    def _backward(self, ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        found = self._autograd.gradients(ctx, self._wanted(grads, ctx.arguments), self._needs(ctx))
        for_tensors = [found[index] for index, _ in self._slots[: self._tensor_slots]]
        return (*for_tensors, *[None] * (len(self._slots) + 1 - self._tensor_slots))

    def _teach_sharding(self) -> None:
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.experimental import register_sharding

        def strategies(*flat: Any) -> list[tuple[list[Any], list[Any]]]:
            names = [
                self._definition.parameters[index].name for index, _ in self._slots[: self._tensor_slots]
            ]
            specs = {name: spec for name, spec in zip(names, flat, strict=False) if spec is not None}
            rest = flat[self._tensor_slots :]

            def arguments(shapes: sharding.Shapes) -> list[Any]:
                dummies = (sharding.dummy(specs[n], shapes[n]) if n in specs else None for n in names)
                return self._unflatten([*dummies, *rest])

            shapes = {name: tuple(spec.shape) for name, spec in specs.items()}
            found = sharding.strategies(
                lambda each: self._bind(arguments(each))[0], shapes, self._definition.reads_shapes
            )
            return [
                (
                    self._padded(results, arguments(shapes), Replicate),
                    [*map(inputs.get, names), *[None] * len(rest)],
                )
                for results, inputs in found
            ]

        self._knows_sharding = True
        register_sharding(self.overload)(strategies)


def _slot_for(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "Tensor"
    if isinstance(value, (list, tuple)):
        return "SymInt[]"
    return "str" if isinstance(value, str) else "ScalarType" if isinstance(value, torch.dtype) else "Scalar"


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"_{ord(match[0]):x}_", name)
