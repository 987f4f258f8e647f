"""An op's public functions: NAME, NAME_, NAME_out and NAME_foreach, made from the `call` of its module."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function, has_torch_function_unary

from .op import Op

FIRST_ARGUMENT_ALIASES = ("input", "self", "a", "A")


def public(call: Callable[..., Any], op: Op, module: str, name: str, form: str) -> Callable[..., Any]:
    """Makes one of an op's public functions. `form` is its suffix: "", "_", "_out" or "_foreach"."""
    call.__qualname__ = op.definition.name  # so that Python's own errors about arguments name the op
    signature = inspect.signature(call)
    first, *_ = declared = list(signature.parameters)
    aliases = set(FIRST_ARGUMENT_ALIASES).difference(declared)

    def unalias(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        for alias in aliases:
            if alias in keywords:
                if arguments or first in keywords:
                    raise TypeError(f"{name}() got multiple values for argument '{first}'")
                keywords[first] = keywords.pop(alias)

    def with_aliases_or_proxies(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if proxies := _proxies(arguments, keywords):
            return handle_torch_function(function, proxies, *arguments, **keywords)
        unalias(arguments, keywords)
        return call(*arguments, **keywords)

    def functional(*arguments: Any, **keywords: Any) -> Any:
        """Most calls take this path, so it rules out the rare ones by the cheapest tests."""
        if has_torch_function(arguments):
            return with_aliases_or_proxies(arguments, keywords)
        if not keywords:
            return call(*arguments)
        for key in keywords:
            if key in aliases or has_torch_function_unary(keywords[key]):
                return with_aliases_or_proxies(arguments, keywords)
        return call(*arguments, **keywords)

    def in_place(*arguments: Any, **keywords: Any) -> Any:
        if (keywords or has_torch_function(arguments)) and (proxies := _proxies(arguments, keywords)):
            return handle_torch_function(function, proxies, *arguments, **keywords)
        if keywords:
            if "out" in keywords:
                raise TypeError(f"{name}() got an unexpected keyword argument 'out'")
            unalias(arguments, keywords)
        return call(*arguments, **keywords, out=Op.IN_PLACE)

    def to_out(*arguments: Any, **keywords: Any) -> Any:
        if "out" not in keywords and arguments:
            arguments, keywords["out"] = arguments[:-1], arguments[-1]
        if keywords.get("out") is None or not (arguments or len(keywords) > 1):
            raise TypeError(f"{name}() needs its inputs and then the tensor 'out' to write to")
        return functional(*arguments, **keywords)

    def over_lists(*arguments: Any, **keywords: Any) -> Any:
        given = (*arguments, *keywords.values())
        firsts = [each[0] if isinstance(each, (list, tuple)) and each else each for each in given]
        if proxies := _proxies(firsts, {}):
            return handle_torch_function(function, proxies, *arguments, **keywords)
        unalias(arguments, keywords)
        try:
            bound = without_out.bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        bound.apply_defaults()
        return lists.run(bound.arguments)

    without_out = signature.replace(parameters=[p for p in signature.parameters.values() if p.name != "out"])
    if form == "_foreach":
        from .foreach import Foreach

        lists = Foreach(op.definition, call)
    function: Any = {"": functional, "_": in_place, "_out": to_out, "_foreach": over_lists}[form]
    functools.update_wrapper(function, call)
    function.__module__, function.__name__, function.__qualname__ = module, name, name
    function.library_op, function.library_arguments = op.library_op.overload, op.library_op.flatten
    if form in ("_", "_foreach"):
        function.__signature__ = without_out
    return function


def _proxies(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """The arguments by which `torch.fx.symbolic_trace` records the call as one node."""
    return [each for each in (*arguments, *keywords.values()) if isinstance(each, torch.fx.Proxy)]
