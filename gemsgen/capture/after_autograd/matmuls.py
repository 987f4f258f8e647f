"""Lets the matmuls of a backward pass do the casts and the sums that follow them."""

from __future__ import annotations

from collections.abc import Container

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .. import editing, examples
from ..steps import IS_PURE

aten = torch.ops.aten
_RESHAPING = (aten.view.default, aten._unsafe_view.default)


def absorb_casts_and_sums(graph: Graph, gradients: Container[Node], devices: Container[str]) -> None:
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in position:
        if (
            node in gradients
            and torch.is_tensor(result := examples.of(node))
            and result.device.type in devices
        ):
            if node.target is aten._to_copy.default:
                _absorb_cast(node)
            elif node.target is aten.add.Tensor and len(node.all_input_nodes) == 2 and not node.kwargs:
                _absorb_sum(node, *sorted(node.all_input_nodes, key=position.__getitem__))


def _absorb_cast(cast: Node) -> None:
    """Under autocast a weight's gradient is a matmul of halves, and cuBLAS can write it in float32."""
    chain = _product_behind(cast.all_input_nodes[0], (*_RESHAPING, aten.t.default))
    old, new = examples.of(cast.args[0]), examples.of(cast)
    if chain and old.is_cuda and new.is_cuda and (old.itemsize, new.dtype) == (2, torch.float32):
        if examples.have_same_layout(old, new):
            product = chain[-1]
            product.target, product.args = aten.mm.dtype, (*product.args, torch.float32)
            for node in reversed(chain):
                node.meta[examples.BY_AUTOGRAD] = editing.example_now(node, {}, False)
            cast.replace_all_uses_with(chain[0])
            cast.graph.erase_node(cast)


def _absorb_sum(total: Node, earlier: Node, later: Node) -> None:
    """The input of several linear layers gets a gradient from each, and a matmul can add to its result."""
    result = examples.of(total)
    for product, addend in ((later, earlier), (earlier, later)):
        chain, both = _product_behind(product, _RESHAPING), map(examples.of, (product, addend))
        is_alike = all(
            each.dtype == result.dtype and examples.have_same_layout(each, result) for each in both
        )
        if chain and is_alike and examples.is_dense(result, tuple(range(result.ndim))):
            total.target, total.args = add_product, (addend, *chain[-1].args)
            total.meta[IS_PURE] = True
            for node in chain:
                total.graph.erase_node(node)
            return


def _product_behind(node: Node, views: Container[object]) -> list[Node]:
    """The views from a node back to a matmul, and that matmul, if nothing else uses any of them."""
    chain = [node]
    while chain[-1].target in views:
        chain.append(chain[-1].all_input_nodes[0])
    return (
        chain if chain[-1].target is aten.mm.default and all(len(each.users) == 1 for each in chain) else []
    )


def add_product(addend: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.addmm(addend.reshape(a.shape[0], b.shape[1]), a, b).view(addend.shape)


def add_product_(addend: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if not addend.is_contiguous():
        return add_product(addend, a, b)
    addend.view(a.shape[0], b.shape[1]).addmm_(a, b)
    return addend
