"""The dtypes that a spec can name."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum


class Kind(IntEnum):
    """A category of dtypes. In promotion, a later kind outranks an earlier one."""

    BOOL = 0
    INTEGRAL = 1
    FLOATING = 2
    COMPLEX = 3


@dataclass(frozen=True)
class DType:
    name: str  # torch's name for it
    kind: Kind
    triton: str = ""  # Triton's name for it; empty if no kernel can use it
    aliases: tuple[str, ...] = ()  # torch's other names for it, which are also its cast methods, as `.half()`


BOOL = DType("bool", Kind.BOOL, "int1")
FLOAT32 = DType("float32", Kind.FLOATING, "float32", ("float",))
FLOAT64 = DType("float64", Kind.FLOATING, "float64", ("double",))
HALVES = (
    DType("float16", Kind.FLOATING, "float16", ("half",)),
    DType("bfloat16", Kind.FLOATING, "bfloat16"),
)
E8M0 = DType("float8_e8m0fnu", Kind.FLOATING, "E8M0")  # Triton lacks it, so the name is the runtime's own
# These are only cast to and from, as torch has no arithmetic for them.
FLOAT8S = (
    DType("float8_e4m3fn", Kind.FLOATING, "float8e4nv"),
    DType("float8_e5m2", Kind.FLOATING, "float8e5"),
    E8M0,
)
ALL = (
    BOOL,
    DType("uint8", Kind.INTEGRAL, "uint8", ("byte",)),
    DType("int8", Kind.INTEGRAL, "int8", ("char",)),
    DType("int16", Kind.INTEGRAL, "int16", ("short",)),
    DType("int32", Kind.INTEGRAL, "int32", ("int",)),
    DType("int64", Kind.INTEGRAL, "int64", ("long",)),
    *HALVES,
    FLOAT32,
    FLOAT64,
    DType("complex64", Kind.COMPLEX, aliases=("cfloat",)),
    DType("complex128", Kind.COMPLEX, aliases=("cdouble",)),
)
BY_NAME = {name: dtype for dtype in (*ALL, *FLOAT8S) for name in (dtype.name, *dtype.aliases)}
CLASSES = {kind.name.lower(): kind for kind in Kind}


def kind_of(name: str) -> Kind:
    """The kind of a dtype or of a class of them."""
    return CLASSES[name] if name in CLASSES else BY_NAME[name].kind
