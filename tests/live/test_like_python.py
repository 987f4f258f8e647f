"""A decorated function shares memory, reads objects and lives as the original does, or is refused."""

import gc
import importlib
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, randn
from support.formulas import with_gradients
from torch import nn

import gemsgen


def changes_first(a, b):
    a.add_(1)
    return a * b


def changes_both(a, b):
    b *= 2
    a += b
    return a - b * 3


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("function", [changes_first, changes_both])
def test_a_tensor_that_is_passed_twice_changes_under_both_names(function, compiles):
    op = gemsgen.op(function)
    torch.compiler.reset()
    op = torch.compile(op, backend="aot_eager", fullgraph=True) if compiles else op
    for is_same in (True, False, True):
        x, y = randn(8), randn(8)
        a, b = x.clone(), y.clone()
        expected = function(a, a if is_same else b)
        torch.testing.assert_close((op(x, x if is_same else y), x, y), (expected, a, b))


def test_a_second_tensor_on_the_same_memory_counts_too():
    op, x = gemsgen.op(changes_first), randn(4, 4)
    y = x.clone()
    torch.testing.assert_close(op(x, x.detach()), changes_first(y, y.detach()))
    torch.testing.assert_close(op(x[:, 0], x[:, 1]), changes_first(y[:, 0], y[:, 1]))
    with pytest.raises(gemsgen.GemsgenError, match="shares memory with another"):
        op(x, x[:, 0])
    torch.testing.assert_close(x, y)


def stops_a_gradient(a, b):
    with torch.no_grad():
        h = a * 3
    return h * b


@pytest.mark.parametrize("function", [changes_first, changes_both, stops_a_gradient])
def test_transforms_give_what_they_do_in_python(function):
    def transformed(function):
        a, b, tangent = x.clone(), y.clone(), y.clone()
        return torch.func.jvp(function, (a, b), (tangent, tangent)), torch.vmap(function)(a, b), a, b

    x, y = randn(3, 3), randn(3, 3)
    torch.testing.assert_close(transformed(gemsgen.op(function)), transformed(function))


def test_an_op_with_keys_of_its_own_refuses_to_change_a_shared_tensor_under_vmap():
    x = randn(3, 3)
    with pytest.raises(gemsgen.GemsgenError, match="shares memory with another"):
        torch.vmap(gemsgen.op(changes_first, dtypes=["floating"]), in_dims=(0, 1))(x, x)


def test_an_attribute_can_be_the_argument():
    class Counter:
        @gemsgen.op
        def forward(self, x):
            self.total.add_(1)
            return x * self.total

    counter = Counter()
    counter.total = randn(3).zero_() + 2
    assert counter.forward(counter.total).tolist() == [9] * 3


def test_a_spec_refuses_a_tensor_that_it_would_read_under_its_old_value():
    op, x = gemsgen.op("def f(a: Tensor, b: Tensor):\n    a.add_(1)\n    return a * b"), randn(3)
    with pytest.raises(RuntimeError, match="'a' and 'b' are one tensor"):
        op(x, x)
    expected = x * 2
    torch.testing.assert_close(gemsgen.op("def f(a: Tensor, b: Tensor):\n    a.add_(b)")(x, x), expected)


def row_and_double(x, p):
    return x[0], x * 2


def unchanged_unless(x, p):
    if p == 0:
        return x
    return x * p


def reshaped(x, p):
    rows, width = x.shape
    x = x.view(rows, 2, width // 2)
    first, second = x.unbind(1)
    return [first.t(), second + 1], second.detach()


def casts(x, p):
    return x.float(), x.double(), x.contiguous(), x.t().contiguous(), F.dropout(x, p, training=False)


def casts_of_views(x, p):
    return x[1].contiguous(), x.t().float(), x[:, 1].contiguous(), x * 2


def of_a_rebound_local(x, p):
    h = x * 2
    h = h.t()
    return h[0], h[:, 0]


def of_a_cast(x, p):
    h = x.double()
    return h[0], h[:, 0]


def of_a_local_that_is_gone(x, p):
    h = x * 2
    row, column = h[0], h[:, 0]
    h = x + 1
    return row, column, h * 2


def of_a_local_that_an_arm_rebinds(x, p):
    h = x * 2
    row = h[0]
    if p > 0:
        h = x * 3
    column, corner = h[:, 0], h[0, :2]
    h = h + 1
    return row, column, corner, h


def of_a_split_or_its_source(x, p):
    h = x * 2
    top, bottom = h.chunk(2)
    if p > 0:
        top = h[:, 0]
    return top, bottom


def of_a_split_and_its_source(x, p):
    h = x * 2
    top, bottom = h.chunk(2)
    return top, h[0], bottom


def of_parts_that_overlap(x, p):
    h = x * 2
    first, _, last = h.tensor_split([3, 1], 1)
    return first, last


def of_parts_of_an_expanded_local(x, p):
    h = x * 2
    one, other = h.expand(2, 2, 4).unbind()
    return one, other


def of_parts_of_an_expanded_temporary(x, p):
    one, other = (x * 2).expand(2, 2, 4)
    return one, other


def of_parts_that_are_contiguous_already(x, p):
    one, other = (x * 2).expand(2, 2, 4)
    return one.contiguous(), other.contiguous()


def of_a_whole_split_that_overlaps(x, p):
    return (x * 2).tensor_split([3, 1], 1)


def of_rows_of_an_expanded_local(x, p):
    rows = (x * 2).expand(2, 2, 4)
    return rows[0], rows[1]


def ends_of(best):
    return best.values[1:], best.values[:-1]


def of_a_field_that_a_helper_reads(x, p):
    return ends_of(x.max(0))


@gemsgen.op
def double_and_triple(x):
    return x * 2, x * 3


def of_an_item_of_another_op(x, p):
    both = double_and_triple(x)
    return both[0][:, :2], both[0][:, 1:], both[1]


def of_a_local_that_is_no_tensor(x, p):
    best = x.max(-1)
    rows = (x * 2).unbind(0)
    return best[0], best[1], rows[0], rows[1]


def of_a_field(x, p):
    best = x.max(-1)
    return best.values, best.indices, best[0][1:]


def of_an_unpacked_item(x, p):
    values, indices = x.max(-1)
    return values, values[1:], indices[1:]


def of_changed_fields(x, p):
    best = x.topk(2)
    same = best
    best.values[0] = 0
    return best.values.mul_(2) + 1, same.values.float(), best[-1], *best.indices.unbind(-1)


def of_a_changed_cast(x, p):
    h = x * 2
    doubled = h.float().mul_(2)
    return x.float().mul_(2), h + doubled


def after_changes_within_a_line(x, p):
    h, d = x * 2, x - p
    best = x.topk(2)
    x.copy_(x.float().lerp_(h, 0.25))
    loss = d.abs().mean() + d.float().pow_(2).mean()
    return loss, h[:, -1].float().div_(0.7).softmax(-1), best.indices.flatten().clamp_(max=2), x + x.mul_(2)


def with_a_change_in_an_index(x, p):
    position = x[0].long() * 0
    h = x * 2
    h[position.add_(1)[:1]] = x[0]
    return h, position + 0


def of_a_copy_before_a_change(x, p):
    h = x * 2
    best = h.topk(2)
    return h.double().float(), h.add_(1).sin(), best.values.float().add_(1) + best.indices


def under_a_chained_comparison(x, p):
    return x * 2 + 1 if 0 < p < 2 else x[0]


def updated_and_returned_twice(x, p):
    x.add_(1)
    return x, x * 2, x


def of_a_result(x, p):
    h = x * 2
    h += 1
    return h[1:], h, h, h.float(), h.half()


def after_an_update(x, p):
    x.mul_(2)
    return x[1], x + 1, x.flatten()


def before_an_update(x, p):
    last = x[len(x) - 1, : x.shape[1] // 2].type_as(x)
    x.mul_(2)
    return last, x + 1


def of_a_reshape_that_copies(x, p):
    h = x * 1
    flat = h.t().reshape(-1)
    h.mul_(2)
    return flat, h


def of_listed_rows(x, p):
    old = x[[1, 0]]
    x.zero_()
    return old


def at_an_index_that_moves_on(x, p):
    position = x[:, 0].argmin()
    row = x[position % 2]
    position.add_(1)
    return row, position


def at_an_index_that_old_values_chose(x, p):
    best = x[x[:, 0].argmax()]
    x.neg_()
    return best


def at_an_index_that_is_changed_first(x, p):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    start.add_(1)
    return x[start:], x * 2


def at_an_index_that_is_made_of_a_number(x, p):
    start = torch.as_tensor(0)
    start.add_(1)
    return x[start], x * 2


def sharing(function, p):
    torch.manual_seed(0)
    x = randn(2, 4)
    results = torch.utils._pytree.tree_leaves(function(x, p))
    for step, result in enumerate(results):
        result += 10**step
    return x, results, [each is x for each in results]


VIEWING = [
    row_and_double,
    unchanged_unless,
    reshaped,
    casts,
    casts_of_views,
    of_a_rebound_local,
    of_a_cast,
    of_parts_that_overlap,
    of_parts_of_an_expanded_local,
    of_parts_of_an_expanded_temporary,
    of_parts_that_are_contiguous_already,
    of_a_whole_split_that_overlaps,
    of_rows_of_an_expanded_local,
    of_a_field_that_a_helper_reads,
    of_an_item_of_another_op,
    of_a_local_that_is_no_tensor,
    of_a_local_that_is_gone,
    of_a_local_that_an_arm_rebinds,
    of_a_split_or_its_source,
    of_a_split_and_its_source,
    of_a_field,
    of_an_unpacked_item,
    of_changed_fields,
    of_a_changed_cast,
    after_changes_within_a_line,
    with_a_change_in_an_index,
    of_a_copy_before_a_change,
    under_a_chained_comparison,
    updated_and_returned_twice,
    of_a_result,
    after_an_update,
    before_an_update,
    of_a_reshape_that_copies,
    of_listed_rows,
    at_an_index_that_moves_on,
    at_an_index_that_old_values_chose,
    at_an_index_that_is_changed_first,
    at_an_index_that_is_made_of_a_number,
]


@pytest.mark.parametrize("p", [0.0, 0.5])
@pytest.mark.parametrize("function", VIEWING)
def test_a_write_to_a_result_reaches_what_it_does_in_python(function, p):
    torch.testing.assert_close(sharing(gemsgen.op(function), p), sharing(function, p))


def test_running_statistics_are_updated_once_if_a_view_needs_the_norms_shape():
    def function(x, mean, variance):
        h = F.batch_norm(x, mean, variance, training=True)
        active = h.relu()
        return active.view(h.size(1), -1), active

    ours = [randn(3, 4), randn(4), randn(4).abs()]
    eagers = [each.clone() for each in ours]
    torch.testing.assert_close([gemsgen.op(function)(*ours), ours], [function(*eagers), eagers])


def test_plain_views_leave_the_other_results_to_the_op():
    def function(cache, new, position):
        rows, _ = cache.shape
        seen = cache[: position + 1].type_as(new)
        summed = new.cumsum(0)
        cache[position] = summed
        total = cache.cumsum(0)
        return seen, cache.view(rows * len(summed)), total, total[-1].to(summed.dtype)

    op, cache, new = gemsgen.op(function), randn(4, 6), randn(6)
    op(cache.clone(), new, 2)
    wanted = function(cache.clone(), new, 2)
    with torch.profiler.profile() as profile:
        results = op(cache, new, 2)
    torch.testing.assert_close(results, wanted)
    assert "aten::cumsum" not in {each.name for each in profile.events()}


def test_parts_that_lie_apart_are_left_to_the_op():
    def function(x):
        return x.cumsum(1).tensor_split([1, 3], 1)

    op, x = gemsgen.op(function), randn(2, 4)
    op(x)
    with torch.profiler.profile() as profile:
        results = op(x)
    torch.testing.assert_close(results, function(x))
    assert "aten::cumsum" not in {each.name for each in profile.events()}


@pytest.mark.parametrize(
    "text",
    [
        "h = (x * 2).expand(3, 2, 4); h[0] = 5; h + 1",
        "g = (x * 2).expand(3, 2, 4); h = g.permute(1, 0, 2); h[:, 0] += 1; h + 1",
        "(x * 2).expand(3, 2, 4).masked_fill_(torch.arange(3).view(3, 1, 1) > 1, 0)",
        "one, other = torch.broadcast_to(x * 2, (2, 2, 4)); one += 1; one + other",
    ],
)
def test_a_write_to_a_part_of_an_expanded_local_is_refused(text):
    with pytest.raises(gemsgen.SpecError, match="expanded tensor|would change other"):
        gemsgen.op(text.replace("; ", "\n"))(randn(2, 4))


@pytest.mark.parametrize("copy", [torch.Tensor.clone, torch.Tensor.contiguous, torch.Tensor.double])
def test_a_copy_of_an_expanded_local_can_be_written_to(copy):
    def function(x):
        rows = copy((x * 2).expand(3, 2, 4))
        rows[0] = 5
        return rows + 1

    x = randn(2, 4)
    torch.testing.assert_close(gemsgen.op(function)(x), function(x))


def test_a_spec_is_refused_only_if_it_reads_the_field_that_it_has_changed():
    x, lines = randn(2, 4), "best = x.max(-1)\nvalues = best.values\nvalues += 1\n"
    got = gemsgen.op(lines + "values * best.values.shape[0], best.indices, best[1] * 2")(x)
    torch.testing.assert_close(got, ((x.amax(-1) + 1) * 2, x.argmax(-1), x.argmax(-1) * 2))
    with pytest.raises(gemsgen.SpecError, match="would change best"):
        gemsgen.op(lines + "best.values * 2")


@pytest.mark.parametrize(
    "text",
    [
        "best = x.max(-1); new = best.values.add_(1); new * best[0]",
        "best = x.max(-1); values = best.values; last = values[1]; values += 1; last * 2",
        "best = x.max(-1); both = best.indices, best.values; values = best.values; values += 1; both[1] * 2",
        "best = x.topk(2); best.values.exp_().div_(best.values.sum())",
        "h = x * 2; h[1] + h[:2].mul_(2)",
        "h = x * 2; g = h.t(); h.t().add_(1) + g.copy_(x)",
        "h = x * 2; first = h.sum() + h.mul_(2); first * h",
    ],
)
def test_a_spec_cannot_read_what_a_change_has_reached(text):
    with pytest.raises(gemsgen.SpecError, match="would change|only as a whole"):
        gemsgen.op(text.replace("; ", "\n"))


def test_a_second_name_cannot_read_what_a_change_to_a_view_has_reached():
    @gemsgen.op
    def twice(x):
        h = x * 2
        same = h.float()
        return same.t().add_(1) + same.mul_(2)

    with pytest.raises(gemsgen.SpecError, match="only as a whole"):
        twice(randn(2, 2))


def test_a_cast_of_a_changed_argument_is_that_argument_in_training():
    def twice(x, w):
        x += w
        h = x.float()
        h *= 2
        return h + x

    def with_gradient(function):
        x = w * 3
        result = function(x, w)
        return x, result, torch.autograd.grad(result.sum(), w)

    w = randn(4).requires_grad_()
    torch.testing.assert_close(with_gradient(gemsgen.op(twice)), with_gradient(twice))


def test_a_question_about_a_new_tensor_runs_no_eager_step_on_later_calls():
    @gemsgen.op
    def counted(x):
        counts = torch.ones(x.shape, device=x.device).cumsum(0)
        return x * counts[-1], x[0]

    counted(x := randn(4, 6))
    with torch.profiler.profile() as profile:
        result, _ = counted(x)
    torch.testing.assert_close(result, x * 4)
    assert "aten::cumsum" not in {each.name for each in profile.events()}


def test_a_view_under_a_condition_on_values_is_refused():
    @gemsgen.op
    def chosen(x):
        h = x * 2
        if x.sum() > 0:
            h = x
        return h

    with pytest.raises(gemsgen.SpecError, match="`if` needs a Python scalar"):
        chosen(randn(4))


@pytest.mark.parametrize("function", [row_and_double, reshaped, casts])
def test_views_under_autograd_and_compiled(function):
    def gradient(function):
        x = torch.ones_like(randn(2, 4)).requires_grad_()
        results = torch.utils._pytree.tree_leaves(function(x, 0.5))
        return torch.autograd.grad(sum(each.square().sum() for each in results), x)

    op = gemsgen.op(function)
    torch.compiler.reset()
    fast = torch.compile(op, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close((gradient(op), gradient(fast)), (gradient(function),) * 2)
    theirs = torch.compile(function, backend="aot_eager")
    torch.testing.assert_close(sharing(fast, 0.5)[0], sharing(theirs, 0.5)[0])


class Ticking:
    ticks = 0

    @property
    def tick(self):
        self.ticks += 1
        return float(self.ticks)

    @property
    def doubled(self):
        return self.total * 2

    @gemsgen.op
    def twice(self, x, p):
        if p > 0:
            x = x * self.tick
        return x * self.tick + self.tick


def test_a_property_is_read_as_often_as_in_python():
    ours, theirs, x = Ticking(), Ticking(), randn(3)
    for p in (1.0, 0.0, 1.0):
        torch.testing.assert_close(ours.twice(x, p), Ticking.twice.__wrapped__(theirs, x, p))
    assert ours.ticks == theirs.ticks


def test_a_property_that_could_see_a_change_is_refused():
    ticking = Ticking()
    ticking.total = randn(3)

    def too_late(self, x):
        self.total.add_(x)
        return self.doubled

    with pytest.raises(gemsgen.SpecError, match="the property self.doubled would be read before"):
        gemsgen.op(too_late)(ticking, randn(3))


def test_a_global_hook_sees_an_inner_layer():
    layer, x = nn.SiLU(), randn(3)
    op = gemsgen.op(lambda x: layer(x) * 2)
    torch.testing.assert_close(op(x), F.silu(x) * 2)
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result + 1):
        torch.testing.assert_close(op(x), (F.silu(x) + 1) * 2)
    assert type(op(x.requires_grad_()).grad_fn).__name__ == "_RecordedBackward"


def test_a_closure_is_freed_with_its_function():
    def use():
        weight = randn(8)
        gemsgen.op(lambda x: x * weight)(randn(8))
        return weakref.ref(weight)

    reference = use()
    gc.collect()
    assert reference() is None


def test_threads_that_decorate_at_once_each_get_their_own_formula():
    def plus(x):
        return x + 1

    def times(x):
        return x * 100

    def decorate(function, barrier):
        barrier.wait(30)
        made.append((function, gemsgen.op(function)))

    made, usual, x = [], sys.getswitchinterval(), randn(2)
    sys.setswitchinterval(1e-5)
    try:
        for barrier in (threading.Barrier(2) for _ in range(20)):
            threads = [threading.Thread(target=decorate, args=(each, barrier)) for each in (plus, times)]
            [each.start() for each in threads], [each.join(60) for each in threads]
    finally:
        sys.setswitchinterval(usual)
    assert len(made) == 40
    for function, op in made:
        torch.testing.assert_close(op(x), function(x))


HELPER = """import torch

def act(x, k=2, flip=False):
    if not flip:
        x = -x
    return torch.sin(x) * k + 1.5
"""
EDITS = [
    ("1.5", "2.5"),
    ("* k", "/ k"),
    ("sin", "cos"),
    ("-x", "+x"),
    ("not flip", "    flip"),
    (" + 1.5", ""),
]
EDITS += [("    return", "        return"), ("k=2", "k=3"), ("1.5", "1.5  # a remark")]


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_a_helper_whose_file_was_edited_is_never_compiled_from_the_new_text(old, new, tmp_path, monkeypatch):
    (file := tmp_path / "edited_helper.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited_helper", raising=False)
    helper, x = importlib.import_module("edited_helper"), randn(4)
    file.write_text(HELPER.replace(old, new))
    if "k=" in new or "remark" in new:
        torch.testing.assert_close(gemsgen.op(lambda x: helper.act(x))(x), helper.act(x))
    else:
        with pytest.raises(gemsgen.SpecError, match="act is not what .* has at line 3; load it again"):
            gemsgen.op(lambda x: helper.act(x))(x)


IDLE = torch.nn.Dropout(0.1).eval()


def cast_of_a_changed_argument(x):
    old = x.float()
    x.sub_(1)
    return x.float() - old


def changed_cast(x):
    h = x.float()
    h *= 2
    return h.to(x.dtype)


def two_hops(x):
    h = x + 1
    k = h
    g = h.float()
    g *= 2
    return k + 1


def idle_dropout(x):
    h = x * 2
    residual = h
    h = IDLE(h)
    h += x
    return h + residual


def second_name_outlives_the_first(x):
    h = x.float()
    x = x * 3
    h += 1
    return h + x


def late_binding(x):
    steps = [lambda t: t * i for i in range(3)]  # noqa: B023
    return steps[0](x) + steps[1](x)


def views_of_one_local(x):
    h = x + 1
    return h[:, :2], h[:, 1:]


@pytest.mark.parametrize(
    "function",
    [
        cast_of_a_changed_argument,
        changed_cast,
        two_hops,
        idle_dropout,
        second_name_outlives_the_first,
        late_binding,
        views_of_one_local,
    ],
)
def test_two_names_hold_one_tensor_just_where_they_do_in_python(function):
    def observed(call, dtype):
        x = torch.arange(8, device=DEVICE).view(2, 4).to(dtype)
        results = call(x)
        results = results if isinstance(results, tuple) else (results,)
        results[0].add_(5)
        return x, results

    op = gemsgen.op(function)
    for dtype in (torch.bfloat16, torch.float32, torch.bfloat16):
        torch.testing.assert_close(observed(op, dtype), observed(function, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cast_under_no_grad_keeps_the_gradient_if_it_returns_its_input(dtype):
    def function(x):
        with torch.no_grad():
            h = x.float()
        return h * 2

    x = randn(4).to(dtype).requires_grad_()
    assert gemsgen.op(function)(x).requires_grad == function(x).requires_grad


def copied_over_a_changed_cast(x):
    h = x * 1
    changed = h.float().mul_(3)
    with torch.no_grad():
        h.copy_(changed.round())
    return h


def summed_after_two_writes(x):
    h = x.clone()
    with torch.no_grad():
        h[:, 0] = 0
        h[:, -1] = 1
    return h.sum(-1)


def summed_after_a_write_to_a_cat(x):
    h = torch.cat([x[:, :2], x[:, 2:].sin()], -1)
    with torch.no_grad():
        h[:, 1:4] = 0
    return h.mean(0)


def summed_after_a_write_to_zeros(x):
    h = torch.zeros_like(x)
    with torch.no_grad():
        h[:, -1] = x[:, 0]
    return h.mean() * x


@pytest.mark.parametrize("backend", ["auto", "interpreter"] if DEVICE.type == "cpu" else ["auto"])
@pytest.mark.parametrize(
    "function",
    [
        copied_over_a_changed_cast,
        summed_after_two_writes,
        summed_after_a_write_to_a_cat,
        summed_after_a_write_to_zeros,
    ],
)
def test_a_write_under_no_grad_gives_new_values_and_keeps_the_old_gradient(function, backend, monkeypatch):
    monkeypatch.setenv("GEMSGEN_BACKEND", backend)
    x = [randn(2, 6)]
    torch.testing.assert_close(with_gradients(gemsgen.op(function), x), with_gradients(function, x))


def doubled(t):
    t.mul_(2)
    return t


def read_before_a_helpers_change(x):
    h = x + 1
    return h * 1 + doubled(h)


def picked_before_a_change(x):
    index = x.argmax()[None]
    return x[index] - x.add_(1)[index]


def reshaped_before_a_change(x):
    h = x.view(2, 2) * 1
    return h.t().reshape(4) + h.add_(1).flatten()


def detaches_its_argument(x):
    x.detach_()
    return x * 2


def held_generator(x):
    terms = (x * i for i in range(3))
    return sum(terms) + sum(terms)


def growing_list(x):
    factors = [1]
    for factor in factors:
        x = x * factor
        if len(factors) < 2:
            factors.append(5)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (read_before_a_helpers_change, "split it in two"),
        (picked_before_a_change, "before the line reads it"),
        (reshaped_before_a_change, "before the line reads it"),
        (detaches_its_argument, "cannot detach its argument"),
        (held_generator, "only once"),
        (growing_list, "later items"),
    ],
)
def test_what_python_would_do_in_another_order_is_refused(function, reason):
    with pytest.raises(gemsgen.SpecError, match=reason):
        gemsgen.op(function)(randn(4))


@pytest.mark.parametrize("given", [lambda x: x * 2, "x * 2"], ids=["function", "formula"])
def test_a_function_that_calls_another_op_is_one_node_of_a_graph(given):
    inner = gemsgen.op(given)

    @gemsgen.op
    def outer(x):
        return inner(x) + 1

    torch.compiler.reset()
    x = randn(4)
    torch.testing.assert_close(torch.compile(outer, backend="aot_eager", fullgraph=True)(x), x * 2 + 1)
