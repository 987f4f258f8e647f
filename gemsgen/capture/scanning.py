"""`gemsgen.scan`: compiles each graph as the backend would, and then runs the graph as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from . import backend, record
from .findings import Findings
from .options import Options
from .user_function import Batch

# The attribute of a module that calls torch.compile on its own parts, and asks `current` for their backend.
COMPILES_ITSELF = "_gemsgen_compiles_itself"
current: ContextVar[Scan | None] = ContextVar("scan", default=None)


class Scan:
    def __init__(self, package: Path | None = None) -> None:
        """With the folder of a `package`, it finds what the backend would do with that package."""
        self.findings, self._package = Findings(), package
        # Where each such module keeps its parts for this scan.
        self.compiled: dict[object, dict[Any, Any]] = {}

    def of(self, model: Callable[..., Any], batches: Iterable[Batch]) -> Findings:
        """Calls the model with the first batch of each kind."""
        distinct: dict[str, Batch] = {}
        for batch in batches:
            distinct.setdefault(batch.kind, batch)
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        if not any(hasattr(each, COMPILES_ITSELF) for each in modules):
            model = torch.compile(model, backend=self.backend(Options()), dynamic=False)
        token = current.set(self)
        # Dynamo keeps a function's graphs for each backend, and counts them all towards this limit.
        with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
            try:
                for args, keywords in distinct.values():
                    model(*args, **keywords)
            finally:
                current.reset(token)
        return self.findings

    def backend(self, options: Options) -> Callable[..., Any]:
        own = replace(options, mode=None, package=self._package, strict=False, check=False, is_scan=True)

        def recording(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            restore = backend.restorer(module)
            with record.apart() as found:
                backend.compile_graph(module, inputs, own)
            restore()

            def run(*inputs: Any) -> Any:  # a graph runs for each layer, if the loop over those is not in it
                self.findings.include(found)
                return module.forward(*inputs)

            return run

        return recording
