"""The dtype, shape and strides that eager PyTorch gives each step of a formula.

An op's `bind` function calls these on `Meta` records and Python scalars, so no tensor is touched.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple, cast

import torch

from . import scalars, strides, unknown, varying
from .origins import Formula, Matmul, Noise
from .selection import WHOLE, Dimension, Selection

Scalar = bool | int | float | complex
KINDS = ("bool", "integral", "floating", "complex")
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)
HALVES = (torch.float16, torch.bfloat16)
NARROW = (*HALVES, *FLOAT8S)  # these are computed in float32
_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))


class Meta(NamedTuple):
    """A tensor without its data."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    name: str  # of the argument that this tensor is, is a view of, or is computed from
    weak: bool = False  # the tensor is computed from Python scalars alone, so it promotes as a scalar does
    device: str = ""  # the device's type; empty for a tensor that the formula makes on the op's device
    selection: Selection = WHOLE
    origin: Formula | Matmul | None = None  # None if the elements are in memory

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        """The subdimensions of each dimension. An ordinary dimension has just one."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.selection.subdimensions or tuple(Dimension((pair,)) for pair in pairs)

    @property
    def takes_memory(self) -> bool:
        return not isinstance(self.origin, Formula)

    def selecting(self, **changes: Any) -> Meta:
        """The tensor with other values for these fields of its `Selection`."""
        return self._replace(selection=self.selection._replace(**changes))


Value = Meta | Scalar


def describe(tensor: torch.Tensor, name: str) -> Meta:
    return Meta(tensor.dtype, tuple(tensor.shape), tensor.stride(), name, device=tensor.device.type)


def is_scalar(*values: object) -> bool:
    return not any(type(value) is Meta for value in values)


def ndim(value: Value) -> int:
    return len(value.shape) if type(value) is Meta else 0


def shape(value: Any) -> tuple[int, ...]:
    if type(value) is not Meta:
        raise TypeError(f"the formula needs a tensor where it is given {value!r}")
    return value.shape


def numel(value: Any) -> int:
    return math.prod(shape(value))


def is_channels_last(value: Any) -> bool:
    return strides.suggests_channels_last(shape(value), value.strides)


def device_type(*values: Value | None) -> str:
    """That of a step on the values. As in torch, a 0-dim tensor on the CPU can go with any device."""
    placed = [each for each in values if type(each) is Meta and each.device]
    leading = (each for each in placed if each.shape or each.device != "cpu")
    return next(leading, placed[0]).device if placed else ""


def integers(*bounds: int) -> tuple[int, ...]:
    """Python's `range`, as a tuple."""
    return tuple(range(*map(int, map(integer, bounds))))


def dtype_of(value: Value) -> torch.dtype:
    return value.dtype if type(value) is Meta else _scalar_dtype(value.__class__)


def exact_dtype(value: Value) -> torch.dtype:
    """A dtype that holds the value without rounding it."""
    number: Any = value
    if type(varying.value_of(number)) is int and not -(2**63) <= number < 2**63:
        return torch.uint64 if 0 < number < 2**64 else torch.float64
    return {float: torch.float64, complex: torch.complex128}.get(value.__class__) or dtype_of(value)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` is done."""
    if dtype in NARROW:
        return torch.float32
    return torch.complex64 if dtype is torch.complex32 else dtype


def as_computed(tensor: Meta) -> Meta:
    return tensor._replace(dtype=compute_dtype(tensor.dtype))


def computed_in(step: Meta | torch.dtype) -> torch.dtype:
    """The dtype in which a kernel holds the result of a step. A plain dtype is returned as it is."""
    return step if isinstance(step, torch.dtype) else compute_dtype(kept_in(step))


def kept_in(value: Meta) -> torch.dtype:
    """The value's dtype, but double precision for a float or complex computed from Python scalars alone."""
    inexact = value.dtype.is_floating_point or value.dtype.is_complex
    return torch.promote_types(value.dtype, torch.float64) if value.weak and inexact else value.dtype


def operand_dtype(operand: Value, step: Meta, role: str) -> torch.dtype:
    """The half in which eager hands an operand to `step`, or else the dtype in which that step is computed.

    Eager rounds any tensor on the step's device. What it does with a Python number, and with a 0-dim tensor
    on the CPU, depends on the operand's role:

    - "compared": it rounds both.
    - "addend": it rounds both on a CPU, and neither on a GPU.
    - "scale", which is the second operand of a product or a quotient: it rounds neither.
    - "operand", which is any other: it rounds only the tensor, and only on a CPU.
    """
    is_tensor = type(operand) is Meta and not operand.weak
    is_on_host = type(operand) is not Meta or operand.weak or (operand.device == "cpu" and not operand.shape)
    on_cpu = step.device == "cpu"
    rounds = {"compared": True, "addend": on_cpu, "scale": False, "operand": is_tensor and on_cpu}
    if step.dtype in HALVES and (rounds[role] or not is_on_host):
        return step.dtype
    return dtype_of(operand) if is_tensor and dtype_of(operand) in HALVES else computed_in(step)


def kind(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "complex"
    if dtype.is_floating_point:
        return "floating"
    return "bool" if dtype is torch.bool else "integral"


def result_type(*values: Value | None) -> torch.dtype:
    """`torch.result_type` for any number of values of any shapes; absent optional ones do not count."""
    return promote(*[_sizeless(value) if type(value) is Meta else value for value in values]).dtype


def promote(*values: Value | None) -> Meta:
    """The result of an elementwise op on `values`."""
    known: Any = tuple([v if type(v) is Meta else v.__class__ for v in values if v is not None])
    try:
        find = _promote.__wrapped__ if varying.state.is_recording else _promote
        return find(known, torch.get_default_dtype())
    except TypeError:  # a tracer's symbolic sizes cannot be hashed
        return _promote.__wrapped__(known, torch.get_default_dtype())


def promote_for_tensor(*values: Value | None) -> Meta:
    """`promote` for a step that has a tensor besides `values`, such as the condition of `where`."""
    return promote(*values)._replace(weak=False)


def elementwise(dtype: torch.dtype, *values: Value | None) -> Meta:
    """The result of an elementwise op on `values`, with the given dtype in place of the promoted one."""
    return promote(*values)._replace(dtype=dtype, weak=False)


def int_to_float(value: Meta) -> Meta:
    inexact = value.dtype.is_floating_point or value.dtype.is_complex
    return value if inexact else value._replace(dtype=torch.get_default_dtype())


def bool_to_long(value: Meta) -> Meta:
    return value._replace(dtype=torch.int64) if value.dtype is torch.bool else value


def complex_to_float(value: Meta) -> Meta:
    return value._replace(dtype=value.dtype.to_real())


def contiguous(value: Meta) -> Meta:
    in_order = strides.dense(value.shape, reversed(range(len(value.shape))), floor=1)
    return Meta(value.dtype, value.shape, in_order, value.name, device=value.device)


def whole_projection(view: Meta) -> Meta:
    """The projection that `view` is a view of."""
    assert isinstance(view.origin, Matmul)
    return contiguous(view._replace(shape=view.origin.shape))._replace(origin=view.origin)


def formatted(value: Meta, memory_format: str | None) -> Meta:
    """The result of `value.clone(memory_format=...)`, with the format given by its name."""
    rank = {"torch.channels_last": 4, "torch.channels_last_3d": 5}.get(memory_format or "")
    if rank is None:
        return contiguous(value) if memory_format == "torch.contiguous_format" else promote(value)
    if len(value.shape) != rank:
        raise RuntimeError(f"required rank {rank} tensor to use {memory_format}")
    return value._replace(strides=strides.dense(value.shape, strides.channels_last(rank), floor=1))


def noise(key: Meta, like: Value, stream: int) -> Meta:
    """Random numbers in the shape of `like`. They are numbered in row-major order, whatever its strides."""
    return contiguous(promote(like))._replace(dtype=torch.float32, name=key.name, origin=Noise(stream))


def below_one(like: Value) -> float:
    """The largest number below 1 in the dtype of `like`."""
    return 1 - torch.finfo(dtype_of(like)).eps / 2


def absent() -> float:
    """Raises. `bind` calls this where the formula uses the value of a local that is None for this call."""
    raise TypeError("a local is None for this call, but the formula uses its value")


def stored(target: Meta, value: Value) -> Meta:
    """`target` after an operation in place. If it was computed from scalars alone, `value` replaces it."""
    return promote(value) if target.weak else target._replace(selection=WHOLE)


def check_stored(target: Meta, value: Value, any_cast: bool) -> None:
    """Raises unless an operation in place can write `value` to `target`."""
    target = stored(target, value)
    if (shape := promote(target, value).shape) != target.shape:
        raise RuntimeError(
            f"an operation in place would write shape {list(shape)} to a tensor of shape {list(target.shape)}"
        )
    if not any_cast and KINDS.index(kind(dtype_of(value))) > KINDS.index(kind(target.dtype)):
        raise RuntimeError(f"result type {dtype_of(value)} can't be cast to {target.dtype}, in place")


def check_same_size(dtype: torch.dtype, value: Value) -> None:
    if dtype.itemsize != dtype_of(value).itemsize:
        raise NotImplementedError(f"view({dtype}) of {dtype_of(value)} would change the size of an element")


def integer(value: Any) -> int:
    if not isinstance(value, int | torch.SymInt):
        raise TypeError(f"a size, an index or a dimension must be an int, not {value!r}")
    return cast(int, unknown.size(value))


def wrapped(dim: int, rank: int) -> int:
    """Turns a negative `dim` into a positive one. As in torch, a 0-dim tensor counts as having one."""
    dim, rank = int(integer(dim)), max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
        )
    return dim % rank


def dimensions(dim: int | tuple[int, ...] | None, rank: int) -> list[int]:
    """The dimensions that a `dim` argument names, in order. None and () name them all."""
    named = [wrapped(d, rank) for d in (dim if isinstance(dim, tuple) else () if dim is None else (dim,))]
    if len(set(named)) < len(named):
        raise RuntimeError(f"a dimension appears several times in {dim}")
    return [d for d in range(rank) if d in named or not named]


def gradient_type(grads: Sequence[Meta | None], *values: Value | None) -> Meta:
    """A 0-dim `Meta` with the dtype to compute derivatives in, from the gradients and the op's tensors."""
    tensors = [
        Meta(compute_dtype(v.dtype), v.shape and (1,), v.shape and (1,), "")
        for v in values
        if type(v) is Meta
    ]
    dtypes = [result_type(*tensors), *(grad.dtype for grad in grads if grad is not None)]
    return Meta(reduce(torch.promote_types, map(compute_dtype, dtypes), torch.float32), (), (), "")


def narrowest_bits(*results: Meta) -> int:
    """The FAST argument for `arithmetic/fast.py`: the fewest bits of any result if all are NARROW, or 0."""
    dtypes = [result.dtype for result in results]
    return min(8 * dtype.itemsize for dtype in dtypes) if all(dtype in NARROW for dtype in dtypes) else 0


def gradient_bits(*arguments: Value | None) -> int:
    """The same for a backward kernel, given the op's tensor arguments. Only floats can have a gradient."""
    floats = [
        each for each in arguments if type(each) is Meta and kind(each.dtype) in ("floating", "complex")
    ]
    return narrowest_bits(*floats) if floats else 0


def fits(value: Value | None, dtype: torch.dtype) -> bool:
    """Whether torch converts a Python scalar to `dtype` without reporting an overflow."""
    if not isinstance(value, int | float) or dtype is torch.bool:
        return True
    if dtype.is_floating_point or dtype.is_complex:
        return not scalars.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    info = torch.iinfo(dtype)
    return (info.min or -info.max) <= value <= info.max  # an unsigned dtype also takes values down to -max


def torch_is_from(major: int, minor: int) -> bool:
    return _VERSION >= (major, minor)


def accept(accepted: Sequence[str], what: str, *values: Value | None) -> None:
    """Raises unless the common dtype of `values` is one of the dtypes or classes `accepted`."""
    tensors = [value for value in values if type(value) is Meta]
    dtype = result_type(*(tensors or values))
    name = str(dtype).removeprefix("torch.")
    if name not in accepted and kind(dtype) not in accepted:
        if all(value is None for value in values):
            raise TypeError(f"{what} is given None")
        origin = " and ".join(dict.fromkeys(f"'{tensor.name}'" for tensor in tensors))
        raise NotImplementedError(
            f"{what} is not implemented for {name}, the dtype of {origin or 'its arguments'};"
            f" it accepts {', '.join(accepted)}"
        )


def floating(what: str, value: Value, dtype: torch.dtype | None) -> torch.dtype:
    """`dtype`, or if that is None, the dtype of `value`. Raises unless it is a real float."""
    accept(("floating",), what, value if dtype is None else elementwise(dtype, value))
    return dtype or dtype_of(value)


def accept_each(accepted: Sequence[str], what: str, *values: Value | None) -> None:
    """`accept` for each of `values` by itself."""
    for value in values:
        accept(accepted, what, value)


def broadcast_shape(values: Sequence[Meta]) -> tuple[int, ...]:
    rank = max((len(value.shape) for value in values), default=0)
    shape, owners = [1] * rank, [""] * rank
    for value in values:
        for dim, size in enumerate(value.shape, rank - len(value.shape)):
            if shape[dim] == 1:
                shape[dim], owners[dim] = size, value.name
            elif size not in (1, shape[dim]):
                raise RuntimeError(
                    f"The size of tensor '{owners[dim]}' ({shape[dim]}) must match the size of"
                    f" tensor '{value.name}' ({size}) at non-singleton dimension {dim}"
                )
            elif type(size) is int and size != 1:  # it also holds if a size that depends on data is 1
                shape[dim] = size
    return tuple(shape)


def _sizeless(value: Meta) -> Meta:
    """Keeps only what dtype promotion looks at: the dtype, `weak`, and whether there are dimensions."""
    one = (1,) if value.shape else ()
    return Meta(value.dtype, one, one, "", weak=value.weak)


def _scalar_dtype(python_type: type) -> torch.dtype:
    if python_type in (bool, torch.SymBool):
        return torch.bool
    if python_type in (int, torch.SymInt):
        return torch.int64
    default = torch.get_default_dtype()
    return default if python_type in (float, torch.SymFloat) else default.to_complex()


@lru_cache(maxsize=4096)
def _promote(values: tuple[Meta | type, ...], _default_dtype: torch.dtype) -> Meta:
    """`_default_dtype` is there only for the cache's key, as the result depends on the default dtype."""
    tensors = [value for value in values if isinstance(value, Meta) and not value.weak]
    numbers = [_scalar_dtype(value) for value in values if isinstance(value, type)]
    numbers += [value.dtype for value in values if isinstance(value, Meta) and value.weak]
    groups = (
        numbers,
        [tensor.dtype for tensor in tensors if not tensor.shape],
        [tensor.dtype for tensor in tensors if tensor.shape],
    )
    common = [reduce(torch.promote_types, group) for group in groups if group]
    dtype = reduce(_outrank, common) if common else torch.bool
    shape = broadcast_shape(tensors)
    # Eager wraps a Python scalar as a 0-dim tensor, which can change the strides of size-1 dims.
    layouts = [(t.shape, t.strides) for t in tensors] + [((), ())] * len(numbers)
    name = max(tensors, key=lambda tensor: len(tensor.shape)).name if tensors else ""
    return Meta(
        dtype, shape, strides.of_result(shape, layouts), name, weak=not tensors, device=device_type(*tensors)
    )


def _outrank(weak: torch.dtype, strong: torch.dtype) -> torch.dtype:
    """Promotes across groups. The weaker (scalars, then 0-dim tensors) counts only if its kind is higher."""
    if KINDS.index(kind(weak)) <= KINDS.index(kind(strong)):
        return strong
    return strong.to_complex() if strong.is_floating_point else weak
