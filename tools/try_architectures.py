"""Runs tiny models of many architectures through `gemsgen.fuse`, and compares them with eager.

    python tools/try_architectures.py [MODEL_TYPE...] [--batch B] [--checkpointing] [--autocast] [-j N] [-v]

Each is from transformers, has random weights and no dropout, and is trained in float32. The kernels run on a
GPU if there is one, and otherwise in the interpreter. The exit status is 1 if a loss or a gradient differs
from eager's, if a region falls back to eager, or if a model fails only with this backend. A batch of
another kind than "full" is padded on one side or packed, and is for the models that take tokens.

Under bfloat16 autocast the reference is still eager in float32, and each gradient may be a few times as far
from that as it is in eager under autocast.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import re
import sys
import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

import gemsgen
from gemsgen.package.importing import kernels_only

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The model types of each family, with the class that puts a head and a loss on them.
FAMILIES = {
    (
        "language",
        "CausalLM",
    ): """bloom codegen cohere falcon gemma gemma2 gemma3_text glm gpt2 gpt_neox gptj granite
        llama mistral nemotron olmo olmo2 opt phi phi3 qwen2 qwen3 stablelm starcoder2""",
    ("language", "MaskedLM"): "albert bert deberta-v2 distilbert electra modernbert roberta",
    ("language", "Seq2SeqLM"): "bart t5",
    ("mixture of experts", "CausalLM"): "granitemoe mixtral olmoe qwen2_moe qwen3_moe",
    ("state space", "CausalLM"): "falcon_mamba mamba mamba2",
    ("vision", "ImageClassification"): "beit convnext convnextv2 dinov2 poolformer resnet swin vit",
    ("audio", "AudioClassification"): "audio-spectrogram-transformer hubert wav2vec2 whisper",
}
# The value for each setting whose name matches. The first match counts.
SMALL: dict[str, Any] = {
    "drop|layerdrop|mask_\\w+_prob": 0.0,
    "vocab_size": 64,
    "(pad|bos|eos|cls|sep|decoder_start)_token_id": 1,
    "key_value_heads|kv_heads": 2,
    "^(num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads)$": 2,
    "^(num_hidden_layers|n_layers?|num_layers|num_decoder_layers|(en|de)coder_layers)$": 2,
    "^(head_dim|d_kv)$": 8,
    "rotary_dim|state_size|^chunk_size$|time_step_rank|num_conv_pos_embeddings": 4,
    "^(hidden_size|n_embd|d_model|dim|embedding_size|embed_dim)$": 16,
    "word_embed_proj_dim|classifier_proj_size": 16,
    "intermediate_size|ffn_dim|ffn_hidden_size|^d_ff$|hidden_dim": 32,
    "^num_(local_)?experts$": 4,
    "num_experts_per_tok|num_conv_pos_embedding_groups": 2,
    "image_size": 32,
    "n_groups": 1,
    "num_mel_bins|^max_length$": 32,
    "max_source_positions": 16,
}
EXTRA: dict[str, dict[str, Any]] = {
    "codegen": {"n_head": 4},
    "nemotron": {"num_key_value_heads": 2, "head_dim": 8},
    "t5": {"decoder_start_token_id": 1},
    "mamba2": {"num_heads": 4},
    "resnet": {"depths": [2, 1], "hidden_sizes": [8, 16]},  # more stages would leave a batch norm two values
    "swin": {"num_heads": [2, 2], "window_size": 4},
}


class Outcome(NamedTuple):
    model_type: str
    family: str
    verdict: str  # "same", "WRONG", "not traced" by torch's own tracers, or "not taken" by eager
    fused: int = 0
    total: int = 0
    detail: str = ""
    is_flat: bool = False  # it has skipped its padding, or its mask


def tiny(model_type: str, head: str) -> torch.nn.Module:
    settings = {}
    for name, value in transformers.AutoConfig.for_model(model_type).to_dict().items():
        small = next((each for pattern, each in SMALL.items() if re.search(pattern, name)), None)
        if isinstance(value, int | float) and not isinstance(value, bool) and small is not None:
            settings[name] = small
        elif name in ("hidden_sizes", "conv_dim"):
            settings[name] = [8] * len(value)
        elif name == "depths":
            settings[name] = [2, 2] if model_type == "swin" else [1] * len(value)
    config = transformers.AutoConfig.for_model(model_type, **settings | EXTRA.get(model_type, {}))
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).float().to(DEVICE).train()


def text(kind: str) -> dict[str, Any]:
    """The first token of each example has no label, as in a prompt."""
    tokens, places = torch.randint(2, 64, (2, 6), device=DEVICE), torch.arange(6, device=DEVICE)
    if kind == "full":
        return {"input_ids": tokens, "labels": tokens}
    positions = torch.stack(
        [places, {"right": places.where(places < 4, -1), "left": places - 2, "packed": places % 3}[kind]]
    )
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(positions <= 0, -100)}
    if kind == "packed":
        return batch | {"position_ids": positions, "use_cache": False}
    return batch | {"attention_mask": (positions >= 0).long()}


def inputs(model: Any, kind: str) -> dict[str, Any]:
    name = model.main_input_name
    if name == "input_ids":
        return text(kind)
    is_waveform = hasattr(model.config, "conv_dim")
    shape = (2, 3, 32, 32) if name == "pixel_values" else (2, 1200) if is_waveform else (2, 32, 32)
    return {name: torch.randn(shape, device=DEVICE), "labels": torch.tensor([0, 1], device=DEVICE)}


def step(
    model: torch.nn.Module, run: Any, given: dict[str, Any], autocast: bool = False
) -> list[torch.Tensor]:
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        loss = run(**given).loss
    trained = [each for each in model.parameters() if each.requires_grad]
    return [loss, *torch.autograd.grad(loss, trained, materialize_grads=True)]


def errors(got: list[torch.Tensor], expected: list[torch.Tensor]) -> torch.Tensor:
    """A gradient that is zero but for rounding is measured against the others."""
    floor = 1e-3 * max(each.norm().item() for each in expected[1:])
    return torch.stack([(a - b).norm() / (b.norm() + floor) for a, b in zip(got, expected, strict=True)])


def check(
    case: tuple[str, str, str],
    batch: str = "full",
    checkpointing: bool = False,
    autocast: bool = False,
    verbose: bool = False,
) -> Outcome:
    model_type, family, head = case
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    transformers.logging.set_verbosity_error()
    torch.compiler.reset()
    model, before = tiny(model_type, head), gemsgen.report()
    if checkpointing and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    try:
        expected = step(model, model, given := inputs(model, batch))
    except TypeError as error:
        return Outcome(model_type, family, "not taken", detail=repr(error))
    allowed = 1e-3 + (4 * errors(step(model, model, given, True), expected) + 2e-2 if autocast else 0)
    try:
        with kernels_only(DEVICE), warnings.catch_warnings(action="error", category=gemsgen.SpecWarning):
            fused = gemsgen.fuse(copy.deepcopy(model))
            got = step(fused, fused, given, autocast)
    except Exception as error:
        try:
            step(model, torch.compile(model, backend="aot_eager"), given, autocast)
        except Exception:
            return Outcome(model_type, family, "not traced", detail=repr(error))
        return Outcome(model_type, family, "WRONG", detail=repr(error))
    error, found = errors(got, expected).max().item(), gemsgen.report()
    verdict = "same" if (errors(got, expected) < allowed).all() else "WRONG"
    notes = [note for note in found.notes if note not in before.notes and " because " in note]
    is_flat = any(note.startswith(f"{type(model).__name__} attends within") for note in found.notes)
    in_regions, total = found.fused_bytes - before.fused_bytes, found.total_bytes - before.total_bytes
    regions = gemsgen.scan(model, **given) if verbose else ""
    return Outcome(
        model_type,
        family,
        verdict,
        in_regions,
        total,
        f"error {error:.1e}  {' '.join(notes)}\n{regions}",
        is_flat,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--batch", choices=["full", "right", "left", "packed"], default="full")
    parser.add_argument("--checkpointing", action="store_true", help="in the models that have it")
    parser.add_argument("--autocast", action="store_true")
    parser.add_argument("-j", "--jobs", type=int, default=1)
    parser.add_argument("-v", "--verbose", action="store_true", help="print each model's regions")
    options = parser.parse_args()
    cases = [(name, *key) for key, names in FAMILIES.items() for name in names.split()]
    cases = [case for case in cases if not options.model_types or case[0] in options.model_types]
    cases = [case for case in cases if options.batch == "full" or case[2].endswith("LM")]
    outcomes = []
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for each in pool.imap(
            partial(
                check,
                batch=options.batch,
                checkpointing=options.checkpointing,
                autocast=options.autocast,
                verbose=options.verbose,
            ),
            cases,
        ):
            detail = each.detail if options.verbose else each.detail.partition("\n")[0][:300]
            share = each.fused / max(each.total, 1)
            print(
                f"{each.model_type:<30}{each.family:<20}{each.verdict:<12}{share:>4.0%} fused  {detail}",
                flush=True,
            )
            outcomes.append(each)
    shares = sorted(each.fused / each.total for each in outcomes if each.verdict == "same")
    print(f"{len(shares)} of {len(outcomes)} give eager's loss and gradients on {DEVICE}.")
    if options.batch != "full":
        print(f"{sum(each.is_flat for each in outcomes)} of them run on a flat row.")
    if shares:
        print(
            f"Bytes fused: median {shares[len(shares) // 2]:.0%}, from {shares[0]:.0%} to {shares[-1]:.0%}."
        )
    return int(any(each.verdict == "WRONG" for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
