"""The torch twins that the eager fallback, forward mode and second derivatives call in place of Triton's."""

import importlib

import pytest
import torch

from gemsgen.emit import imports
from gemsgen.ir.primitives import PRIMITIVES, Spelling
from gemsgen.runtime.arithmetic import in_torch

OTHER_SPELLINGS = {
    f"{name}-{field}": (primitive, spelling)
    for name, primitive in PRIMITIVES.items()
    for field, spelling in vars(primitive).items()
    if isinstance(spelling, Spelling) and spelling != primitive.triton and field != "triton_bool"
}


def twin_result(spelling, operands):
    (folder,) = (folder for folder, names in imports._RUNTIME.items() if spelling.module in names)
    name = imports._ALIASES.get(spelling.module, spelling.module)
    module = None if folder == "lang" else importlib.import_module(f"gemsgen.runtime.{folder}.{name}")
    return getattr(in_torch._Twins(module), spelling.name)(*operands, *[16] * spelling.takes_fast)


@pytest.mark.parametrize("name", OTHER_SPELLINGS)
def test_every_form_of_a_primitive_has_the_primitives_twin(name):
    primitive, spelling = OTHER_SPELLINGS[name]
    operands = [1 + torch.rand(16) for _ in primitive.parameters]
    torch.testing.assert_close(twin_result(spelling, operands), twin_result(primitive.triton, operands))
