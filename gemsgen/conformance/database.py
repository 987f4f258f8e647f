"""The entries of PyTorch's OpInfo database that a package has ops for, and their samples as our calls."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from ..errors import GemsgenError
from ..package.manifest import Entry
from ..validate import samples
from ..validate.eager_functions import AS_ON_CUDA
from ..validate.oracle import Arguments, Oracle, Results

# The database always puts the tensor that is tested first. These torch functions have it second.
_SWAPPED = ("nn.functional.embedding", "polygamma", "where")


@cache
def _database() -> list[Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            from torch.testing._internal import common_utils
            from torch.testing._internal.common_methods_invocations import op_db
    except ModuleNotFoundError as error:
        raise GemsgenError(f"PyTorch's OpInfo database needs {error.name}; pip install it") from None
    # Each list of samples looks for one of torch's own tests on the stack, which takes a tenth of a second.
    common_utils.extract_test_fn = lambda: None
    return op_db


def entries(ops: Mapping[str, Entry]) -> dict[str, tuple[Any, Entry]]:
    """Maps the name of each database entry, with its variant, to its OpInfo and our op."""
    known = {name: op for op in ops.values() if op.stands_for_aten for name in (op.name, *op.aliases)}
    found = {}
    for info in _database():
        name = info.name.removeprefix("nn.functional.").replace("special.", "special_")
        if name in known and not info.variant_test_name.startswith("reduction"):
            found[".".join(filter(None, (info.name, info.variant_test_name)))] = info, known[name]
    return found


class SampleOracle(Oracle):
    """The database's own function, called as one sample calls it."""

    def __init__(self, info: Any, op: Entry, function: Callable[..., Any], sample: Any) -> None:
        """Raises TypeError if our `function` does not take the sample's arguments."""
        self.op, self.ops, self._reference = op, {}, info.op
        self._swapped = info.name in _SWAPPED
        self._keywords = {name: value for name, value in sample.kwargs.items() if name != "inplace"}
        others = [self._keywords.pop("n")] if self._swapped and "n" in self._keywords else sample.args
        self.positional = self._ordered([sample.input, *others])
        bound = inspect.signature(function).bind(*self.positional, **self._keywords)
        bound.apply_defaults()
        self.out = bound.arguments.get("out")
        self.arguments = {parameter.name: bound.arguments[parameter.name] for parameter in op.parameters}

    def expected(self, arguments: Arguments) -> Results:
        with warnings.catch_warnings(action="ignore"):
            return self._call_reference(
                arguments, AS_ON_CUDA.get(self._reference) if self._reference else None
            )

    def _call_reference(self, arguments: Arguments, reference: Callable[..., Any] | None = None) -> Results:
        reference = reference or self._reference
        assert reference is not None
        updated = samples.copies_of(arguments, self.op.mutates)
        arguments = {**arguments, **updated}
        positional = self._ordered([arguments[p.name] for p in self.op.parameters[: len(self.positional)]])
        keywords = {name: arguments.get(name, value) for name, value in self._keywords.items()}
        results = reference(*positional, **keywords)
        if self.op.answers:
            return (torch.tensor(results),)
        return (*(results if isinstance(results, tuple) else (results,)), *updated.values())

    def _ordered(self, values: list[Any]) -> list[Any]:
        return [*values[1::-1], *values[2:]] if self._swapped else values
