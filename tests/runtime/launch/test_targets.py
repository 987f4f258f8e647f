"""Every op compiles ahead of time, forward and backward, with wide accesses and no spills.

A plain run takes a quarter of the ops, with one GPU and one dtype for each. `--exhaustive` takes them all.
The row kernels are also compiled for the GPUs that have the least shared memory.
"""

import importlib
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import ROOT, Package
from support.ahead_of_time import access_widths, compiled, stack_bytes

from gemsgen.package import manifest
from gemsgen.validate.eager_formula import accepts
from gemsgen.validate.oracle import Oracle
from gemsgen.validate.search import working_case

NAMES = list(manifest.read(ROOT / "generated").ops)
NVIDIA = (80, 90, 100)
DTYPES = (torch.bfloat16, torch.float32, torch.float64)
SMALL_GPUS = {86: 99 * 1024, 89: 99 * 1024}  # the shared memory that a program can have
# On a small tensor, a heavy body takes one element for each thread, and so no vectors.
LARGER = {"moe_combine": {"y": (1024, 256), "places": (512, 2), "gates": (512, 2)}}
# libdevice's sine and cosine keep a table on the stack, for huge arguments.
REDUCES_ANGLES = "cudart_i2opi"


def pytest_generate_tests(metafunc):
    if metafunc.function is not test_compiles:
        return
    if metafunc.config.getoption("exhaustive"):
        cases = [(name, arch, DTYPES) for name in NAMES for arch in (*NVIDIA, "gfx942")]
    else:
        cases = [(name, NVIDIA[i % 3], [DTYPES[i // 3 % 3]]) for i, name in enumerate(NAMES)]
    metafunc.parametrize(("name", "arch", "dtypes"), cases, ids=[f"{n}-{arch}" for n, arch, _ in cases])


@pytest.fixture(scope="module")
def for_amd(tmp_path_factory):
    """A copy whose runtime was imported as it is under ROCm."""
    package = Package(shutil.copytree(ROOT / "generated", tmp_path_factory.mktemp("amd") / "generated"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "hip", "7")
        assert package.ops.add
    return package


def kernels_of(package, name, dtype, arch):
    op = package.entries[name]
    oracle = Oracle(op, package.entries)
    base, shapes = (case := working_case(oracle)).arguments, LARGER.get(name, case.shapes or {})
    dtype = dtype if accepts(op, dtype) else torch.float32
    arguments = {
        key: torch.ones(shapes.get(key, (256, 128)), dtype=dtype if value.is_floating_point else value)
        if isinstance(value, torch.dtype)
        else value
        for key, value in base.items()
    }
    floats = [v for v in arguments.values() if torch.is_tensor(v) and v.is_floating_point()]
    # Torch has no derivative of these by their first argument either.
    leaves = [] if op.mutates or op.answers else floats[name in ("igamma", "igammac", "special_zeta") :]

    def both():
        results = getattr(package.ops, name)(**arguments)
        result = results[0] if isinstance(results, tuple) else results
        if leaves and result.requires_grad:
            torch.autograd.grad(result, leaves, torch.empty_like(result), allow_unused=True)

    for leaf in leaves:
        leaf.requires_grad_()
    return compiled(package.ops, both, arch)


@pytest.mark.share(8)
def test_compiles(request, tmp_path, name, arch, dtypes):
    package = request.getfixturevalue("built_in" if arch in NVIDIA else "for_amd")
    if name.endswith("_fp8") and arch == 80:
        pytest.skip("float8_e4m3fn needs sm_89")
    for dtype in dtypes:
        first, *_ = kernels = kernels_of(package, name, dtype, arch)
        assert first.name.startswith(f"{name}_")
        if arch not in NVIDIA:
            assert all(kernel.asm["hsaco"] for kernel in kernels)
            continue
        has_vectors = name != "trace" and not name.startswith("linear_")  # whose 20 classes make none
        assert not has_vectors or 16 in access_widths(first, "ld") + access_widths(first, "st")
        assert all(f".target sm_{arch}" in kernel.asm["ptx"] for kernel in kernels)
        # The long series of the special functions do spill.
        if package.entries[name].file not in ("gamma.toml", "normal.toml", "polynomials.toml"):
            assert REDUCES_ANGLES in first.asm["ptx"] or stack_bytes(first, tmp_path) == 0


ROW_CALLS = {
    "layer_norm": lambda ops, x, w: ops.layer_norm(x(), w().shape, w(), w()),
    "rms_norm": lambda ops, x, w: ops.rms_norm(x(), w().shape, w()),
    "add_layer_norm": lambda ops, x, w: ops.add_layer_norm(x(), x(), w(), w()),
    "qk_norm": lambda ops, x, w: ops.qk_norm(x(), x()[:, 8:], w(), w()[8:]),
    "softmax": lambda ops, x, w: ops.softmax(x(), -1),
    "cosine_similarity": lambda ops, x, w: ops.cosine_similarity(x(), x()),
    "cross_entropy": lambda ops, x, w: ops.cross_entropy(x(), torch.zeros(4096, dtype=torch.int64)),
}
# A width for each kind of tile. Channels lie across memory, as those of an NCHW tensor do.
WIDTHS = {"channels": (256, 384, 1000), "rows": (200, 4096, 8192, 16384, 40_000)}
ROW_CASES = [
    pytest.param(name, dtype, layout, width, id=f"{name}-{str(dtype)[6:]}-{width}-{layout}")
    for name, dtype, layout in itertools.product(ROW_CALLS, DTYPES, WIDTHS)
    for width in WIDTHS[layout]
]


def row_training(ops, name, dtype, layout, width):
    def x():
        shape = (width, 4096) if layout == "channels" else (4096, width)
        leaves.append(torch.empty(shape, dtype=dtype, requires_grad=True))
        return leaves[-1].T if layout == "channels" else leaves[-1]

    def w():
        leaves.append(torch.empty(width, dtype=dtype, requires_grad=True))
        return leaves[-1]

    def both():
        results = ROW_CALLS[name](ops, x, w)
        results = results if isinstance(results, tuple) else (results,)
        torch.autograd.grad(results, leaves, list(map(torch.empty_like, results)), allow_unused=True)

    leaves = []
    return both


@pytest.mark.share(
    60,
    always=[
        "layer_norm-float64-384-channels-86",  # a whole tile goes through shared memory
        "qk_norm-float32-256-channels-89",  # the store of the queries makes it load the keys again
    ],
)
@pytest.mark.parametrize("arch", SMALL_GPUS)
@pytest.mark.parametrize(("name", "dtype", "layout", "width"), ROW_CASES)
def test_rows_fit_the_shared_memory(ops, monkeypatch, name, dtype, layout, width, arch):
    executable = importlib.import_module(f"{ops.__package__}._runtime.planning.executable")
    device = executable.Device(shared_bytes=SMALL_GPUS[arch])
    monkeypatch.setattr(executable, "Device", lambda: device)
    with ThreadPoolExecutor(1) as thread:  # which has no plans for another device, and leaves none
        kernels = thread.submit(compiled, ops, row_training(ops, name, dtype, layout, width), arch).result(
            600
        )
    assert any(kernel.name.endswith("_rows") for kernel in kernels)
    assert max(kernel.metadata.shared for kernel in kernels) <= device.shared_bytes
