"""`gemsgen export`, and what Hugging Face's `kernels` makes of the folder that it writes."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner
from conftest import PYTHONPATH, ROOT, rendered

from gemsgen.cli import main
from gemsgen.package import build, scaffold

EXPORT = "export out --name acme/my-ops --license MIT"
DOUBLE = '[scale]\nformula = "x * 2"\nlayer = "Scale"'
RELEASES = sorted((ROOT / "tests" / "released").glob("*/generated.zip"))
needs_kernels = pytest.mark.skipif(not find_spec("kernels"), reason="needs kernels")

# One process does all that needs `kernels`, as most of its time goes to importing transformers.
WITHOUT_GEMSGEN = """
import sys
from pathlib import Path

sys.modules["gemsgen"] = None  # any import of it now raises
import kernels, torch, transformers

def step(model):  # gives the loss with its gradients, and the number of norms that ran in eager
    tokens = torch.arange(10).view(2, 5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss = model(tokens, labels=tokens).loss
        gradients = torch.autograd.grad(loss, list(model.parameters()))
    return (loss, gradients), sum(event.name == "aten::mean" for event in profile.events())

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=10, rms_norm_eps=0.01, **sizes))
for parameter in model.parameters():
    torch.nn.init.normal_(parameter, std=0.3)
expected, eager_norms = step(model)
exec(sys.argv[1])
got, eager_norms_left = step(model)
torch.testing.assert_close(got, expected)
print("eager norms:", eager_norms, eager_norms_left)

from generated import layers, ops

x = torch.ones(3)
double, triple = (kernels.get_local_kernel(Path(folder)) for folder in ("double", "triple"))
print("layers:", *(int(each.Scale()(x)[0]) for each in (double.layers, triple.layers, layers)))
print("library ops:", len({each.scale.library_op for each in (double.ops, triple.ops, ops)}))
print("released:", *(int(kernels.get_local_kernel(Path(name)).ops.square(x + 2)[0]) for name in sys.argv[2:]))
"""


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build.write(rendered(DOUBLE), Path("generated"))


def gemsgen(line, status=0):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@needs_kernels
def test_kernelize_runs_the_exported_kernels_without_gemsgen():
    llama = Path(find_spec("transformers").origin).parent / "models" / "llama" / "modeling_llama.py"
    fields = scaffold.fields_from(f"{llama}:LlamaRMSNorm", "llama_norm", {})
    build.write(rendered(scaffold.edited("", "llama_norm", fields)), Path("llama"))
    gemsgen("export norms --name acme/norms --license MIT --package llama")
    build.write(rendered(DOUBLE.replace("2", "3")), Path("other"))
    gemsgen("export double --name acme/scale --license MIT")
    gemsgen("export triple --name acme/scale --license MIT --package other")
    for archive in RELEASES:
        shutil.unpack_archive(archive, stored := f"stored-{archive.parent.name}")
        gemsgen(f"export {archive.parent.name} --name acme/old --license MIT --package {stored}/generated")
    manual = (ROOT / "docs" / "cli.md").read_text()
    example = re.search(r"## export\n.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    settings = {"GEMSGEN_BACKEND": "interpreter", "USE_HUB_KERNELS": "YES", "PYTHONPATH": PYTHONPATH}
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_GEMSGEN, example, *(each.parent.name for each in RELEASES)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    expected = ["eager norms: 3 0", "layers: 2 3 2", "library ops: 3", "released:" + " 9" * len(RELEASES)]
    assert run.stdout.splitlines() == expected, run.stderr


@needs_kernels
def test_each_variant_has_the_metadata_and_the_hashes_that_kernels_reads():
    from kernels_data import Digest, Metadata

    write("generated/notes.txt", "private")
    assert (
        gemsgen("export out --name acme/my-ops --license apache-2.0") == "Exported 1 op and 1 layer to out\n"
    )
    variants = sorted(Path("out/build").iterdir())
    assert [each.name for each in variants] == ["torch-cpu", "torch-cuda", "torch-rocm", "torch-xpu"]
    for variant in variants:
        metadata = Metadata.read_from_file(variant / "metadata.json")
        assert (str(metadata.name), metadata.license) == ("my-ops", "Apache-2.0")
        assert variant.name == f"torch-{str(metadata.backend.backend_type).rpartition('.')[2].lower()}"
        assert Digest.hash_variant(metadata.digest.algorithm, variant).files == metadata.digest.files
        assert "layers.py" in metadata.digest.files and "notes.txt" not in metadata.digest.files
    card = Path("out/README.md").read_text()
    assert "license: apache-2.0\n" in card and "# acme/my-ops\n" in card and "- `Scale`" in card


def test_a_further_export_replaces_only_its_own_files():
    write("out/.git/HEAD", "mine")
    gemsgen(EXPORT)
    write("out/build/torch-cpu/__pycache__/ops.cpython-311.pyc", "")
    build.write(rendered('[shift]\nformula = "x + 1"'), Path("generated"))
    gemsgen(EXPORT)
    assert not Path("out/build/torch-cpu/layers.py").exists()
    assert Path("out/build/torch-cpu/_kernels/shift.py").exists()
    assert "`shift`" in Path("out/README.md").read_text()
    write("out/README.md", "mine")
    gemsgen(EXPORT)
    assert Path("out/README.md").read_text() == Path("out/.git/HEAD").read_text() == "mine"


def refusal(line):
    """The output of a command that has to fail, and to change no file."""
    before = tree()
    output = gemsgen(line, status=1)
    assert tree() == before
    return output


@pytest.mark.parametrize("file", ["torch-cpu/mine.py", "lib/mine.py", "torch-cpu/metadata.json"])
def test_a_build_folder_with_other_files_is_refused(file):
    gemsgen(EXPORT)
    write(f"out/build/{file}", json.dumps({"digest": {"files": {}}}))
    assert "out/build holds files that `gemsgen export` did not write" in refusal(EXPORT)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{EXPORT} --name my-ops", "expected a name of the form OWNER/NAME"),
        (f"{EXPORT} --name 'a b/ops'", "expected a name of the form OWNER/NAME"),
        (f"{EXPORT} --name acme/My_Ops", "'My_Ops' cannot name a repository"),
        (f"{EXPORT} --name acme/a/b", "'a/b' cannot name a repository"),
        (f"{EXPORT} --license 'Apache 2'", "'Apache 2' is not an SPDX licence"),
        (f"{EXPORT} --license ''", "'' is not an SPDX licence"),
        (f"{EXPORT} --package .", ". is not a generated package"),
        (EXPORT.replace("out", "generated/out"), "is within generated"),
        (EXPORT.replace("out", "generated.txt"), "generated.txt is not a folder"),
    ],
)
def test_bad_arguments(line, message):
    write("generated.txt", "mine")
    assert message in refusal(line)


def test_a_package_that_lacks_a_file_is_refused():
    Path("generated/layers.py").unlink()
    assert "generated/layers.py is missing or damaged" in refusal(EXPORT)
