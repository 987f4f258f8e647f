"""The cache of packages: races, damage, eviction and permissions."""

import fcntl
import importlib
import itertools
import marshal
import multiprocessing
import os
import py_compile
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import PYTHONPATH, tensor

import gemsgen
from gemsgen.live import cache
from gemsgen.package import render

DEADLINE = 120
KERNEL = "_kernels/f.py"
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMSGEN_CACHE_DIR", str(tmp_path / "caches" / "my caché"))
    return tmp_path / "caches" / "my caché"


def new_spec():
    """Of a package that this process has not imported."""
    return f'[f]\nformula = "x + 1"\ndoc = "cached {next(_numbers)}"'


def contents(package):
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*") if path.is_file()}


def folder_of(ops):
    return Path(ops.__file__).parent


def assert_works(ops):
    assert ops.f(tensor([1.0])).item() == 2


def replaced(path, make):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    make(path)


def dangling(path):
    path.symlink_to("nowhere")


DAMAGE = {
    "emptied file": lambda p: (p / KERNEL).write_text(""),
    "truncated file": lambda p: os.truncate(p / "_runtime" / "lang.py", 100),
    "altered file": lambda p: (p / KERNEL).write_text((p / KERNEL).read_text().replace("+ 1", "+ 2")),
    "no text": lambda p: (p / KERNEL).write_bytes(b"\xff\0"),
    "missing file": lambda p: (p / KERNEL).unlink(),
    "further file": lambda p: (p / "_kernels" / "g.py").touch(),
    "emptied digest": lambda p: (p / "sha256").write_text(""),
    "missing cache": lambda p: shutil.rmtree(p.parent),
    "empty package": lambda p: replaced(p, Path.mkdir),
    "file for the package": lambda p: replaced(p, Path.touch),
    "file for a folder": lambda p: replaced(p / "_kernels", Path.touch),
    "folder for a file": lambda p: replaced(p / KERNEL, Path.mkdir),
    "pipe for a file": lambda p: replaced(p / KERNEL, os.mkfifo),
    "link for the package": lambda p: replaced(p, dangling),
    "link for a folder": lambda p: replaced(p / "_kernels", dangling),
    "link for a file": lambda p: replaced(p / KERNEL, dangling),
    "link to itself": lambda p: replaced(p / KERNEL, lambda path: path.symlink_to(path.name)),
    "unreadable file": lambda p: (p / KERNEL).chmod(0),
    "unreadable folder": lambda p: (p / "_kernels").chmod(0),
    "unreadable package": lambda p: p.chmod(0),
}


@pytest.mark.share(2)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_heals_and_never_reaches_a_process_that_has_the_package(folder, tmp_path, damage):
    (tmp_path / "probe").touch(0)
    if damage.startswith("unreadable") and os.access(tmp_path / "probe", os.R_OK):
        pytest.skip("root can read anything")
    ops = gemsgen.load(spec := new_spec())
    intact = contents(package := folder_of(ops))
    DAMAGE[damage](package)
    kernel = importlib.import_module(f"{ops.__package__}._kernels.f").f_kernel
    assert "+ 1" in kernel.src
    gemsgen.load(spec)
    assert list(folder.iterdir()) == [package] and contents(package) == intact


def test_an_op_first_runs_after_its_package_is_gone(folder):
    ops = gemsgen.load(new_spec())
    shutil.rmtree(folder)
    assert_works(ops)


def test_another_packages_files_are_damage():
    first, second = folder_of(gemsgen.load(new_spec())), folder_of(gemsgen.load(spec := new_spec()))
    intact = contents(second)
    replaced(second, first.rename)
    gemsgen.load(spec)
    assert contents(second) == intact


def test_a_later_process_trusts_neither_bytecode_nor_an_altered_source():
    specs = [new_spec() for _ in range(4)]
    *with_bytecode, altered = (folder_of(gemsgen.load(spec)) for spec in specs)
    wrong = marshal.dumps(compile("raise SystemExit('wrong')", "", "exec"))
    spoilers = [lambda code: code[:100], lambda code: code[:16] + wrong, lambda code: code[:16]]
    for package, spoiled in zip(with_bytecode, spoilers, strict=True):
        file = Path(py_compile.compile(package / "_kernels" / "f.py", doraise=True))
        file.write_bytes(spoiled(file.read_bytes()))
    DAMAGE["altered file"](altered)
    script = "import sys, gemsgen, torch; print(*(gemsgen.load(s).f(torch.tensor(1)) for s in sys.argv[1:]))"
    done = subprocess.run(
        [sys.executable, "-c", script, *specs],
        env=os.environ | {"GEMSGEN_BACKEND": "auto", "PYTHONPATH": PYTHONPATH},
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert done.stdout.split() == ["tensor(2)"] * 4, done.stderr


def in_processes(*functions):
    """Starts them all at once, and returns their exit codes."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(len(functions), timeout=DEADLINE)
    processes = [context.Process(target=lambda f=f: (barrier.wait(), f())) for f in functions]
    for process in processes:
        process.start()
    deadline = time.monotonic() + DEADLINE
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
    return [process.exitcode for process in processes]


@pytest.mark.parametrize("most", [1, 500], ids=["evicting", "keeping"])
def test_processes_race_without_a_lock(folder, monkeypatch, most):
    texts = [{Path("ops.toml"): new_spec()} for _ in range(4)]
    rendered = {each[Path("ops.toml")]: render.render_texts(each) for each in texts}
    monkeypatch.setattr(render, "render_texts", lambda given: rendered[given[Path("ops.toml")]])
    monkeypatch.setattr(cache, "MOST_PACKAGES", most)
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)

    def use():
        for each in texts:
            ops = cache.compiled(each)
            assert "f" in dir(ops)
            assert most == 1 or cache._read(folder_of(ops))

    assert in_processes(*[use] * 5) == [0] * 5
    assert all(cache._read(package) for package in folder.iterdir())
    assert most == 1 or len(list(folder.iterdir())) == len(texts)


def test_a_killed_writer_leaves_no_package_and_its_folder_goes_later(folder, monkeypatch):
    spec = new_spec()

    def die():
        write = Path.write_bytes
        Path.write_bytes = lambda path, data: os._exit(9) if path.name == "lang.py" else write(path, data)
        gemsgen.load(spec)

    assert in_processes(die) == [9]
    (left,) = folder.iterdir()
    package = folder_of(gemsgen.load(spec))
    assert set(folder.iterdir()) == {left, package}  # its writer could still be at work
    os.utime(left, (time.time() - cache.ABANDONED - 60,) * 2)
    gemsgen.load(new_spec())
    assert not left.exists()


def test_the_least_recently_used_go_and_nothing_of_others(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_PACKAGES", 3)
    specs = [new_spec() for _ in range(3)]
    modules = list(map(gemsgen.load, specs))
    first, second, third = map(folder_of, modules)
    others = [folder / name for name in ("notes", "ops_mine", f"{first.name}.bak", ".hidden")]
    for each in (*others, outside := tmp_path / "outside"):
        each.mkdir()
        (each / "kept").touch()
    (second / "link").symlink_to(outside)
    for age, each in enumerate((*others, first, second, third)):
        os.utime(each, (age, age))
    gemsgen.load(specs[0])
    fourth = folder_of(gemsgen.load(new_spec()))
    assert set(folder.iterdir()) == {*others, first, third, fourth}
    assert all((each / "kept").exists() for each in (*others, outside))
    assert_works(modules[1])


def test_a_hit_neither_renders_nor_scans(monkeypatch):
    gemsgen.load(spec := new_spec())
    monkeypatch.setattr(render, "render_package", None)
    monkeypatch.setattr(cache, "_evict", None)
    assert "f" in dir(gemsgen.load(spec))


@pytest.mark.parametrize("umask", [0, 0o022, 0o277], ids=oct)
def test_what_it_creates_is_private(folder, umask):
    before = os.umask(umask)
    try:
        package = folder_of(gemsgen.load(new_spec()))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder.parent, folder, package)} == {0o700}


def test_a_folder_that_exists_keeps_its_mode(folder):
    folder.mkdir(parents=True)
    folder.chmod(0o1777)
    package = folder_of(gemsgen.load(new_spec()))
    assert [stat.S_IMODE(each.stat().st_mode) for each in (folder, package)] == [0o1777, 0o700]


@pytest.mark.parametrize("make", [Path.touch, dangling], ids=["file", "link"])
def test_a_cache_that_cannot_be_written(folder, make):
    folder.parent.mkdir()
    make(folder)
    with pytest.raises(gemsgen.GemsgenError, match="cannot write to the cache.*set GEMSGEN_CACHE_DIR"):
        gemsgen.load(new_spec())
    assert os.path.lexists(folder)
