"""`gemsgen bench --model` trains a model as its function asks, and checks the result."""

import pytest
import torch
from conftest import DEVICE, ROOT, randn
from support.compiled import (
    Model,
    Norm,
    batch,
    strict,  # noqa: F401
)
from torch import nn

from gemsgen.bench.training import Training, outside_matmuls
from gemsgen.capture import region_ops
from gemsgen.capture.user_function import Batch, Example, example_of
from gemsgen.errors import GemsgenError


def training_of(model, arguments, autocast=None):
    return Training(Example(model, [Batch(arguments, {})], autocast), DEVICE)


def test_the_benchmark_notices_a_wrong_op(monkeypatch):
    def is_right():
        torch.compiler.reset()
        training = training_of(nn.Sequential(nn.Linear(8, 8, False), Norm()), (randn(2, 8),))
        return training.use("gemsgen") and training.errors()[1]

    assert is_right()
    wrong = {
        key: op._replace(function=lambda *args: args[0] * args[1]) for key, op in region_ops._built.items()
    }
    monkeypatch.setattr(region_ops, "_built", wrong)
    assert not is_right()


def test_under_autocast_the_benchmark_still_notices_wrong_gradients():
    training = training_of(nn.Linear(8, 8), (randn(2, 8),), torch.bfloat16)
    assert training.use("eager") and training.errors()[1]
    model = training.model
    training.run = lambda x: (y := model(x)) * 2 - y.detach()
    assert not training.errors()[1]


def test_the_benchmark_gives_each_step_a_new_length():
    lengths, model = [], Model()
    model.register_forward_pre_hook(lambda _, arguments: lengths.append(arguments[1].shape[1]))
    assert training_of(model, batch(120)).new_lengths() > 0
    assert len(set(lengths)) == len(lengths) == 52
    with pytest.raises(GemsgenError, match="a length of at least 104"):
        training_of(model, batch(100)).new_lengths()


def test_a_recipe_has_several_batches_and_runs_under_autocast():
    pytest.importorskip("transformers")
    training, seen = Training(example_of(f"{ROOT}/examples/recipes.py:bert"), DEVICE), []
    training.model.classifier.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    training.warm_up()
    assert seen == [torch.bfloat16] * 8


def test_the_time_outside_matmuls_goes_by_the_names_of_kernels():
    inside = ["nvjet_tst_128x256", "sm90_xmma_fprop_implicit_gemm", "pytorch_flash::flash_fwd_kernel"]
    outside = [
        "cudnn::nchwToNhwcKernel",
        "triton_poi_fused_convolution_0",
        "conv_next_layer_rows",
        "reduce_kernel",
    ]
    assert outside_matmuls(dict.fromkeys(inside, 100) | dict.fromkeys(outside, 1)) == 4
