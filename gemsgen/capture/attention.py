"""Gives attention `is_causal=True` in the place of a mask that says the same.

In eager, a model looks at its mask and drops it if it is causal. While Dynamo traces, it cannot look, so it
spells the mask out and repeats its keys and values for each head. Attention then does twice the work.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import examples, rewriting
from .steps import Steps

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def drop_causal_masks(module: GraphModule) -> None:
    """Only a mask that follows from sizes alone is looked at, so a step on known sizes waits for no GPU."""
    graph, masks = module.graph, dict[Node, Node | None]()
    if not (calls := graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)):
        return
    steps, spare = Steps(graph), set[Node]()
    for node in calls:
        given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        mask = given.pop("attn_mask", None)
        if mask is None or given.pop("is_causal", False) or not examples.is_plain(examples.of(node)):
            continue
        with graph.inserting_before(node):
            if mask not in masks:
                making, sizes = _origin(steps, mask)
                unless_causal = _unless_causal(making, sizes)
                is_causal = making and unless_causal(*examples.seen(list(map(examples.of, sizes)))) is None
                masks[mask] = _pure(graph.call_function(unless_causal, tuple(sizes))) if is_causal else None
                spare.update(making)
            if masks[mask] is None:
                continue
            repeats = [_repeat(steps, node, given[name]) for name in ("key", "value")]
            if all(repeats) and not given.get("enable_gqa") and _share_heads(given["query"], repeats):
                for name, repeat in zip(("key", "value"), repeats, strict=True):
                    given[name] = graph.call_method("squeeze", (repeat[-1].args[0], 2))
                    given[name].meta["example_value"] = examples.of(repeat[-1].args[0]).squeeze(2)
                    spare.update(repeat)
        strides = examples.seen(examples.of(node).stride())
        order = tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
        lengths_vary = isinstance(examples.of(node).shape[-2], torch.SymInt)
        _pure(node).target, node.args, node.kwargs = attention, (masks[mask], order, lengths_vary), given
    rewriting.erase_unused(graph, spare)
    module.recompile()


def attention(
    mask: Tensor | None,
    order: tuple[int, ...],
    lengths_vary: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """It is causal if there is no mask. The result has its dimensions in this `order` in memory."""
    asked = torch.backends.cuda.SDPAParams(query, key, value, None, dropout_p, True, True)
    suits_flash = mask is None and (query.is_cpu or torch.backends.cuda.can_use_flash_attention(asked))
    if query.ndim == key.ndim == value.ndim == 4 and 1 <= key.shape[1] == value.shape[1] < query.shape[1]:
        # The kernel that torch has for masks and for float32 cannot share a key among heads.
        if not (enable_gqa := suits_flash):
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    # Torch may choose cuDNN's kernel, which is a little faster, but takes 0.1 s to plan each new shape.
    is_chosen = lengths_vary and suits_flash and query.is_cuda
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if is_chosen else nullcontext():
        result = F.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, mask is None, scale=scale, enable_gqa=enable_gqa
        )
    if result.permute(order).is_contiguous():
        return result
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)


def _origin(steps: Steps, mask: Node) -> tuple[list[Node], list[Node]]:
    """The nodes that make a mask, in order, and the sizes that they read. It gives none if they read more."""
    making, sizes, pending = set(), set(), [mask]
    while pending:
        node = pending.pop()
        if isinstance(value := examples.of(node), int | torch.SymInt | torch.Size):
            sizes.add(node)
        elif not _is_repeatable(steps, node) or examples.why_no_kernel(value):
            return [], []
        elif node not in making:
            making.add(node)
            pending += node.all_input_nodes
    if examples.why_no_kernel(list(map(examples.of, sizes))):
        return [], []
    return sorted(making, key=steps.position.__getitem__), sorted(sizes, key=steps.position.__getitem__)


def _is_repeatable(steps: Steps, node: Node) -> bool:
    """Whether the node has the same value whenever its inputs do."""
    call = steps.calls.get(node)
    if call is None or call.space not in ("method", "operator", "torch") or steps.is_exposed(node):
        return False
    packet = None if call.space == "operator" else getattr(torch.ops.aten, call.name, None)
    tags = [tag for name in (packet.overloads() if packet else ()) for tag in getattr(packet, name).tags]
    return torch.Tag.nondeterministic_seeded not in tags and "empty" not in call.name and not call.is_in_place


def _unless_causal(making: Sequence[Node], sizes: Sequence[Node]) -> Callable[..., Tensor | None]:
    """The function of those sizes that gives the mask, or None if that is causal."""
    make = rewriting.function_of(making, sizes, making[-1:])

    @lru_cache(maxsize=4096)
    def is_causal(*sizes: Any) -> bool:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return False
        (mask,) = make(*sizes)
        is_square = mask.dtype is torch.bool and mask.ndim > 1 and mask.shape[-1] == mask.shape[-2] > 1
        return is_square and bool((mask == mask.new_ones(mask.shape[-2:]).tril()).all())

    def mask_unless_causal(*sizes: Any) -> Tensor | None:
        return None if is_causal(*sizes) else make(*sizes)[0]

    return mask_unless_causal


def _repeat(steps: Steps, user: Node, node: Node) -> list[Node]:
    """The `reshape` and the `expand` by which `node` repeats each head of another tensor, if it does."""
    chain = [node, *node.all_input_nodes[:1]]
    names = [getattr(steps.calls.get(each), "name", None) for each in chain]
    if names != ["reshape", "expand"] or steps.stretch[chain[1]] != steps.stretch[user]:
        return []
    merged, expanded, single = (examples.of(each).shape for each in (*chain, chain[1].args[0]))
    if (len(merged), len(expanded), len(single)) != (4, 5, 5):
        return []
    batch, heads, repeats, *rest = expanded
    pairs = zip((*merged, *single), (batch, heads * repeats, *rest, batch, heads, 1, *rest), strict=True)
    return chain if all(examples.are_equal(a, b) for a, b in pairs) else []


def _share_heads(query: Node, repeats: Sequence[Sequence[Node]]) -> bool:
    """Whether the key and the value are repeated alike, and to as many heads as the query has."""
    shape, key, value = (examples.of(each).shape for each in (query, repeats[0][1], repeats[1][1]))
    pairs = zip((shape[1], *key[1:3]), (key[1] * key[2], *value[1:3]), strict=True)
    return len(shape) == 4 and all(examples.are_equal(a, b) for a, b in pairs)


def _pure(node: Node) -> Node:
    node.meta["is_pure"] = True
    return node
