"""Liger-Kernel as a peer: its functions for the formulas of rows.toml, and its patches for a model."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .steps import Step


def patch(patches: ModuleType, model: torch.nn.Module) -> bool:
    """Patches the model from transformers that `model` is or holds. Returns False if Liger has no patch.

    `patches` is Liger's module of those. The model gets its fused head too, which is its default.
    """
    for module in model.modules():
        kind = getattr(getattr(module, "config", None), "model_type", None)
        # A wrapper from peft has its model's config too.
        if hasattr(type(module), "base_model_prefix") and kind in patches.MODEL_TYPE_TO_APPLY_LIGER_FN:
            patches._apply_liger_kernel_to_instance(module)
            return True
    return False


def _rms_norm(liger: ModuleType, x: Tensor, weight: Tensor, eps: float) -> Step:
    # By default the backward pass writes over the incoming gradient, which the next step needs.
    return lambda: liger.liger_rms_norm(x, weight, eps, in_place=False)


def _add_rms_norm(liger: ModuleType, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Step:
    return lambda: liger.liger_fused_add_rms_norm(x, residual, weight, eps, in_place=False)


def _layer_norm(liger: ModuleType, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Step:
    return lambda: liger.liger_layer_norm(x, weight, bias, eps)


def _softmax(liger: ModuleType, x: Tensor) -> Step:
    return lambda: liger.liger_softmax(x)


def _cross_entropy(liger: ModuleType, logits: Tensor, target: Tensor, **options: Any) -> Step:
    """Liger writes the gradient over the logits, so it gets a copy, which is made once and is not timed.

    Only the first step has the right result. The later ones do the same work on other values.
    """
    copy = logits.clone()
    return lambda: liger.liger_cross_entropy(
        copy.flatten(0, -2), target.flatten(), loss_dtype=torch.float32, **options
    )


def _mean_cross_entropy(liger: ModuleType, logits: Tensor, target: Tensor, ignore_index: int) -> Step:
    return _cross_entropy(liger, logits, target, ignore_index=ignore_index)


def _selective_log_softmax(liger: ModuleType, logits: Tensor, index: Tensor) -> Step:
    losses = _cross_entropy(liger, logits, index, reduction="none", in_place=True)
    return lambda: -losses().view(index.shape)


def _kl_distill_loss(liger: ModuleType, student: Tensor, teacher: Tensor, temperature: float) -> Step:
    """Liger's divergence takes log-probabilities, so eager computes those."""

    def step() -> Tensor:
        log_q, log_p = ((logits.float() / temperature).log_softmax(-1) for logits in (student, teacher))
        return liger.liger_kl_div(log_q, log_p, reduction="batchmean", log_target=True) * temperature**2

    return step


# Each takes Liger's module and then the op's arguments, and returns the forward call.
CALLS: dict[str, Callable[..., Step]] = {
    "llama_rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "layer_norm": _layer_norm,
    "qk_head_norm": _rms_norm,
    "softmax": _softmax,
    "softmax_wide": _softmax,
    "cross_entropy": _mean_cross_entropy,
    "selective_log_softmax": _selective_log_softmax,
    "kl_distill_loss": _kl_distill_loss,
}
