"""Four models from transformers with random weights in bfloat16, each with a batch to train on.

gemsgen scan examples/models.py:llama             # needs no GPU, but is slow without one at this size
gemsgen bench --model examples/models.py:llama
"""

from typing import Any

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DECODER = {
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "use_cache": False,
}
Example = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def language_model(config: Any, batch: int, length: int) -> Example:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (batch, length))
    return model.train(), {"input_ids": tokens, "labels": tokens.clone()}


def llama() -> Example:
    return language_model(
        transformers.LlamaConfig(intermediate_size=8192, vocab_size=128256, **DECODER), 4, 2048
    )


def qwen3() -> Example:
    return language_model(
        transformers.Qwen3Config(intermediate_size=6144, vocab_size=151936, **DECODER), 4, 2048
    )


def gpt2() -> Example:
    return language_model(transformers.GPT2Config(use_cache=False), 8, 1024)


def convnext() -> Example:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = transformers.ConvNextConfig(num_labels=1000)
        model = transformers.ConvNextForImageClassification(config).bfloat16()
        batch = {
            "pixel_values": torch.randn(128, 3, 224, 224).bfloat16(),
            "labels": torch.randint(1000, (128,)),
        }
    return model.train(), batch
