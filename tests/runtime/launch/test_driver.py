"""What a launch hands to the CUDA driver, which is a stand-in here."""

import ctypes
import importlib
from types import SimpleNamespace

import pytest
import torch
from support.ahead_of_time import launches_of

CELLS = {"i32": ctypes.c_int32, "u32": ctypes.c_uint32, "fp32": ctypes.c_float, "fp64": ctypes.c_double}


class Config(ctypes.Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int32], ids=str)
def test_each_parameter_is_where_its_pointer_says(ops, monkeypatch, dtype):
    launchers, calls = importlib.import_module(f"{ops.__package__}._runtime.launch.launchers"), []
    driver = SimpleNamespace(cuLaunchKernelEx=lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(launchers, "_driver", lambda: driver)
    monkeypatch.setattr(launchers, "_load", lambda kernel, device: None)
    monkeypatch.setattr(launchers.torch_private, "current_stream", lambda device: 2**40)
    x = torch.ones(300, 24, dtype=dtype)
    (launch,) = launches_of(ops, lambda: ops.add(x, x[0], alpha=-3))
    launcher = launchers.DriverLauncher(SimpleNamespace(metadata=SimpleNamespace(shared=96)), launch, 0)
    launcher.run((), {})
    ((memory, _, parameters, _),) = calls
    config = Config.from_buffer(memory._obj)
    assert [*config.grid, *config.block] == [launch.programs, 1, 1, 32 * launch.warps, 1, 1]
    assert (config.shared_bytes, config.stream, config.attributes, config.attribute_count) == (
        96,
        2**40,
        None,
        0,
    )
    kinds = [CELLS.get(slot.type, ctypes.c_int64) for slot in launcher.slots] + [ctypes.c_int64] * 4
    got = [kind.from_address(address).value for kind, address in zip(kinds, parameters._obj, strict=True)]
    assert got == [slot.value for slot in launcher.slots] + [0] * 4 and {-3, x.data_ptr()} <= set(got)
