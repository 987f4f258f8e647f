"""A model's modules and parameters, as they were in its last step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

_IS_OWN = "_gemsgen_is_own"  # an attribute of a gradient whose memory no CUDA graph will write to


class Parts:
    """Finding a model's parts takes the host milliseconds, so a step looks only once the GPU is busy."""

    def __init__(self, model: nn.Module) -> None:
        modules = [model]
        for module in modules:
            modules += [each for each in module._modules.values() if each is not None]
        self.parameters = [p for each in modules for p in each._parameters.values() if p is not None]
        self._hooks = [own for each in modules[1:] for own in (each._forward_hooks, each._forward_pre_hooks)]

    def hooks(self) -> list[Callable[..., Any]]:
        """The forward hooks that the inner modules have now."""
        return [hook for own in filter(None, self._hooks) for hook in own.values()]

    def keep_gradients(self) -> None:
        """Copies accumulated gradients out of the CUDA graphs' memory, which the next step overwrites."""
        for parameter in self.parameters:
            if parameter.grad is not None and not hasattr(parameter.grad, _IS_OWN):
                parameter.grad = parameter.grad.clone()
                setattr(parameter.grad, _IS_OWN, True)
