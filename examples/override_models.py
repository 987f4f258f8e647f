"""Runs GPT-2 and a Llama from transformers, unchanged, with and without `generated.override()`.

    pip install transformers
    python examples/override_models.py

It needs a GPU. The models are built from small configs with random weights, so nothing is downloaded.
"""

import copy
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parent.parent))

import generated  # noqa: E402

VOCABULARY = 8192
CONFIGS = {
    "GPT-2": transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=768, n_layer=4, n_head=12),
    "Llama": transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=4,
        num_attention_heads=16,
    ),
}


def step(model: nn.Module, tokens: Tensor) -> list[Tensor]:
    """The logits, and then the gradients."""
    output = model(tokens, labels=tokens)
    return [output.logits.detach(), *torch.autograd.grad(output.loss, list(model.parameters()))]


def milliseconds(model: nn.Module, tokens: Tensor) -> float:
    times = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step(model, tokens)
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This example needs a GPU.")
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (16, 1024), device="cuda")
    for name, config in CONFIGS.items():
        model = transformers.AutoModelForCausalLM.from_config(config).cuda().eval()  # no dropout
        expected = step(model, tokens)
        with generated.override() as handle:
            got = step(model, tokens)
        errors = [((a - b).norm() / b.norm()).item() for a, b in zip(got, expected, strict=True)]
        print(
            f"{name}, float32: relative error {errors[0]:.1e} in logits, {max(errors[1:]):.1e} in gradients"
        )
        print(f"  served {dict(handle.served)}\n  passed on {dict(handle.passed_on)}")
        assert max(errors) < 1e-4
        half = copy.deepcopy(model).bfloat16()
        for label, context in (("eager", nullcontext), ("override", generated.override)):
            with context():
                print(f"  bfloat16 step, {label}: {milliseconds(half, tokens):.1f} ms")


if __name__ == "__main__":
    main()
