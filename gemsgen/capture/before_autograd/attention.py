"""Gives attention `is_causal=True` in the place of a mask that says the same, and keys that are not repeated.

In eager, a model looks at its mask and drops it if it is causal. While Dynamo traces, the model cannot look,
so it spells the mask out and repeats its keys and values for each head. Attention then does twice the work.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.nn.attention import SDPBackend

from .. import editing, examples
from ..steps import IS_PURE, Steps
from . import guards

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Masks:
    """Tells which nodes of a graph are causal masks. Only masks that follow from sizes alone count."""

    def __init__(self, steps: Steps, is_causal_argument: Callable[[Node], bool]) -> None:
        self._steps, self._is_causal_argument = steps, is_causal_argument
        self.making: set[Node] = set()  # the nodes that make the masks that were looked at
        self.is_causal = cache(self._is_causal)

    def _is_causal(self, mask: Node) -> bool:
        if self._steps.is_written_after(mask, mask):
            return False
        if mask.op == "placeholder":
            return self._is_causal_argument(mask)
        making, sizes = _origin(self._steps, mask)
        if not making:
            return False
        self.making.update(making)
        values = list(map(examples.of, sizes))
        holds = _test_of(making, sizes)
        if not holds(*examples.seen(values)):
            return False
        if sizes:  # a sliding window is causal only up to some length
            guards.require("an attention mask is causal", holds, values)
        return True


def simplify(steps: Steps, masks: Masks) -> bool:
    graph, spare = steps.graph, set[Node]()
    calls = graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    if calls:  # the tracer chooses attention's kernel once, by the settings of that moment
        settings = _settings()
        guards.require("the same kernels of attention are enabled", lambda: _settings() == settings)
    for node in calls:
        given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        mask, result = given.get("attn_mask"), examples.of(node)
        if mask is None or given.pop("is_causal", False) or examples.why_no_kernel(result):
            continue
        lengths = [examples.of(given[name]).shape[-2] for name in ("query", "key")]
        if examples.are_equal(examples.of(mask).shape[-2:], lengths) and masks.is_causal(mask):
            spare.add(given.pop("attn_mask"))
        repeats = [_repeat(steps, node, given[name]) for name in ("key", "value")]
        # Of the GPU's kernels that take a mask, only cuDNN's can share a key among heads.
        ops = steps.effects[node].ops or ()
        can_share = "attn_mask" not in given or not result.is_cuda or any("cudnn" in op.name() for op in ops)
        if (
            can_share
            and all(repeats)
            and not given.get("enable_gqa")
            and _share_heads(given["query"], repeats)
        ):
            for name, repeat in zip(("key", "value"), repeats, strict=True):
                single: Any = repeat[-1].args[0]
                given[name] = editing.insert(node, single, "squeeze", single, 2)
                spare.update(repeat)
        elif "attn_mask" in given:
            continue
        node.target, node.args, node.kwargs = attention, (examples.order_of(result),), given
        node.meta[IS_PURE] = True
    editing.erase_unused(graph, {node for node in spare | masks.making if node.op != "placeholder"})
    return bool(spare)


def attention(
    order: tuple[int, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention is causal if there is no mask. `order` is the order of the result's dimensions in memory."""
    if not query.is_meta and torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    is_causal = attn_mask is None
    asked = cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, True)
    suits = query.is_cuda and (cuda.can_use_flash_attention if is_causal else cuda.can_use_cudnn_attention)(
        asked
    )
    if query.ndim == key.ndim == value.ndim == 4 and 1 <= key.shape[1] == value.shape[1] < query.shape[1]:
        # The kernel that torch has for float32 cannot share a key among heads.
        if not (enable_gqa := suits or not query.is_cuda):
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    # Torch may choose cuDNN's kernel, which is a little faster, but takes 0.1 s to plan each new length.
    lengths_vary = isinstance(query.shape[-2], torch.SymInt)
    if lengths_vary and is_causal and suits and query.shape[-1] % 8 == 0 and _is_left_to_torch():
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        result: Tensor = flash(query, key, value, dropout_p, True, scale=scale)[0]
    else:
        result = F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if result.permute(order).is_contiguous():
        return result
    return result.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))


def _settings() -> tuple[Any, ...]:
    """The kernels that are enabled. If the user has ranked some of them, they come in that order."""
    is_enabled = {
        SDPBackend.FLASH_ATTENTION.value: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION.value: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH.value: cuda.math_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION.value: cuda.cudnn_sdp_enabled(),
    }
    enabled = tuple(each for each in torch._C._get_sdp_priority_order() if is_enabled.get(each))
    # Torch itself moves cuDNN to the front in its first call on some GPUs, and that is no choice of the
    # user's.
    cudnn = SDPBackend.CUDNN_ATTENTION.value
    return tuple(each for each in enabled if each != cudnn) if all(is_enabled.values()) else (*enabled, None)


def _is_left_to_torch() -> bool:
    usual = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)
    return _settings() == tuple(each.value for each in usual)


def _origin(steps: Steps, mask: Node) -> tuple[list[Node], list[Node]]:
    """The nodes that make a mask, in order, and the sizes they read. Both are empty if they read more."""
    making, sizes, pending = set(), set(), [mask]
    while pending:
        node = pending.pop()
        if isinstance(value := examples.of(node), torch.SymInt) and not examples.depends_on_data(value):
            sizes.add(node)
        elif not _is_repeatable(steps, node) or examples.why_no_kernel(value):
            return [], []
        elif node not in making:
            making.add(node)
            pending += node.all_input_nodes
    return sorted(making, key=steps.position.__getitem__), sorted(sizes, key=steps.position.__getitem__)


def _is_repeatable(steps: Steps, node: Node) -> bool:
    """Whether the node has the same value whenever its inputs do."""
    found = steps.effects[node]
    is_known = node in steps.calls and found.ops is not None and node not in steps.barriers
    return is_known and not found.draws and not steps.is_written_after(node, node)


def _test_of(making: Sequence[Node], sizes: Sequence[Node]) -> Callable[..., bool]:
    """The function of `sizes` that says whether the mask is causal. Each new answer waits for the GPU."""
    make = editing.function_of(making, sizes, making[-1:], _with_values)

    @lru_cache(maxsize=4096)
    def is_causal(*sizes: int) -> bool:
        (mask,) = make(*sizes)
        is_square = mask.dtype is torch.bool and mask.ndim > 1 and mask.shape[-1] == mask.shape[-2] > 1
        return is_square and bool((mask == mask.new_ones(mask.shape[-2:]).tril()).all())

    return is_causal


def _with_values(arguments: Any) -> Any:
    """Moves a step from the meta device, whose tensors have no elements to look at, to the CPU."""
    meta = (torch.device("meta"), "meta")
    return map_aggregate(arguments, lambda each: "cpu" if each in meta else each)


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
    wanted = (batch, heads * repeats, *rest, batch, heads, 1, *rest)
    return chain if examples.are_equal((*merged, *single), wanted) else []


def _share_heads(query: Node, repeats: Sequence[Sequence[Node]]) -> bool:
    """Whether the key and the value are repeated alike, and to as many heads as the query has."""
    shape, key, value = (examples.of(each).shape for each in (query, repeats[0][1], repeats[1][1]))
    return len(shape) == 4 and examples.are_equal((shape[1], *key[1:3]), (key[1] * key[2], *value[1:3]))
