"""Compiles the parts of a model, each with or without CUDA graphs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from ..capture.after_autograd import cuda_graphs
from ..capture.backend import compile_graph
from ..capture.options import Options

_IS_OWN = "_gemsgen_is_own"  # an attribute of a gradient whose memory no CUDA graph will write to


class Compiler:
    def __init__(self, options: Options) -> None:
        self._options, self.uses_cuda_graphs = options, options.uses_cuda_graphs
        self._compiled: dict[tuple[str, bool], Callable[..., Any]] = {}

    def compiled(self, function: Any, role: str, suits_cuda_graphs: bool, **facts: Any) -> Callable[..., Any]:
        """Dynamo allows a function only a few graphs. So each role in each model gets a copy of its code.

        `facts` are further fields of `Options`.
        """
        key = role, suits_cuda_graphs and self.uses_cuda_graphs
        if key not in self._compiled:
            options = replace(self._options, mode=self._options.mode if key[1] else None, **facts)

            def gemsgen(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
                return compile_graph(graph, inputs, options)

            gemsgen.reset = cuda_graphs.reset  # type: ignore[attr-defined]  # for `torch.compiler.reset`
            own = FunctionType(function.__code__.replace(co_name=role), function.__globals__)
            self._compiled[key] = torch.compile(own, backend=gemsgen)
        return self._compiled[key]


class Gradients:
    """Copies accumulated gradients out of the CUDA graphs' memory, which the next step overwrites."""

    def __init__(self) -> None:
        self._trained: weakref.WeakKeyDictionary[nn.Module, list[nn.Parameter]] = weakref.WeakKeyDictionary()

    def keep(self, model: nn.Module) -> None:
        for parameter in self._trained.get(model, ()):
            if parameter.grad is not None and not hasattr(parameter.grad, _IS_OWN):
                parameter.grad = parameter.grad.clone()
                setattr(parameter.grad, _IS_OWN, True)

    def expect(self, model: nn.Module) -> None:
        """Call this once the step's forward pass is under way, as it takes the host a while."""
        self._trained[model] = [each for each in parameters_of(model) if each.requires_grad]


def parameters_of(model: nn.Module) -> list[nn.Parameter]:
    """`model.parameters()` also spells out their names, which takes several times as long."""
    modules = [model]
    for module in modules:
        modules += [each for each in module._modules.values() if each is not None]
    return [each for module in modules for each in module._parameters.values() if each is not None]
