"""The shapes of `F.pad`, `roll` and `conv1d`, for an op's `bind` function.

Each picks from a table of `indexing.py`. Its indices are positions, which a kernel has from its coordinates.
"""

from __future__ import annotations

import math
from typing import Any

from . import indexing, meta, strides, views
from .meta import Meta
from .strides import Ints
from .view_steps import Pick, Regroup, Slice, Step, View

MODES = ("constant", "reflect", "replicate", "circular")


def padded(value: Any, pad: Ints, mode: str) -> Meta:
    """The result of `F.pad`."""
    shape, count = list(meta.shape(value)), len(pad) // 2
    if mode not in MODES:
        raise NotImplementedError(f"the mode of pad must be one of {', '.join(MODES)}, not {mode!r}")
    if count > len(shape) or (mode != "constant" and (count > 3 or len(shape) - count not in (1, 2))):
        raise NotImplementedError(
            f"pad in mode {mode!r} cannot pad {count} of the {len(shape)} dimensions of '{value.name}'"
        )
    for tail, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        size = shape[-1 - tail]
        shape[-1 - tail] += meta.integer(before) + meta.integer(after)
        kept = size + min(before, 0) + min(after, 0)
        is_possible = {
            "constant": kept >= 0,
            "reflect": max(before, after) < size and shape[-1 - tail] > 0,
            "replicate": size > 0 and shape[-1 - tail] > 0,
            "circular": max(before, after, 0) <= kept,
        }[mode]
        if not is_possible:
            raise RuntimeError(f"a size of {size} cannot be padded by ({before}, {after}) in mode {mode!r}")
    result = Meta(value.dtype, tuple(shape), value.strides, value.name, device=value.device)
    if mode == "constant" and all(each <= 0 for each in pad):  # torch then clones a slice
        return result._replace(strides=strides.preserved(result.shape, value.strides))
    keeps_format = mode == "constant" or (
        mode != "circular" and value.device == "cpu" and len(shape) == count + 2
    )
    if keeps_format and meta.is_channels_last(value):
        return result._replace(strides=strides.dense(shape, strides.channels_last(len(shape)), floor=1))
    return meta.contiguous(result)


def pad_table(value: Any, pad: Ints, mode: str, tails: Ints, number: int) -> View:
    """A circular pad wraps around what any negative pad leaves."""
    steps: list[Step] = []
    for tail in tails:
        before, after = (min(each, 0) for each in pad[2 * tail : 2 * tail + 2])
        if mode == "circular" and before + after:
            steps.append(Slice(tail, -before, value.shape[-1 - tail] + before + after))
        steps.append(Pick(tail, mode, number))
    return View(value.shape, tuple(steps))


def pad_positions(result: Meta, pad: Ints, mode: str, tail: int) -> Meta:
    before = max(pad[2 * tail], 0) if mode == "circular" else pad[2 * tail]
    return indexing.positions((result.shape[-1 - tail], *[1] * tail), (1, *[0] * tail), -before)


def roll_table(value: Any, dims: int | Ints, number: int) -> View:
    return View(
        meta.shape(value),
        tuple(Pick(views.size_and_tail(value, dim)[1], "circular", number) for dim in views.flat([dims])),
    )


def roll_positions(value: Any, shifts: int | Ints, dims: int | Ints, place: int) -> Meta:
    """The positions for that place of `dims`. If `dims` repeats one, the first place takes all shifts."""
    tails = [views.size_and_tail(value, dim)[1] for dim in views.flat([dims])]
    if (tail := tails[place]) in tails[:place]:
        return indexing.positions((1,), (0,), 0)
    size, shift = views.shifts(value, shifts, dims)[tail]
    return indexing.positions((size, *[1] * tail), (1, *[0] * tail), -shift)


def check_depthwise(value: Any, weight: Any, groups: int) -> None:
    if len(meta.shape(value)) not in (2, 3) or len(meta.shape(weight)) != 3:
        raise RuntimeError(f"conv1d needs 2 or 3 dimensions in '{value.name}', and 3 in '{weight.name}'")
    (channels, *_), outputs = value.shape[-2:], weight.shape[0]
    if groups != channels or weight.shape[1] != 1 or not channels or outputs % channels:
        raise NotImplementedError(
            f"a formula can hold only a depthwise conv1d, with a group for each of the {channels} channels of"
            f" '{value.name}'; compute any other first and pass the result to the op"
        )


def tap_table(value: Any, weight: Any, bias: Any, number: int) -> View:
    """The table of a depthwise `conv1d`, with the taps as a further dimension."""
    channels, outputs = value.shape[-2], weight.shape[0]
    for other in (weight,) if bias is None else (weight, bias):
        if other.dtype is not value.dtype:
            raise RuntimeError(
                f"conv1d needs one dtype, but '{value.name}' is {value.dtype}"
                f" and '{other.name}' is {other.dtype}"
            )
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(f"'{bias.name}' has shape {list(bias.shape)}, but needs [{outputs}]")
    repeated = views.repeat_interleave(value, outputs // channels, -2)
    return View(value.shape, (*repeated.steps, Pick(0, "constant", number), Regroup(0, (), (1,))))


def by_tap(value: Meta, weight: Meta, positions: Meta, is_summed: bool) -> Meta:
    """What the taps read, or its sum, which keeps the taps' dimension. Both lie in memory as `value` does."""
    shape = (*value.shape[:-2], weight.shape[0], positions.shape[0], 1 if is_summed else positions.shape[1])
    return Meta(
        value.dtype, shape, strides.dense_like(shape, (*value.strides, 1)), value.name, device=value.device
    )


def tap_positions(
    value: Any, weight: Any, stride: int | Ints, padding: int | Ints | str, dilation: int | Ints
) -> Meta:
    """For each place of the result of `conv1d` and each tap, the position that the tap reads."""
    (stride,), (dilation,), taps = views.flat([stride]), views.flat([dilation]), meta.shape(weight)[-1]
    reach = dilation * (taps - 1)
    if not isinstance(padding, str):
        total = 2 * math.prod(views.flat([padding]))
    elif padding == "valid" or (padding == "same" and stride == 1):
        total = reach if padding == "same" else 0
    else:
        raise RuntimeError(f"conv1d cannot have the padding {padding!r} with a stride of {stride}")
    room = meta.shape(value)[-1] + total - reach
    if min(stride, dilation, taps, room) < 1 or total < 0:
        raise RuntimeError(
            f"conv1d cannot fit {taps} taps with stride {stride}, padding {padding} and dilation {dilation}"
            f" to a length of {value.shape[-1]}"
        )
    return indexing.positions(((room - 1) // stride + 1, taps), (stride, dilation), -(total // 2))
