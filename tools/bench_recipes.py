"""Times many training steps in one run, as `gemsgen bench --model` does one. It needs a large GPU.

    python tools/bench_recipes.py [--check] [--unseen] [--deadline SECONDS] [--json FILE] JOB...

A job is FILE.py:FUNCTION=NAME[@MODE][,NAME[@MODE]...], where a name is eager, compile, Liger or gemsgen. Each
name of each job gets a process. Those all warm up side by side, so a
first step is slower than it would be alone, and any that is not ready by the deadline is dropped. Then they
take turns.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from gemsgen.bench.model import Measured, Subject, Worker

TURNS, SECONDS_A_TURN = 2, 120


def started(stack: ExitStack, job: str) -> dict[str, Worker]:
    target, _, names = job.partition("=")
    parts = {each: each.partition("@") for each in names.split(",")}
    return {
        each: Worker(stack, Subject(target, mode=mode or None), name)
        for each, (name, _, mode) in parts.items()
    }


def in_turns(job: str, firsts: dict[str, float], workers: dict[str, Worker]) -> dict[str, Any]:
    def each(method: str) -> dict[str, Any]:
        return {name: workers[name].call(method).result(SECONDS_A_TURN) for name in firsts}

    turns, kernels, found = [each("steps") for _ in range(TURNS)], each("kernel_times"), {}
    for name, first in firsts.items():
        got = Measured.of(first, [turn[name] for turn in turns], kernels[name])
        busy = sum(kernels[name].values())
        found[name] = asdict(got) | {"kernels": kernels[name]}
        print(
            f"{job.rpartition(':')[2].partition('=')[0]:<22}{name:<24}"
            f"{1e3 * got.step:>8.1f}{1e3 * busy:>8.1f}{1e3 * got.outside_matmuls:>9.1f}"
            f"{got.peak / 2**30:>8.2f}{first:>8.1f}",
            flush=True,
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--check", action="store_true", help="compare gemsgen's gradients with eager's")
    parser.add_argument(
        "--unseen", action="store_true", help="also time gemsgen on lengths that it has not had"
    )
    parser.add_argument("--deadline", type=float, default=600, help="seconds for the warm-up")
    parser.add_argument("--json", type=Path, help="write the results here, with the time of each kernel")
    options, results = parser.parse_args(), {}
    end = time.monotonic() + options.deadline
    with ExitStack() as stack:
        jobs = {job: started(stack, job) for job in options.jobs}
        workers = [worker for own in jobs.values() for worker in own.values()]
        stack.callback(lambda: [worker.kill() for worker in workers])
        # Eager's steps take the most memory and need no time to compile, so they come one at a time.
        alone = [own["eager"] for own in jobs.values() if "eager" in own]
        calls = {}
        for worker in sorted(workers, key=alone.__contains__):
            calls[worker] = worker.call("first_step"), worker.call("warm_up")
            wait(calls[worker] if worker in alone else (), end - time.monotonic())
        wait([last for _, last in calls.values()], end - time.monotonic())
        ready = {worker for worker, own in calls.items() if all(c.done() and not c.exception() for c in own)}
        for job, own in jobs.items():
            for name, worker in own.items():
                if worker not in ready:
                    raised = (
                        c.exception() for c in (worker.suits, *calls[worker]) if c.done() and c.exception()
                    )
                    print(f"{job}: {name} is dropped: {next(raised, 'it is not ready')!r}", file=sys.stderr)
                    worker.kill()
        print(f"{torch.cuda.get_device_name():<46} step ms  GPU ms  outside     GiB first s", flush=True)
        for job, own in jobs.items():
            firsts = {name: calls[worker][0].result() for name, worker in own.items() if worker in ready}
            results[job] = in_turns(job, firsts, own)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")
            for name in (name for name in firsts if name.startswith("gemsgen")):
                if options.unseen:
                    ratio = own[name].call("unseen_lengths").result(SECONDS_A_TURN)
                    print(f"    {name} takes {ratio:.2f} times as long on new lengths")
                if options.check:
                    (loss, gradients), is_right = own[name].call("errors").result(SECONDS_A_TURN)
                    verdict = "right" if is_right else "WRONG"
                    print(f"    {name} is {verdict}: loss off by {loss:.1e}, gradients by {gradients:.1e}")
            for worker in own.values():
                worker.kill()


if __name__ == "__main__":
    main()
