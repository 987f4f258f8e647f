"""Fine-tunes SmolLM2-135M with transformers' Trainer, in eager and after `gemsgen.fuse`.

pip install transformers accelerate
python examples/fine_tune.py [--steps 30] [--mode reduce-overhead] [--random-weights]

The texts are the paragraphs of gemsgen's docs, which differ widely in length. Without a GPU, set
GEMSGEN_BACKEND=interpreter to run the kernels, which is slow at this size.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import gemsgen

MODEL, LONGEST = "HuggingFaceTB/SmolLM2-135M", 1024
SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}


def model_and_texts(has_random_weights: bool) -> tuple[Any, list[list[int]]]:
    """With random weights nothing is downloaded, and each byte is a token."""
    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    paragraphs = [each for page in pages for each in page.read_text("utf-8").split("\n\n") if len(each) > 40]
    torch.manual_seed(0)
    if has_random_weights:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
        return model, [list(each.encode()) for each in paragraphs]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(MODEL)(paragraphs).input_ids


def padded(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    texts = [torch.tensor(each["input_ids"][:LONGEST]) for each in examples]
    labels = pad_sequence(texts, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


class Log(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.losses: list[float] = []
        self.times: list[float] = []

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.losses.append(logs["loss"])
            self.times.append(time.perf_counter())

    def step_time(self) -> float:
        return statistics.median(end - start for start, end in pairwise(self.times))


def trained(options: argparse.Namespace, is_fused: bool) -> Log:
    model, texts = model_and_texts(options.random_weights)
    if is_fused:
        gemsgen.fuse(model, mode=options.mode)  # the only line that differs
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            max_steps=options.steps,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        examples = [{"input_ids": each} for each in texts]
        trainer = transformers.Trainer(model, arguments, padded, examples, callbacks=[log := Log()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return log


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="at least 2")
    parser.add_argument("--batch", type=int, default=16, help="texts in each of a step's two batches")
    parser.add_argument("--mode", help="a mode of torch.compile, such as reduce-overhead")
    parser.add_argument("--random-weights", action="store_true")
    given = parser.parse_args()
    eager, ours = trained(given, is_fused=False), trained(given, is_fused=True)
    pairs = list(zip(eager.losses, ours.losses, strict=True))
    for step, pair in enumerate(pairs, 1):
        print("step {}: eager {:.4f}, gemsgen {:.4f}".format(step, *pair))
    print(f"The losses differ by at most {max(abs(a - b) for a, b in pairs):.1e}.")
    print(f"A step takes {1e3 * eager.step_time():.0f} ms in eager, and {1e3 * ours.step_time():.0f} fused.")
    print(*gemsgen.report().notes, sep="\n")
