"""Compiles the parts of a model, each with or without CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from ..capture import scanning
from ..capture.after_autograd import cuda_graphs
from ..capture.backend import compile_graph
from ..capture.options import Options


class Compiler:
    def __init__(self, options: Options) -> None:
        self._options, self.uses_cuda_graphs = options, options.uses_cuda_graphs
        self._compiled: dict[tuple[str, bool], Callable[..., Any]] = {}

    def compiled(self, function: Any, role: str, suits_cuda_graphs: bool, **facts: Any) -> Callable[..., Any]:
        """Dynamo allows a function only a few graphs. So each role in each model gets a copy of its code.

        `facts` are further fields of `Options`.
        """
        key = role, suits_cuda_graphs and self.uses_cuda_graphs
        known = scan.compiled.setdefault(self, {}) if (scan := scanning.current.get()) else self._compiled
        if key not in known:
            options = replace(self._options, mode=self._options.mode if key[1] else None, **facts)

            def gemsgen(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
                return compile_graph(graph, inputs, options)

            gemsgen.reset = cuda_graphs.reset  # type: ignore[attr-defined]  # for `torch.compiler.reset`
            own = FunctionType(function.__code__.replace(co_name=role), function.__globals__)
            known[key] = torch.compile(own, backend=scan.backend(options) if scan else gemsgen)
        return known[key]
