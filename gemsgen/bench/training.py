"""Trains a user's model with one implementation, and measures its steps."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import GemsgenError
from ..models import backend
from . import liger, peers

NAMES = ("eager", "compile", "Liger", "gemsgen")
STEPS = 5  # in one turn
NEW_LENGTHS, UNTIMED_LENGTHS = 50, 2  # a compiler needs two lengths to see that they vary

Batch = tuple[tuple[Any, ...], dict[str, Any]]


class Steps(NamedTuple):
    times: list[float]
    peak: int


class Training:
    def __init__(self, model: Any, args: Any, keywords: Any, device: torch.device) -> None:
        if not isinstance(model, torch.nn.Module):
            raise GemsgenError("bench --model needs an nn.Module, to take the gradients of its parameters")
        self.model, self.device = model.to(device), device
        self.batch: Batch = tree_map_only(torch.Tensor, lambda each: each.to(device), (args, keywords))
        self.run: Callable[..., Any] = model

    def use(self, name: str) -> bool:
        """Returns False if that implementation cannot take the model."""
        if name == "Liger":
            patches = peers.optional("liger_kernel.transformers.monkey_patch", "Liger-Kernel")
            return patches is not None and liger.patch(patches, self.model, self._returns_only_loss)
        if name != "eager":
            self.run = torch.compile(self.model, backend=backend if name == "gemsgen" else "inductor")
        return True

    def first_step(self) -> float:
        return self.timed(self.batch)

    def steps(self) -> Steps:
        self.timed(self.batch)
        torch.cuda.reset_peak_memory_stats()
        return Steps([self.timed(self.batch) for _ in range(STEPS)], torch.cuda.max_memory_allocated())

    def new_lengths(self) -> float:
        times = [self.timed(self._cut(length)) for length in self.lengths()]
        return sum(times[UNTIMED_LENGTHS:])

    def lengths(self) -> list[int]:
        """Different sequence lengths, from a quarter of the batch's own up to that."""
        shapes = {each.shape[:2] for each in tree_leaves(self.batch) if torch.is_tensor(each)}
        count, shape = NEW_LENGTHS + UNTIMED_LENGTHS, shapes.pop() if len(shapes) == 1 else ()
        if len(shape) < 2 or shape[1] < 2 * count:
            raise GemsgenError(
                "--new-lengths needs tensors whose shapes all start with the same batch size and"
                f" sequence length, and a length of at least {2 * count}"
            )
        return random.Random(0).sample(range(shape[1] // 4, shape[1]), count)

    def errors(self) -> tuple[tuple[float, float], bool]:
        """The errors of the loss and of the gradients, and whether rounding can explain them."""
        self.model.eval()  # an op's dropout draws other numbers than eager's
        parameters = list(self.model.parameters())
        ours, eager = (
            [self._step(each, self.batch), *(p.grad for p in parameters if p.grad is not None)]
            for each in (self.run, self.model)
        )
        errors = _error(ours[:1], eager[:1]), _error(ours[1:], eager[1:])
        allowed = max(0.01, *(8 * torch.finfo(each.dtype).eps for each in eager))
        return errors, all(each <= allowed for each in errors)

    def timed(self, batch: Batch) -> float:
        start = time.perf_counter()
        self._step(self.run, batch).item()  # which waits for the backward pass too
        return time.perf_counter() - start

    def _step(self, function: Callable[..., Any], batch: Batch) -> torch.Tensor:
        self.model.zero_grad()
        loss = loss_in(function(*batch[0], **batch[1]))
        loss.backward()
        return loss.detach()

    def _cut(self, length: int) -> Batch:
        cut: Batch = tree_map_only(torch.Tensor, lambda each: each[:, :length].clone(), self.batch)
        return cut

    def _returns_only_loss(self) -> bool:
        with torch.no_grad():
            output = self.model(*self.batch[0], **self.batch[1])
        return all(not each.ndim for each in tree_leaves(output) if torch.is_tensor(each))


def loss_in(output: Any) -> torch.Tensor:
    """A model's `loss`, or else its first scalar, or else the mean square of its first tensor."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"]
    trained: list[torch.Tensor] = [
        each for each in tree_leaves(output) if torch.is_tensor(each) and each.requires_grad
    ]
    if not trained:
        raise GemsgenError("the model returns no tensor that needs a gradient, so it has no training step")
    scalars = [each for each in trained if not each.ndim]
    return scalars[0] if scalars else trained[0].float().square().mean()


def _error(got: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    pairs = ((a.float() - b.float(), b.float()) for a, b in zip(got, wanted, strict=True))
    difference, size = (
        torch.tensor([[each.norm().item() for each in pair] for pair in pairs]).norm(dim=0).tolist()
    )
    return float(difference / size if size else difference)
