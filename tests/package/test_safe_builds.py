"""However a build ends, the folder holds a whole package, and nobody's own files are lost."""

import ctypes
import errno
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import PYTHONPATH, rendered

from gemsgen.errors import GemsgenError
from gemsgen.package import build, scaffold
from gemsgen.spec import library

OLD, NEW = '[f]\nformula = "x"\n[g]\nformula = "x"\n', '[f]\nformula = "x + 1"\n[h]\nformula = "x"\n'

# `gemsgen build`, which sends itself a signal just before it does something for the nth time.
INTERRUPTED = """
import os, sys
from gemsgen import cli
from gemsgen.package import folders

signal, wanted, count, can_swap = int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4] == "True"
if not can_swap:
    folders._exchanged = lambda a, b: False

def hook(event, arguments):
    global count
    writes = event == "open" and arguments[1] == "w" and "gemsgen-new" in str(arguments[0])
    if wanted == ("write" if writes else event):
        count -= 1
        if count == 0:
            os.kill(os.getpid(), signal)

sys.addaudithook(hook)
cli.main(["build", "ops.toml"])
"""
ENVIRONMENT = os.environ | {"PYTHONPATH": PYTHONPATH, "PYTHONDONTWRITEBYTECODE": "1"}
PACKAGE = Path("generated")


@pytest.fixture(autouse=True)
def old_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build.write(rendered(OLD), PACKAGE)
    Path("ops.toml").write_text(NEW)


def interrupted(number, event, count, can_swap=True):
    command = [sys.executable, "-c", INTERRUPTED, *map(str, (int(number), event, count, can_swap))]
    return subprocess.Popen(command, env=ENVIRONMENT)


def holds(text, folder=PACKAGE):
    return not build.differences(rendered(text), folder)


def assert_tidy():
    assert sorted(os.listdir()) == ["generated", "ops.toml"]


@pytest.mark.share(2)
@pytest.mark.parametrize(
    ("event", "count", "can_swap", "left"),
    [
        ("write", 1, True, OLD),
        ("write", 30, True, OLD),
        ("os.chmod", 1, True, OLD),
        ("shutil.rmtree", 1, True, NEW),
        ("os.remove", 30, True, NEW),
        ("os.rename", 3, False, NEW),
    ],
    ids=lambda value: {OLD: "old", NEW: "new"}.get(value),
)
def test_a_killed_build_leaves_a_whole_package(event, count, can_swap, left):
    assert interrupted(signal.SIGKILL, event, count, can_swap).wait() == -signal.SIGKILL
    assert holds(left)
    build.write(rendered(NEW), PACKAGE)
    assert holds(NEW)
    assert_tidy()


def test_without_a_swap_the_next_build_brings_the_old_package_back():
    assert interrupted(signal.SIGKILL, "os.rename", 2, can_swap=False).wait() == -signal.SIGKILL
    assert holds(OLD, Path(".generated.gemsgen-old"))
    with pytest.raises(OSError):
        build.write({"a": "", "a/b": ""}, PACKAGE)
    assert holds(OLD)
    assert_tidy()


def test_a_write_that_fails_leaves_the_old_package():
    def limit():  # as on a full disk, a write stops part of the way through a file
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    command = [sys.executable, "-m", "gemsgen", "build", "ops.toml"]
    done = subprocess.run(command, env=ENVIRONMENT, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith(f"Error: [Errno {errno.EFBIG}]")
    assert holds(OLD)
    assert_tidy()


def test_a_second_build_waits_for_the_first():
    first = interrupted(signal.SIGSTOP, "write", 30)
    os.waitpid(first.pid, os.WUNTRACED)
    try:
        Path("ops.toml").write_text(last := '[k]\nformula = "-x"\n')
        second = interrupted(signal.SIGSTOP, "fcntl.flock", 1)
        os.waitpid(second.pid, os.WUNTRACED)
        second.send_signal(signal.SIGCONT)
        with pytest.raises(subprocess.TimeoutExpired):
            second.wait(0.5)
        assert holds(OLD)
    finally:
        first.send_signal(signal.SIGCONT)
    assert first.wait() == second.wait() == 0
    assert holds(last)
    assert_tidy()


@pytest.mark.parametrize("name", [".gitignore", "_kernels/mine.py", "__pycache__/notes.txt", "a/.DS_Store/b"])
def test_someone_elses_file_stops_a_build(name):
    (PACKAGE / name).parent.mkdir(parents=True, exist_ok=True)
    (PACKAGE / name).write_text("mine")
    with pytest.raises(GemsgenError, match=f"did not write \\({name}\\)"):
        build.write(rendered(NEW), PACKAGE)
    assert build.differences(rendered(OLD), PACKAGE) == [f"left over: {name}"]


@pytest.mark.parametrize(
    "text", ['{"name": "an app"}', "<<<<<<<", '{"gemsgen": 1, "files": [[]]}', "[" * 9999], ids=range(4)
)
@pytest.mark.parametrize(
    ("name", "form"), [("manifest.json", "{}"), ("_manifest.py", "{}"), ("_manifest.py", "JSON = {!r}")]
)
def test_a_manifest_that_is_not_ours_stops_a_build(text, name, form):
    (PACKAGE / "_manifest.py").unlink()
    (PACKAGE / name).write_text(form.format(text))
    with pytest.raises(GemsgenError, match="damaged, or gemsgen did not write it"):
        build.write(rendered(NEW), PACKAGE)
    assert (PACKAGE / name).read_text() == form.format(text)


def test_links_permissions_and_litter():
    Path("link").symlink_to(PACKAGE)
    PACKAGE.chmod(0o750)
    (PACKAGE / "__pycache__").mkdir()
    (PACKAGE / "__pycache__" / "ops.cpython-311.pyc").touch()
    build.write(rendered(NEW), Path("link"))
    assert holds(NEW) and Path("link").is_symlink() and stat.S_IMODE(PACKAGE.stat().st_mode) == 0o750
    (PACKAGE / "data").symlink_to("..")
    with pytest.raises(GemsgenError, match=r"did not write \(data\)"):
        build.write(rendered(OLD), PACKAGE)


def write_as_a_plain_user(text):
    """Root may write anywhere, so this builds in a thread that has given up all of Linux's capabilities."""

    def write():
        version_3_of_this_thread, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3_of_this_thread, none) == 0
        build.write(files, PACKAGE)

    files = rendered(text)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(write).result()


@pytest.mark.parametrize("name", ["generated", "generated/_runtime/shapes", "."])
def test_a_read_only_package_stays_as_it_is(name):
    Path(name).chmod(0o555)
    write_as_a_plain_user(OLD)  # there is nothing to write
    with pytest.raises(PermissionError, match=f"^{Path(name).resolve()} is read-only"):
        write_as_a_plain_user(NEW)
    assert holds(OLD)
    assert_tidy()
    Path(name).chmod(0o755)


def test_neither_read_only_files_nor_a_read_only_hidden_folder_stop_a_build():
    hidden = shutil.copytree(PACKAGE, Path(".generated.gemsgen-new"))
    for path in (hidden, *hidden.rglob("*"), *PACKAGE.rglob("*.py")):
        path.chmod(0o555)
    write_as_a_plain_user(NEW)
    assert holds(NEW)
    assert_tidy()


def add_op(formula="-x", **fields):
    texts = library.read_files([Path()])
    scaffold.save(*scaffold.with_op(texts, Path(), "f", {**fields, "formula": formula}, force=True))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            '[f]  # a\n# b\nformula = """\n[h]\n# in it\n"""  # c\ndoc = ""\n\n# Next\n[g]\nformula = "x"\n',
            '[f]  # a\n# b\nformula = "-x"  # c\n\n# Next\n[g]\nformula = "x"\n',
        ),
        (
            '[f]\nformula = "x"\n[f.grad]\nx = "grad"\n\n# Next\n[g]\nformula = "x"\n[[f.requires]]\n# End',
            '[f]\nformula = "-x"\n\n# Next\n[g]\nformula = "x"\n# End\n',
        ),
        (
            'f = { formula = "x" }\n# Next\ng.formula = "f"',
            '# Next\ng.formula = "f"\n\n[f]\nformula = "-x"\n',
        ),
        ("# Top\nf = 3\n", '# Top\n\n[f]\nformula = "-x"\n'),
    ],
)
def test_force_keeps_the_rest_of_the_file(before, after):
    Path("ops.toml").write_text(before)
    add_op()
    assert Path("ops.toml").read_text() == after


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_force_keeps_the_encoding_and_puts_new_keys_with_their_op(encoding):
    text = '# é\r\n[f]\r\n{}\r\n\r\n# Next\r\n[g]\r\nformula = "x"\r\n'
    Path("ops.toml").write_bytes(text.format('formula = "x"').encode(encoding))
    add_op("h = x\nh", signature="x")
    keys = 'signature = "x"\r\nformula = """\r\nh = x\r\nh\r\n"""'
    assert Path("ops.toml").read_bytes() == text.format(keys).encode(encoding)


def test_a_new_op_does_not_overwrite_a_file_with_two_names():
    Path("ops.toml").rename("a.toml").write_text('[g]\nformula = "x"\n')
    Path("f.toml").symlink_to("a.toml")
    add_op()
    assert list(library.load(library.read_files([Path()]))) == ["f", "g"]
