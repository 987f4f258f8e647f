"""Times greedy decoding of one sequence through `generate`, with the sizes of Llama 3.2 1B. It needs a GPU.

    python tools/bench_decoding.py [--kernels] [--float32] [NAME...]

A name is eager, compile or gemsgen. Each name warms up in a process of its own, and then they take turns. A
token's time is the difference between a long and a short answer, so the prompt is no part of it.
"""

from __future__ import annotations

import argparse
import multiprocessing
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import transformers

import gemsgen
from gemsgen.bench.timing import copy_speed

PROMPT, SHORT, LONG, TURNS, DEADLINE = 128, 16, 80, 5, 400
BACKENDS = {"eager": None, "compile": "inductor", "gemsgen": gemsgen.backend}
SIZES = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}


def generator(name: str, dtype: torch.dtype) -> tuple[Callable[[int], torch.Tensor], int]:
    """A function that generates a number of tokens, and the bytes of the model's weights."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**SIZES)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        prompt = torch.randint(3, config.vocab_size, (1, PROMPT))
    options: dict[str, Any] = {"do_sample": False, "pad_token_id": 0}
    if backend := BACKENDS[name]:
        settings = transformers.CompileConfig(backend=backend, fullgraph=True)
        options |= {"cache_implementation": "static", "compile_config": settings}
        options["max_cache_len"] = PROMPT + LONG

    def generate(count: int) -> torch.Tensor:
        return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, **options).cpu()

    generate(LONG), generate(SHORT)
    return generate, sum(each.nbytes for each in model.parameters())


def wall_ms(generate: Callable[[int], Any], count: int) -> float:
    start = time.perf_counter()
    generate(count)
    return 1e3 * (time.perf_counter() - start)


def kernel_ms(generate: Callable[[int], Any], count: int) -> Counter[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(count)
    return Counter({each.key: each.self_device_time_total / 1e3 for each in profile.key_averages()})


def report(name: str, options: argparse.Namespace, ready: Any, turn: Any) -> None:
    generate, weights = generator(name, torch.float32 if options.float32 else torch.bfloat16)
    ready.wait(DEADLINE)
    with turn:
        long, short = (min(wall_ms(generate, count) for _ in range(TURNS)) for count in (LONG, SHORT))
        kernels, count = kernel_ms(generate, LONG) - kernel_ms(generate, SHORT), LONG - SHORT
        tokens = generate(LONG)[0, PROMPT:].tolist()
        print(
            f"{name} on {torch.cuda.get_device_name()}: {(long - short) / count:.2f} ms a token,"
            f" {kernels.total() / count:.2f} ms of it in kernels; {weights / copy_speed() / 1e3:.2f} ms"
            f" to read the weights; hash of the tokens {hash(tuple(tokens)):x}",
            flush=True,
        )
        for kernel, total in kernels.most_common(30 if options.kernels else 0):
            print(f"{1e3 * total / count:>10.1f} us  {kernel[:100]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*BACKENDS])
    parser.add_argument("--kernels", action="store_true", help="list the time of each kernel for a token")
    parser.add_argument("--float32", action="store_true", help="in which all names give the same tokens")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    shared = options, context.Barrier(len(options.names)), context.Lock()
    workers = [context.Process(target=report, args=(name, *shared), daemon=False) for name in options.names]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(2 * DEADLINE)


if __name__ == "__main__":
    main()
