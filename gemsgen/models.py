"""The two ways in for a whole model. They import torch only when they are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from .capture.findings import Findings


def backend(
    graph: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The backend of `torch.compile(model, backend="gemsgen")`, which calls an op for each region of a graph.

    With `options={"package": generated}` it builds nothing, and uses only that package's ops.
    """
    from .capture.backend import compile_graph

    return compile_graph(graph, example_inputs, options or {})


def scan(model: Callable[..., Any], /, *args: Any, **keywords: Any) -> Findings:
    """Calls the model once, and returns the regions that the backend would fuse. It needs no GPU."""
    from .capture import backend

    return backend.scan(model, args, keywords)
