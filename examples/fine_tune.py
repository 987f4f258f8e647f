"""Fine-tunes SmolLM2-135M for a few steps with transformers' Trainer, in eager and with gemsgen's backend.

pip install transformers accelerate
python examples/fine_tune.py [STEPS]

Without a GPU, set GEMSGEN_BACKEND=interpreter to run the kernels, and not their formulas in eager PyTorch.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M", 32


def losses(backend: str | None, steps: int) -> list[float]:
    text = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids[: steps * LENGTH])
    examples = [{"input_ids": each, "labels": each} for each in tokens.split(LENGTH)]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    if backend:
        model.compile(backend=backend)  # the only line that differs
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, per_device_train_batch_size=1, max_steps=steps, logging_steps=1, save_strategy="no"
        )
        trainer = Trainer(model, arguments, train_dataset=examples)
        trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 20
    eager, ours = losses(None, count), losses("gemsgen", count)
    for step, pair in enumerate(zip(eager, ours, strict=True), 1):
        print("step {}: eager {:.5f}, gemsgen {:.5f}".format(step, *pair))
    print(f"The losses differ by at most {max(abs(a - b) for a, b in zip(eager, ours, strict=True)):.1e}.")
