"""Makes a `torch.optim.Optimizer` of an op that has `mutates` and `foreach`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch

from ..planning.lists import is_capturing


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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Completes what `load_state_dict` or pickle brings, which another optimizer may have written."""
        defaults, names = state["defaults"] if "defaults" in state else self.defaults, self._state_names
        for group in state["param_groups"]:
            group.update({name: value for name, value in defaults.items() if name not in group})
            for param in group["params"]:
                own = state["state"].get(param)
                if own and (missing := [name for name in names if name not in own]):
                    raise ValueError(
                        f"{type(self).__name__} keeps {', '.join(names)} for each parameter, but the loaded"
                        f" state has no {', '.join(missing)}"
                    )
                if own and "step" in names:
                    own["step"] = _count(own["step"], param, group)
        super().__setstate__(state)

    def options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The op's arguments for one group of parameters, other than its lists."""
        return {
            p.name: as_number(group[p.name]) if isinstance(p.default, int | float) else group[p.name]
            for p in self._declared()
            if p.default is not p.empty
        }

    def operands(self, lists: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
        """What the op gets for the parameters, their gradients, and each part of their state."""
        return lists

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        names = self._state_names
        if "step" in names and not torch.compiler.is_compiling() and is_capturing():
            self._check_capturable()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            # A group that is refused must not leave the groups before it a step ahead.
            calls = [self._call_for(group, names) for group in self.param_groups]
            for (params, grads, *state), options in filter(None, calls):
                lists = dict(zip(names, state, strict=True))
                if "step" in lists:
                    torch._foreach_add_(lists["step"], 1)
                type(self).update(params, grads, **lists, **options)
        return loss

    def _declared(self) -> list[inspect.Parameter]:
        return list(inspect.signature(type(self).update).parameters.values())

    @cached_property
    def _state_names(self) -> list[str]:
        return [p.name for p in self._declared()[2:] if p.default is p.empty]

    def _check_capturable(self) -> None:
        """A graph would replay for ever the count of steps that the host had at its capture."""
        attempt = f"Attempting CUDA graph capture of step() for an instance of {type(self).__name__}"
        if not all(group["capturable"] for group in self.param_groups):
            raise RuntimeError(f"{attempt} but param_groups' capturable is False.")
        for param in (param for group in self.param_groups for param in group["params"]):
            if (state := self.state.get(param)) and state["step"].device != param.device:
                raise RuntimeError(
                    f"{attempt}, but a count of steps is not on its parameter's device; pass capturable=True"
                    " when the optimizer is made"
                )

    def _call_for(
        self, group: Mapping[str, Any], names: list[str]
    ) -> tuple[list[list[torch.Tensor]], dict[str, Any]] | None:
        """The lists and the options of a group's call, or None if none of its parameters has a gradient."""
        params, grads = [], []
        for param in group["params"]:
            if (grad := param.grad) is not None:
                params.append(param)
                grads.append(grad)
        if not params:
            return None
        options = self.options(group)
        states = [self.state[param] or self._started(param, group, names) for param in params]
        return self.operands([params, grads, *[[state[name] for state in states] for name in names]]), options

    def _started(self, param: torch.Tensor, group: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
        state = self.state[param]
        for name in names:
            state[name] = _count(0, param, group) if name == "step" else torch.zeros_like(param)
        return state


def as_number(value: Any) -> Any:
    """Torch's optimizers take any tensor of one element for a number, and an op takes only a 0-dim one."""
    if isinstance(value, torch.Tensor) and (value.ndim or value.requires_grad) and value.numel() == 1:
        return value.detach().reshape(())
    return value


def _count(steps: Any, param: torch.Tensor, group: Mapping[str, Any]) -> torch.Tensor:
    """As in torch, the count of steps is a float tensor. A CUDA graph needs that on the GPU."""
    device = param.device if group["capturable"] else "cpu"
    if isinstance(steps, torch.Tensor):
        return as_number(steps).to(device)
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    return torch.full((), float(steps), dtype=dtype, device=device)
