"""The backward pass as autodiff derives it, without running a kernel."""

import pytest
from conftest import function_of, program_of

from gemsgen.errors import SpecError


def gradients(*args, **keys):
    return {each.of: each for each in program_of(*args, **keys).backward.gradients}


def backward(*args, **keys):
    """Its lines after the loads."""
    lines = function_of("f_backward_kernel", *args, promotion="default", dtypes=["floating"], **keys)
    return [line for line in lines if "load(" not in line]


def test_the_product_rule():
    assert backward("x * y") == ["return grad * y, grad * x"]


def test_the_chain_rule():
    assert backward("log(x * 3)", "x: Tensor") == ["return fn.gradient_div(grad, x * 3) * 3"]


def test_a_value_that_is_used_twice_gets_the_sum_of_its_gradients():
    assert backward("x * y - x") == ["return grad * y - grad, grad * x"]


def test_a_rule_of_the_spec_replaces_the_derived_one():
    assert backward("round(x)", "x: Tensor", grad={"x": "grad * 2"}) == ["return grad * 2"]


def test_a_gradient_reads_only_the_arguments_that_it_needs():
    found = gradients("x * y + z", "x: Tensor, y: Tensor, z: Tensor")
    assert {name: each.reads for name, each in found.items()} == {"x": ("y",), "y": ("x",), "z": ()}


def test_a_gradient_knows_the_results_that_feed_it():
    found = gradients("x + y, y * 2, x.detach() * y")
    assert (found["x"].fed_by, found["y"].fed_by) == ((0,), (0, 1, 2))


def test_a_derivative_that_is_lacking_is_named():
    found = gradients("igamma(x, y)")
    assert (found["x"].lacking, found["y"].lacking) == ("gammainc by its input", "")


def test_an_op_with_no_float_result_has_no_backward_pass():
    assert program_of("x < y").backward is None


@pytest.mark.parametrize(
    ("grad", "message"),
    [
        ("1j", "this one is complex"),
        ("torch.complex(grad, x)", "this one is complex"),
        ("[grad, grad]", "not a tuple or a list"),
        ("grad, grad", "not a tuple or a list"),
    ],
)
def test_a_gradient_is_one_real_value(grad, message):
    with pytest.raises(SpecError, match=message):
        program_of("x * y", grad={"x": grad})
