"""Gives the result of a function its dtype under `torch.autocast`. See `runtime/shapes/amp.py`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..ir import host_functions as functions
from ..ir.graph import FLOAT, Node
from . import reducing_functions
from .builder import Builder
from .values import Value

_IN_FLOAT32 = """
acos asin binary_cross_entropy binary_cross_entropy_with_logits cosh cosine_embedding_loss cosine_similarity
cumprod cumsum erfinv exp expm1 group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm
linalg_vector_norm log log10 log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss nll_loss pad
poisson_nll_loss pow prod reciprocal rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softplus sum
tan trace
"""
# The rule for each of ATen's functions that autocast covers on some device.
_RULES = {
    **dict.fromkeys(_IN_FLOAT32.split(), functions.TO_FLOAT32),
    **dict.fromkeys(("addcdiv", "addcmul", "atan2"), functions.TO_WIDEST),
    **dict.fromkeys(("conv1d", "prelu"), functions.TO_HALF),
}
# Torch computes each of these with another function, which decides its dtype.
_COMPUTED_WITH = {
    "cross_entropy": "nll_loss",
    "gaussian_nll_loss": "log",
    "group_norm_by_channel": "group_norm",
    "multilabel_soft_margin_loss": "sum",
    "norm": "linalg_vector_norm",
    "pairwise_distance": "linalg_vector_norm",
    "square": "pow",
}
# Torch writes these in Python, so autocast sees each step. The dtype of one of those decides a rounding.
SEEN_THROUGH = ("normalize",)
# The values of these depend on the dtype that autocast gives their tensors, which have these parameters.
_CONVERTED = {
    "conv1d": ("input", "weight", "bias"),
    "cosine_similarity": ("x1", "x2"),
    "hinge_embedding_loss": ("input", "target"),
    "prelu": ("input", "weight"),
}


def arguments_of(builder: Builder, name: str, arguments: Mapping[str, Value]) -> Mapping[str, Value]:
    """The arguments as autocast passes them to torch's function of that name."""
    if name not in _CONVERTED:
        return arguments
    host, types, rule = builder.host, builder.types, _RULES[name]

    def converted(value: Value) -> Value:
        own = builder.materialize(value)
        type = types.autocast(rule, own.type, host.constant(name), builder.autocast_state())
        if rule is not functions.TO_HALF:
            return replace(own, type=type)
        rounded = host.call(functions.ROUNDED, own.type, type, bounds=FLOAT)
        return builder.cast(own, types.dtype_of(rounded), like=type)

    def if_present(value: Value) -> Value:
        return builder.choose(value.is_none, lambda: value, lambda: converted(value))

    tensors = (key for key in _CONVERTED[name] if arguments[key].is_scalar is not host.true)
    return {**arguments, **{key: if_present(arguments[key]) for key in tensors}}


def result_of(builder: Builder, name: str, result: Value, arguments: Mapping[str, Value]) -> Value:
    """The result of a call of torch's function of that name."""
    host, name = builder.host, _COMPUTED_WITH.get(name, name)
    rule, dtype = _RULES.get(name), arguments.get("dtype")
    if name in _CONVERTED or (name == "pad" and arguments["mode"].type is host.constant("constant")):
        return result
    if rule is None or result.device is None or (dtype and dtype.type.is_constant and dtype.type.value):
        return result
    if rule is functions.TO_WIDEST:
        more = [each.type for each in arguments.values() if each.device]
    else:
        more = [dtype.type] if dtype and dtype.type is not host.none else []
    function = _deciding_function(builder, name, arguments)
    type = builder.types.autocast(rule, result.type, function, builder.autocast_state(), *more)
    return replace(result, type=type)


def _deciding_function(builder: Builder, name: str, arguments: Mapping[str, Value]) -> Node:
    """The name that autocast knows a call by. With a weight, torch spells out these two losses in Python."""
    host = builder.host
    if name == "pad":  # each mode is another of ATen's functions
        mode, rank = arguments["mode"].type, len(arguments["pad"].items) // 2
        function = host.constant("constant_pad_nd")
        for each, own in (("reflect", "reflection"), ("replicate", "replication")):
            function = host.select(host.equals(mode, each), host.constant(f"{own}_pad{rank}d"), function)
        return function
    if name not in ("l1_loss", "mse_loss"):
        return host.constant(name)
    spelled_with = host.constant("pow")
    if name == "l1_loss":
        options = (arguments[key] for key in ("reduction", "size_average", "reduce"))
        is_kept = host.equals(reducing_functions.loss_reduction(builder, *options).type, "none")
        spelled_with = host.select(is_kept, host.constant("abs"), host.constant("sum"))
    return host.select(arguments["weight"].is_none, host.constant(name), spelled_with)
