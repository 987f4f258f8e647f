"""The ways in for a whole model. They import torch only when they are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch.fx import GraphModule
    from torch.nn import Module

    from .capture.findings import Findings


_Model = TypeVar("_Model", bound="Module")


def fuse(model: _Model, *, mode: str | None = None, logits: bool = False, **options: Any) -> _Model:
    """Compiles a model in place with gemsgen's backend, and returns it. `options` are the backend's.

    A causal language model from transformers also skips the work that its loss cannot depend on. In training
    it computes its logits only if they are read, unless `logits` is true.
    """
    from .fine_tuning.fusing import fuse_in_place

    fuse_in_place(model, {"mode": mode, **options}, logits)
    return model


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend of `torch.compile(model, backend="gemsgen")`, which calls an op for each region of a graph.

    The options are `exclude`, `check`, `package`, `strict` and `mode`. With `mode="reduce-overhead"` a graph
    runs on CUDA graphs.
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
    from .capture.scanning import Scan
    from .capture.user_function import Batch

    return Scan().of(model, [Batch(args, keywords)])
