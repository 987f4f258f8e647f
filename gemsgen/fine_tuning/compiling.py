"""Compiles the parts of a model, each with or without CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import nn

_IS_OWN = "_gemsgen_is_own"  # an attribute of a gradient whose memory no CUDA graph will write to


class Compiler:
    def __init__(
        self, backend: Callable[..., Any], options: Mapping[str, Any], uses_cuda_graphs: bool
    ) -> None:
        self._backend, self._options, self.uses_cuda_graphs = backend, options, uses_cuda_graphs
        self._compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def compiled(self, function: Any, role: str, suits_cuda_graphs: bool = False) -> Callable[..., Any]:
        """Dynamo allows a function only a few graphs. So each role in each model gets a copy of its code."""
        key = function, role, suits_cuda_graphs and self.uses_cuda_graphs
        if key not in self._compiled:
            own = FunctionType(function.__code__.replace(co_name=role), function.__globals__)
            options: dict[str, Any] = {**self._options, **({} if key[2] else {"mode": None})}
            self._compiled[key] = torch.compile(own, backend=self._backend, options=options)
        return self._compiled[key]


def parameters_of(model: nn.Module) -> list[nn.Parameter]:
    """`model.parameters()` also spells out their names, which takes a step a millisecond or more."""
    modules = [model]
    for module in modules:
        modules += [each for each in module._modules.values() if each is not None]
    return [each for module in modules for each in module._parameters.values() if each is not None]


def keep_gradients(model: nn.Module) -> None:
    """Copies any accumulated gradients out of the CUDA graphs' memory, which the next step overwrites."""
    for parameter in parameters_of(model):
        if parameter.grad is not None and not hasattr(parameter.grad, _IS_OWN):
            parameter.grad = parameter.grad.clone()
            setattr(parameter.grad, _IS_OWN, True)
