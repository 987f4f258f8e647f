"""What is timed: the standard suite, and the layouts that any op is run on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from ..manifest import Entry
from ..validate.cases import working_arguments
from ..validate.eager_formula import Broken
from ..validate.oracle import Oracle
from ..validate.samples import FLOATS, View, dense

FORWARD, SHAPES, SUMS, HOST = "forward", "other shapes and formulas", "sums", "host time"
TRAINING, HOST_TRAINING = "forward and backward", "host time, forward and backward"
N = 2**27


@dataclass(frozen=True)
class Input:
    view: View
    dtype: torch.dtype = torch.bfloat16
    domain: tuple[float, float] = (-4, 4)

    def make(self) -> torch.Tensor:
        """Random, because zeros hide wrong indexing and can run faster."""
        storage = torch.empty(self.view.extent, device="cuda").uniform_(*self.domain)
        storage = storage > storage.mean() if self.dtype is torch.bool else storage.to(self.dtype)
        return storage.as_strided(self.view.shape, self.view.strides, self.view.offset)


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    op: str
    arguments: tuple[Any, ...]  # an Input for each tensor
    in_suite: bool = False

    @property
    def eager(self) -> Callable[..., Any] | None:
        """The plain PyTorch of a case of the suite. For others it comes from the op's reference."""
        if not self.in_suite:
            return None
        return _EAGER.get(self.op) or getattr(torch, self.op, None) or getattr(F, self.op)

    def make(self) -> list[Any]:
        return [each.make() if isinstance(each, Input) else each for each in self.arguments]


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
    "silu_and_mul": lambda gate, up: F.silu(gate) * up,
    "modulate": lambda x, scale, shift: x * (1 + scale) + shift,
    "spelled_mish": lambda x: x * F.softplus(x).tanh(),
    "bias_gelu": lambda x, bias: F.gelu(x + bias, approximate="tanh"),
    "dynamic_tanh": lambda x, a, w, b: w * torch.tanh(a * x) + b,
    "snake": lambda x, a: x + torch.sin(a * x) ** 2 / (a + 1e-9),
}


def _case(group: str, name: str, op: str, *arguments: Any, dtype: torch.dtype = torch.bfloat16) -> Case:
    inputs = tuple(Input(each, dtype) if isinstance(each, View) else each for each in arguments)
    return Case(group, name, op, inputs, in_suite=True)


def suite() -> list[Case]:
    """Inputs are bfloat16, with 2**27 elements, unless the name says otherwise."""
    flat, maps, channel = dense(N), dense(128, 256, 56, 56), dense(256, 1, 1)
    base, single = Input(flat, domain=(0.1, 4)), torch.float32
    heads, small = dense(16, 32, 2048, 128), dense(8, 512)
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
        _case(FORWARD, "silu(g) * u on halves", "silu_and_mul", *LAYOUTS["gapped halves"]),
        _case(FORWARD, "x * (1 + s) + t", "modulate", tokens, per_sample, per_sample),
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
        _case(SHAPES, "gelu(x + b), tanh form", "bias_gelu", dense(32768, 4096), dense(4096)),
        *(_case(SUMS, f"trace, n = {n}", "trace", dense(n, n), dtype=single) for n in (64, 4096, 32768)),
        _case(TRAINING, "silu(g) * u", "silu_and_mul", dense(8192, 14336), dense(8192, 14336)),
        _case(TRAINING, "gelu(x + b), tanh form", "bias_gelu", matrix, row),
        _case(TRAINING, "x * (1 + s) + t", "modulate", tokens, per_sample, per_sample),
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
        _case(HOST, "sigmoid", "sigmoid", small),
        _case(HOST, "add", "add", small, small),
        _case(HOST, "add, bias of (512)", "add", small, dense(512)),
        _case(HOST, "silu(g) * u", "silu_and_mul", small, small),
        _case(HOST_TRAINING, "silu(g) * u", "silu_and_mul", small, small),
        _case(HOST_TRAINING, "gelu(x + b), tanh form", "bias_gelu", small, dense(512)),
    ]


def for_op(oracle: Oracle, dtype: torch.dtype) -> Iterator[Case]:
    """The op on each distinct layout that it accepts, and on a small input for its host time."""
    op, base = oracle.op, working_arguments(oracle)
    seen = set()
    for layout, views in (*LAYOUTS.items(), ("(8, 512)", (dense(8, 512),) * 2)):
        arguments = tuple(_arguments(op, list(base.values()), views, dtype))
        if arguments not in seen and (results := _tried(oracle, arguments)):
            seen.add(arguments)
            group = HOST if layout not in LAYOUTS else SUMS if op.summed else FORWARD
            big = any(isinstance(each, Input) and each.view.extent > 2**20 for each in arguments)
            if big or group == HOST or sum(isinstance(each, Input) for each in arguments) > 1:
                yield Case(group, f"{op.name}: {layout}", op.name, arguments)
            trains = dtype.is_floating_point and any(result.is_floating_point() for result in results)
            if trains and layout in ("contiguous", "row of 2880", "(8, 512)") and (big or group == HOST):
                yield Case(
                    HOST_TRAINING if group == HOST else TRAINING, f"{op.name}: {layout}", op.name, arguments
                )


def _arguments(op: Entry, base: Sequence[Any], views: tuple[View, View], dtype: torch.dtype) -> Iterator[Any]:
    view = views[0]
    for parameter, value in zip(op.parameters, base, strict=True):
        if isinstance(value, torch.dtype):
            yield Input(view, dtype if value in FLOATS else value, op.domain.get(parameter.name, (0.1, 4)))
            view = views[1]
        else:
            yield value


def _tried(oracle: Oracle, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
    """The results for single elements of the same ranks; none if the op refuses them."""
    tiny = [
        replace(a, view=dense(*[1] * len(a.view.shape))).make() if isinstance(a, Input) else a
        for a in arguments
    ]
    try:
        return oracle.expected({p.name: value for p, value in zip(oracle.op.parameters, tiny, strict=True)})
    except (Broken, IndexError, RuntimeError, TypeError, ValueError):
        return ()
