"""The command line. Files, printing and exit codes stay here; torch is imported only when needed."""

from __future__ import annotations

import ast
import gc
import json
import signal
import tempfile
import tomllib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from . import __version__
from .errors import GemsgenError, SpecWarning
from .ir import dtypes
from .package import build, changes, manifest, render
from .spec import library
from .spec.op_spec import KEYS
from .spec.python.frames import PythonSource

SPECS, GENERATED = Path("specs"), Path("generated")
_PATH = click.Path(path_type=Path)
_FILE = click.Path(path_type=Path, dir_okay=False, writable=True)
_package = click.option(
    "--package", type=_PATH, default=GENERATED, show_default=True, help="The generated package."
)
_device = click.option(
    "--device", help="cuda, cuda:N, or cpu for the interpreter.  [default: a GPU if there is one]"
)
_autocast = click.option(
    "--autocast",
    type=click.Choice(["bfloat16", "float16"]),
    help="Run the model under autocast to this dtype.",
)
_DTYPE = click.Choice([dtype.name for dtype in dtypes.ALL if dtype.triton])


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _printing_warnings():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (GemsgenError, OSError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gemsgen")
def main() -> None:
    """Compiles op specs to Triton pointwise kernels."""


@main.command("build")
@click.argument("specs", nargs=-1, required=True, type=_PATH)
@click.option(
    "-o", "--output", "--package", type=_PATH, default=GENERATED, show_default=True, help="The package."
)
@click.option("--check", is_flag=True, help="Write nothing, and fail if the package is not up to date.")
def build_command(specs: Sequence[Path], output: Path, check: bool) -> None:
    """Render spec files, or folders of them, into a package."""
    with _without_collection():
        ops, files = render.render_texts(library.read_files(specs))
    if not check:
        with build.claimed(output):
            changes.warn_of_new_parameters(output, ops)
            build.replace(files, output)
        click.echo(f"Built {_count(len(ops), 'op')} into {output}")
    elif differences := build.differences(files, output):
        listed = "".join(f"\n  {line}" for line in differences)
        raise GemsgenError(f"{output} is not up to date; run `gemsgen build` without --check{listed}")
    else:
        click.echo(f"{output} is up to date ({_count(len(ops), 'op')})")


@main.command("migrate")
@click.argument("specs", nargs=-1, required=True, type=_PATH)
def migrate_command(specs: Sequence[Path]) -> None:
    """Rewrite the spec files of an earlier gemsgen, so that they mean what they meant there."""
    from .package import migration, scaffold

    changed = migration.migrated(library.read_files(specs))
    for path, text in changed.items():
        scaffold.save(path, text)
    click.echo("\n".join(f"Rewrote {path}" for path in changed) or "Nothing has to change")


def _numbers_by_name(ctx: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    """Reads flags such as `x=0,1` into a table of lists, and a lone `0,1` into a list."""
    table = {}
    for text in texts:
        name, _, numbers = text.rpartition("=")
        try:
            table[name.strip()] = tomllib.loads(f"list = [{numbers.strip(' []()')}]")["list"]
        except ValueError:
            raise click.BadParameter(f"expected {option.metavar}, not {text}") from None
    if "" in table and len(texts) > 1:
        raise click.BadParameter("name a parameter in each, as there are several")
    return table.get("", table or None)


@main.command("new-op")
@click.argument("name")
@click.option("--formula", help='As in PyTorch: "x * sigmoid(x)".')
@click.option(
    "--from",
    "function",
    metavar="FILE.py:FUNCTION",
    help="A function, or a Class.method, to take the formula from. The file is never imported.",
)
@click.option("--signature", help='Python parameters: "x: Tensor, beta: float = 1.0".')
@click.option("--promotion", help="One of PyTorch's kinds, such as int_to_float.")
@click.option("--dtypes", help='The dtypes that the op accepts: "floating", or "int8, uint8".')
@click.option("--reference", help="The dotted name of a function to validate against.")
@click.option(
    "--domain",
    multiple=True,
    metavar="[NAME=]LOW,HIGH",
    callback=_numbers_by_name,
    help="The values to validate on, for one parameter or for all tensors. Can be repeated.",
)
@click.option(
    "--shapes",
    multiple=True,
    metavar="NAME=SIZE,...",
    callback=_numbers_by_name,
    help="The shape to validate a tensor on. Can be repeated.",
)
@click.option("--specs", type=_PATH, default=SPECS, show_default=True, help="A folder of specs, or one file.")
@_package
@click.option("--force", is_flag=True, help="Replace an op of this name.")
def new_op(name: str, function: str | None, specs: Path, package: Path, force: bool, **given: Any) -> None:
    """Add an op to the specs, build the package, and validate the op."""
    from .package import scaffold
    from .spec.from_file import keys_from

    fields = {key: given[key] for key in ("signature", *KEYS) if given.get(key) is not None}
    if ("formula" in fields) == bool(function):
        raise click.UsageError(
            "--formula and --from exclude each other"
            if function
            else "Missing option '--formula' or '--from'."
        )
    if function:
        fields = scaffold.fields_from(function, name, fields)
    with build.claimed(package):
        _, _, files = scaffold.added(specs, package, name, fields, force)
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, "generated")
        build.write(files, trial)
        source = keys_from(function, name)[1].source if function else None
        if not _validate(trial, [name], None, quick=True, source=source):
            raise GemsgenError(f"{name} did not validate, so nothing was written")
    with build.claimed(package):  # the specs are read again, as they may have changed meanwhile
        path, text, files = scaffold.added(specs, package, name, fields, force)
        scaffold.save(path, text)
        build.replace(files, package)
    op = manifest.read(package).ops[name]
    module = ".".join(package.parts) if all(map(str.isidentifier, package.parts)) else package.name
    click.echo(f"Wrote {path} and built {package}/\n  from {module} import ops\n  ops.{op.signature}")
    if op.layer:
        click.echo(f"  from {module} import layers\n  layers.{op.layer.name}")


@main.command("export")
@click.argument("folder", metavar="DIR", type=_PATH)
@click.option("--name", required=True, metavar="OWNER/NAME", help="The repository's name on the Hub.")
@click.option("--license", required=True, metavar="SPDX", help="The licence, such as MIT or Apache-2.0.")
@_package
def export_command(folder: Path, name: str, license: str, package: Path) -> None:
    """Write a built package to DIR, in the layout of Hugging Face's `kernels`."""
    from .package import export

    ops = export.export(package, folder, export.parse_repository(name, license))
    layers = sum(op.layer is not None for op in ops)
    click.echo(f"Exported {_count(len(ops), 'op')} and {_count(layers, 'layer')} to {folder}")


@main.command("validate")
@click.argument("ops", nargs=-1)
@_package
@click.option(
    "--specs",
    multiple=True,
    type=_PATH,
    help="The package's specs. Can be repeated.  [default: specs, if it exists]",
)
@_device
@click.option("--json", "json_file", type=_FILE, help="Write the results to this file.")
@click.option("--quick", is_flag=True, help="Take each dtype and layout once, and not their products.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), help="Processes.  [default: up to 8]")
def validate_command(
    ops: Sequence[str],
    package: Path,
    specs: Sequence[Path],
    device: str | None,
    json_file: Path | None,
    quick: bool,
    jobs: int | None,
) -> None:
    """Run the kernels of OPS, or of all ops, and compare them with their references."""
    files = library.find_files(specs or ([SPECS] if SPECS.is_dir() else []))
    is_whole = True
    if specs or (files and package == GENERATED) or changes.has_ops_from(package, files):
        is_whole = changes.check_is_current(package, library.read_files(files), are_its_own=bool(specs))
    names = [op.name for op in manifest.read(package).select(ops)]
    _check_writable(json_file)
    if not _validate(package, names, device, quick, jobs, json_file, is_whole):
        raise SystemExit(1)


@main.command("conform")
@click.argument("ops", nargs=-1)
@_package
@_device
@click.option("--dtype", "only", multiple=True, type=_DTYPE, help="Only this dtype. Can be repeated.")
@click.option("--share", type=click.IntRange(min=1), help="Only this many small samples of each pair.")
@click.option("--json", "json_file", type=_FILE, help="Keep the results in this file, as they come.")
@click.option("--resume", is_flag=True, help="Keep the file's results, but run OPS again if any are named.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), default=1, show_default=True, help="Processes.")
def conform_command(
    ops: Sequence[str],
    package: Path,
    device: str | None,
    only: Sequence[str],
    share: int | None,
    json_file: Path | None,
    resume: bool,
    jobs: int,
) -> None:
    """Run OPS, or all ops, on the inputs of PyTorch's OpInfo database."""
    if resume and not json_file:
        raise click.UsageError("--resume needs --json")
    names = [op.name for op in manifest.read(package).select(ops)]
    _check_writable(json_file)
    from .conformance import results, run
    from .validate.run import choose_device

    chosen = choose_device(device)
    todo = run.pairs(package, names, chosen, only)
    if not todo:
        raise GemsgenError("the database has none of these ops; `gemsgen validate` checks any op")
    found = results.Run(chosen.type, run.versions(chosen), [], dict(Counter(pair.op for pair in todo)))
    if resume and json_file and json_file.exists():
        earlier = results.read(json_file)
        if earlier.versions != found.versions:
            raise GemsgenError(f"{json_file} is from another device or version: {earlier.versions}")
        found.planned.update(earlier.planned)
        again = {pair.key for pair in todo if ops}
        found.pairs.extend(pair for pair in earlier.pairs if pair.key not in again)
    done = {pair.key for pair in found.pairs}
    for pair in run.check_all(package, chosen, [p for p in todo if p.key not in done], share or 0, jobs):
        found.pairs.append(pair)
        if json_file:
            found.write(json_file)
    for pair, finding in (unlisted := found.unlisted()):
        where = f"{pair.entry}, {pair.dtype or 'any dtype'}, {finding.check}"
        click.echo(f"FAILED {where}: {finding.kind} ({finding.samples}): {finding.example}")
    count = sum(sum(pair.samples.values()) for pair in found.pairs)
    verdict = _count(len(unlisted), "finding") + " not listed" if unlisted else "all match or are listed"
    amount = f"{_count(count, 'sample')} of {_count(len(found.pairs), 'pair')}"
    click.echo(f"{amount} on {found.versions['on']}; {verdict}")
    if unlisted:
        raise SystemExit(1)


@main.command("bench")
@click.argument("ops", nargs=-1)
@_package
@click.option("--survey", is_flag=True, help="Time each op once, contiguous and forward, beside eager.")
@click.option("--suite", is_flag=True, help="Run the standard suite on the built-in ops instead.")
@click.option("--layers", is_flag=True, help="Run the fused layers, a loss and an optimizer instead.")
@click.option("--rows", is_flag=True, help="Run the norms, softmaxes and other row-wise formulas instead.")
@click.option("--indexed", is_flag=True, help="Run the formulas with indices, neighbours and scans instead.")
@click.option(
    "--model",
    metavar="FILE.py:FUNCTION",
    help="Time a training step instead. FUNCTION is run, and returns a model and its arguments.",
)
@click.option(
    "--new-lengths", is_flag=True, help="With --model: also time steps that each have a new length."
)
@click.option("--mode", help="With --model: a mode of torch.compile, such as reduce-overhead.")
@click.option(
    "--batches", type=click.IntRange(min=1), help="With --model: take only this many of its batches."
)
@_autocast
@click.option(
    "--dtype",
    type=_DTYPE,
    default="bfloat16",
    show_default=True,
    help="Of the inputs of OPS.",
)
@click.option("--json", "json_file", type=_FILE, help="Write the results to this file.")
@click.option("--plot", "plot_file", type=_FILE, help="Draw a chart in this file (.png, .svg, .pdf).")
def bench_command(
    ops: Sequence[str],
    package: Path,
    survey: bool,
    suite: bool,
    layers: bool,
    rows: bool,
    indexed: bool,
    model: str | None,
    new_lengths: bool,
    mode: str | None,
    batches: int | None,
    autocast: str | None,
    dtype: str,
    json_file: Path | None,
    plot_file: Path | None,
) -> None:
    """Time OPS, or all ops, beside the copy floor, eager, torch.compile and FlagGems."""
    standard = {"suite": suite, "fused_layers": layers, "row_wise": rows, "indexed": indexed}
    chosen = [name for name, is_asked in standard.items() if is_asked]
    if len(chosen) + bool(model) + (survey or bool(ops)) > 1:
        raise click.UsageError(
            "--suite, --layers, --rows, --indexed and --model each have their own cases, and take no OPS"
        )
    for flag, value in {
        "new-lengths": new_lengths,
        "mode": mode,
        "batches": batches,
        "autocast": autocast,
    }.items():
        if value and not model:
            raise click.UsageError(f"--{flag} needs --model")
    selected = [] if chosen or model else manifest.read(package).select(ops)
    _check_writable(json_file, plot_file)
    import torch

    if not torch.cuda.is_available():
        raise GemsgenError("bench needs a GPU, and there is none; the interpreter says nothing of speed")
    from .bench import report, run
    from .bench.results import Results

    if plot_file:
        report.check_can_plot(plot_file)
    if model:
        return _bench_model((model, autocast, mode, batches), new_lengths, json_file, plot_file)
    results = Results()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as `timeout` and job schedulers send it
    try:
        getattr(run, chosen[0])(results) if chosen else run.ops(results, package, selected, dtype, survey)
    finally:
        if results.rows or results.overheads:
            report.show(results)
            if json_file:
                _write_json(json_file, asdict(results))
    if plot_file:
        report.plot(results, plot_file)
    if wrong := [row.case for row in results.rows if "gemsgen" not in row.times]:
        raise GemsgenError(f"gemsgen's result was wrong or missing for: {'; '.join(wrong)}")


def _bench_model(
    given: tuple[Any, ...], new_lengths: bool, json_file: Path | None, plot_file: Path | None
) -> None:
    import torch

    from .bench import model, model_report

    subject = model.Subject(*given)
    results, title = (
        model.measure(subject, new_lengths),
        f"{subject.target} on {torch.cuda.get_device_name()}",
    )
    model_report.show(title, results)
    if json_file:
        _write_json(json_file, {name: asdict(each) for name, each in results.items()})
    if plot_file:
        model_report.plot(title, results, plot_file)
    if not results["gemsgen"].is_right:
        raise GemsgenError("the loss or the gradients are too far from eager's")


@main.command("scan")
@click.argument("function", metavar="FILE.py:FUNCTION")
@click.option("-o", "--output", type=_FILE, help="Add the specs that this .toml file lacks.")
@click.option("--json", "json_file", type=_FILE, help="Write the regions to this file.")
@click.option("--package", type=_PATH, help="Also list the regions that this package has no op for.")
@_autocast
def scan_command(
    function: str, output: Path | None, json_file: Path | None, package: Path | None, autocast: str | None
) -> None:
    """List the regions of a model that ops could compute. This runs your code.

    FUNCTION takes no arguments, and returns a model and the arguments to call it with: a tuple or a dict.
    If it returns a list of those, the model is called with the first of each kind.
    """
    _check_writable(json_file)
    from .capture.scanning import Scan
    from .capture.user_function import example_of

    if package:
        manifest.read(package)  # which raises before the model is made
    example = example_of(function, autocast)
    with example.under_autocast():
        found = Scan().of(example.model, example.batches)
        lacking = (
            [each.name for each in Scan(package).of(example.model, example.batches).lacking]
            if package
            else []
        )
    click.echo(repr(found))
    if package:
        click.echo(f"{package} lacks {', '.join(lacking)}" if lacking else f"{package} has an op for each")
    if json_file:
        _write_json(json_file, found.to_json())
    if output and found.regions:
        added = found.write(output)
        click.echo(
            f"Wrote {_count(len(added), 'spec')} to {output}" if added else f"{output} has a spec for each"
        )


@main.command("list")
@_package
@click.option("--conformance", type=_PATH, help="Print a Markdown page, with the results in this file.")
def list_command(package: Path, conformance: Path | None) -> None:
    """List the ops that are built."""
    if conformance:
        from .conformance import page, results

        return click.echo(page.render(manifest.read(package).ops, results.read(conformance)), nl=False)
    for op in manifest.read(package).ops.values():
        click.echo(op.signature + (f"  # also {', '.join(op.aliases)}" if op.aliases else ""))


@main.command("show")
@click.argument("name")
@_package
def show_command(name: str, package: Path) -> None:
    """Show an op's signature, dtype rule, derivative and kernels."""
    (op,) = manifest.read(package).select([name])
    rules = (f"{kind} of {', '.join(names)}" for kind, names in op.promotion)
    facts = {
        "spec": op.file,
        "functions": ", ".join(op.functions),
        "layer": op.layer.name if op.layer else "",
        "formula": op.formula,
        "promotion": "; ".join(rules) or "the dtype that eager PyTorch gives the formula",
        "dtypes": ", ".join(op.dtypes) or "all that the formula allows",
        "mutates": ", ".join(op.mutates),
        "requires": "\n".join(condition for condition, _ in op.requires),
        "grad": "\n".join(f"{name}: {text}" for name, text in op.grad.items())
        or "derived; see the backward kernel",
        "reference": op.reference or "the formula, in eager PyTorch",
    }
    click.echo(f"{op.signature}\n{op.doc}".rstrip() + "\n")
    for label, text in facts.items():
        if text:
            click.echo(f"{label + ':':<11}" + text.replace("\n", "\n" + " " * 11))
    module = package / "_kernels" / f"{op.name}.py"
    source = module.read_text(encoding="utf-8")
    kernels = (node for node in ast.parse(source).body if getattr(node, "decorator_list", None))
    listings = (f"@triton.jit\n{ast.get_source_segment(source, kernel)}" for kernel in kernels)
    click.echo(f"\n# {module}\n" + "\n\n\n".join(listings))


def _validate(
    package: Path,
    names: Sequence[str],
    device_name: str | None,
    quick: bool,
    jobs: int | None = None,
    json_file: Path | None = None,
    is_whole: bool = True,
    source: PythonSource | None = None,
) -> bool:
    """Prints the reports, and returns whether they are good. `is_whole` says that no spec is left unbuilt."""
    from .validate import run

    device = run.choose_device(device_name)
    click.echo(f"Validating {_count(len(names), 'op')} on {run.describe(device)}")
    reports = []
    for report in run.validate(package, names, device, quick, jobs, source):
        reports.append(report)
        click.echo("\n".join(report.lines()))
    failed = [report.op for report in reports if not report.ok]
    passed = "all passed" if is_whole else "these passed, but the package may be older than the specs"
    verdict = f"FAILED: {', '.join(failed)}" if failed else passed
    click.echo(
        f"{_count(sum(report.cases for report in reports), 'case')} on {run.describe(device)}; {verdict}"
    )
    if json_file:
        backend = "interpreter" if device.type == "cpu" else "triton"
        ops = [asdict(report) | {"cases": report.cases, "ok": report.ok} for report in reports]
        _write_json(
            json_file,
            {"backend": backend, "device": run.describe(device), "ok": not failed, "ops": ops},
        )
    return not failed


@contextmanager
def _printing_warnings() -> Iterator[None]:
    """Prints each `SpecWarning` once, without Python's file and line. Other warnings are shown as usual."""
    usual, shown = warnings.showwarning, set()

    def show(message: Warning | str, category: type[Warning], *args: Any, **keywords: Any) -> None:
        if category is not SpecWarning:
            usual(message, category, *args, **keywords)
        elif str(message) not in shown:
            shown.add(str(message))
            click.echo(f"Warning: {message}", err=True)

    with warnings.catch_warnings(action="always", category=SpecWarning):
        warnings.showwarning = show
        yield


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pauses the garbage collector, which frees little in a build, as nearly all objects stay in use."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _check_writable(*files: Path | None) -> None:
    """Checks the output folders first, so that a long run does not end with nowhere to put its results."""
    for file in files:
        if file and not file.parent.is_dir():
            raise GemsgenError(f"cannot write {file}: there is no folder {file.parent}")


def _write_json(file: Path, data: Any) -> None:
    file.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
