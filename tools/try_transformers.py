"""Decorates the activations, norms, losses and embeddings of some libraries of models, and checks each.

    pip install timm diffusers
    USE_HUB_KERNELS=NO python tools/try_transformers.py [NAME...] [--library NAME] [-j PROCESSES] [-v]

Each is decorated as it stands, and compared with the original in float32, forward and backward. The kernels
run on a GPU if there is one, and otherwise in the interpreter. The exit status is 1 if any result is wrong,
if a refusal is no `SpecError`, if an original cannot be called, or if under 85% are accepted.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import copy
import importlib
import importlib.util
import inspect
import itertools
import multiprocessing
import re
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import gemsgen
from gemsgen.package.importing import kernels_only

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, HEADS, LENGTH = 8, 2, 6
_SIZES = ("dim", "groups", "hidden_size", "num_groups")  # these replace their defaults
FILES = {
    "transformers": "activations.py models/*/modeling_*.py",
    "timm": "layers/activations.py layers/*norm*.py layers/grn.py layers/pos_embed_sincos.py loss/*.py",
    "diffusers": "models/activations.py models/embeddings.py models/normalization.py",
}
# Of transformers, the classes and functions with such names are taken.
CLASSES = re.compile(r"Norm(Gated|Zero|1P|\dd)?$|Activation(\dd)?$|GRN$|Snake")
FUNCTIONS = re.compile(r"rotary|rotate|rope", re.IGNORECASE)
# Whole layers that only have such a word in their names: they hold attention, convolutions or projections.
LAYERS = re.compile(r"Encoder|Attention|^Conv(Dropout|Activation)")
# Of the others, all are taken that hold no layer with a matrix, and whose first parameter is a tensor.
WEIGHTED = re.compile(r"Linear|Conv\dd|Embedding$|Attention|Projection|FeedForward|Embeddings$|Block$")
TENSORS = {"x", "input", "inputs", "timesteps", "hidden_states", "pos", "box"}


class Subject(NamedTuple):
    module: str
    name: str


class Outcome(NamedTuple):
    subject: Subject
    verdict: str  # "accepted", "refused", "wrong" or "not run"
    reason: str = ""


def subjects(library: str) -> Iterator[Subject]:
    found = importlib.util.find_spec(library)
    assert found and found.origin, f"install {library} first"
    root = Path(found.origin).parent
    for file in sorted({file for pattern in FILES[library].split() for file in root.glob(pattern)}):
        module = ".".join(file.relative_to(root.parent).with_suffix("").parts)
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and is_subject(library, file, node):
                yield Subject(module, node.name)


def is_subject(library: str, file: Path, node: ast.FunctionDef | ast.ClassDef) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = [each.arg for each in node.args.args][:1]
        takes_tensor = bool({*first} & TENSORS) and not node.name.startswith("_")
        return bool(FUNCTIONS.search(node.name)) if library == "transformers" else takes_tensor
    if not any(getattr(each, "name", "") in ("forward", "__call__") for each in node.body):
        return False
    if library == "transformers":
        return not LAYERS.search(node.name) and bool(CLASSES.search(node.name) or file.stem == "activations")
    called = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
    return (
        not any(map(WEIGHTED.search, [*called, *map(ast.unparse, node.bases)]))
        and "ImageProjection" not in node.name
    )


# Inputs. Nothing here knows a model: arguments are guessed from their names, until the original takes them.


class Config:
    """A config whose every size is `WIDTH`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return guess(name)


def guess(name: str) -> Any:
    by_word = {
        "config": Config(),
        "eps|epsilon": 1e-5,
        "^min$": -1.0,
        "^max$": 1.0,
        "groups|heads|group_size|chunks": 2,
        "hidden_act": "silu",
        "^activation$": nn.SiLU(),
        "out_channels": 32,
        "feature_dims": (LENGTH,),
        "bias|elementwise_affine|flip_sin_to_cos": True,
        "downscale_freq_shift": 1.0,
        "class_counts": [3.0] * WIDTH,
        "axes_dim": [4, 4],
    }
    return next((value for words, value in by_word.items() if re.search(words, name)), WIDTH)


def instances(kind: type[nn.Module]) -> Iterator[nn.Module]:
    """The class made with its required arguments, and with each of its options changed in turn."""
    own, base = (dict(inspect.signature(each.__init__).parameters) for each in kind.__mro__[:2])  # type: ignore[misc]
    passes_on = len(own) > 1 and list(own.values())[1].kind is inspect.Parameter.VAR_POSITIONAL
    passes_on |= list(own) == ["self", "kwargs"]
    declared = (base | own if passes_on else own).items()
    parameters = {
        n: p for n, p in declared if n != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    required = {n: guess(n) for n, p in parameters.items() if p.default is p.empty or n in _SIZES}
    required |= {"dim": -1} if kind.__name__ == "LpNorm" else {}  # there it is no size
    changes = [{n: not p.default} for n, p in parameters.items() if isinstance(p.default, bool)]
    changes += [{"data_format": "channels_first"}] * ("data_format" in parameters)
    for change in [{}, *changes]:
        try:
            layer = kind(**required | change)
        except TypeError:  # it wants a shape, and not a size
            layer = kind(**{name: (LENGTH, WIDTH) for name in required} | change)
        layer.float().to(DEVICE)
        with torch.no_grad():
            for tensor in (*layer.parameters(), *layer.buffers()):
                tensor.copy_(torch.rand(tensor.shape) + 0.5) if tensor.is_floating_point() else None
        yield layer


def calls(function: Callable[..., Any]) -> Iterator[dict[str, Any]]:
    """Calls to try, of which the original has to take one. Those with the optional tensors come first."""
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    required += [p.name for p in parameters if p.name == "groups" and p.name not in required]
    names = required + [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is None]
    data = [(3, HEADS, LENGTH, WIDTH), (3, LENGTH, HEADS, WIDTH), (3, LENGTH, WIDTH), (3, WIDTH, 5, LENGTH)]
    data += [(3, WIDTH, LENGTH), (LENGTH, HEADS, WIDTH), (3, WIDTH), (LENGTH,)]
    angles = [
        (*front, w) for w in (WIDTH, WIDTH // 2, 2) for front in ((3, LENGTH), (LENGTH,), (1, 1, LENGTH))
    ]
    for given, is_label, shape, angle in itertools.product((names, required), (False, True), data, angles):
        yield {name: argument(name, shape, angle, is_label) for name in given}


def argument(name: str, shape: tuple[int, ...], angle: tuple[int, ...], is_label: bool) -> Any:
    """`is_label` says that a target holds classes, and not probabilities."""
    if name in ("target", "y"):
        return (
            torch.randint(shape[-1], shape[:1], device=DEVICE)
            if is_label
            else torch.rand(shape, device=DEVICE)
        )
    if re.search("dim$|groups$", name):
        return -1 if name == "dim" else guess(name)
    if name == "keep_indices":
        return torch.randint(LENGTH, (3, 4), device=DEVICE)
    if name == "pos_embed":
        shape = (LENGTH, WIDTH)
    if name == "normalized_shape":
        return [WIDTH]
    if name in ("weight", "bias"):
        shape = (WIDTH,)
    if name == "freqs_cis" and is_label:  # as diffusers has them
        return tuple(torch.randn(LENGTH, WIDTH, device=DEVICE) for _ in range(2))
    if name == "emb":
        shape = (LENGTH, 2 * WIDTH)
    if name == "position_ids":
        return torch.randint(0, 2, (3, LENGTH, 2)[: 2 + (len(angle) == 3)], device=DEVICE)
    if "mask" in name:
        return torch.rand(shape, device=DEVICE) > 0.3
    size = (
        angle[:-1]
        if name == "pos"
        else angle
        if re.search("cos|sin|freqs", name) and "single" not in name
        else shape
    )
    dtype = torch.complex64 if name.startswith("freqs_ci") else torch.float32
    return torch.randn(size, dtype=dtype, device=DEVICE, requires_grad=True)


# The comparison


def results(function: Callable[..., Any], arguments: dict[str, Any], layer: nn.Module | None) -> list[Any]:
    """What a call returns, and the gradients of a random weighting of that."""
    torch.manual_seed(0)
    returned = function(**arguments)
    outputs = [each for each in (returned if isinstance(returned, tuple | list) else [returned])]
    leaves = [
        each
        for each in (*arguments.values(), *(layer.parameters() if layer else ()))
        if getattr(each, "requires_grad", False)
    ]
    torch.manual_seed(1)
    loss = sum((each * torch.randn(each.shape, device=DEVICE)).sum() for each in outputs)
    return [returned, torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else None]


def pairs(subject: Subject) -> Iterator[tuple[Callable[..., Any], Callable[..., Any], nn.Module | None]]:
    """The original and the decorated function, with the layer that they belong to."""
    found = getattr(importlib.import_module(subject.module), subject.name)
    if not isinstance(found, type):
        original = found.forward.__func__ if isinstance(found, nn.Module) else found
        yield found, gemsgen.op(original, name="subject"), None
        return
    method = vars(found).get("forward") or found.__call__
    decorated = gemsgen.op(method, name="subject")
    for layer in instances(found):
        yield types.MethodType(method, layer), types.MethodType(decorated, layer), layer


def check(subject: Subject) -> Outcome:
    torch.set_num_threads(1)
    compared, failure = 0, ""
    try:
        for original, decorated, layer in pairs(subject):
            taken = set()
            for arguments in calls(original):
                if tuple(arguments) in taken:
                    continue
                try:
                    expected = results(original, copy.copy(arguments), layer)
                except Exception as error:
                    failure = repr(error)
                    continue
                taken.add(tuple(arguments))
                try:
                    with kernels_only(DEVICE):
                        got = results(decorated, arguments, layer)
                    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
                except gemsgen.SpecError:
                    raise
                except Exception as error:
                    return Outcome(subject, "wrong", repr(error))
                compared += 1
            if not taken:  # a refusal needs no working call
                with contextlib.suppress(RuntimeError, ValueError):
                    decorated(**arguments)
    except gemsgen.SpecError as error:
        return Outcome(subject, "refused", str(error))
    except Exception as error:
        return Outcome(subject, "not run", repr(error))
    return Outcome(subject, "accepted") if compared else Outcome(subject, "not run", failure)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="only the classes and functions whose names or modules hold these"
    )
    parser.add_argument("-j", "--jobs", type=int, default=1)
    parser.add_argument("-v", "--verbose", action="store_true", help="print each refusal in full")
    parser.add_argument("--library", action="append", choices=list(FILES), help="by default, all of them")
    options = parser.parse_args()
    counts = sum((tried(library, options) for library in options.library or FILES), Counter[str]())
    return int(counts["accepted"] < 0.85 * counts.total() or counts["wrong"] + counts["not run"] > 0)


def tried(library: str, options: argparse.Namespace) -> Counter[str]:
    chosen = [
        s for s in subjects(library) if not options.names or any(n in ".".join(s) for n in options.names)
    ]
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        outcomes = pool.map(check, chosen, chunksize=8)
    by_reason = defaultdict(list)
    for subject, verdict, reason in outcomes:
        cause = reason if options.verbose else reason.partition("\n")[0].rpartition("subject: ")[2]
        by_reason[verdict, cause].append(
            f"{subject.module.split('.')[-1].removeprefix('modeling_')}.{subject.name}"
        )
    for (verdict, cause), names in sorted(by_reason.items()):
        if verdict != "accepted":
            print(f"{verdict}: {', '.join(names)}\n    {cause}")
    counts = Counter(outcome.verdict for outcome in outcomes)
    print(
        f"Of {len(outcomes)} in {library} on {DEVICE}: "
        + ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common())
    )
    return counts


if __name__ == "__main__":
    sys.exit(main())
