"""The functions that an op's host code can call. Most are in the runtime's `shapes/` folder."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Function:
    module: str  # what generated code imports to reach it; empty for one of Python's built-in functions
    name: str
    # Whether its answer depends on a tensor's rank or sizes. An op that calls such a function would compute
    # something else if it were run on a whole batch at once, or on one shard of a tensor.
    reads_shapes: bool = False
    keywords: tuple[str, ...] = ()  # its last parameters, which generated code passes by name for clarity


def view_function(name: str) -> Function:
    """Returns the function of that name in `runtime/shapes/views.py`."""
    keywords = ("dim", "index", "count") if name in ("chunk", "split", "tensor_split", "unbind") else ()
    return Function("views", name, reads_shapes=True, keywords=keywords)


def box_function(name: str) -> Function:
    """Returns the function of that name in `runtime/shapes/boxes.py`."""
    return Function("boxes", name, reads_shapes=True)


def reduction_function(name: str) -> Function:
    """Returns the function of that name in `runtime/shapes/reductions.py`."""
    keywords = ("number",) if name in ("over", "over_all", "shaped_like", "gradient") else ()
    return Function("reductions", name, reads_shapes=True, keywords=keywords)


def index_function(name: str) -> Function:
    """Returns the function of that name in `runtime/shapes/indexing.py`."""
    keywords = {"index": ("position",), "check_source": ("broadcasts",)}.get(name, ())
    return Function("indexing", name, True, ("number",) if name.endswith(("table", "rows")) else keywords)


def neighbour_function(name: str) -> Function:
    """Returns the function of that name in `runtime/shapes/neighbours.py`."""
    keywords = {"by_tap": ("is_summed",), "pad_positions": ("tail",), "roll_positions": ("place",)}.get(
        name, ()
    )
    return Function("neighbours", name, True, ("number",) if name.endswith("table") else keywords)


# The type of a step
PROMOTE = Function("meta", "promote")
PROMOTE_FOR_TENSOR = Function("meta", "promote_for_tensor")
ELEMENTWISE = Function("meta", "elementwise")
INT_TO_FLOAT = Function("meta", "int_to_float")
BOOL_TO_LONG = Function("meta", "bool_to_long")
COMPLEX_TO_FLOAT = Function("meta", "complex_to_float")
CONTIGUOUS = Function("meta", "contiguous")
FORMATTED = Function("meta", "formatted", reads_shapes=True)
STORED = Function("meta", "stored")
GRADIENT_TYPE = Function("meta", "gradient_type")
NOISE = Function("meta", "noise", reads_shapes=True)
TO_FLOAT32, TO_WIDEST, TO_HALF = (Function("amp", f"to_{name}") for name in ("float32", "widest", "half"))
AUTOCAST_RULES = (TO_FLOAT32, TO_WIDEST, TO_HALF)
ROUNDED = Function("amp", "rounded")
VIEW_OF = view_function("of")
BLANK = view_function("blank")
WIDENED = reduction_function("widened")
ARANGE = reduction_function("arange")
POSITIONS = reduction_function("positions")
PAD_POSITIONS, ROLL_POSITIONS, TAP_POSITIONS = (
    neighbour_function(f"{n}_positions") for n in ("pad", "roll", "tap")
)
OF_POSITIONS = (ARANGE, POSITIONS, PAD_POSITIONS, ROLL_POSITIONS, TAP_POSITIONS)

# Statistics, and the views that drop and restore their reduced dimensions
OVER = reduction_function("over")
OVER_ALL = reduction_function("over_all")
SHAPED_LIKE = reduction_function("shaped_like")
GRADIENT_OF = reduction_function("gradient")
SQUEEZED = reduction_function("squeezed")
UNSQUEEZED = reduction_function("unsqueezed")

# Projections, and what can be done to their operands
LINEAR = Function("projections", "linear", reads_shapes=True, keywords=("number",))
CAST_OPERAND, DETACHED, TRANSPOSED = (Function("projections", n) for n in ("cast", "detached", "transposed"))

# Dtypes
DTYPE_OF = Function("meta", "dtype_of")
FLOATING = Function("meta", "floating")
KEPT_IN = Function("meta", "kept_in")
OPERAND_DTYPE = Function("meta", "operand_dtype")
PROMOTE_TYPES = Function("torch", "promote_types")
RESULT_TYPE = Function("meta", "result_type")
TRUTH_DTYPE = reduction_function("truth_dtype")
FINFO = Function("torch", "finfo")
IINFO = Function("torch", "iinfo")

# Numbers and truth values
SHAPE = Function("meta", "shape", reads_shapes=True)
IS_CHANNELS_LAST = Function("meta", "is_channels_last", reads_shapes=True)
LOSS_REDUCTION = Function("reductions", "of_loss")
NUMEL = Function("meta", "numel", reads_shapes=True)
SHARE = reduction_function("share")
NDIM = Function("meta", "ndim", reads_shapes=True)
COUNT = reduction_function("count")
BELOW_ONE = Function("meta", "below_one")
DEVICE_TYPE = Function("meta", "device_type")
FITS = Function("meta", "fits")
DIGIT_COUNT = Function("random_numbers", "digit_count")
FIRST_HELD = Function("random_numbers", "first_held")
LAST_HELD = Function("random_numbers", "last_held")
TORCH_IS_FROM = Function("meta", "torch_is_from")
ISINSTANCE = Function("", "isinstance")
RANGE = Function("meta", "integers")
LEN = Function("", "len")
PRODUCT = Function("math", "prod")

# Checks, which are called only for the error that they may raise
ACCEPT = Function("meta", "accept")
ACCEPT_EACH = Function("meta", "accept_each")
CHECK_BOUNDS = Function("random_numbers", "check_bounds")
CHECK_SAME_SIZE = Function("meta", "check_same_size")
CHECK_STORED = Function("meta", "check_stored")
CHECK_NOT_EMPTY = reduction_function("check_not_empty")
ABSENT = Function("meta", "absent")
