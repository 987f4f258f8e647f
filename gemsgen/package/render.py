"""Renders a set of specs to the files of a package: a mapping from path to text, the same every run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..autodiff.alternatives import program_of
from ..emit import templates, text
from ..emit.module import emit_module
from ..emit.text import INDENT, Text, literal
from ..errors import SpecError, SpecErrors
from ..ir.program import Program
from ..ir.simplify import simplified
from ..limits import deep_stack
from ..resources import FUSED_SPECS
from ..spec import library, signature
from ..spec.carets import warn_of_carets
from ..spec.inlined_size import check_inlined_sizes
from ..spec.op_spec import Spec
from ..translate.translation import Translation, reporting
from . import manifest
from .layers import render_layers
from .runtime_copy import LISTS, runtime_files


def render_texts(texts: Mapping[Path, str]) -> tuple[dict[str, Spec], dict[str, str]]:
    """The ops of some spec files, and their package. One error has the mistakes that all the stages find."""
    errors = SpecErrors()
    specs = library.load_valid(texts, errors)
    files = render_package(specs, errors)
    if not specs:
        raise library.no_ops_in(texts)
    return specs, files


def render_package(specs: Mapping[str, Spec], errors: SpecErrors | None = None) -> dict[str, str]:
    """`errors` has the mistakes that were found so far, which are raised together with any others."""
    errors = errors or SpecErrors()
    warn_of_carets(specs.values())
    files, entries = {}, []
    with deep_stack():
        for spec, derived in _programs(specs, errors):
            with errors.gathering(), reporting(spec):
                program = simplified(derived)
                files[f"_kernels/{spec.name}.py"] = emit_module(spec, program)
                forward = program.forward
                entry = manifest.entry(spec, len(forward.results), forward.reduces, bool(program.draws))
                entries.append(replace(entry, rounded=program.rounded))
    errors.raise_any()
    if layers := render_layers(entries):
        files["layers.py"] = layers
    files["__init__.py"] = templates.render("__init__.py.jinja", has_layers=bool(layers))
    files["_kernels/__init__.py"] = templates.render("kernels_init.py.jinja")
    files["ops.py"] = templates.render("ops.py.jinja")
    files["_index.py"] = _index(entries)
    files["ops.pyi"] = _stubs(entries)
    if any(spec.mutates and spec.foreach for spec in specs.values()):
        files["optim.py"] = templates.render("optim.py.jinja", has_adamw=_is_ready_adamw(specs.get("adamw")))
    files |= runtime_files(files, [LISTS] * any(spec.foreach for spec in specs.values()))
    files[".gitattributes"] = templates.render("gitattributes.jinja")
    files[manifest.FILE] = manifest.dumps(files, entries)
    return files


def _programs(specs: Mapping[str, Spec], errors: SpecErrors) -> Iterator[tuple[Spec, Program]]:
    """Yields each op that translates, with its forward and backward passes."""
    own: Mapping[str, Spec] = library.by_any_name(specs)
    built_in = library.built_in()
    skipped: set[str] = set()  # the callers of an op with a mistake, which would only repeat it
    with errors.gathering():
        check_inlined_sizes(own, built_in)  # stops every op, as any could call the op that is too big
        for spec in (spec for spec in specs.values() if spec.name not in skipped):
            try:
                # Only a translation shows which of an op's arguments the ops that it calls update.
                translation = Translation(own[spec.name], own, built_in)
                own = translation.own
                yield translation.spec, program_of(translation)
            except SpecError as error:
                errors.add(error)
                skipped |= library.callers_of((spec.name, *spec.aliases), specs)


def _is_ready_adamw(spec: Spec | None) -> bool:
    """Whether an op is the `adamw` of the ready library, and so can stand for torch's optimizer."""
    if spec is None or not (spec.mutates and spec.foreach):
        return False
    return spec.is_copy_of(library.load(library.read_files([FUSED_SPECS]))["adamw"])


def _index(ops: list[manifest.Entry]) -> str:
    def entry(key: str, value: object) -> list[str]:
        return literal(value).affixed(f'"{key}": ').lines(INDENT, comma=",")

    def known(op: manifest.Entry) -> tuple[object, ...]:
        required = sum(parameter.default is signature.REQUIRED for parameter in op.parameters)
        return (
            (op.name, *op.aliases),
            tuple(parameter.name for parameter in op.parameters),
            required,
            op.outputs,
        )

    replacing = (op for op in ops if op.stands_for_aten and not (op.random or op.answers or op.mutates))
    return templates.render(
        "index.py.jinja",
        functions=[
            line for op in ops for name, form in op.functions.items() for line in entry(name, (op.name, form))
        ],
        aten=[line for op in replacing for line in entry(op.name, known(op))],
    )


def _stubs(ops: list[manifest.Entry]) -> str:
    parameters = [parameter for op in ops for parameter in op.parameters]
    return templates.render(
        "ops.pyi.jinja",
        functions=[
            line
            for op in ops
            for name, form in op.functions.items()
            for line in _stub(op, name, form).lines()
        ],
        math=any(text.needs_math(parameter.default) for parameter in parameters),
        torch=any(parameter.has_default_dtype for parameter in parameters),
        types={name for parameter in parameters for name in parameter.types},
        literal=any(parameter.choices for parameter in parameters),
    )


def _stub(op: manifest.Entry, name: str, form: str) -> Text:
    """The declaration of one of an op's public functions."""
    each = "list[Tensor]" if form == "_foreach" else "Tensor"
    result = (
        "Scalar" if op.answers else each if op.outputs == 1 else f"tuple[{', '.join([each] * op.outputs)}]"
    )
    parameters = tuple(
        replace(p, types=tuple(each if t == "Tensor" else t for t in p.types)) for p in op.parameters
    )
    if form == "_out":
        has_optional = any(p.default is not signature.REQUIRED and not p.keyword_only for p in parameters)
        parameters += (signature.Parameter("out", (result,), keyword_only=has_optional),)
    keywords = [f"out: {result} | None = None"] if not form and "_out" in op.forms else []
    return text.bracketed(
        f"def {name}(", map(Text, signature.spelled(parameters, *keywords)), f") -> {result}: ..."
    )
