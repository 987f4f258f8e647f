"""Random specs from the whole grammar, random calls of them, and how one is judged against eager."""

import importlib
import math
import re
import shutil
from dataclasses import dataclass, replace
from itertools import count
from types import SimpleNamespace

import torch
from conftest import DEVICE, rendered
from hypothesis import strategies as st

from gemsgen.package import build, manifest
from gemsgen.package.importing import import_ops
from gemsgen.resources import RUNTIME
from gemsgen.spec import library
from gemsgen.spec.signature import REQUIRED
from gemsgen.validate import samples, true_values
from gemsgen.validate.gradients import GradientOracle, GradientTrial
from gemsgen.validate.oracle import Oracle
from gemsgen.validate.trial import Trial
from support.layouts import views

SIGNATURE = (
    "x: Tensor, y: Tensor, n: Tensor, v: Tensor | Scalar, o: Tensor | None, s: float, k: int, flag: bool"
)
# Not the functions that eager itself has wrong, which only their true values can judge, nor those that
# draw, reduce or answer. ATen's derivative ops have no function that the validator could call.
_APART = ("_loss", "_backward", "_entropy", "_logits", "dropout", "rrelu", "trace", "equal", "frexp")
_APART += ("kl_div",)
# Torch's float64 gradient of the one has a float32 sixth, and the other is always contiguous on a CPU.
_QUIRKS = ("hardsigmoid", "log_sigmoid")


def _built_in(tensors, family):
    """The ops that need just that many tensors."""
    files = {"bool": ("comparisons.toml", "logic.toml"), "int": ("bitwise.toml",)}
    names = set()
    for op in library.built_in().values():
        needed = [p for p in op.parameters if p.default is REQUIRED]
        own = next((kind for kind in files if op.origin.path.endswith(files[kind])), "float")
        is_norm = op.origin.path.endswith("norms.toml")
        usable = not (is_norm or op.name.endswith(_APART) or true_values.function(op.reference))
        if usable and own == family and len(needed) == tensors and all(p.can_be_tensor for p in needed):
            names.add(op.name)
    return sorted(names - {"gcd", "lcm", "where", "masked_fill", "prelu", "nextafter", "clamp", *_QUIRKS})


def _calls(family, *operands):
    return [f"{name}({', '.join(operands)})" for name in _built_in(len(operands), family)]


# Each capital letter is a hole: F a float tensor, I an integer one, B a bool one, S a scalar, T a test.
_CASTS = ["F.float()", "F.double()", "F.half()", "F.to(torch.bfloat16)", "F.to(y.dtype)", "F.type_as(x)"]
RULES = {
    "F": [
        ["(F + F)", "(F * F)", "(F - F)", "(F / F)", "(-F)", "(F * S)", "(S - F)", "(F / S)", "(F + v)"],
        ["(F + F)", "(F * F)", "(S * F)", "(F * I)", "(F * B)", "(I / I)", "(v * S * F)", "(F + S)"],
        _calls("float", "F"),
        _calls("float", "F", "F") + _calls("float", "F", "F", "F"),
        [
            "(F ** 2)",
            "(F ** k)",
            "(F ** S)",
            "(torch.full_like(F, 2) ** F)",
            "(F ** 7)",
            "(F % S)",
            "(F // S)",
            "F.detach()",
        ],
        [
            "torch.where(B, F, F)",
            "torch.where(B, F, S)",
            "F.clamp(-1, S)",
            "F.clamp(min=F)",
            "I.reciprocal()",
        ],
        ["F.masked_fill(B, S)", "F.lerp(F, S)", "torch.add(F, F, alpha=s)", "torch.zeros_like(F)"],
        ["(F if T else F)", "(F if o is None else F * o)", "(F + (S if T else F))", "leaky_relu(F, s)"],
        [*_CASTS, "I.float()", "B.to(x.dtype)"],
        ["(F + x).flip(-1)", "torch.flipud(F * x)", "(F - x).fliplr()"],
    ],
    "I": [
        ["(I + I)", "(I * I)", "(I - k)", "(I & 12)", "(I | B)", "(I >> 1)", "(I // 3)", "(I % -5)", "(~I)"],
        [
            *_calls("int", "I", "I"),
            "abs(I)",
            "maximum(I, I)",
            "gcd(I, I)",
            "(I ** 2)",
            "torch.where(B, I, k)",
        ],
        ["B.int()", "I.long()", "I.to(torch.uint8)", "F.nan_to_num().clamp(-99, 99).round().to(torch.int16)"],
    ],
    "B": [
        ["(F > F)", "(F <= S)", "(F == F)", "(I < I)", "(I != k)", "(F >= I)", "I.bool()"],
        ["(B & B)", "(B | B)", "(B ^ B)", "(~B)", "(B + B)", *_calls("bool", "F"), *_calls("bool", "F", "F")],
    ],
    "S": [["(S * S)", "(1 - S)", "math.sqrt(abs(S))", "max(S, S)", "(S if T else S)", "(S / 4)"]],
    "T": [["(T and T)", "(T or T)", "(not T)"]],
}
LEAVES = {
    "F": ["x", "y"],
    "I": ["n"],
    "B": ["(x > 0)", "(n > 1)", "(y < x)"],
    "S": ["s", "k", "2", "0.5", "-1.5", "0", "1", "0.1", "3", "1e-3", "True"],
    "T": ["flag", "s > 0", "k == 2", "o is None", "x.ndim > 1", "y.ndim == 0"],
}
# What comes before and after the formula's steps. The last size is even, and the rank is at least 2.
OPENINGS = [
    *[""] * 5,
    "x, y = (x + y + n).chunk(2, dim=-1)\nn = (x > y).int()",
    "h = x * y + n\nx = h[..., ::2]\ny = h[..., 1::2]\nn = (x > 0).long()",
    "h = x - y + n\nx = h[..., 1:]\ny = h[..., :-1]\nn = (y > 0).int()",
    "h = x + y + n\nx = h.transpose(-1, -2)\ny = x.cos()\nn = (x > 1).int()",
    "x = x.unsqueeze(0)",
    "h = x + y + n\nx = h.mT.flatten(-2)\ny = x.cos()\nn = (x > 0).int()",
    "h = x * y + n\nx = h.repeat_interleave(2, -1)\ny = x * 0.5\ny -= 1\nn = (y > 0).int()",
    "h = x + y + n\nx = h.flip(-1)\ny = torch.flip(h, (0, -1))\nn = (y > 0).int()",
    "x = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)",
    "x = (x * y + n).unflatten(-1, (-1, 2)).diagonal(k, -2, 0).mT\ny = x.cos()\nn = (x > 0).int()",
    "y, rest, x = (x - y + n).tensor_split([1, -2], -1)\nn = (x > y).int()",
    "y = x.repeat_interleave(3, -1)[..., :x.shape[-1]] * y",
    "y = x[..., :2, :3].tile(9, 22)[..., -x.shape[-2]:, :x.shape[-1]] + y",
]
_ENDINGS = [
    *["F"] * 6,
    *["F, F", "F, B, I", "I", "B", "F.sum()", "return -F.mean()", "F.sum(-1) * s", "F.mean(0, keepdim=True)"],
    "F.sum(-1).mean()",
    "h = x + y + n\ntorch.cat((F + h, F * h), dim=-1)",
    "h = x + y + n\ntorch.stack((F * h, F - h), dim=-1).flatten(-2)",
    "h = x + y + n\ntorch.cat((F + h, F * h), dim=-1).flip(-1, 0)",
    "a, b = (F + x + y + n).tensor_split(2)\ntorch.cat((b * S, a.sin()))",
    "h = x + y + n\ntorch.stack([F + h, F * h, h]) * S",
]


def filled(draw, template, depth, leaves, rules=RULES):
    def fill(piece):
        if piece not in rules:
            return piece
        if depth == 0 or draw(st.integers(0, 3 if piece in "FIBWR" else 1)) == 0:
            return draw(st.sampled_from(leaves[piece]))
        rule = draw(st.sampled_from(draw(st.sampled_from(rules[piece]))))
        return filled(draw, rule, depth - 1, leaves, rules)

    return "".join(map(fill, re.split(r"\b([A-Z])\b", template)))


@st.composite
def formulas(draw):
    lines, leaves = [draw(st.sampled_from(OPENINGS))], dict(LEAVES)
    for index in range(draw(st.integers(0, 3))):
        kind = draw(st.sampled_from("FFFFIBS"))
        lines.append(f"t{index} = {filled(draw, kind, 2, leaves)}")
        leaves[kind] = [f"t{index}"] * 2 + leaves[kind]
    lines.append(filled(draw, draw(st.sampled_from(_ENDINGS)), 3, leaves))
    return "\n".join(filter(None, lines))


@dataclass(frozen=True)
class Given:
    """A tensor argument, not yet made."""

    dtype: torch.dtype
    view: samples.View
    values: str

    def make(self, position):
        if self.values == "ordinary":
            storage = samples.random_values(self.dtype, None, self.view.extent, position)
        else:
            pool = samples.special_values(self.dtype, None)
            if self.values == "kinks":  # where a step overflows, the order of a gradient's factors shows
                pool = samples.kinks(self.dtype, (-21, 21))
            generator = torch.Generator().manual_seed(position)
            storage = pool[torch.randint(len(pool), (self.view.extent,), generator=generator)]
        return samples.laid_out(self.view, storage, DEVICE)


@st.composite
def calls(draw):
    sizes = st.lists(st.sampled_from([1, 2, 3, 5, 8, 17]), min_size=1, max_size=2)
    shape = (*draw(sizes), draw(st.sampled_from([2, 6, 16, 34, 64])))
    shape = shape[1:] if math.prod(shape) > 3000 else shape
    usual, values = (
        draw(st.sampled_from(samples.FLOATS)),
        draw(st.sampled_from(["ordinary", "kinks", "special"])),
    )
    floats = st.sampled_from([*[usual] * 8, *samples.FLOATS, torch.int32])

    def given(dtypes, whole=False):
        return Given(draw(dtypes), draw(views(shape, writable=whole)), values)

    return {
        "x": given(floats, whole=True),
        "y": given(floats),
        "n": given(st.sampled_from(samples.DTYPES[4:-1])),
        "v": draw(st.sampled_from([1.25, 2, None])) or given(floats),
        "o": given(floats) if draw(st.booleans()) else None,
        "s": draw(st.sampled_from([0.75, -2.0, 0.0, 1.0, 0.3, 6.0])),
        "k": draw(st.sampled_from([2, 1, 0, 3, -1])),
        "flag": draw(st.booleans()),
    }


class Bench:
    """One package, to which each formula adds a module. A whole one for each would take far longer."""

    def __init__(self, folder):
        self.folder, self.numbers = folder, count()
        build.write(rendered('[first]\nformula = "x"'), folder)
        shutil.copytree(RUNTIME, folder / "_runtime", dirs_exist_ok=True)  # all of it, for the later modules
        self.package = import_ops(folder).__package__

    def add(self, formula):
        name = f"f{next(self.numbers)}"
        files = rendered(f'[{name}]\nsignature = "{SIGNATURE}"\nformula = """\n{formula}\n"""')
        for path in (f"_kernels/{name}.py", manifest.FILE):
            (self.folder / path).write_text(files[path], encoding="utf-8")
        importlib.invalidate_caches()
        module = importlib.import_module(f"{self.package}._kernels.{name}")
        entries = manifest.read(self.folder).ops
        return SimpleNamespace(**{name: module.call}), Oracle(entries[name], entries)


class _FiniteTrial(GradientTrial):
    """What an infinite part makes of a gradient depends on order, and on which zeros are multiplied out."""

    def wrong_elements(self, arguments, index, got, eager):
        # Such a float64 gradient has come through steps in float32.
        if got.dtype is torch.float64 and (got.ndim == 0 or ".float()" in self._op.formula):
            got, eager = got.float(), eager.float()
        return super().wrong_elements(arguments, index, got, eager) & eager.isfinite()


def faults(ops, oracle, call):
    """What is wrong, forward and then backward, for each of the two that eager can do. None if nothing is."""
    if oracle.has_sums:  # whether a sum overflows depends on its order
        call = {
            k: replace(v, values="kinks") if getattr(v, "values", "") == "special" else v
            for k, v in call.items()
        }
    arguments = {k: v.make(i) if isinstance(v, Given) else v for i, (k, v) in enumerate(call.items())}
    try:
        results = oracle.expected(arguments)
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        return
    if oracle.is_indexing and oracle.writes_twice(arguments):
        return
    fault = Trial(ops, oracle, DEVICE).check(arguments)
    # The blocks of a ragged view and of its flip do not line up.
    is_shifted = "flip" in oracle.op.formula and ":x.shape[-1]]" in oracle.op.formula
    if fault and (oracle.op.summed or is_shifted) and "would need a copy" in fault:  # see docs/limits.md
        return
    # With mixed dtypes a CPU makes copies first, which gives an expanded input an order. CUDA does not.
    expanded = any(0 in each.view.strides for each in call.values() if isinstance(each, Given))
    yield None if fault and "the result's strides" in fault and expanded and DEVICE.type == "cpu" else fault
    names = [
        name for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()
    ]
    if call["x"].values == "special" or not names:
        return
    for index, result in enumerate(results):
        values = samples.random_values(result.dtype, (-2, 2), result.numel(), 50 + index)
        arguments[f"grad {index}"] = values.view(result.shape).to(result.device)
    backward = GradientOracle(oracle, names)
    try:
        backward.expected(arguments)
    except RuntimeError:
        return
    yield _FiniteTrial(ops, backward, DEVICE).check(arguments)
