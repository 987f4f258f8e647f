"""Lists the steps of a call that has projections: a matmul for each block, and the kernels that use it up."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import torch

from ...shapes.meta import Meta
from .. import eager, launches
from ..call import Call, early_name
from ..core.memory import Memory
from ..core.operands import Storage
from ..executable import Executable, Frame
from . import matmuls
from .blocks import Block, Blocks, block_bytes, result_name
from .matmuls import InBlocks


def of_call(name: str, call: Call, gpu: int | None, inputs: Mapping[str, Storage]) -> Executable:
    """`inputs` has the tensor arguments on the kernels' device."""
    executable, plan = Executable(gpu), Blocks(call, inputs)
    executable.settings[block_bytes] = block_bytes()
    for tensor in plan.whole.values():
        executable.allocate(tensor, plan.fills.get(tensor.name))
    for projection in plan.projections.values():
        executable.steps.append(partial(_begin, projection, call.early or call))
    stored = {**inputs, **dict.fromkeys([*plan.whole, *plan.in_blocks], Storage())}
    for block in plan.blocks:
        executable.steps.append(partial(_open, plan, block))
        for is_early, jobs in groupby(block.jobs, lambda job: job.call.body is not call.body):
            own, memory = list(jobs), Memory(stored)
            targets = {job.target for job in own}
            memory.statistics = {key: each for key, each in block.statistics.items() if key in targets}
            kernel, overwrites = f"_{name}_backward" if is_early else name, bool(targets & plan.in_place)
            planned = launches.planned(kernel, own, memory, executable.device, overwrites)
            for temporary in memory.temporaries:
                executable.allocate(temporary)
            executable.start(planned)
            for temporary in memory.temporaries:
                executable.free(temporary.name)
        executable.steps.append(partial(_close, plan, block))

    early = call.early or call._replace(results=())
    gradients = {early_name(each): result_name(early, index) for index, each in early.wanted().items()}
    executable.steps.append(partial(_finish, plan, call))
    executable.results = [result_name(call, index) for index in call.wanted()]
    for position, statistic in enumerate(call.saved):
        if not statistic.name:
            executable.allocate(statistic := statistic._replace(name=f"not saved {position}"))
        executable.results.append(gradients.get(statistic.name, statistic.name))
    return executable


# While the steps run, the `InBlocks` of a projection stands among the frame's tensors, under the
# projection's name. The frame has the addresses of the current block.


def _begin(projection: Meta, backward: Call, frame: Frame) -> None:
    arguments = matmuls.arguments_of(projection, frame.tensors)
    wanted = tuple(map(backward.wants, matmuls.inputs_of(projection)))
    frame.tensors[projection.name] = frame.perform(InBlocks, projection, arguments, wanted)


def _open(plan: Blocks, block: Block, frame: Frame) -> None:
    """Computes a block of each projection, and finds memory for the block's gradient."""

    def address(method: Callable[..., int], name: str, *arguments: Any) -> Any:
        return frame.perform(method, frame.tensors[plan.in_blocks[name].name], *block.rows[name], *arguments)

    frame.addresses.update(dict.fromkeys(plan.in_blocks, 0))
    for name in filter(block.rows.__contains__, plan.projections):
        frame.addresses[name] = address(InBlocks.compute, name)
    for name in filter(block.rows.__contains__, plan.gradients):
        gradient = plan.gradients[name]
        is_in_place = name in plan.in_place and gradient.name in block.rows
        frame.addresses[name] = address(
            InBlocks.begin_gradient, name, gradient.dtype, is_in_place, name in plan.fills
        )


def _close(plan: Blocks, block: Block, frame: Frame) -> None:
    used = dict.fromkeys(plan.in_blocks[name].name for name in block.rows)
    for method in (InBlocks.drop_block, InBlocks.add_gradients):  # the gradients can take the blocks' memory
        for name in used:
            frame.perform(method, frame.tensors[name])


def _finish(plan: Blocks, call: Call, frame: Frame) -> None:
    """Gives each result its dtype and strides, and adds the gradients of the projections' operands."""
    products = tuple(frame.tensors[name] for name in plan.projections)
    for each in filter(None, (call.early, call)):
        names = [result_name(each, index) for index in each.wanted()]
        wanted, direct = tuple(each.wanted().values()), tuple(map(frame.tensors.get, names))
        own = products if each is (call.early or call) else ()
        results = frame.perform(_results, wanted, direct, own, products[0])
        for position, name in enumerate(names):
            frame.tensors[name] = frame.perform(operator.getitem, results, position)


def _results(
    wanted: tuple[Meta, ...],
    direct: tuple[torch.Tensor | None, ...],
    products: tuple[InBlocks, ...],
    like: InBlocks,
) -> list[torch.Tensor]:
    gradients = [each for product in products for each in product.gradients()]
    return [
        torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device=like.device).zero_()
        if found is None
        else eager.laid_out(found, each).detach()  # so that no result counts as a view
        for each, found in zip(wanted, matmuls.added(wanted, direct, gradients), strict=True)
    ]
