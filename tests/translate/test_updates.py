"""Ops that update their arguments, and their forms for lists of tensors."""

import pytest
import torch
from conftest import DEVICE, assert_identical, randn, tensor
from support.ahead_of_time import launches_of

from gemsgen.errors import SpecError

SHAPES = [(3,), (1,), (), (17, 5), (2050,), (0, 4), (64, 33)]


def test_adamw_follows_torchs(ops):
    ours = [randn(*shape) for shape in SHAPES]
    theirs = [param.clone() for param in ours]
    means, squares = ([torch.zeros_like(param) for param in ours] for _ in range(2))
    optimizer = torch.optim.AdamW(theirs, lr=0.01)
    for step in range(1, 21):
        for param in theirs:
            param.grad = torch.randn_like(param)
        optimizer.step()
        ops.adamw_foreach(ours, [param.grad for param in theirs], means, squares, step, lr=0.01)
    torch.testing.assert_close(ours, theirs)


def test_hundreds_of_tensors_take_a_launch_for_each_dtype(ops):
    averages = [torch.empty(1 + i, dtype=(torch.float32, torch.bfloat16)[i % 2]) for i in range(2, 302)]
    params = list(map(torch.empty_like, averages))
    launches = launches_of(ops, lambda: ops.ema_foreach(averages, params))
    assert [launch.name for launch in launches] == ["ema_listed"] * 2


def test_items_of_any_layout_and_new_addresses(ops):
    for _ in range(2):
        averages = [randn(40, 9).T, randn(99)[1:], randn(8, 8)[:, ::2], randn(5, 4), randn(300)]
        params = [randn(40, 9).T, randn(98), randn(8, 4), randn(4), randn(300)]
        expected = [ops.ema(a.clone(), p, 0.75) for a, p in zip(averages, params, strict=True)]
        results = ops.ema_foreach(averages, params, decay=0.75)
        for result, average, wanted in zip(results, averages, expected, strict=True):
            assert result is average
            assert_identical(average, wanted)


def test_a_tensor_that_is_listed_twice_is_updated_twice(ops):
    average, zeros = tensor([8.0, 16.0]), tensor([0.0, 0.0])
    ops.ema_foreach([average, average], [zeros, zeros], 0.5)
    assert average.tolist() == [2, 4]


def test_lists_of_new_results(package_of):
    f = package_of('[f]\nformula = "x * k, x > 0"\nforeach = true').ops.f_foreach
    inputs = [randn(*shape) for shape in SHAPES]
    torch.testing.assert_close(f(inputs, 2.0), ([x * 2 for x in inputs], [x > 0 for x in inputs]))


def test_an_update_is_seen_by_autograd(ops):
    params = [randn(4).requires_grad_() for _ in range(2)]
    loss = (params[0] * params[0]).sum()
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        ops.ema_foreach(params, [randn(4), randn(4)])
    with torch.no_grad():
        ops.ema_foreach(params, [randn(4), randn(4)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bad_call_changes_nothing(ops):
    averages = [torch.ones(4, device=DEVICE) for _ in range(2)]
    with pytest.raises(ValueError, match="'average' has 2, 'param' has 1"):
        ops.ema_foreach(averages, [randn(4)])
    with pytest.raises(RuntimeError, match=r"size of tensor 'average' \(4\)"):
        ops.ema_foreach(averages, [randn(4), randn(5)])
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        ops.adamw(randn(4), randn(4), averages[0], averages[0], 1)
    assert all(average.tolist() == [1] * 4 for average in averages)


def test_under_torch_compile(ops):
    averages, params = [randn(5), randn(2, 3)], [randn(5), randn(2, 3)]
    expected = [torch.lerp(a, p, 0.5) for a, p in zip(averages, params, strict=True)]
    torch.compile(lambda: ops.ema_foreach(averages, params, 0.5), backend="aot_eager", fullgraph=True)()
    torch.testing.assert_close(averages, expected)


def test_twenty_tensor_arguments(package_of):
    f = package_of(f'[f]\nformula = "{" + ".join(f"{i} * x{i}" for i in range(20))}"').ops.f
    inputs = [torch.ones(3, 50, device=DEVICE, requires_grad=True) for _ in range(20)]
    result = f(*inputs)
    assert (result == 190).all()
    assert [grad[2, 49].item() for grad in torch.autograd.grad(result.sum(), inputs)] == list(range(20))


IN_PLACE = {
    "lion": "p.mul_(1 - lr * 0.1)\nu = m.clone().mul_(0.9).add(g, alpha=0.1).sign_()\n"
    "p.add_(u, alpha=-lr)\nm.mul_(0.99).add_(g, alpha=0.01)",
    "rmsprop": "m.mul_(0.99).addcmul_(g, g, value=0.01)\nd = m.sqrt().add_(1e-3)\nlr *= 2\n"
    "p.addcdiv_(g, d, value=-lr)",
    "kahan": "m += g * lr\nold = p.clone()\np += m\nm += old - p",
    "widened": "wide = p.double()\nwide -= lr * m.lerp(g, 0.5)\nh = m.add_(1)\np.copy_(wide * h / h)",
    "nested": "old = p.clone()\nm.add_(1).mul_(m).add_(old.sub_(p.add_(g)))\nd = m.mul_(2).abs()\n"
    "p.mul_(2).add_(p, alpha=2).sub_(d)",
    "filled": "p.add_(m)\nm.zero_().add_(g.clone().fill_(lr))",
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_operations_in_place_as_torch_optim_writes_them(package_of, name):
    signature = "p: Tensor, m: Tensor, g: Tensor, lr: float = 0.25"
    package = package_of(
        f'[f]\nsignature = "{signature}"\nformula = """{IN_PLACE[name]}"""\nmutates = ["p", "m"]\n'
        "domain.m = [0, 4]\nforeach = true"
    )
    ours = {"p": randn(50), "m": randn(50).abs(), "g": randn(50), "lr": 0.25}
    theirs = {key: value.clone() if key != "lr" else value for key, value in ours.items()}
    package.assert_agrees("f", **ours)
    package.ops.f(**ours)
    exec(IN_PLACE[name], dict(theirs))
    torch.testing.assert_close(ours, theirs)


def test_an_operation_in_place_rounds_to_its_tensors_dtype(package_of):
    f = package_of(f'[f]\nformula = """{IN_PLACE["kahan"]}"""\nmutates = ["p", "m"]').ops.f
    p, m, g = (tensor([value], torch.bfloat16) for value in (1, 0, 2**-10))
    for _ in range(16):
        f(m=m, g=g, lr=1.0, p=p)
    assert p.item() == 1 + 2**-6


def test_a_local_that_is_changed_in_place(package_of):
    package = package_of(
        '[f]\nsignature = "x: Tensor, y: Tensor"\nformula = """h = x * 2\nh += y\n-h.relu()"""'
    )
    package.assert_valid("f")
    assert package.ops.f(randn(3).half(), randn(3)).dtype is torch.float16
    with pytest.raises(RuntimeError, match="can't be cast"):
        package.ops.f(randn(3).int(), randn(3))
    with pytest.raises(RuntimeError, match=r"would write shape \[2, 3\]"):
        package.ops.f(randn(3), randn(2, 3))


def test_an_argument_is_not_both_changed_in_place_and_assigned(package_of):
    with pytest.raises(SpecError, match="m was changed in place above"):
        package_of('[f]\nformula = "m.lerp_(g, 0.5)\\nm = m / 0.1\\np.sub_(m)"\nmutates = ["p", "m"]')


def test_an_output_with_a_sign_after_a_change_in_place(package_of):
    f = package_of('[f]\nformula = "h = x + 1\\nh.mul_(2)\\n-h * x"').ops.f
    assert f(tensor([3.0])).item() == -24


def test_a_change_in_place_of_what_a_call_makes_a_number(package_of):
    package = package_of('[f]\nformula = "h = x.exp()\\nh += y\\nh.mul_(2)"')
    package.assert_agrees("f", x=0.3, y=randn(5, dtype=torch.float64))
    package.assert_agrees("f", x=randn(5), y=0.3)
