"""Trains a user's model with one implementation, and measures its steps."""

from __future__ import annotations

import copy
import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..capture.options import Options
from ..capture.user_function import Batch, Example
from ..errors import GemsgenError
from ..models import fuse
from . import liger, peers

NAMES = ("eager", "compile", "Liger", "gemsgen")
STEPS = 5  # in one turn, unless there are more batches
NEW_LENGTHS, UNTIMED_LENGTHS = 50, 2  # a compiler needs two lengths to see that they vary
# The kernels of cuBLAS, cuDNN, CUTLASS and flash attention, but not cuDNN's changes of layout. A Triton
# kernel can have any of these words in its name.
_MATMUL = re.compile("gemm|gemv|nvjet|cutlass|cublas|xmma|cudnn|conv|[dw]grad|flash|fmha", re.IGNORECASE)
_NO_MATMUL = re.compile(
    "nchwToNhwc|nhwcToNchw|bn_[fb]w|^triton_[pr]|_(linear|tiled|rows|summed|listed|keyed|chunked|scattered|scanned|ranked)$"
)


class Steps(NamedTuple):
    times: list[tuple[int, float]]  # each with the position of its batch
    peak: int


class Training:
    def __init__(self, example: Example, device: torch.device, mode: str | None = None) -> None:
        """`mode` is one of torch.compile's, for both compilers."""
        if not isinstance(model := example.model, torch.nn.Module):
            raise GemsgenError("bench --model needs an nn.Module, to take the gradients of its parameters")
        self.model, self._example, self._mode = model.to(device), example, mode
        self.batches: list[Batch] = tree_map_only(torch.Tensor, lambda each: each.to(device), example.batches)
        self.batch = self.batches[0]
        self.run: Any = model
        self._uses_cuda_graphs = False

    def use(self, name: str) -> bool:
        """Returns False if that implementation cannot take the model."""
        if name == "Liger":
            patches = peers.optional("liger_kernel.transformers.monkey_patch", "Liger-Kernel")
            return patches is not None and liger.patch(patches, self.model)
        if name == "gemsgen":  # a twin with the same tensors, as `errors` needs the model in eager too
            tensors = {id(each): each for each in (*self.model.parameters(), *self.model.buffers())}
            self.run = fuse(copy.deepcopy(self.model, tensors), mode=self._mode)
        elif name == "compile":
            self.run = torch.compile(self.model, mode=self._mode)
            self._mark_varying_sizes()
        self._uses_cuda_graphs = name != "eager" and Options.of(self._mode, {}).uses_cuda_graphs
        return True

    def _mark_varying_sizes(self) -> None:
        """Spares torch.compile the graphs by which it would find them out."""
        for tensors in zip(
            *(filter(torch.is_tensor, tree_leaves(each)) for each in self.batches), strict=False
        ):
            for dim, sizes in enumerate(zip(*(each.shape for each in tensors), strict=False)):
                for tensor in tensors if len(set(sizes)) > 1 else ():
                    torch._dynamo.maybe_mark_dynamic(tensor, dim)

    def first_step(self) -> float:
        return self.timed(self.batch)

    def warm_up(self) -> None:
        """A CUDA graph is recorded in the second step of its shape."""
        for batch in self.batches * (3 if self._uses_cuda_graphs else 1):
            self.timed(batch)
            self.model.zero_grad()
            torch.cuda.empty_cache()  # for any process that warms up beside this one

    def steps(self) -> Steps:
        for batch in self.batches:  # which fills the allocator's cache again
            self.timed(batch)
        torch.cuda.reset_peak_memory_stats()
        positions = [index % len(self.batches) for index in range(max(STEPS, len(self.batches)))]
        times = [(index, self.timed(self.batches[index])) for index in positions]
        # What a CUDA graph allocates inside its pool is not counted as allocated.
        peak = torch.cuda.max_memory_reserved if self._uses_cuda_graphs else torch.cuda.max_memory_allocated
        return Steps(times, peak())

    def kernel_times(self) -> dict[str, float]:
        """The seconds that the GPU spends in each kernel in a step, on average over the first batches."""
        batches = self.batches[:2]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for batch in batches:
                self.timed(batch)
        found = {each.key: each.self_device_time_total for each in profile.key_averages()}
        return {name: time / 1e6 / len(batches) for name, time in found.items() if time}

    def new_lengths(self) -> float:
        times = [self.timed(self._cut(self.batch, length)) for length in self.lengths()]
        return sum(times[UNTIMED_LENGTHS:])

    def unseen_lengths(self) -> float:
        """The time of steps on lengths that no step has had, over that of the same steps a second time."""
        cuts = [(batch, -length) for length in (3, 10, 17) for batch in self.batches]
        batches = [self._cut(batch, length) for batch, length in cuts]
        for batch in self.batches:  # which fills the allocator's cache again
            self.timed(batch)
        first, again = (sum(map(self.timed, batches)) for _ in range(2))
        return first / again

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
        if not torch.equal(*(self._step(self.model, self.batch) for _ in range(2))):
            self.model.eval()  # an op's dropout draws other numbers than eager's
            self.run.eval()
        ours, eager = (self._loss_and_gradients(each) for each in (self.run, self.model))
        errors = _error(ours[:1], eager[:1]), _error(ours[1:], eager[1:])
        dtypes = {each.dtype for each in eager} | {self._example.autocast or torch.float32}
        allowed = max(0.01, *(8 * torch.finfo(each).eps for each in dtypes))
        # A deep network of batch norms with random weights magnifies each rounding so much that eager's own
        # gradients under autocast have little to do with those in float32.
        own = 0.0
        if errors[1] > allowed and self._example.autocast:
            own = _error(eager[1:], self._loss_and_gradients(self.model, may_autocast=False)[1:])
        return errors, errors[0] <= allowed and errors[1] <= max(allowed, own)

    def _loss_and_gradients(
        self, function: Callable[..., Any], may_autocast: bool = True
    ) -> list[torch.Tensor]:
        loss = self._step(function, self.batch, may_autocast).clone()
        return [loss, *(each.grad.clone() for each in self.model.parameters() if each.grad is not None)]

    def timed(self, batch: Batch) -> float:
        start = time.perf_counter()
        self._step(self.run, batch).item()  # which waits for the backward pass too
        return time.perf_counter() - start

    def _step(self, function: Callable[..., Any], batch: Batch, may_autocast: bool = True) -> torch.Tensor:
        self.model.zero_grad()
        with self._example.under_autocast() if may_autocast else nullcontext():
            loss = loss_in(function(*batch.args, **batch.keywords))
        loss.backward()
        return loss.detach()

    def _cut(self, batch: Batch, length: int) -> Batch:
        cut: Batch = tree_map_only(torch.Tensor, lambda each: each[:, :length].clone(), batch)
        return cut


def outside_matmuls(kernel_times: Mapping[str, float]) -> float:
    """The time of the kernels that are no matmuls, convolutions or attention."""
    return sum(t for name, t in kernel_times.items() if _NO_MATMUL.search(name) or not _MATMUL.search(name))


def loss_in(output: Any) -> torch.Tensor:
    """A model's `loss`, or else its first scalar, or else the mean square of its first tensor."""
    if (
        loss := output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    ) is not None:
        output = loss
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
