"""Numbers in 0-dim tensors that the host must not read."""

import importlib
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from conftest import DEVICE


def in_tensor(number):
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device=DEVICE)


@contextmanager
def never_read(ops, enforced=True):
    """Has a package treat a CPU tensor for a number as it does one on the GPU, and fail if it reads one."""
    unknown = importlib.import_module(f"{ops.__package__}._runtime.shapes.unknown")
    with ExitStack() as stack:
        if DEVICE.type == "cpu":
            stack.enter_context(patch.object(unknown, "stays_on_device", lambda tensor, device: True))
        if enforced:
            stack.enter_context(patch.object(unknown.Unknown, "read", side_effect=AssertionError("read")))
        yield
