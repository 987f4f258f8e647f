"""DTensors and FSDP2, on CPU processes. `support/ranks.py` has what each rank checks."""

import os
import re
import subprocess
import sys

import pytest
from conftest import PYTHONPATH, ROOT

SPECS = """
[layer]
formula = "F.silu(x) * w"
foreach = true
[pair]
formula = "w.exp(), x * w"
signature = "x: Tensor, w: Tensor"
[energy]
formula = "(w * x * x).sum()"
signature = "x: Tensor, w: Tensor"
[diagonal_energy]
formula = "(x.diagonal() ** 2).sum()"
[norm]
formula = "F.layer_norm(x, w.shape, w)"
[losses]
formula = "F.cross_entropy(logits, target, reduction='none')"
[centered]
formula = "(x - x.mean()) * w"
[shifted]
formula = "x.softmax(-1).T + x[1:2]"
[looked_up]
formula = "F.embedding(i, w)"
[routed]
formula = "x.index_add(0, i, x.softmax(-1).topk(6).values)"
[scanned]
formula = "x.cumsum(0) + F.pad(x, (0, 0, 1, -1))"
[noisy]
formula = "F.dropout(x, 0.5)"
[drop_path]
formula = "x * F.dropout(torch.ones_like(x[:, :1]), 0.5)"
[jittered]
formula = "x * torch.rand_like(w)"
"""


def output_of(*command):
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "GEMSGEN_BACKEND": "interpreter"}
    variables["PYTHONPATH"] = PYTHONPATH
    run = subprocess.run(
        [sys.executable, *map(str, command)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_on_two_ranks(package_of, request):
    share = 1 if request.config.getoption("exhaustive") else 16
    assert output_of("-m", "support.ranks", package_of(SPECS).folder, 2, share).count("rank is done") == 2


@pytest.mark.exhaustive
def test_on_a_mesh_of_two_by_two(package_of):
    assert output_of("-m", "support.ranks", package_of(SPECS).folder, 4, 0).count("rank is done") == 4


@pytest.mark.exhaustive
def test_fsdp_trains_as_one_process_does():
    output = output_of(ROOT / "examples" / "fsdp.py")
    sharded, alone = ([float(loss) for loss in line[12:].split()] for line in output.splitlines()[:2])
    assert (
        sharded[-1] < sharded[0] / 2 and max(abs(a - b) for a, b in zip(sharded, alone, strict=True)) < 2e-4
    )
    assert float(re.search(r"difference in a parameter: (\S+)", output)[1]) < 1e-5


@pytest.mark.exhaustive
def test_the_backend_under_ddp_and_fsdp(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMSGEN_CACHE_DIR", str(tmp_path))
    found = re.findall(r"(\w+) has (\d+) regions in (\d+) graphs", output_of("-m", "support.data_parallel"))
    assert [name for name, regions, graphs in found if int(regions) > 2 and int(graphs) > 1] == [
        *["with_ddp"] * 2,
        *["with_fsdp"] * 2,
    ]


@pytest.mark.exhaustive
def test_a_fused_language_model_under_ddp_and_fsdp(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("GEMSGEN_CACHE_DIR", str(tmp_path))
    assert output_of("-m", "support.fused_ranks").count("follows eager") == 4
