"""Each case of faults.toml gives torch's answer: its dtype, strides, values and signs of zero."""

import math
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, assert_identical

CASES = tomllib.loads(Path(__file__).with_name("faults.toml").read_text())


class Eager:
    def __getattr__(self, name):
        return getattr(torch, name, None) or getattr(F, name, None) or getattr(torch.Tensor, name)


def results(case, library, key="call"):
    scope = {"torch": torch, "F": library, "D": DEVICE, "inf": math.inf, "nan": math.nan}
    exec(case["setup"], scope)
    found = eval(case.get(key, case["call"]), scope)
    return found if isinstance(found, tuple) else (found,)


@pytest.mark.parametrize(
    "case", [pytest.param(c, id=name, marks=[pytest.mark.gpu] * ("gpu" in c)) for name, c in CASES.items()]
)
def test_gives_torchs_answer(ops, case):
    if "raises" in case:
        for library in (Eager(), ops):
            with pytest.raises(RuntimeError):
                results(case, library)
        return
    for got, expected in zip(results(case, ops), results(case, Eager(), "expected"), strict=True):
        eps = torch.finfo(got.dtype).eps if got.is_floating_point() else 0
        torch.testing.assert_close(got, expected, rtol=2 * eps, atol=0, equal_nan=True, check_stride=True)
        assert_identical(got[expected == 0], expected[expected == 0])
