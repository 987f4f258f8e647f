"""Gives cuBLAS a large matmul that a model spells as a product and a sum, as Mamba-2's scan does.

Eager writes every product to memory, and a region would load two elements for each product.
"""

from __future__ import annotations

import math
from itertools import zip_longest
from string import ascii_letters

import torch
from torch.fx import Node

from .. import editing, examples
from ..steps import IS_PURE, Steps

SHORTEST_SIDE, FEWEST_PRODUCTS = 16, 2**24


def to_matmuls(steps: Steps) -> bool:
    found = {node: equation for node in steps.computing if (equation := _equation(steps, node))}
    for total, equation in found.items():
        product = total.all_input_nodes[0]
        matmul = editing.insert(product, total, contracted, equation, *product.args)
        matmul.meta[IS_PURE] = True
        total.replace_all_uses_with(matmul)
        editing.erase_unused(steps.graph, {total, product})
    return bool(found)


def contracted(equation: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    with torch.autocast(a.device.type, enabled=False):
        # Autograd does not let a caller change a result in place that is a view, as that of `einsum` is.
        return torch.einsum(equation, a, b).clone(memory_format=torch.contiguous_format)


def _equation(steps: Steps, total: Node) -> str | None:
    """The equation for `einsum`, if the step sums a product as a large matmul would."""
    call, product = steps.calls[total], total.all_input_nodes[0]
    if call.name != "sum" or product not in steps.computing or steps.name_of(product) != "mul":
        return None
    if steps.stretch[product] != steps.stretch[total]:  # as with a change of grad mode between them
        return None
    dims = [*call.args[1:], *(value for key, value in call.keywords.items() if key == "dim")]
    is_plain = list(map(type, dims)) == [int] and call.keywords.keys() <= {"dim"} and not product.kwargs
    if not is_plain or len(product.users) > 1 or len(examples.tensor_inputs(product)) != 2:
        return None
    a, b, result = map(examples.of, (*product.args, total))
    # With TF32 a matmul rounds its operands, and cuBLAS may round the partial sums of halves.
    is_exact = result.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    if not (is_exact and a.dtype == b.dtype == result.dtype and result.is_contiguous()):
        return None
    rank = result.ndim + 1
    summed, letters = dims[0] % rank, ascii_letters[:rank]
    if (
        examples.element_count(product) < FEWEST_PRODUCTS
        or _shortest_side(a, b, summed - rank) < SHORTEST_SIDE
    ):
        return None
    return f"{letters[-a.ndim :]},{letters[-b.ndim :]}->{letters.replace(letters[summed], '')}"


def _shortest_side(a: torch.Tensor, b: torch.Tensor, summed: int) -> int:
    """The matmul's rows are the dimensions that only `a` has, and its columns those that only `b` has."""
    sizes = list(zip_longest(*(examples.seen(each.shape)[::-1] for each in (a, b)), fillvalue=1))[::-1]
    rows, columns = math.prod(m for m, n in sizes if n == 1), math.prod(n for m, n in sizes if m == 1)
    return int(min(rows, columns, *sizes[summed]))
