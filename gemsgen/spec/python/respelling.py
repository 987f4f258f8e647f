"""Rewrites the calls of torch's that mean the same as another, so that later stages know only one of them."""

from __future__ import annotations

import ast

from ...errors import Mistake

# The position of `inplace` in each function of torch.nn.functional that has that parameter.
_INPLACE = {"dropout": 3, "hardtanh": 3, "rrelu": 4, "threshold": 3}
_INPLACE |= dict.fromkeys(("celu", "elu", "leaky_relu"), 2)
_INPLACE |= dict.fromkeys(("hardsigmoid", "hardswish", "mish", "relu", "relu6", "selu", "silu"), 1)
# The losses that `torch.NAME` has with other parameters than `F.NAME`. There `reduction` is a number.
_LOSSES = {
    "binary_cross_entropy_with_logits": "input target weight pos_weight reduction",
    "cosine_embedding_loss": "input1 input2 target margin reduction",
    "hinge_embedding_loss": "input target margin reduction",
    "kl_div": "input target reduction",
    "margin_ranking_loss": "input1 input2 target margin reduction",
    "poisson_nll_loss": "input target log_input full eps reduction",
}
_REDUCTIONS = ("none", "mean", "sum")
# The `ctx` of a method that was named through torch, as in `torch.Tensor.mean(x)`. Such a method is never a
# user's op.
TORCHS = ast.Load()


def respell(call: ast.Call) -> None:
    """Changes the call in place."""
    match call.func:
        case ast.Attribute(value=ast.Name() | ast.Attribute() as owner, attr=name):
            space = ast.unparse(owner)
        case _:
            return
    if space == "torch" and name in _LOSSES:
        _as_functional(call, name)
    elif space == "torch" and name == "dropout":
        call.keywords = [ast.keyword("training", k.value) if k.arg == "train" else k for k in call.keywords]
    elif space == "torch.Tensor" and call.args:
        _as_method(call, name)
    elif space in ("F", "nn.functional", "torch.nn.functional") and call.args:
        call.keywords = [each for each in call.keywords if each.arg != "_stacklevel"]
        if len(call.args) - 1 == _INPLACE.get(name):
            call.keywords.append(ast.keyword("inplace", call.args.pop()))
        flag = next((each for each in call.keywords if each.arg == "inplace"), None)
        if flag and isinstance(flag.value, ast.Constant):
            call.keywords.remove(flag)
            if flag.value.value:
                _as_method(call, f"{name}_")


def _as_method(call: ast.Call, name: str) -> None:
    call.func = ast.copy_location(ast.Attribute(call.args.pop(0), name, TORCHS), call.func)


def _as_functional(call: ast.Call, name: str) -> None:
    """Spells `torch.kl_div(x, y)` as `torch.nn.functional.kl_div(x, y, reduction='none')`."""
    parameters = _LOSSES[name].split()
    if len(call.args) > len(parameters):
        raise Mistake(f"torch.{name}() takes ({', '.join(parameters)}) by position; did you mean F.{name}?")
    given = dict(zip(parameters, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
    match given.get("reduction", ast.Constant(0)):
        case ast.Constant(value=0 | 1 | 2 as number):
            given["reduction"] = ast.copy_location(ast.Constant(_REDUCTIONS[int(number)]), call.func)  # type: ignore[arg-type]
        case ast.Constant(value=str()):
            pass
        case _:
            raise Mistake(f"the reduction of torch.{name}() has to be written as 0, 1 or 2; or call F.{name}")
    function = ast.parse(f"torch.nn.functional.{name}", mode="eval").body
    for node in ast.walk(function):
        ast.copy_location(node, call.func)
    call.func, call.args = function, [given.pop(each) for each in parameters[:2] if each in given]
    call.keywords = [ast.keyword(*pair) for pair in given.items()]
