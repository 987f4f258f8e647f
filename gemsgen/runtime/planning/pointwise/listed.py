"""Makes the launch of `listed`, which does the work of a `linear` launch for many items at once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...launch.arguments import Launch, Pointer
from ...schedules import pointwise
from ...schedules.access import Operand


def of_linear(launch: Launch, columns: Mapping[str, int], pitch: int, aligned: bool) -> Launch:
    """Turns a `linear` launch into a `listed` one, which reads its tensors' addresses from a table.

    `columns` gives each tensor's place among the addresses in a row of that table.
    """
    body, arguments, outputs, linear = launch.arguments
    width = linear.WIDTH if aligned else 1

    def relocated(operand: Any) -> Any:
        if type(operand) is not Operand or type(operand.data) is not Pointer:
            return operand
        align = operand.column_align if aligned else 1
        return operand._replace(
            data=Pointer(operand.data.type, "table"), listed=columns[operand.data.name], column_align=align
        )

    rows = linear.ROWS * linear.WIDTH // width
    grid = pointwise.Listed(Pointer("*i64", "table"), Pointer("*i32", "owners"), pitch, rows, width)
    name = f"{launch.name.rpartition('_')[0]}_listed"
    operands = (tuple(map(relocated, each)) for each in (arguments, outputs))
    return Launch(name, pointwise.listed, (body, *operands, grid), launch.warps, 0)
