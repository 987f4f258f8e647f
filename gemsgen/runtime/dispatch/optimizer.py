"""Makes a `torch.optim.Optimizer` of an op that has `mutates` and `foreach`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch


class ForeachOptimizer(torch.optim.Optimizer):
    """A subclass sets `update` to an op's NAME_foreach, which each step calls once for each group.

    The op's first two parameters get the parameters and their gradients. Any other that has no default is
    kept in the state of each parameter, under its own name: `step` counts from 1, and the rest are tensors
    that start as zeros. The op's remaining parameters are the optimizer's options.
    """

    update: ClassVar[Callable[..., Any]]

    def __init__(self, params: Any, **options: Any) -> None:
        defaults = {p.name: p.default for p in self._declared() if p.default is not p.empty}
        if unknown := sorted(options.keys() - defaults.keys() - {"capturable"}):
            raise TypeError(
                f"{type(self).__name__}() has no option '{unknown[0]}'; it has {', '.join(defaults)}"
            )
        super().__init__(params, {**defaults, "capturable": False, **options})

    def options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The op's arguments for one group of parameters, other than its lists."""
        return {p.name: group[p.name] for p in self._declared() if p.default is not p.empty}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        names = [p.name for p in self._declared()[2:] if p.default is p.empty]
        with torch.no_grad():
            for group in self.param_groups:
                if params := [param for param in group["params"] if param.grad is not None]:
                    options, states = self.options(group), [self._state_of(p, group, names) for p in params]
                    lists = {name: [state[name] for state in states] for name in names}
                    if "step" in lists:
                        torch._foreach_add_(lists["step"], 1)
                    type(self).update(params, [param.grad for param in params], **lists, **options)
        return loss

    def _declared(self) -> list[inspect.Parameter]:
        return list(inspect.signature(type(self).update).parameters.values())

    def _state_of(self, param: torch.Tensor, group: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
        """As in torch, the count of steps is a float32 tensor. A CUDA graph needs that on the GPU."""
        state = self.state[param]
        for name in names if not state else ():
            if name == "step":
                device = param.device if group.get("capturable") else "cpu"
                state[name] = torch.zeros((), dtype=torch.float32, device=device)
            else:
                state[name] = torch.zeros_like(param)
        return state
