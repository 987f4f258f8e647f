"""Puts a package's kernels in the place of ATen's, so that existing model code reaches them."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch

from .. import torch_private
from ..lang import HAVE_TRITON
from ..launch.compilation import BUSY
from ..planning.plan import backend
from ..shapes import meta
from . import aten


class _Slot:
    """The replacement kernel for one ATen overload on one kind of device. The latest override serves it."""

    def __init__(self, overload: Any, key: str) -> None:
        self.users: list[tuple[Any, Any]] = []  # overrides, each with its bridge
        self._original = torch.library.get_kernel(overload, key)
        self._tensors = [
            i for i, each in enumerate(torch_private.schema(overload).arguments) if str(each.type) == "Tensor"
        ]
        self.library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is being replaced
            self.library.impl(overload, self._kernel, key, with_keyset=True, allow_override=True)

    def _call_original(self, keyset: Any, *positional: Any, **keywords: Any) -> Any:
        """Calls ATen's kernel. The 2 of `x * 2` reaches us as a number, and must go back as a tensor."""
        operands = {index: positional[index] for index in self._tensors if index < len(positional)}
        arguments = list(positional)
        for index, value in operands.items():
            if not isinstance(value, torch.Tensor):
                arguments[index] = _as_tensor(value, list(operands.values()))
        return self._original.call_boxed(keyset, *arguments, **keywords)

    def _kernel(self, keyset: Any, *positional: Any, **keywords: Any) -> Any:
        original, latest = partial(self._call_original, keyset), self.users[-1:]
        if not latest or getattr(BUSY, "is_set", False):
            return original(*positional, **keywords)
        ((override, bridge),) = latest
        BUSY.is_set = True
        try:
            result = bridge.serve(original, positional, keywords)
        finally:
            BUSY.is_set = False
        (override.passed_on if result is None else override.served)[bridge.name] += 1
        return original(*positional, **keywords) if result is None else result


# Several packages can share a process, and their overrides can be undone in any order.
_slots, _lock = vars(torch.library).setdefault("_gemsgen_overrides", ({}, threading.RLock()))


class Override:
    """Replaces ATen's kernels on all threads, from its creation until `undo()` or the end of its `with`.

    For each op, `served` counts the calls that ran the package's kernel, and `passed_on` those left to ATen.
    """

    def __init__(
        self,
        package: str,
        table: Mapping[str, Any],
        only: Iterable[str] | None,
        exclude: Iterable[str] | None,
    ) -> None:
        self.served: Counter[str] = Counter()
        self.passed_on: Counter[str] = Counter()
        self._held: list[tuple[Any, str]] = []
        ops = {name: aten.Known(*fields) for name, fields in table.items()}
        chosen = (set(ops) if only is None else _named(ops, only, "only")) - _named(
            ops, exclude or (), "exclude"
        )
        key = "CPU" if backend() == "interpreter" else "CUDA"
        usable = HAVE_TRITON and (key == "CPU" or torch.cuda.is_available())
        if not (ops and usable):
            reason = (
                "it needs Triton and a GPU" if ops else "this package has no op that stands for one of ATen's"
            )
            warnings.warn(f"override() replaces nothing, as {reason}", stacklevel=3)
        bridges = [
            each for name in sorted(chosen) if usable for each in aten.bridges(package, ops[name], key)
        ]
        self.ops = tuple(sorted({bridge.name for bridge in bridges}))  # the ops that are overridden
        with _lock:
            try:
                for bridge in bridges:
                    place = (bridge.overload, key)
                    _slots[place] = _slots.get(place) or _Slot(*place)
                    _slots[place].users.append((self, bridge))
                    self._held.append(place)
            except BaseException:
                self.undo()
                raise

    def undo(self) -> None:
        with _lock:
            for place in dict.fromkeys(self._held):
                slot = _slots[place]
                slot.users = [user for user in slot.users if user[0] is not self]
                if not slot.users:
                    torch_private.unregister(_slots.pop(place).library)
            self._held = []

    def __enter__(self) -> Override:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _as_tensor(number: Any, operands: list[Any]) -> torch.Tensor:
    """A 0-dim tensor that promotes as the number does, and keeps its full precision where possible."""
    exact = torch.tensor(number, dtype=meta.exact_dtype(number), device="cpu")
    other = next((value for value in operands if isinstance(value, torch.Tensor)), number)
    dtype = torch.result_type(other, number)
    return exact if torch.result_type(other, exact) is dtype else exact.to(dtype)


def _named(ops: Mapping[str, aten.Known], names: Iterable[str], argument: str) -> set[str]:
    """Resolves names and aliases to the ops' own names. A name covers the op's in-place and out forms."""
    owners = {alias: name for name, op in ops.items() for alias in op.names}
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in owners]:
        raise ValueError(
            f"override(): '{argument}' names {', '.join(map(repr, unknown))}, but this package has no such op"
            " that stands for one of ATen's"
        )
    return {owners[name] for name in names}
