"""Other processes compile the kernels of a graph, within the cores that this one may use."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support.compiled import (
    compiled,
    example,
    strict,  # noqa: F401
)
from torch import nn

from gemsgen.capture.after_autograd import dry_run, memory


def test_a_dry_run_finds_the_kernels_of_a_step_and_changes_nothing(monkeypatch):
    model, arguments = example()
    model.layers.insert(1, nn.Dropout())
    noted = {}
    monkeypatch.setattr(
        dry_run,
        "compile_kernels",
        lambda graph: noted.update(dry_run.launches_of(filter(memory.is_op, graph.nodes))),
    )
    fast, losses = compiled(model), []
    for _ in range(2):
        torch.manual_seed(0)
        losses.append(fast(*arguments))
    assert losses[0] == losses[1]
    packages = {key[1].__module__.partition(".")[0] for key in noted}
    launchers = [sys.modules[f"{package}._runtime.launch.arguments"].Launcher for package in packages]
    with ExitStack() as stack:
        spies = [
            stack.enter_context(patch.object(c, "values", autospec=True, side_effect=c.values))
            for c in launchers
        ]
        with ThreadPoolExecutor(1) as thread:  # which has to plan its calls anew
            thread.submit(torch.autograd.set_multithreading_enabled, False).result()
            thread.submit(lambda: fast(*arguments).backward()).result()
    launched = {call.args[0].launch.kernel for spy in spies for call in spy.call_args_list}
    assert len(launched) > 8 and launched <= noted.keys()


def test_other_processes_do_the_jobs_and_none_hangs_for_good(tmp_path, monkeypatch):
    def job(number):
        (tmp_path / str(number)).write_text(str(os.getpid()))
        return 1 / number

    monkeypatch.setattr(dry_run, "LIFETIME", 2)
    monkeypatch.setenv("GEMSGEN_COMPILE_WORKERS", "1")
    dry_run.in_background([*(partial(job, number) for number in range(5)), threading.Event().wait])
    for child in multiprocessing.active_children():
        child.join(60)
    assert not multiprocessing.active_children()
    assert os.getpid() not in [int((tmp_path / str(number)).read_text()) for number in range(5)]


@pytest.mark.parametrize(
    ("files", "settings", "expected"),
    [
        ({}, {}, 16),
        ({"cpu.max": "max 100000\n"}, {"LOCAL_WORLD_SIZE": "8"}, 7),
        ({"cpu.max": "350000 100000\n"}, {}, 3),
        (
            {"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            {"LOCAL_WORLD_SIZE": "2"},
            3,
        ),
        (
            {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"},
            {"LOCAL_WORLD_SIZE": "128"},
            0,
        ),
        ({}, {"GEMSGEN_COMPILE_WORKERS": "0"}, 0),
    ],
)
def test_the_workers_fit_the_quota_and_the_ranks(files, settings, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(dry_run, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    with patch.dict(os.environ, {"GEMSGEN_COMPILE_WORKERS": "", "LOCAL_WORLD_SIZE": ""} | settings):
        assert dry_run.worker_count() == expected
