"""Records a call that nothing in PyTorch has to see, from the checks of its addresses to its launches."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from .. import torch_private
from ..planning.core.layout import VECTOR_BYTES
from ..planning.definition import Definition, naming_errors
from ..planning.executable import Executable, Frame, numbers_of
from ..planning.plan import LOW_ADDRESS, Plan, backend, has_memory
from .shortcuts import Recording, can_stand_in


def record(op: Definition, in_place: bool, bumps: bool, recording: Recording) -> tuple[Any, Hashable]:
    """A `Record` of `shortcuts.py`. A call that is more than plain launches goes to its plan each time."""
    tape, arguments, found = recording.tape, recording.arguments, None
    with naming_errors(op.name):
        plan = varied(Plan(op, arguments, in_place, bumps), recording)
        if can_stand_in(arguments) and not plan.numbers:
            found = plan.executable(call := plan.bind(recording.stand_ins()), arguments)
    addresses = plan.by_name({index: _address(recording, index) for index in plan.metas})
    if plan.gpu is None:
        tape.require("{}() == {}", backend, plan.backend)
    elif torch.cuda.device_count() > 1:
        tape.require("{}() == {}", torch_private.current_device, plan.gpu)
    if type(found) is not Executable:
        return tape.perform(plan.run, tape.parameters), None
    recording.require_scalars()
    for setting, value in found.settings.items():
        tape.require("{}() == {}", setting, value)
    values = {
        plan.metas[index].name: tape.let("{}.item()", arguments[index].item(), recording.tensors[index])
        for index in plan.by_value
    }
    frame = Frame(plan.by_name(recording.tensors), addresses, numbers_of(call, values), tape.perform)
    return found.run(frame), tuple(launch.kernel for launch in found.launches)


def varied(plan: Plan, recording: Recording) -> Plan:
    """Gives a plan for the recording's arguments the sizes and strides that vary."""
    for index, tensor in plan.metas.items():
        shape, strides = recording.layout(index)
        plan.metas[index] = tensor._replace(shape=shape, strides=strides)
    return plan


def _address(recording: Recording, index: int) -> Any:
    tape, name, tensor = recording.tape, recording.tensors[index], recording.arguments[index]
    address = tape.let("{}.data_ptr()", tensor.data_ptr(), name)
    tape.require("{} & {} == {}", address, VECTOR_BYTES - 1, tensor.data_ptr() % VECTOR_BYTES)
    if has_memory(tensor):
        tape.require("{} >= {} or {}({})", address, LOW_ADDRESS, has_memory, name)
    else:
        tape.require("not {}({})", has_memory, name)
    return address
