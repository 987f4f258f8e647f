"""Finds names for the values of generated code: the formula's own, or else words that say what a value is."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import count

from ..ir import host_functions as functions
from ..ir.dtypes import DType
from ..ir.graph import Code, Node, argument_of, base_of, passed_on
from ..ir.program import Names

_LONGEST = 32  # the most characters in a made-up name
_DEEPEST = 4  # the most levels of an expression that such a name describes

# For each operator: the word between its operands, and a noun for when they are too long to spell out.
_OPERATORS = {
    "add": ("plus", "sum"),
    "sub": ("minus", "difference"),
    "mul": ("times", "product"),
    "div": ("over", "ratio"),
    "pow": ("pow", "power"),
    "eq": ("is", "test"),
    "ne": ("is_not", "test"),
    "lt": ("below", "test"),
    "le": ("at_most", "test"),
    "gt": ("above", "test"),
    "ge": ("at_least", "test"),
    "bitwise_and": ("and", "mask"),
    "bitwise_or": ("or", "mask"),
}
_COMBINED = {"amax": "max", "amin": "min", "checked": "valid"}
_FACTORS = {0.5: "half", 2: "twice"}
_NUMBERS: dict[float, str] = dict(enumerate("zero one two three four five six seven eight nine ten".split()))
_NUMBERS[0.5] = "half"
_LOGIC = {Code.AND: "and", Code.OR: "or"}
_PASSED_ON = (Code.CONVERT, Code.MARK, Code.ROUND, Code.SCALAR)
_VIEW_NOUNS = {"of": "viewed", "indexed": "index", "part": "view"}
_VIEWED = dict.fromkeys(("indexed", "narrow", "select"), "{}_slice")
_VIEWED |= {"gather_source": "{}_rows", "gather_index": "{}_index"}
# A view that has all of a tensor's elements goes by the tensor's name, unless that is taken.
_REARRANGED = {
    name: f"{word}_{{}}"
    for word, names in {
        "squeezed": "squeeze squeezed gathered_rows",
        "unsqueezed": "unsqueeze unsqueezed",
        "reshaped": "reshape flatten unflatten",
        "transposed": "transpose permute movedim reversed_dims",
        "expanded": "expand",
    }.items()
    for name in names.split()
}
_SAME_TENSOR = (
    functions.COMPLEX_TO_FLOAT,
    functions.BOOL_TO_LONG,
    functions.CONTIGUOUS,
    functions.STORED,
    functions.WIDENED,
    *functions.AUTOCAST_RULES,
)


class Namer:
    """Hands out each name once."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.taken = {*reserved, *keyword.kwlist, "__debug__"}

    def fresh(self, wanted: str, *alternatives: str) -> str:
        name = next(name for name in candidates(wanted, *alternatives) if name not in self.taken)
        self.taken.add(name)
        return name


def candidates(wanted: str, *alternatives: str, first_number: int = 2) -> Iterator[str]:
    """Yields the names to try: the given ones, then `wanted_2` and so on, normalized as Python reads them."""
    wanted, *others = (f"value_{each}" if each[:1].isdigit() else each for each in (wanted, *alternatives))
    for name in (wanted, *others):
        yield unicodedata.normalize("NFKC", name)
    yield from (unicodedata.normalize("NFKC", f"{wanted}_{number}") for number in count(first_number))


class Describer:
    """Makes up a name for a node from what it computes. The name may already be in use."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def name(self, node: Node) -> str:
        """`one_minus_beta` for `1 - beta`. A long expression is named by its inputs and its last step."""
        if rounded := self._names.rounded.get(node):
            return (
                "number_dtype"
                if rounded.is_literal
                else f"{self.name(rounded)}_dtype".removeprefix("rounded_")
            )
        words = self._words(node, _DEEPEST)
        if not (words.isidentifier() and len(words) <= _LONGEST) and not self._names.of(node):
            words = self._summary(node)
        return words

    def choices(self, node: Node, second: str = "") -> list[str]:
        """The names to try for a node, best first. `second` is a pattern such as "{}_type"."""
        name = self.name(node)
        name += "_view" * (_is_view(node) and bool(self._names.of(node)))
        return self.variations(name, node, second)

    def variations(self, name: str, node: Node, second: str = "") -> list[str]:
        """The name, and then longer ones that tell the node from others of that name."""
        found = [name, second.format(name)]
        view = node.args[1] if node.value is functions.VIEW_OF else self._names.views.get(node)
        if view and (pattern := _VIEWED.get(_step(view)) or _REARRANGED.get(_step(view))):
            found.append(pattern.format(name))
        if view and self._names.of(view) not in ("", name):
            found.append(f"{name}_for_{self._names.of(view)}")
        others = [each for each in _operands(node)[:2] if not (each.is_constant or each.is_literal)]
        is_update = any(each.code is Code.LOAD and each.args[0].value == name for each in others)  # x = x * y
        operands = map(self.name, () if is_update else others)
        found += [f"{each}_{name}" for each in operands if not set(each.split("_")) & set(name.split("_"))]
        return [*filter(None, found), f"new_{name}", f"other_{name}"]

    def flag(self, condition: Node) -> str:
        """Names the flag for a condition. That of `bias is None` is `HAS_BIAS`, which says the opposite."""
        if condition.code is Code.IS_NONE:
            return f"has_{self.name(condition.args[0])}".upper()
        return self.name(condition).upper()

    def sides(self, condition: Node) -> tuple[str, str]:
        """Names the calls in which a condition holds, and the others: "soft" and "not_soft" for `is_soft`."""
        name = self.flag(condition).lower()
        if name.startswith("has_"):
            words = f"with{name[3:]}", f"without{name[3:]}"
            return (words[1], words[0]) if condition.code is Code.IS_NONE else words
        return name.removeprefix("is_"), f"not_{name.removeprefix('is_')}"

    def _words(self, node: Node, depth: int) -> str:
        """Describes an expression down to `depth` levels, or returns "" if that does not cover all of it."""
        if node in self._names.statistics:  # later steps can have its type too, and would lend it their names
            return self.name(self._names.statistics[node])
        if name := self._names.of(node):
            return name
        if node in self._names.gradient_of and node.code is not Code.LOAD and not node.is_literal:
            return f"grad_{self.name(self._names.gradient_of[node])}"
        if node in self._names.terms_of and node.code in (Code.PRIMITIVE, Code.SELECT):
            return f"{self.name(self._names.terms_of[node])}_terms"
        if node.code is Code.PARAMETER:
            return str(node.value).lstrip("_")
        if node.is_constant:
            return _constant(node.value)
        if node.code is Code.LOAD or (node.code is Code.REDUCE and node.args[0] is not node.value.statistic):
            return self.source(node.args[0])
        if node.code in (Code.TAKE, Code.PLACE):
            return self._words(node.args[0], depth)
        if node.code is Code.REDUCE:
            terms = self._words(node.args[1], 2) or _noun(node.args[1])
            prefix = _COMBINED.get(node.value.combine, node.value.combine)
            return f"{prefix}_{terms}" if terms.isidentifier() and len(terms) < _LONGEST - 8 else prefix
        if node.code is Code.ROUND and node.args[0].code in (Code.LOAD, Code.SCALAR):
            return self._joined("", node.args[:1], depth, prefix="rounded_")
        if node.code in _PASSED_ON or node.value in _SAME_TENSOR or _step(node) in ("bool", "float"):
            return self._words(node.args[0], depth)
        if node.code is Code.CAST:
            operand = self._words(node.args[0], depth - 1)
            return operand and (
                f"{operand}_{node.args[1].value.name}" if node.args[1].is_constant else f"rounded_{operand}"
            )
        if node.value is functions.VIEW_OF and self._is_of_argument(node):
            return self.source(node)
        if node.value in functions.OF_POSITIONS:
            return "position"
        if node.value is functions.TORCH_IS_FROM:
            return "torch_is_newer"
        if node.code is Code.CALL and node.value.module in ("views", "reductions", "indexing", "neighbours"):
            return _VIEW_NOUNS.get(_step(node), _step(node))
        if not depth:
            return ""
        if node.code is Code.SELECT:
            return self._words(base, depth) if (base := _main_arm(node)) else ""
        if node.value in (functions.PROMOTE, functions.PROMOTE_FOR_TENSOR):
            words = self._joined("_and_", [arg for arg in node.args if not arg.is_constant], depth)
            return words if words.count("_and_") < 2 else ""
        if node.value is functions.DTYPE_OF:
            return self._joined("", node.args, depth, suffix="_dtype")
        return self._of_step(node, depth)

    def _of_step(self, node: Node, depth: int) -> str:
        step, args = _step(node), node.args
        if step == "mul" and args[0] is args[1]:
            return self._joined("", args[:1], depth, suffix="_squared")
        if step == "mul" == _step(args[0]) and args[0].args == (args[1], args[1]):
            return self._joined("", args[1:], depth, suffix="_cubed")
        if step == "mul" and (factors := [arg for arg in args if _number(arg) is not None]):
            other = args[args[0] is factors[0]]
            words = self._joined("", [other], depth)
            return (
                words
                and f"{_FACTORS.get(_number(factors[0]) or 0, 'scaled')}_{words.removeprefix('scaled_')}"
            )
        if step == "div" and _number(args[0]) == 1:
            return self._joined("", args[1:], depth, prefix="inverse_")
        if step in _OPERATORS or node.code in _LOGIC:
            return self._joined(f"_{_LOGIC.get(node.code) or _OPERATORS[step][0]}_", args, depth)
        if node.code is Code.IS_SCALAR:
            return self._joined("_and_", args, depth, suffix="_are_scalars" if args[1:] else "_is_scalar")
        if node.code in (Code.IS_NONE, Code.ATTRIBUTE):
            return self._joined("", args, depth, suffix=f"_{node.value or 'is_none'}")
        if node.code is Code.NOT:
            return self._joined("", args, depth, prefix="not_")
        if step in ("", "where"):
            return ""
        return self._joined(
            "_", args, depth, prefix={"neg": "minus", "int_to_float": "float"}.get(step, step) + "_"
        )

    def _joined(
        self, between: str, args: Iterable[Node], depth: int, prefix: str = "", suffix: str = ""
    ) -> str:
        words = [self._words(arg, depth - 1) for arg in args]
        return prefix + between.join(words) + suffix if words and all(words) else ""

    def _is_of_argument(self, view: Node) -> bool:
        while view.value is functions.VIEW_OF:
            view = view.args[0]
        return self._is_whole(view)

    def _is_whole(self, tensor: Node) -> bool:
        """Whether it is an argument, a statistic or a projection, and not a view of one."""
        return (
            tensor.code is Code.PARAMETER
            or tensor in self._names.statistics
            or tensor.value is functions.LINEAR
        )

    def source(self, source: Node) -> str:
        """The name of a tensor that a kernel loads: an argument, or a view of one."""
        if (name := self._names.own.get(source)) and source not in self._names.statistics:
            return name
        if self._is_whole(source) or source.value in functions.OF_POSITIONS:
            return self.name(source)
        if source.value is functions.NOISE:
            return "uniform"
        if source.value is not functions.VIEW_OF:
            base = base_of(source)
            return self.name(base) if base.value is functions.LINEAR else argument_of(base).lstrip("_")
        tensor, view = self.source(source.args[0]), source.args[1]
        if (part := self._names.of(view)) and _step(view) not in _REARRANGED:
            return part if part == tensor else f"{tensor}_{part}"
        if _step(view) in ("chunk", "chunk_in_cat", "part", "split", "tensor_split", "unbind"):
            index = view.args[-1 if _step(view) == "part" else -2]
            return f"{tensor}_part{index.value}".replace("-", "_minus")
        return _VIEWED.get(_step(view), "{}").format(tensor)

    def _summary(self, node: Node) -> str:
        """Names a node by two inputs and its last step: `lr_beta_ratio` for `lr / (1 - beta ** t)`."""
        if node.code is Code.SELECT and (base := _main_arm(node)) and node not in self._names.gradient_of:
            return self.name(base)
        if node in self._names.gradient_of:
            forward = self._names.gradient_of[node]
            return f"grad_{self._names.of(forward) or _noun(forward)}"
        read: dict[str, None] = {}
        level = [node]
        for _ in range(2 * _DEEPEST):
            names = (self._words(each, 0) for each in level if not (each.is_constant or each.is_literal))
            read |= dict.fromkeys(name for name in names if name.isidentifier())
            unnamed = (each for each in level if not self._words(each, 0))
            level = list(dict.fromkeys(arg for each in unnamed for arg in _operands(each)))
        words = list(read)[:2]
        while words and len("_".join([*words, _noun(node)])) > _LONGEST:
            words.pop()
        return "_".join([*words, _noun(node)])


def _main_arm(select: Node) -> Node | None:
    """The arm that a conditional can be named after, if the other arm is only a variation of it.

    That is `x` in `x if bias is None else x + bias`, and `eps` in `1e-5 if eps is None else eps`.
    """
    condition, a, b = map(passed_on, select.args)
    if condition.code is Code.IS_SCALAR:  # both arms are the same step, on the host and on the device
        return b
    for main, other in ((a, b), (b, a)):
        has_default = condition.code is Code.IS_NONE and condition.args[0] is main
        if has_default or main in map(passed_on, other.args):
            return main
    return None


def _is_view(node: Node) -> bool:
    """Whether a host node is a `View`, which is not a tensor but the steps that make one."""
    return (
        node.code is Code.CALL
        and node.value.module == "views"
        and node.value.name not in ("of", "piece", "blank")
    )


def _step(node: Node) -> str:
    """The name of a node's primitive, operator or function, if it has one."""
    return node.value.name if node.code in (Code.PRIMITIVE, Code.OPERATOR, Code.CALL) else ""


def _noun(node: Node) -> str:
    if node.code in _PASSED_ON:
        return _noun(node.args[0])
    if node.code in (Code.AND, Code.OR, Code.NOT):
        return "test"
    if node.code is Code.SELECT or _step(node) == "where":
        return "choice"
    if node.value in (functions.PROMOTE, functions.PROMOTE_FOR_TENSOR, functions.ELEMENTWISE):
        return "type"
    return _OPERATORS[_step(node)][1] if _step(node) in _OPERATORS else _step(node) or node.code.name.lower()


def _operands(node: Node) -> list[Node]:
    args = node.args[1:] if node.code is Code.SELECT else node.args
    return [arg for arg in args if arg.on_device == node.on_device]


def _number(node: Node) -> float | None:
    constant = node.args[0] if node.is_literal else node
    return constant.value if constant.is_constant and isinstance(constant.value, int | float) else None


def _constant(value: object) -> str:
    """Small numbers are spelled out, so that no name looks as if it had just been numbered."""
    if isinstance(value, int | float) and type(value) is not bool and abs(value) in _NUMBERS:
        return "minus_" * (value < 0) + _NUMBERS[abs(value)]
    text = value.name if isinstance(value, DType) else getattr(value, "__name__", None) or str(value)
    words = (
        re.sub(r"\W+", "_", text.removesuffix(".0").replace("-", "minus_"), flags=re.ASCII).strip("_").lower()
    )
    return words if len(words) <= 12 else ""
