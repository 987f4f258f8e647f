"""The inputs that an op's `bind` function hands to its kernels, and their names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum

from ..ir.graph import Code, Node
from ..ir.program import Program
from ..ir.promotion import DtypeClass
from .naming import Describer, Namer


class Role(IntEnum):
    """What an input is, in the order of a kernel's parameters. DTYPE and later ones are `tl.constexpr`."""

    LOAD = 0
    REREAD = 1
    SCALAR = 2
    DTYPE = 3
    FLAG = 4
    FAST = 5


@dataclass(frozen=True)
class Input:
    """One parameter of a kernel, which is also one entry of the `inputs` dictionary in `bind`."""

    role: Role
    node: Node | None = None  # the host node: a tensor to load, a number, a type or a dtype, or a condition
    # The type that a load or a scalar is converted to, or None if a load keeps its own. For a gradient that
    # is read again, `node` and `step` are the fields of a `Reread`.
    step: Node | None = None
    rounded_as: str = ""  # for a load that is rounded to the dtype of `step`: its role in that step


FAST = Input(Role.FAST)


def flags_of(condition: Node) -> list[Input]:
    """Returns the flags that a kernel tests a condition by: usually one, but two for `HAS_A or HAS_B`."""
    if condition.code is Code.OR and (present := _presence_tests(condition)):
        return [Input(Role.FLAG, test) for test in present]
    return [Input(Role.FLAG, condition)]


def _presence_tests(condition: Node) -> list[Node]:
    """Returns the IS_NONE nodes of `a is not None or b is not None`, and [] for any other condition."""
    found = []
    while condition.code is Code.OR:
        condition, last = condition.args
        found.append(last)
    operands = [condition, *reversed(found)]
    is_plain = all(each.code is Code.NOT and each.args[0].code is Code.IS_NONE for each in operands)
    return [each.args[0] for each in operands] if is_plain else []


class Inputs:
    """One op's inputs. The backward kernel takes many of the forward kernel's, under the same names."""

    def __init__(self, program: Program, describer: Describer, reserved: Iterable[str]) -> None:
        self._types, self._describer = program.types, describer
        self._namer, self._names = Namer(reserved), dict[Input, str]()
        results = [result.type for result in program.forward.results]
        # Steps that have the same dtype share one input. Its type has to be one that every call evaluates.
        self._representatives: dict[DtypeClass, Node] = {}
        for type in (*results, *sorted(program.certain_nodes, key=lambda node: node.number)):
            if self._types.is_step(type):
                self._representatives.setdefault(self._types.dtype_class(type), type)

    def of(self, node: Node) -> Input:
        """The input for a LOAD, a REDUCE or a SCALAR node."""
        if node.code is Code.REDUCE:
            return Input(Role.LOAD, node.args[0])
        source, step = node.args
        if node.code is Code.SCALAR:
            return Input(Role.SCALAR, source, self._representative(step))
        if node.value:
            return Input(Role.LOAD, source, step, node.value)
        return Input(Role.LOAD, source, None if step is source else self._representative(step))

    def dtype(self, type: Node) -> Input:
        return Input(Role.DTYPE, self._representative(type))

    def name(self, given: Input) -> str:
        return self._names[given]

    def declare(self, inputs: Iterable[Input], preferred: Mapping[Input, str]) -> None:
        """Gives a name to each of the inputs that has none yet."""
        new = [given for given in inputs if given not in self._names]
        types = [
            given
            for given in (*self._names, *new)
            if given.role is Role.DTYPE and given.node and self._types.is_step(given.node)
        ]
        # The arguments themselves come first, so that they get their own names.
        for given in sorted(new, key=lambda given: not (given.node and given.node.code is Code.PARAMETER)):
            same_tensor = (
                other
                for other in self._names
                if other.role is given.role is Role.LOAD and other.node is given.node
            )
            other = next(same_tensor, None)
            wanted = [*filter(None, [preferred.get(given)]), *self._wanted(given, types == [given])]
            self._names[given] = self._names[other] if other else self._namer.fresh(*wanted)

    def _wanted(self, given: Input, is_only_type: bool) -> list[str]:
        """Returns the names to try for an input, best first."""
        node, describe = given.node, self._describer
        if node is None:
            return ["FAST"]
        if given.role is Role.LOAD:
            return describe.variations(describe.source(node), node)
        if given.role is Role.REREAD:
            return [f"grad_{describe.source(node)}"]
        if given.role is Role.SCALAR:
            assert given.step is not None
            return describe.choices(node, f"{{}}_for_{describe.name(given.step)}")
        if given.role is Role.FLAG:
            return [each.upper() for each in describe.variations(describe.flag(node), node)]
        if not self._types.is_step(node):
            return [each.upper() for each in describe.choices(node)]
        return ["COMPUTE"] * is_only_type + [
            f"{each.removesuffix('_type')}_dtype".upper() for each in describe.choices(node)
        ]

    def _representative(self, type: Node) -> Node:
        return (
            self._representatives.get(self._types.dtype_class(type), type)
            if self._types.is_step(type)
            else type
        )
