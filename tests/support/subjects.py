"""Any op of a package as a function of its tensors, for the tests that try every op."""

from dataclasses import replace

import torch
from conftest import DEVICE

from gemsgen.validate.case import tensor_names
from gemsgen.validate.oracle import Oracle, call
from gemsgen.validate.search import working_case


class Subject:
    """An op and its formula in eager PyTorch, as functions of its tensors."""

    def __init__(self, package, name):
        self.op, self.function = package.entries[name], getattr(package.ops, name)
        self.ops, self.oracle = package.ops, Oracle(self.op, package.entries)
        usual = working_case(self.oracle)
        self.names = tensor_names(self.op, usual.arguments)
        shapes = usual.shapes or dict.fromkeys(self.names, (3, 4))
        self.arguments = replace(usual, nonzero=frozenset(self.names), shapes=shapes).build(self.op, DEVICE)
        self.tensors = usual = [self.arguments[key] for key in self.names]
        for low in (0.1, 1.1, 3.1):  # NaN would agree with anything
            if all(each.float().isfinite().all() for each in self.ours(*self.tensors)):
                break
            self.tensors = [low + 0.8 * torch.rand_like(t) if t.is_floating_point() else t for t in usual]

    def ours(self, *tensors):
        copies = [each.clone() for each in tensors]
        results = call(self.function, self.op, self.arguments | dict(zip(self.names, copies, strict=True)))
        return results if isinstance(results, tuple) else (results,)

    def eager(self, *tensors):
        arguments = self.arguments | dict(zip(self.names, tensors, strict=True))
        return self.oracle.widened(arguments, torch.float32)[: self.op.outputs]

    def derivatives(self, function, order):
        """The results, and then the gradients up to that order of a sum that weighs them unevenly."""
        leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in self.tensors]
        torch.manual_seed(0)
        found = [last := function(*leaves)]
        for step in range(order):
            live = [each for each in last if each.requires_grad and each.itemsize > 1]
            total = sum((each.float() * weights(each)).sum() for each in live)
            varied = [leaf for leaf in leaves if leaf.requires_grad]
            last = [torch.zeros_like(leaf) for leaf in varied]
            if live:
                last = torch.autograd.grad(
                    total, varied, create_graph=step + 1 < order, materialize_grads=True
                )
            found.append(last)
        return [[each.detach().float() for each in group] for group in found]


def has_float8(subject):
    return any(each.is_floating_point() and each.itemsize == 1 for each in subject.ours(*subject.tensors))


def weights(like):
    return torch.arange(like.numel(), device=DEVICE).view(like.shape).cos()
