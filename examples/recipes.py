"""Models as people train them, with random weights: padded, packed, checkpointed and under autocast.

gemsgen bench --model examples/recipes.py:bert
gemsgen bench --model examples/recipes.py:bert --mode reduce-overhead

Each function returns a model and a list of batches. A model with `under_autocast` runs under bfloat16
autocast. Without a GPU the sizes are tiny, which is enough for `gemsgen scan`. LoRA needs peft, and the UNet
diffusers.
"""

from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

IS_LARGE = torch.cuda.is_available()
DEVICE = "cuda" if IS_LARGE else "cpu"
BATCHES, IGNORED = 8, -100
Recipe = tuple[torch.nn.Module, list[dict[str, torch.Tensor]]]


def sized(large: Any, tiny: Any) -> Any:
    return large if IS_LARGE else tiny


def on_device(**batch: torch.Tensor) -> dict[str, torch.Tensor]:
    return {name: tensor.to(DEVICE) for name, tensor in batch.items()}


def decoder(config: type, dtype: torch.dtype = torch.bfloat16, **settings: Any) -> Any:
    torch.manual_seed(0)
    sizes = {
        "num_hidden_layers": sized(8, 2),
        "hidden_size": sized(2048, 64),
        "num_attention_heads": sized(16, 4),
        "num_key_value_heads": sized(8, 2),
        "head_dim": sized(128, 16),
        "intermediate_size": sized(8192, 128),
        "vocab_size": sized(128256, 500),
    }
    with torch.device(DEVICE):
        own = config(use_cache=False, **sizes | settings)
        return transformers.AutoModelForCausalLM.from_config(own, dtype=dtype).train()


def texts(model: Any, count: int, median: int = 400, longest: int = 1024) -> list[torch.Tensor]:
    """Random tokens, in lengths that are spread as those of instruction data are."""
    lengths = torch.empty(count).log_normal_(0, 0.6).mul(median).clamp(32, longest).long() // sized(1, 16)
    return [torch.randint(3, model.config.vocab_size, (length,)) for length in lengths.tolist()]


def answer(text: torch.Tensor) -> torch.Tensor:
    """The labels of a text whose first third is a prompt."""
    return torch.cat([torch.full((len(text) // 3,), IGNORED), text[len(text) // 3 :]])


def full_rows(model: Any) -> Recipe:
    tokens = torch.randint(model.config.vocab_size, sized((4, 2048), (2, 32)))
    return model, [on_device(input_ids=tokens, labels=tokens)]


def padded_rows(model: Any) -> Recipe:
    batches = []
    for rows in (texts(model, 8) for _ in range(BATCHES)):
        tokens, labels = pad_sequence(rows, True), pad_sequence(list(map(answer, rows)), True, IGNORED)
        batches.append(on_device(input_ids=tokens, attention_mask=tokens.ne(0).long(), labels=labels))
    return model, batches


def llama() -> Recipe:
    return full_rows(decoder(transformers.LlamaConfig))


def llama_padded() -> Recipe:
    """Eight texts a batch, padded to the longest."""
    return padded_rows(decoder(transformers.LlamaConfig))


def llama_packed() -> Recipe:
    """Sixteen texts in one row, whose positions start again with each."""
    model, batches = decoder(transformers.LlamaConfig), []
    for rows in (texts(model, 16) for _ in range(BATCHES)):
        parts = {
            "input_ids": rows,
            "position_ids": [torch.arange(len(row)) for row in rows],
            "labels": list(map(answer, rows)),
        }
        batches.append(on_device(**{name: torch.cat(each)[None] for name, each in parts.items()}))
    return model, batches


def flattened_by_hand(model: Any, batches: list[dict[str, Any]]) -> Recipe:
    """Makes each batch one row for attention over variable lengths, as TRL's padding-free mode does."""

    def attention(
        module: Any, query: Any, key: Any, value: Any, mask: None, scaling: float, **given: Any
    ) -> Any:
        query, key, value = (
            each.squeeze(0).transpose(0, 1).to(torch.bfloat16) for each in (query, key, value)
        )
        bounds, longest = given["cu_seq_lens_q"], given["max_length_q"]
        flash = torch.ops.aten._flash_attention_forward
        return flash(query, key, value, bounds, bounds, longest, longest, 0.0, True, False, scale=scaling)[0][
            None
        ], None

    transformers.AttentionInterface.register("by_hand", attention)
    model.set_attn_implementation("by_hand")
    flat = []
    for batch in batches:
        is_real = batch.pop("attention_mask", torch.ones_like(batch["labels"])).bool()
        batch.setdefault("position_ids", is_real.cumsum(-1) - 1)
        row = {name: each[is_real][None] for name, each in batch.items()}
        starts = (row["position_ids"][0] == 0).nonzero()[:, 0]
        bounds = torch.cat([starts, is_real.sum()[None]]).int()
        flat.append(row | {"cu_seq_lens_q": bounds, "max_length_q": 1024})
    return model, flat


def llama_padded_by_hand() -> Recipe:
    return flattened_by_hand(*llama_padded())


def llama_packed_by_hand() -> Recipe:
    return flattened_by_hand(*llama_packed())


def llama_autocast() -> Recipe:
    """Weights in float32, as with the Trainer's `bf16=True`."""
    model = decoder(transformers.LlamaConfig, torch.float32)
    model.under_autocast = True
    return padded_rows(model)


def llama_lora(dropout: float = 0.0, checkpointing: bool = True) -> Recipe:
    """An adapter on every linear layer, with gradient checkpointing."""
    import peft

    model = decoder(transformers.LlamaConfig)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = peft.LoraConfig(r=16, lora_dropout=dropout, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapters)
    model.under_autocast = True
    return padded_rows(model)


def qwen3_moe() -> Recipe:
    experts = {
        "num_experts": sized(128, 8),
        "num_experts_per_tok": sized(8, 2),
        "moe_intermediate_size": sized(768, 32),
    }
    sizes = {"num_hidden_layers": sized(4, 2), "vocab_size": sized(32000, 500)}
    return full_rows(decoder(transformers.Qwen3MoeConfig, **sizes, **experts))


def resnet50() -> Recipe:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)).train()
    model.to(memory_format=torch.channels_last).under_autocast = True
    images = torch.randn(sized((128, 3, 224, 224), (2, 3, 64, 64))).to(memory_format=torch.channels_last)
    return model, [on_device(pixel_values=images, labels=torch.randint(1000, (len(images),)))]


def bert() -> Recipe:
    """A classifier of short texts. In eager its steps wait for the host, and not for the GPU."""
    torch.manual_seed(0)
    sizes = sized({}, {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 96})
    with torch.device(DEVICE):
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).train()
    model.under_autocast, batches = True, []
    for tokens in (pad_sequence(texts(model, 32, median=64, longest=256), True) for _ in range(BATCHES)):
        labels = torch.randint(2, (len(tokens),))
        batches.append(on_device(input_ids=tokens, attention_mask=tokens.ne(0).long(), labels=labels))
    return model, batches


class Denoising(torch.nn.Module):
    """Gives a UNet its loss."""

    def __init__(self, unet: torch.nn.Module) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, noise: torch.Tensor, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (self.unet(**inputs).sample.float() - noise).square().mean()}


def unet() -> Recipe:
    """The UNet of Stable Diffusion 1.5, in bfloat16."""
    import diffusers

    torch.manual_seed(0)
    sizes = sized({}, {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1})
    with torch.device(DEVICE):
        model = diffusers.UNet2DConditionModel(cross_attention_dim=768, **sizes).bfloat16()
    noise = torch.randn(sized((8, 4, 64, 64), (2, 4, 16, 16)))
    text, times = torch.randn(len(noise), 77, 768).bfloat16(), torch.randint(1000, (len(noise),))
    batch = on_device(noise=noise, sample=noise.bfloat16(), timestep=times, encoder_hidden_states=text)
    return Denoising(model).train(), [batch]
