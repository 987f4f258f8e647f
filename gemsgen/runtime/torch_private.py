"""Every use of torch's private API. Those that are there only for speed fall back on public names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes


def _find(path: str, fallback: Callable[..., Any] | None) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return fallback


PLAIN_OR_TRACED = (torch.Tensor, FakeTensor, FunctionalTensor)  # a tracer has the last two for plain tensors
current_device: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = _find(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
bump_versions: Callable[[Sequence[torch.Tensor]], None] = _find(
    "_C._increment_version", torch.autograd.graph.increment_version
)
assert_on_device: Callable[[torch.Tensor, str], None] = torch._assert_async
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
is_zero_flag: Callable[[torch.Tensor], bool] = _find("Tensor._is_zerotensor", lambda tensor: False)
_TensorGuards = _find("_C._dynamo.guards.TensorGuards", None)
dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 0)
_tracing: Callable[[], object] = _find("_C._get_tracing_state", torch.jit.is_tracing)
# Returns the current level of forward-mode autograd. It is a `partial`, as that is cheaper to call than a
# Python function.
dual_level: Callable[[], Any] = partial(vars(forward_ad).get, "_current_level", -1)
_transforms: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: False)


def is_observed() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` is active, and so has to see each op."""
    return bool(dispatch_modes() or _tracing())


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides the torch calls of the block from any mode, tracer or transform that is active."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor has no storage, as those that `is_grads_batched` makes have none."""
    return not torch._C._has_storage(tensor)


def has_values(tensor: torch.Tensor) -> bool:
    """Whether a tensor's elements exist, as those of a meta tensor and of a tracer's tensors do not."""
    return not (tensor.is_meta or is_fake(tensor))


def guarded(condition: Any) -> bool | None:
    """The truth of a condition, on which a tracer then guards. It is None if that depends on data."""
    if not torch.compiler.is_dynamo_compiling() and type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

    return truth if (truth := guard_or_false(condition)) == guard_or_true(condition) else None


def holds_for_most_sizes(condition: torch.SymBool) -> bool:
    """The truth of a condition if its symbols are large, different from each other, and divide evenly."""
    expression = condition.node.expr
    symbols = sorted(expression.free_symbols, key=str)  # those that depend on data come last
    return bool(expression.xreplace({each: 5040 * 2**10 * i for i, each in enumerate(symbols, 1)}))


def sizes_from_data(condition: torch.SymBool) -> list[Any]:
    """The integer symbols of a condition whose values depend on data."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return [symbol for symbol in free_unbacked_symbols(condition.node.expr) if symbol.is_integer]


def can_hold(condition: torch.SymBool, ranges: Mapping[Any, tuple[int | None, int | None]]) -> bool:
    """False only if a condition is sure to fail while its symbols are in these ranges. None is no bound."""
    from torch.utils._sympy.value_ranges import ValueRanges

    expression, known = condition.node.expr, condition.node.shape_env.var_to_range
    narrowed = []
    for symbol in expression.free_symbols & known.keys():
        own, (low, high) = known[symbol], ranges.get(symbol, (None, None))
        low = own.lower if low is None else max(low, own.lower)
        high = own.upper if high is None else min(high, own.upper)
        if low > high:
            return False
        narrowed.append((symbol, ValueRanges(low, high)))
    return _can_hold(expression, frozenset(narrowed))


@lru_cache(maxsize=4096)
def _can_hold(expression: Any, ranges: frozenset[Any]) -> bool:
    from torch.utils._sympy.value_ranges import bound_sympy

    try:
        return bool(bound_sympy(expression, dict(ranges)).upper)
    except Exception:  # torch cannot bound every function
        return True


def assert_when_run(condition: torch.SymBool) -> None:
    """Has a traced graph check a condition on sizes that depend on data."""
    from sympy import to_cnf, true  # type: ignore[import-untyped]

    if to_cnf(condition.node.expr) is not true:  # torch fails on one that turns out to be a tautology
        torch._check(condition)


def needs_data(error: Exception) -> bool:
    """Whether a tracer raised the error because it was asked for a number that depends on data."""
    return type(error).__name__ == "GuardOnDataDependentSymNode"


def transforms() -> list[str]:
    """The kinds of the active `torch.func` transforms, such as "Vmap", "Grad" and "Functionalize"."""
    return [each.key().name for each in torch._C._functorch.get_interpreter_stack() or ()]


def is_exporting() -> bool:
    """Under torch 2.11, `torch.compiler.is_exporting` is true in `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is active."""
    # The Dynamo of torch 2.11 cannot trace `dual_level`.
    return _transforms() or getattr(forward_ad, "_current_level", -1) >= 0


def guard(tensors: Sequence[torch.Tensor], *layouts: Sequence[Sequence[int | None]]) -> Callable[..., bool]:
    """Returns a test of whether other tensors have the same dtypes, devices, sizes, strides and flags.

    `layouts` can give the sizes and then the strides, with None for any that may differ. The test also fails
    if the thread's modes, such as inference mode, are no longer as they are now.
    """
    sizes, strides = layouts or ([list(t.shape) for t in tensors], [list(t.stride()) for t in tensors])
    if _TensorGuards is None:
        expected = _looks(tensors, sizes, strides)
        return lambda *others: _looks(others, sizes, strides) == expected
    # Torch's guard fails if it is given one tensor twice, as a list may hold it.
    firsts: dict[int, int] = {}
    sources = [firsts.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]
    if len(firsts) < len(tensors):
        kept, repeats = list(firsts.values()), [pair for pair in enumerate(sources) if pair[0] != pair[1]]
        distinct = guard([tensors[index] for index in kept])

        def fits(*others: torch.Tensor) -> bool:
            for index, source in repeats:
                if others[index] is not others[source]:
                    return False
            return distinct(*[others[index] for index in kept])

        return fits
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _looks(tensors: Sequence[torch.Tensor], *layouts: Sequence[Sequence[int | None]]) -> list[Any]:
    """What `guard` compares if this version of torch has no `TensorGuards`."""
    found: list[Any] = [is_observed(), is_transformed(), torch.is_inference_mode_enabled()]
    for t, sizes, strides in zip(tensors, *layouts, strict=True):
        numbers = zip((*t.shape, *t.stride()), (*sizes, *strides), strict=False)
        found += [t.dtype, t.device, t.ndim, t.requires_grad, t.is_neg(), t.is_inference()]
        found += [number for number, expected in numbers if expected is not None]
    return found


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """A Function's `apply`, without the steps in Python that only a transform needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def schema(overload: Any) -> Any:
    return overload._schema


def unregister(library: torch.library.Library) -> None:
    """Removes a library's kernels now. If torch lacks `_destroy`, they go when the library is collected."""
    getattr(library, "_destroy", lambda: None)()


def has_autocast_rule(packet: Any, device: str) -> bool:
    """Whether autocast, on that type of device, converts the arguments of one of ATen's functions."""
    key = f"Autocast{torch._C._dispatch_key_for_device(device)}"
    names = (getattr(packet, each).name() for each in packet.overloads())
    return any(
        torch._C._dispatch_has_kernel(n) and torch._C._dispatch_has_kernel_for_dispatch_key(n, key)
        for n in names
    )


def is_dtensor(value: Any) -> bool:
    """Tells without importing that class, which would take a second."""
    return (
        isinstance(value, torch.Tensor) and hasattr(value, "_local_tensor") and hasattr(value, "placements")
    )


def call_in_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """Has Dynamo put a call in its graph without looking inside. No argument can be or hold None."""
    return torch._dynamo.nonstrict_trace(function)(*arguments)


def replicates_implicitly(dtensor: Any) -> bool:
    return bool(dtensor._op_dispatcher._allow_implicit_replication)


def handle_dtensors(dtensor: Any, overload: Any, handler: Callable[..., Any]) -> None:
    """Has a library op call `handler` if any of its arguments is a DTensor."""
    dtensor._op_dispatcher._custom_op_handlers[overload] = lambda _, arguments, keywords: handler(*arguments)


def broadcast(tensor: torch.Tensor, mesh: Any, axis: int) -> torch.Tensor:
    """The tensor of the first rank along one dimension of a mesh, by a collective that can be traced."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.broadcast(tensor, 0, mesh.get_group(axis).group_name))


def has_own_kernel(overload: Any, key: str) -> bool:
    """Whether an ATen overload has a kernel for the dispatch key, and is not decomposed into other ops."""
    name, has = overload.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name) or (
        has(name, "CompositeImplicitAutograd") and not has(name, key)
    ):
        return False
    return any(has(name, each) for each in (key, "CompositeExplicitAutograd"))
