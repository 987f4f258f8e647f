"""The shapes of a real model are made small before they are validated."""

import math

from gemsgen.package import manifest
from gemsgen.validate.shrinking import with_small_shapes

SPEC = """
[halves]
formula = "x[..., : x.shape[-1] // 2] * w + x.sum(-1, keepdim=True)"
shapes = { x = [4, 2048, 4096], w = [2048, 2048] }

[small]
formula = "x[1:] * 2"
shapes = { x = [64, 1024] }
"""


def test_sizes_shrink_and_still_fit_each_other(package_of):
    package = package_of(SPEC)
    ops = manifest.read(package.folder).ops
    shapes = with_small_shapes(ops["halves"], ops).shapes
    assert max(map(math.prod, shapes.values())) <= 2**11
    assert shapes["w"] == (shapes["x"][1], shapes["x"][2] // 2)
    assert with_small_shapes(ops["small"], ops).shapes == {"x": (64, 1024)}
