"""The ways in for a whole model. They import torch only when they are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from .capture.findings import Findings


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend of `torch.compile(model, backend="gemsgen")`, which calls an op for each region of a graph.

    The options are `exclude`, `check`, `package` and `mode`. With `mode="reduce-overhead"` a graph runs on
    CUDA graphs.
    """
    from .capture.backend import compile_graph
    from .capture.options import Options

    return compile_graph(graph, example_inputs, Options.of(mode, options or {}))


def _reset() -> None:
    from .capture.after_autograd import cuda_graphs

    cuda_graphs.reset()


backend.reset = _reset  # type: ignore[attr-defined]  # which `torch.compiler.reset` calls


def report() -> Findings:
    """What the backend has fused in this process, and what it has left out and why. It prints as tables."""
    from .capture import record

    return record.report()


def scan(model: Callable[..., Any], /, *args: Any, **keywords: Any) -> Findings:
    """Calls the model once, and returns the regions that the backend would fuse. It needs no GPU."""
    from .capture import backend

    return backend.scan(model, args, keywords)
