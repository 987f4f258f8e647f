"""Logits that are computed only if something reads them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only

from ..errors import GemsgenError

ADVICE = "call gemsgen.fuse(model, logits=True) to have each step keep its logits"
# These attributes and methods read no element. Trainers use them on every output.
_FACTS = """__hash__ __len__ _base _is_view device dim dtype grad_fn is_complex is_cpu is_cuda
is_floating_point is_inference is_leaf is_meta is_nested is_sparse layout ndim numel requires_grad
shape size""".split()
_WITHOUT_GRADIENT = ("__repr__", "__format__", "argmax", "data", "detach")
_steps = 0  # of all optimizers. A fused one changes its parameters without counting up their versions.


def _count_step(*_: Any) -> None:
    global _steps
    _steps += 1


register_optimizer_step_post_hook(_count_step)


class Changed(Exception):
    """The function that computes the logits has found that the model is not what it was."""


class _Source:
    """Computes the logits, as long as the tensors that they depend on are unchanged."""

    def __init__(self, compute: Callable[[], Tensor], depends_on: Iterable[Tensor]) -> None:
        self._compute, self._tensors = compute, [each for each in depends_on if not each.is_inference()]
        self._state, self.is_sharded = self._state_now(), False

    def computed(self) -> Tensor:
        if self.is_sharded:
            raise GemsgenError(f"a sharded model cannot compute its logits after its forward pass; {ADVICE}")
        with suppress(Changed):
            if self._state == self._state_now():
                return self._compute()
        raise GemsgenError(f"the logits were not read before the model or its batch changed; {ADVICE}")

    def _state_now(self) -> list[Any]:
        return [_steps, *((each._version, each.dtype) for each in self._tensors)]


class Deferred(Tensor):
    _source: _Source
    _value: Tensor | None = None  # set once the logits have been read
    _has_gradient = False  # whether that value was computed with gradients on

    @staticmethod
    def __new__(
        cls, source: _Source, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Any:
        new = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        new._source = source
        return new

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        # Accelerate and DDP call these two on every output.
        if name in ("float", "clone") and not (kwargs or args[1:]) and args[0]._value is None:
            return args[0]._converted(torch.float32) if name == "float" else args[0]._copy(args[0].dtype)
        if name == "register_hook" and args[1].__module__.startswith("torch.distributed"):
            args[0]._source.is_sharded = True
            return None
        if name in ("register_hook", "retain_grad") or func in (torch.autograd.grad, torch.autograd.backward):
            raise GemsgenError(f"the loss does not come from these logits, so they get no gradient; {ADVICE}")
        with torch.set_grad_enabled(torch.is_grad_enabled() and name not in _WITHOUT_GRADIENT):
            args, kwargs = tree_map_only(Deferred, Deferred._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise GemsgenError(f"{func} cannot take logits that are not yet computed; {ADVICE}")

    def _read(self) -> Tensor:
        wants_gradient = torch.is_grad_enabled() and self.requires_grad
        if self._value is None or (wants_gradient and not self._has_gradient):
            if self._value is not None and self._value._version:
                raise GemsgenError(f"the logits were changed in place before they had gradients; {ADVICE}")
            with torch.set_grad_enabled(wants_gradient):
                value = self._source.computed().to(self.dtype)
                self._value, self._has_gradient = value.clone() if value._version else value, wants_gradient
        return self._value

    def _converted(self, dtype: torch.dtype) -> Tensor:
        return self if dtype is self.dtype else self._copy(dtype)

    def _copy(self, dtype: torch.dtype) -> Tensor:
        return _InGraph.apply(self, self._source, tuple(self.shape), dtype, self.device)


class _InGraph(torch.autograd.Function):
    """Gives deferred logits a place in autograd's graph.

    Torch's functions get the computed logits, so a gradient arrives here only from an `autograd.Function`,
    which gets the deferred ones. Without this node that gradient would be lost.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *description: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        return Deferred(*description)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        if grad is not None:
            raise GemsgenError(f"an autograd.Function got logits that were not yet computed; {ADVICE}")
        return (None,) * 5


def deferred(
    compute: Callable[[], Tensor],
    depends_on: Iterable[Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    anchor = torch.empty(0, requires_grad=True)
    return _InGraph.apply(anchor, _Source(compute, depends_on), shape, dtype, device)
