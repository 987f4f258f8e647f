"""Random functions with all that can change what a graph means, and how one is judged against eager."""

import linecache
import random
import re

import torch
import torch.nn.functional as F
from conftest import DEVICE
from torch.utils.checkpoint import checkpoint

WIDTH = 8
# Every value has the shape (rows, WIDTH). `A`, `B` and `C` are holes for earlier values.
STEPS = [
    "A + B",
    "A * B.tanh()",
    "A * 0.5 - B + C",
    "F.silu(A) * B.sigmoid()",
    "F.gelu(A)",
    "A.sin() / (B.abs() + 1)",
    "A.softmax(-1) * 3",
    "A - A.mean(0)",
    "F.layer_norm(A, (8,), bias.to(A.dtype))",
    "A * torch.rsqrt(A.pow(2).mean(-1, keepdim=True) + 1) * bias",
    "F.linear(A.float(), weight, bias)",
    "F.linear(A.float(), weight, bias).tanh() + F.linear(A.float(), weight.T)",
    "torch.addmm(bias, A.float(), weight).cos()",
    "F.conv2d(A.float().view(-1, 2, 2, 2), weight.view(8, 2, 2, 2), bias, 1, 1).tanh().mean((2, 3))",
    "torch.cat([A[:, 4:], -B[:, :4]], -1) * C",
    "A.cumsum(-1) / 4",
    "A * buffer",
    "(A * 2).add_(B).tanh_()",
    "F.silu(A + B, inplace=True)",
    "Doubling.apply(A)",
    "A.T.contiguous().T",
]
ALIASES = [
    "A",
    "A.contiguous()",
    "A.float()",
    "A[:]",
    "A.view_as(A)",
    "F.dropout(A, 0.3, False)",
    "A.detach()",
]
CHANGES = [
    "A.mul_(0.5)",
    "A += B.detach().tanh()",
    "A[:, :3] = B[:, 5:].sin()",
    "A[0].zero_()",
    "buffer.mul_(0.9).add_(A.detach().float().mean(0) * 0.1)",
    "buffer.data.mul_(0.9)",
    "A.requires_grad and A.register_hook(halved)",
]
BLOCKS = ["with torch.no_grad():", "with torch.autocast(DEVICE.type, torch.bfloat16):", "checkpoint"]


class Doubling(torch.autograd.Function):
    """Its backward pass is not the derivative of its forward pass."""

    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def halved(grad):
    return None if grad is None else grad / 2


def source_of(seed):
    draw, names, lines = random.Random(seed), ["x", "y"], []

    def filled(text, among):
        chosen = {hole: draw.choice(among[-3:] if draw.random() < 0.7 else among) for hole in "ABC"}
        return re.sub(r"\b[ABC]\b", lambda match: chosen[match[0]], text)

    def assigned(texts, among):
        value = filled(draw.choice(texts), among)
        among.append(f"{among[0]}{len(among)}")
        return f"{among[-1]} = {value}"

    for number in range(draw.randint(4, 9)):
        kind = draw.choices(["step", "alias", "change", "block", "layers"], [6, 1, 2, 2, 1])[0]
        if kind == "change":
            lines.append(filled(draw.choice(CHANGES), names))
        elif kind == "layers":  # the same steps several times, each with two results that the next may read
            own = ["a", "b"]
            lines += [f"a, b = {filled('A, B', names)}", "for _ in range(3):"]
            lines += [f"    {assigned(STEPS + ALIASES, own)}" for _ in range(3)]
            lines.append(f"    a, b = {own[-2]}.tanh(), ({own[-1]}.float() @ weight).tanh()")
            lines.append(assigned(["a", "b", "a + b"], names))
        elif kind != "block":
            lines.append(assigned(STEPS if kind == "step" else ALIASES, names))
        elif (block := draw.choice(BLOCKS)) != "checkpoint":
            lines += [block, *(f"    {assigned(STEPS, names)}" for _ in range(draw.randint(1, 3)))]
        else:
            own, pure = ["a", "b"], [each for each in STEPS if "buffer" not in each]
            lines += [f"def block{number}(a, b):", *(f"    {assigned(pure, own)}" for _ in range(3))]
            lines.append(f"    return {own[-1]}")
            lines.append(assigned([f"checkpoint(block{number}, A, B, use_reentrant=False)"], names))
    results = dict.fromkeys([names[-1], *draw.sample(names, 2)])
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(results)},"])
    return f"def function(x, y, weight, bias, buffer):\n{body}"


def function_of(seed):
    source, name = source_of(seed), f"<graph {seed}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "DEVICE": DEVICE}
    scope |= {"Doubling": Doubling, "halved": halved, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    return scope["function"]


def observed(function, seed, rows, uses_all=False):
    """The results, the arguments afterwards, and the gradients of a loss of some of the results."""
    torch.manual_seed(seed)
    shapes = [(rows, WIDTH), (rows, WIDTH), (WIDTH, WIDTH), (WIDTH,)]
    leaves = [(torch.randn(shape, device=DEVICE) / 2).requires_grad_() for shape in shapes]
    arguments = [leaves[0].clone(), leaves[1].clone(), *leaves[2:], torch.ones(WIDTH, device=DEVICE)]
    results = function(*arguments)
    used = [*results, *arguments[:2]] if uses_all else results[: 1 + seed % 3]
    used = [each for each in used if each.requires_grad]
    if used:
        sum((each.float() * torch.randn(each.shape, device=DEVICE)).sum() for each in used).backward()
    tensors = [*results, *arguments]
    storages = [each.untyped_storage().data_ptr() for each in tensors]
    looks = [
        (each.dtype, each.stride(), storages.index(own)) for each, own in zip(tensors, storages, strict=True)
    ]
    grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in leaves]
    return looks, [each.detach().float() for each in (*tensors, *grads)]


def difference(got, wanted, has_halves):
    """What differs, if anything."""
    if got[0] != wanted[0]:
        return f"the dtypes, strides and aliases are {got[0]}, and not {wanted[0]}"
    for index, (a, b) in enumerate(zip(got[1], wanted[1], strict=True)):
        if not (a - b).norm() <= (0.04 if has_halves else 1e-4) * (b.norm() + 1):
            return f"tensor {index} is off by {(a - b).norm():.3g}, and its norm is {b.norm():.3g}"
    return None
