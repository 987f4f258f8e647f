"""`_manifest.py`: what a generated package says about itself to `list`, `show`, `validate` and `bench`."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..emit import templates
from ..errors import GemsgenError, unknown
from ..spec.layer import Layer
from ..spec.library import stands_for_aten
from ..spec.op_spec import Spec, Tolerance, public_name
from ..spec.signature import REQUIRED, Parameter, spell

FILE = "_manifest.py"
_RELEASED_FILE = "manifest.json"  # where gemsgen 0.1.0 put the same JSON
FORMAT = 1


@dataclass(frozen=True)
class Entry:
    """A built op, in its spec's own words."""

    name: str
    file: str
    parameters: tuple[Parameter, ...]
    formula: str
    promotion: tuple[tuple[str, tuple[str, ...]], ...]  # each kind, with the parameters that it covers
    dtypes: tuple[str, ...]
    reference: str
    requires: tuple[tuple[str, str], ...]  # each condition, and its exception
    grad: Mapping[str, str]
    aliases: tuple[str, ...]
    doc: str
    domain: Mapping[str, tuple[float, float]]
    tolerance: Tolerance
    outputs: int
    summed: bool  # the formula has a reduction
    mutates: tuple[str, ...] = ()
    foreach: bool = False
    random: bool = False
    answers: bool = False  # the op returns a Python value, as its formula ends in item()
    stands_for_aten: bool = False  # the op can replace ATen's op of the same name
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    layer: Layer | None = None
    rounded: tuple[tuple[str, int], ...] | None = field(default=None, compare=False)  # as in `Program`
    # These two fields only serve to tell whether a spec has changed. A package of gemsgen 0.1.0 has neither.
    messages: tuple[str, ...] | None = field(default=None, compare=False)  # one for each of `requires`
    takes_numbers: bool | None = field(default=None, compare=False)

    @property
    def forms(self) -> tuple[str, ...]:
        """The suffixes of the op's public functions."""
        writes = not (self.mutates or self.answers)
        in_place = writes and self.outputs == 1 and not self.summed
        wanted = {"": True, "_": in_place, "_out": writes, "_foreach": self.foreach}
        return tuple(form for form in wanted if wanted[form])

    @property
    def functions(self) -> dict[str, str]:
        """The names of the op's public functions, and their forms."""
        pairs = (
            (public_name(name, form), form) for name in (self.name, *self.aliases) for form in self.forms
        )
        return {name: form for name, form in pairs if name}

    @property
    def in_place(self) -> bool:
        return "_" in self.forms

    @property
    def target(self) -> str:
        """The parameter that the op's in-place form writes to."""
        return next(parameter.name for parameter in self.parameters if parameter.can_be_tensor)

    @property
    def signature(self) -> str:
        return f"{self.name}({spell(self.parameters)})"


@dataclass(frozen=True)
class Manifest:
    ops: Mapping[str, Entry]

    def select(self, names: Sequence[str]) -> list[Entry]:
        """The named ops, or all if there are no names."""
        known = {name: op for op in self.ops.values() for name in (op.name, *op.aliases)}
        for name in names:
            if name not in known:
                raise GemsgenError(unknown("op", name, known, "`gemsgen list` shows what is built"))
        return list({known[name].name: known[name] for name in names or self.ops}.values())


def entry(spec: Spec, outputs: int, summed: bool, random: bool = False) -> Entry:
    return Entry(
        name=spec.name,
        file=Path(spec.origin.path).name,
        parameters=spec.parameters,
        formula=spec.formula.text,
        promotion=tuple((each.kind, each.arguments) for each in spec.promotion),
        dtypes=spec.dtypes,
        reference=spec.reference,
        requires=tuple((each.condition.text, each.exception) for each in spec.requires),
        grad={name: formula.text for name, formula in spec.grad.items()},
        aliases=spec.aliases,
        doc=spec.doc,
        domain=spec.domain,
        tolerance=spec.tolerance,
        outputs=spec.returned or outputs,
        summed=summed,
        mutates=tuple(filter(None, spec.mutates)),
        foreach=spec.foreach,
        random=random,
        answers=bool(spec.answer),
        stands_for_aten=stands_for_aten(spec),
        shapes=dict(spec.shapes),
        layer=spec.layer,
        messages=tuple(each.message for each in spec.requires),
        takes_numbers=spec.takes_numbers,
    )


def dumps(files: Iterable[str], entries: Iterable[Entry]) -> str:
    """Returns the manifest's text, with one line for each op, so that a change to a spec changes one line."""

    def plain(op: Entry) -> str:
        fields = asdict(op)
        if op.layer is None:  # so that an earlier gemsgen can still read a package that has no layers
            del fields["layer"]
        for parameter in fields["parameters"]:
            if parameter["default"] is REQUIRED:
                del parameter["default"]
        # A file's name can hold bytes that are not UTF-8, and Python's escape for such bytes is JSON's too.
        return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace").decode()

    def array(items: Iterable[str]) -> str:
        return "[" + ",".join(f"\n  {item}" for item in items) + "\n ]"

    names = (json.dumps(file, ensure_ascii=False) for file in sorted([*files, FILE]))
    text = f'{{\n "gemsgen": {FORMAT},\n "files": {array(names)},\n "ops": {array(map(plain, entries))}\n}}'
    # JSON never has three bare quotes in a row, so it can stand in a raw string as it is.
    return templates.render("manifest.py.jinja", json=text)


def read(package: Path) -> Manifest:
    data = _load(package)
    try:
        ops = [_entry(**_frozen(fields)) for fields in data["ops"]] if data["gemsgen"] == FORMAT else None
    except (KeyError, TypeError):
        ops = None
    if ops is None:
        raise GemsgenError(f"{package} was built by another version of gemsgen; build it again")
    return Manifest({op.name: op for op in ops})


def written_files(package: Path) -> list[str]:
    """Every file that a build wrote there. All versions of the format list them in the same way."""
    return list(_load(package)["files"]) if _path(package) else []


def _path(package: Path) -> Path | None:
    return next((path for path in (package / FILE, package / _RELEASED_FILE) if path.is_file()), None)


def _json_in(path: Path) -> str:
    """The file's JSON, or "" if it has none. The package may be a stranger's, so it is not run."""
    if path.name == _RELEASED_FILE:
        return path.read_text(encoding="utf-8")
    match ast.parse(path.read_bytes()).body:
        case [*_, ast.Assign(value=ast.Constant(value=str() as text))]:
            return text
    return ""


def _load(package: Path) -> dict[str, Any]:
    if (path := _path(package)) is None:
        raise GemsgenError(f"{package} is not a generated package; run `gemsgen build specs/` first")
    try:
        data = json.loads(_json_in(path))
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        data = None
    match data:
        case {"gemsgen": _, "files": [*names]} if all(isinstance(name, str) for name in names):
            return data
    raise GemsgenError(f"{path} is damaged, or gemsgen did not write it; move that folder away")


def _entry(
    parameters: Sequence[dict[str, Any]],
    tolerance: dict[str, Any],
    layer: dict[str, Any] | None = None,
    **fields: Any,
) -> Entry:
    return Entry(
        parameters=tuple(Parameter(**parameter) for parameter in parameters),
        tolerance=Tolerance(**tolerance),
        layer=Layer(**layer) if layer else None,
        **fields,
    )


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
