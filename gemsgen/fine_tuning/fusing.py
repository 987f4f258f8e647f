"""Decides what `gemsgen.fuse` does with a model."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from ..capture.options import Options
from ..capture.scanning import COMPILES_ITSELF
from ..errors import GemsgenError
from .compiling import Compiler


def fuse_in_place(model: Any, options: Mapping[str, Any], logits: bool) -> None:
    if not isinstance(model, nn.Module):
        raise GemsgenError(
            f"gemsgen.fuse takes an nn.Module, not a {type(model).__name__}; for a function, use"
            " torch.compile(function, backend='gemsgen')"
        )
    if not isinstance(logits, bool):
        raise GemsgenError(f"the option 'logits' takes True or False, not {logits!r}")
    compiler = Compiler(Options.of(None, options))
    if "transformers" in sys.modules:  # which gemsgen itself does not need
        from . import language_models

        if language_models.fuse(model, compiler, logits):
            setattr(model, COMPILES_ITSELF, True)
            return
    # `model.compile()` sets this attribute too, but in a way that makes Dynamo skip torch's own modules, such
    # as a Sequential.
    model._compiled_call_impl = partial(compiler.compiled(_call, "model", True), model)


def _call(model: nn.Module, /, *args: Any, **keywords: Any) -> Any:
    return model._call_impl(*args, **keywords)
