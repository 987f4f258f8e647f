"""What a case is, the standard layouts, and the standard suite."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from ..validate.samples import View, dense

FORWARD, SHAPES, SUMS, HOST = "forward", "other shapes and formulas", "sums", "host time"
TRAINING, HOST_TRAINING = "forward and backward", "host time, forward and backward"
LAYERS, LOSSES, OPTIMIZERS = "layers", "losses", "optimizers, wall time"
SURVEY = "every op, furthest from the floor first"
ROWS, WIDTHS = "row-wise formulas", "norms by width"
INDEXED = "indexing, neighbours, scans and batch statistics"
UNTUNED = "formulas and shapes that nobody tuned for"
N = 2**27


@dataclass(frozen=True)
class Input:
    view: View
    dtype: torch.dtype = torch.bfloat16
    domain: tuple[float, float] = (-4, 4)
    is_spaced: bool = False  # each row has evenly spaced values in random order, so a top-k meets no ties

    def make(self, device: str = "cuda") -> torch.Tensor:
        """Makes the tensor, with random values, because zeros hide wrong indexing and can run faster."""
        storage = torch.empty(self.view.extent, device=device).uniform_(*self.domain)
        if self.is_spaced:
            order = storage.as_strided(self.view.shape, self.view.strides).argsort()
            storage = torch.linspace(*self.domain, self.view.shape[-1], device=device)[order].flatten()
        if self.dtype is torch.bool:
            storage = storage > storage.mean()
        else:
            storage = (storage if self.dtype.is_floating_point else storage.round()).to(self.dtype)
        return storage.as_strided(self.view.shape, self.view.strides, self.view.offset)


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    op: str
    arguments: tuple[Any, ...]  # an Input for each tensor
    in_suite: bool = False
    trained: tuple[str, ...] = ()  # the parameters that get a gradient, in a group where not every float does
    source: str = ""  # the formula as a Python function with the op's name
    device: str = "cuda"

    @property
    def eager(self) -> Callable[..., Any] | None:
        """The plain PyTorch function for a case of the suite or with a source. Others use the oracle."""
        if self.source:
            scope: dict[str, Any] = {"inf": math.inf, "math": math, "torch": torch, "F": F}
            exec(self.source, scope)
            return scope[self.op]
        if not self.in_suite:
            return None
        return _EAGER.get(self.op) or getattr(torch, self.op, None) or getattr(F, self.op)

    def make(self) -> list[Any]:
        return [each.make(self.device) if isinstance(each, Input) else each for each in self.arguments]


def as_python(name: str, parameters: Iterable[str], lines: Sequence[str]) -> str:
    """Spells a formula whose lines are plain Python as a function, for `Case.source`."""
    *statements, result = lines
    last = f"return {result.removeprefix('return ')}"
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *statements, last])


def _channels_last(*shape: int) -> View:
    return dense(*shape, order=(0, 2, 3, 1))


def _halves(rows: int, columns: int) -> tuple[View, View]:
    return dense(rows, columns, pitch=2 * columns), dense(rows, columns, pitch=2 * columns, offset=columns)


# An op's first tensor takes the first view, and its other tensors the second.
LAYOUTS: dict[str, tuple[View, View]] = {
    "contiguous": (dense(2**13, 2**14),) * 2,
    "odd length": (dense(N - 3),) * 2,
    "misaligned start": (dense(N - 1, offset=1),) * 2,
    "gapped halves": _halves(8192, 14336),
    "row of 2880": (dense(32768, 2880), dense(2880)),
    "row of 50257": (dense(2048, 50257), dense(50257)),
    "column": (dense(32768, 4096), dense(32768, 1)),
    "channel of 7 x 7 maps": (dense(1024, 2048, 7, 7), dense(2048, 1, 1)),
    "channel, channels-last": (_channels_last(128, 256, 56, 56), dense(256, 1, 1)),
    "mask over length 777": (dense(16, 12, 777, 777), dense(16, 1, 1, 777)),
    "outer product": (dense(16384, 1), dense(1, 12288)),
    "transpose": (dense(8192, 8192), dense(8192, 8192, order=(1, 0))),
    "batched transpose": (dense(96, 1000, 1000), dense(96, 1000, 1000, order=(0, 2, 1))),
}

_EAGER: dict[str, Callable[..., Any]] = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "adaln": lambda x, scale, shift: x * (1 + scale) + shift,
    "spelled_mish": lambda x: x * F.softplus(x).tanh(),
    "bias_gelu": lambda x, bias, approximate: F.gelu(x + bias, approximate=approximate),
    "dynamic_tanh": lambda x, a, w, b: w * torch.tanh(a * x) + b,
    "snake": lambda x, a: x + torch.sin(a * x) ** 2 / (a + 1e-9),
}


def _case(group: str, name: str, op: str, *arguments: Any, dtype: torch.dtype = torch.bfloat16) -> Case:
    inputs = tuple(Input(each, dtype) if isinstance(each, View) else each for each in arguments)
    return Case(group, name, op, inputs, in_suite=True)


def suite() -> list[Case]:
    """Lists the standard cases. Inputs are bfloat16 with 2**27 elements, unless the name says otherwise."""
    flat, maps, channel = dense(N), dense(128, 256, 56, 56), dense(256, 1, 1)
    base, single = Input(flat, domain=(0.1, 4)), torch.float32
    heads = dense(16, 32, 2048, 128)
    tokens, per_sample = dense(16, 4096, 1152), dense(16, 1, 1152)
    matrix, row = dense(16384, 4096), dense(4096)
    odd_square, late = dense(96, 999, 999), dense(96, 999, 999, order=(0, 2, 1))
    return [
        _case(FORWARD, "sigmoid, float32", "sigmoid", flat, dtype=single),
        *(_case(FORWARD, op, op, flat) for op in "sigmoid reciprocal hardswish tanh gelu mish sin".split()),
        _case(
            FORWARD, "pow(tensor, tensor), float32", "pow", replace(base, dtype=single), flat, dtype=single
        ),
        _case(FORWARD, "pow(tensor, tensor)", "pow", base, flat),
        _case(FORWARD, "pow(tensor, 3)", "pow", flat, 3),
        _case(FORWARD, "add", "add", flat, flat),
        _case(FORWARD, "add, 2^27 - 3 elements", "add", *LAYOUTS["odd length"]),
        _case(FORWARD, "add, both inputs [1:]", "add", *LAYOUTS["misaligned start"]),
        _case(FORWARD, "add, bfloat16 + float32", "add", flat, Input(flat, single)),
        _case(FORWARD, "(32, 1024, 4096) + (4096)", "add", dense(32, 1024, 4096), dense(4096)),
        _case(FORWARD, "(2048, 50257) + (50257)", "add", *LAYOUTS["row of 50257"]),
        _case(FORWARD, "(32768, 4096) * (32768, 1)", "mul", *LAYOUTS["column"]),
        _case(FORWARD, "(128, 256, 56, 56) * (256, 1, 1)", "mul", maps, channel),
        _case(FORWARD, "the same, channels-last", "mul", *LAYOUTS["channel, channels-last"]),
        _case(FORWARD, "(2^24, 3) + (3), float32", "add", dense(2**24, 3), dense(3), dtype=single),
        _case(FORWARD, "a + b.T, 8192 x 8192", "add", *LAYOUTS["transpose"]),
        _case(FORWARD, "contiguous + channels-last", "add", maps, _channels_last(*maps.shape)),
        _case(
            FORWARD, "heads + heads.transpose(1, 2)", "add", heads, dense(*heads.shape, order=(0, 2, 1, 3))
        ),
        _case(FORWARD, "silu(g) * u on halves", "swiglu", *LAYOUTS["gapped halves"]),
        _case(FORWARD, "x * (1 + s) + t", "adaln", tokens, per_sample, per_sample),
        _case(SHAPES, "(32768, 2880) + (2880)", "add", *LAYOUTS["row of 2880"]),
        _case(SHAPES, "(1024, 2048, 7, 7) * (2048, 1, 1)", "mul", *LAYOUTS["channel of 7 x 7 maps"]),
        _case(SHAPES, "(16, 12, 777, 777) + (16, 1, 1, 777)", "add", *LAYOUTS["mask over length 777"]),
        _case(SHAPES, "(16384, 1) * (1, 12288)", "mul", *LAYOUTS["outer product"]),
        _case(SHAPES, "a + b.mT, 96 x 1000 x 1000", "add", *LAYOUTS["batched transpose"]),
        _case(SHAPES, "a + b.mT, 96 x 999 x 999", "add", odd_square, late),
        _case(
            SHAPES,
            "7 x 7 maps + channels-last",
            "add",
            dense(1024, 2048, 7, 7),
            _channels_last(1024, 2048, 7, 7),
        ),
        _case(SHAPES, "sigmoid, [1:]", "sigmoid", dense(N - 1, offset=1)),
        _case(SHAPES, "reciprocal, float32", "reciprocal", flat, dtype=single),
        _case(SHAPES, "hardswish, float32", "hardswish", flat, dtype=single),
        _case(SHAPES, "x * softplus(x).tanh()", "spelled_mish", flat),
        _case(SHAPES, "gelu(x + b), tanh form", "bias_gelu", dense(32768, 4096), dense(4096), "tanh"),
        *(_case(SUMS, f"trace, n = {n}", "trace", dense(n, n), dtype=single) for n in (64, 4096, 32768)),
        _case(TRAINING, "silu(g) * u", "swiglu", dense(8192, 14336), dense(8192, 14336)),
        _case(TRAINING, "gelu(x + b), tanh form", "bias_gelu", matrix, row, "tanh"),
        _case(TRAINING, "x * (1 + s) + t", "adaln", tokens, per_sample, per_sample),
        _case(
            TRAINING,
            "w * tanh(a * x) + b",
            "dynamic_tanh",
            matrix,
            Input(dense(1), domain=(0.2, 1)),
            row,
            row,
        ),
        _case(
            TRAINING,
            "x + sin(a * x) ** 2 / (a + 1e-9)",
            "snake",
            dense(16, 512, 8192),
            Input(dense(1, 512, 1), domain=(0.5, 2)),
        ),
    ]
