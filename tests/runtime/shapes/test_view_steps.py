"""Random chains of views on a `Meta`, against the elements that torch's own views of a tensor have."""

import math
import random
from itertools import combinations

import torch

from gemsgen.runtime.planning.core import views as recutting
from gemsgen.runtime.shapes import meta, overlap, subdimensions, view_steps, views


def random_step(generator, shape):
    """The name of a view, and its arguments both for `views` and for a tensor's method."""
    dim = generator.randrange(len(shape))
    size, start = shape[dim], generator.randrange(shape[dim])
    divisor = generator.choice([n for n in range(1, size + 1) if size % n == 0])
    return generator.choice(
        [
            ("flip", dim),
            ("narrow", dim, start, generator.randint(1, size - start)),
            ("narrow", dim, 0, size - start),
            ("indexed", ..., views.Span(start % shape[-1], None, generator.randint(1, 4))),
            ("repeat_interleave", generator.randint(2, 4), dim),
            ("tile", generator.randint(2, 3)),
            ("unflatten", dim, (divisor, -1)),
            ("flatten", dim, -1),
            ("transpose", dim, -1),
            ("diagonal", generator.randint(-1, 1), 0, -1) if len(shape) > 1 else ("unsqueeze", 0),
        ]
    )


def random_views(generator, tensor):
    """Yields each view of a chain, as a `Meta` and as a tensor, until one would need a copy."""
    view = meta.describe(tensor, "x")
    while 0 < tensor.numel() < 300 and len(view.selection.steps) < 12:
        name, *arguments = random_step(generator, view.shape)
        view = views.of(view, getattr(views, name)(view, *arguments))
        if view.selection.source:
            return
        tensor = tensor[..., slice(*arguments[1])] if name == "indexed" else getattr(tensor, name)(*arguments)
        if tensor.numel():
            yield view, tensor


def test_a_view_and_each_of_its_even_slices_have_torchs_elements():
    generator, ragged = random.Random(0), 0
    for _ in range(150):
        for view, expected in random_views(generator, torch.arange(12).view(3, 4)):
            assert torch.equal(subdimensions.offsets(view), expected)
            ragged += subdimensions.is_ragged(view)
            parts = [
                view_steps.replayed(view, slices) for slices in recutting.even_slices(view.shape, [view])
            ]
            assert not any(map(subdimensions.is_ragged, parts))
            assert sum(math.prod(part.shape) for part in parts) == expected.numel()
            for part in parts:
                wanted = view_steps.in_torch(expected, part.selection.steps[len(view.selection.steps) :])
                assert torch.equal(subdimensions.offsets(part), wanted)
    assert ragged > 50


def test_views_are_disjoint_exactly_if_they_share_no_element():
    generator = random.Random(0)
    chains = (random_views(generator, torch.arange(30).view(5, 6)) for _ in range(20))
    found = [
        (view, set(tensor.flatten().tolist()))
        for chain in chains
        for view, tensor in chain
        if not subdimensions.is_ragged(view)
    ]
    answers = [(overlap.are_disjoint(a, b), p.isdisjoint(q)) for (a, p), (b, q) in combinations(found, 2)]
    assert set(answers) == {(True, True), (False, False)}
