"""Scans and `topk`: the functions whose results depend on the order of a row. Each is a statistic."""

from __future__ import annotations

from ..ir import dtypes, projections
from ..ir.graph import INTEGER, Node, device_nodes
from ..ir.host_functions import index_function, reduction_function
from ..ir.program import Part
from . import intrinsics, view_pushdown
from .builder import Builder
from .intrinsics import row
from .reducing_functions import formula
from .values import Value


def _scan(builder: Builder, value: Value, combine: Value, dim: Value) -> Value:
    terms, name = _terms(builder, value), combine.type.value
    type = builder.types.widened(terms.type) if name in ("cumsum", "cumprod") else terms.type
    pieces = [(builder.convert(terms, builder.types.promote([type])), Part(terms.type))]
    scanned = view_pushdown.assembled(builder, name, type, pieces, along=_along(builder, terms, dim))
    return intrinsics.contiguous(builder, scanned)


def _ranks(builder: Builder, value: Value, count: Value, dim: Value, largest: Value) -> Value:
    """The indices that `topk` gives."""
    host, types, terms = builder.host, builder.types, _terms(builder, value)
    arguments = terms.type, builder.on_host(count, "k"), builder.on_host(dim, "dim")
    kept = types.view(terms.type, host.call(reduction_function("first_few"), *arguments), has_dims=True)
    type = types.with_dtype(host.constant(dtypes.BY_NAME["int64"]), [kept])
    type = types.formatted(type, host.constant("torch.contiguous_format"))
    table = host.call(index_function("ranks"), type, arguments[-1])
    pieces = [(view_pushdown.device_of(terms), Part(terms.type, cuts=(table,)))]
    is_reversed = host.not_(builder.on_host(largest, "largest"))
    return view_pushdown.assembled(
        builder, "topk", type, pieces, along=_along(builder, terms, dim), is_reversed=is_reversed
    )


def _terms(builder: Builder, value: Value) -> Value:
    """A row has to be in one piece, which a cat is not, nor a projection that is computed in blocks."""
    builder.check_shapes_are_own()
    is_projected = projections.loaded_by(device_nodes([view_pushdown.device_of(value)]))
    return builder.materialize(
        (view_pushdown.stored if is_projected else view_pushdown.without_cats)(builder, value)
    )


def _along(builder: Builder, terms: Value, dim: Value) -> Node:
    if dim.is_none is builder.host.true or dim.items:
        raise builder.refusal("this function goes along one dimension, so `dim` has to be an int")
    arguments = terms.type, builder.on_host(dim, "dim")
    return builder.host.call(reduction_function("in_order"), *arguments, bounds=INTEGER)


# Only `cumsum` and `logcumsumexp` have derivatives of their own. That of `cumprod` is the one of a form with
# cumsum, in which a row's first zero is taken out of the products.
_CUMPROD = """
    input = _typed(input, dtype)
    is_zero = input == 0
    zeros = _scan(is_zero, 'cumsum', dim)
    nonzero = _cancelling(where(is_zero, 1, input))
    products = _cancelling(_scan(nonzero, 'cumprod', dim))
    before = where(zeros == 0, products, 0) * _scan(where(is_zero, 0, input / nonzero), 'cumsum', dim)
    after = where(zeros == 1, products, 0) * _scan(where(is_zero, input, 0), 'cumsum', dim)
    _narrowed(_with_gradient_of(before + after, _cancelling(_scan(input, 'cumprod', dim))), dtype)
"""
# Torch gives the last of equal extremes, and all of the gradient to that.
_CUMMAX = """
    running = _cancelling(_scan(input, {0!r}, dim))
    is_extreme = (input == running) | isnan(input)
    last = _scan(where(is_extreme, _positions(input, dim), 0), 'cummax', dim)
    indices = as_tensor(last, dtype=torch.int64)
    _with_gradient_of(_loaded(input, dim, indices), running), indices
"""

PRIVATE = {
    "_ranks": row(_ranks, "input", "k", "dim", "largest"),
    "_scan": row(_scan, "input", "combine", "dim"),
}
FUNCTIONS = {
    **{name: formula(_CUMMAX.format(name), "input", "dim") for name in ("cummax", "cummin")},
    "cumprod": formula(_CUMPROD, "input", "dim", dtype=None),
    "cumsum": formula(
        "_narrowed(_scan(_typed(input, dtype), 'cumsum', dim), dtype)", "input", "dim", dtype=None
    ),
    "logcumsumexp": formula("_scan(floats(input, 'logcumsumexp'), 'logcumsumexp', dim)", "input", "dim"),
    "topk": formula(
        "indices = _ranks(input, k, dim, largest)\n_loaded(input, dim, indices), indices",
        "input",
        "k",
        dim=-1,
        largest=True,
        sorted=True,
    ),
}
