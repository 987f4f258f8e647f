"""Times every distinct region of many architectures beside torch.compile, and prints the worst first.

    python tools/bench_regions.py [MODEL_TYPE...] [--ready] [--list] [-j N] [--json FILE]

The architectures are those of try_architectures.py. Each has the widths of its default config, but only two
layers, and is trained in bfloat16. `--list` only prints the formulas. `--ready` times the built-in fused ops,
norms and losses instead, each at a small, an odd and a large shape.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import re
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.nn import Parameter
from try_architectures import FAMILIES

from gemsgen.bench import cases, run
from gemsgen.bench.results import Results
from gemsgen.capture import examples, naming
from gemsgen.capture.before_autograd.preparation import prepared
from gemsgen.capture.partition import Fusion, Partition
from gemsgen.package import manifest
from gemsgen.resources import BUILT_IN_SPECS
from gemsgen.validate.samples import View, dense

LAYER_COUNTS = re.compile(r"num_(hidden_|decoder_)?layers|n_layers?|(en|de)coder_layers")
SETTINGS = {"decoder_start_token_id": 1, "mask_time_prob": 0.0}  # T5 and wav2vec2 need these to be traced
BATCH, TOKENS = 8, 512
SHAPES = {"small": (64, 512), "odd": (8191, 1001), "large": (16384, 4096)}  # for `--ready`
FIXED = ("target", "cos", "sin")  # the parameters of those ops that no model trains
SLACK = 1.05, 1.0  # a region should take at most this many times torch.compile's time, plus these µs


class Region(NamedTuple):
    key: str  # equal for equal formulas
    name: str
    spec: dict[str, str]
    parameters: tuple[str, ...]
    arguments: tuple[Any, ...]  # an `Input` for each tensor
    trained: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(math.prod(each.view.shape) for each in self.arguments if isinstance(each, cases.Input))

    def case(self, name: str) -> cases.Case:
        formula = self.spec["formula"].replace("prims.group_norm_by_channel", "F.group_norm")
        source = cases.as_python(name, self.parameters, formula.splitlines())
        return cases.Case(cases.UNTUNED, name, name, self.arguments, trained=self.trained, source=source)


def model_and_batch(model_type: str, head: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    names = transformers.AutoConfig.for_model(model_type).to_dict().items()
    fewer = {name: 2 for name, value in names if LAYER_COUNTS.fullmatch(name) and type(value) is int}
    fewer |= {name: 8 for name, value in names if name == "num_key_value_heads" and value is None}
    config = transformers.AutoConfig.for_model(model_type, **fewer, **SETTINGS)
    with torch.device("meta"):
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config).bfloat16().train()
    if (name := model.main_input_name) == "input_ids":
        tokens = torch.randint(2, config.vocab_size, (BATCH, TOKENS))
        return model, {name: tokens, "labels": tokens}
    side, bins = getattr(config, "image_size", 224), getattr(config, "num_mel_bins", 0)
    spectrogram = (bins, 3000) if name == "input_features" else (getattr(config, "max_length", 0), bins)
    shape = (3, side, side) if name == "pixel_values" else spectrogram if bins else (80_000,)
    return model, {name: torch.randn(BATCH, *shape).bfloat16(), "labels": torch.zeros(BATCH).long()}


def regions_of(architecture: tuple[str, str]) -> list[Region]:
    """The model has fake tensors, so it takes no memory and needs no GPU."""
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.compiler.reset()
    found: list[Region] = []

    def backend(module: GraphModule, _: Any) -> Callable[..., Any]:
        for graph, steps in prepared(module, {}, ("cpu",)):
            found.extend(_region(architecture[0], each) for each in Partition(steps).fusions)
            graph.recompile()
        return module.forward

    try:
        model, batch = model_and_batch(*architecture)
        _make_fake(model)
        torch.compile(model, backend=backend, dynamic=False)(**batch)
    except Exception as error:
        print(f"{architecture[0]} stopped after {len(found)} regions: {error!r:.200}", flush=True)
    return found


def _make_fake(model: torch.nn.Module) -> None:
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, own in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                fake = torch.empty(own.shape, dtype=own.dtype)
                setattr(module, name, Parameter(fake) if isinstance(own, Parameter) else fake)


def traced(architectures: list[tuple[str, str]], jobs: int) -> dict[str, Region]:
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        return distinct([each for own in pool.imap(regions_of, architectures) for each in own])


def _region(model_type: str, fusion: Fusion) -> Region:
    region, spelling, _ = fusion
    pairs = zip(spelling.parameters, spelling.arguments, strict=True)
    is_trained = any(map(examples.needs_gradient, region.outputs))
    return Region(
        spelling.key,
        naming.for_op(f"{model_type}_{naming.of_region(region)}"),
        {"signature": spelling.signature, "formula": spelling.formula},
        tuple(parameter.name for parameter in spelling.parameters),
        tuple(_argument(examples.of(each)) for each in spelling.arguments),
        tuple(parameter.name for parameter, each in pairs if is_trained and examples.needs_gradient(each)),
    )


def _argument(value: Any) -> Any:
    """An integer is 0 or 1, which suits any index."""
    if not torch.is_tensor(value):
        return examples.seen(value)
    shape, strides, offset, dtype, _ = examples.looks(value)
    return cases.Input(View(shape, strides, offset), dtype, (-2, 2) if dtype.is_floating_point else (0, 1))


def distinct(regions: list[Region]) -> dict[str, Region]:
    """Each formula at the largest of its sizes, by a name of its own."""
    largest = {each.key: each for each in sorted(regions, key=lambda each: each.size)}
    named: dict[str, Region] = {}
    for each in largest.values():
        named[naming.unused(each.name, named)] = each
    return named


@contextmanager
def package_of(regions: dict[str, Region]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        specs = Path(folder, "regions.toml")
        specs.write_text(tomlkit.dumps({name: each.spec for name, each in regions.items()}))
        with run.built(specs) as package:
            yield package


def ready_calls(rows: int, width: int) -> dict[str, tuple[Any, ...]]:
    """The leading arguments of each op. Where an op takes pairs or groups, it has `width` of them."""

    def tensor(*shape: int, **facts: Any) -> cases.Input:
        return cases.Input(dense(*shape), **facts)

    x, w, pairs = tensor(rows, width), tensor(width, domain=(0.5, 1.5)), tensor(rows // 2, 2 * width)
    angles, channels = tensor(rows // 2, width, domain=(-1, 1)), tensor(64, domain=(0.5, 1.5))
    labels = tensor(rows, dtype=torch.int64, domain=(0, width - 1))
    return {
        "swiglu": (x, x),
        "swiglu_packed": (pairs,),
        "bias_gelu": (x, w),
        "bias_dropout_add": (x, x, w),
        "rotary": (pairs, angles, angles),
        "adaln": (x, w, w),
        "add_rms_norm": (x, x, w),
        "add_layer_norm": (x, x, w, w),
        "quantize_per_token_fp8": (x,),
        "quantize_per_group_fp8": (tensor(max(rows // 128, 1), 128 * width),),
        "softmax": (x, -1),
        "log_softmax": (x, -1),
        "layer_norm": (x, (width,), w, w),
        "rms_norm": (x, (width,), w),
        "group_norm": (tensor(max(rows // 64, 1), 64, width), 8, channels, channels),
        "normalize": (x,),
        "cosine_similarity": (x, x),
        "mse_loss": (x, x),
        "binary_cross_entropy_with_logits": (x, tensor(rows, width, domain=(0, 1))),
        "cross_entropy": (x, labels),
    }


def ready_cases(package: Path) -> Iterator[cases.Case]:
    ops = manifest.read(package).ops
    for size, shape in SHAPES.items():
        for name, given in ready_calls(*shape).items():
            parameters = ops[name].parameters
            arguments = (*given, *(each.default for each in parameters[len(given) :]))
            trained = () if "quantize" in name else tuple(p.name for p in parameters if p.name not in FIXED)
            yield cases.Case(cases.UNTUNED, f"{name}, {size}", name, arguments, trained=trained)


def show(results: Results) -> None:
    rows = [row for row in results.rows if {"gemsgen", "compile"} <= row.times.keys()]
    ratios = {row.case: row.times["gemsgen"] / row.times["compile"] for row in rows}
    print(f"{'µs':<60}{'floor':>9}{'compile':>9}{'gemsgen':>9}{'ratio':>7}")
    for row in sorted(rows, key=lambda row: -ratios[row.case]):
        times = (row.floor or 0, row.times["compile"], row.times["gemsgen"])
        print(f"{row.case:<60.59}{''.join(f'{each:9.1f}' for each in times)}{ratios[row.case]:7.2f}")
    for row in (each for each in results.rows if each not in rows):
        print(f"{row.case} was not timed: {row.skipped}")
    slow = sum(row.times["gemsgen"] > SLACK[0] * row.times["compile"] + SLACK[1] for row in rows)
    mean = statistics.geometric_mean(ratios.values())
    print(f"On the {results.versions['GPU']}, {len(rows)} cases take {mean:.2f} times torch.compile's time.")
    print(f"{slow} of them take over {SLACK[0]} times that time plus {SLACK[1]} µs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--ready", action="store_true")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("-j", "--jobs", type=int, default=4, help="how many models to trace at once")
    parser.add_argument("--json", type=Path, help="write the times to this file")
    options = parser.parse_args()
    known = [(name, head) for (_, head), names in FAMILIES.items() for name in names.split()]
    chosen = [each for each in known if not options.model_types or each[0] in options.model_types]
    regions, results = {} if options.ready else traced(chosen, options.jobs), Results()
    if options.list:
        return print(tomlkit.dumps({name: each.spec for name, each in regions.items()}))
    with run.built(BUILT_IN_SPECS) if options.ready else package_of(regions) as package:
        todo = ready_cases(package) if options.ready else (each.case(name) for name, each in regions.items())
        with suppress(KeyboardInterrupt):  # what has been timed by then is still shown
            run.timed(results, package, list(todo))
    show(results)
    if options.json:
        options.json.write_text(json.dumps(asdict(results), indent=1))


if __name__ == "__main__":
    main()
