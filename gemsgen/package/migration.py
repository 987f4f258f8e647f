"""Rewrites the calls that an earlier gemsgen built, and that are now refused as ambiguous.

`x.name(...)` is refused if it could mean both torch's method and the user's own op. In the earlier gemsgen,
the call meant the method for a name in `first_functions.txt`, and the op for any other. That file never
changes.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from ..spec import library
from ..spec.formula import Formula
from ..spec.op_spec import Spec
from ..spec.signature import REQUIRED
from ..spec.syntax import NAMESPACES, parse_statements
from ..translate.callees import could_be_both
from .scaffold import toml_string


def migrated(texts: Mapping[Path, str]) -> dict[Path, str]:
    """The new text of each spec file that has an ambiguous call. The rest of the file stays as typed."""
    specs = library.load(texts)
    own = {
        name: spec
        for name, spec in library.by_any_name(specs).items()
        if not spec.is_copy_of(library.built_in().get(name))
    }
    changed = {}
    for path, text in texts.items():
        document = tomlkit.parse(text)
        for spec in map(specs.__getitem__, document):
            others = {name: each for name, each in own.items() if each is not spec}
            for table, key, formula in _formulas(document[spec.name], spec):
                if (new := _unambiguous(formula, spec, others)) != formula.text:
                    table[key] = tomlkit.value(toml_string(new))
                    changed[path] = tomlkit.dumps(document)
    return changed


def _formulas(table: Any, spec: Spec) -> Iterator[tuple[Any, str, Formula]]:
    """Each of an op's formulas, after the table and the key that hold it."""
    yield table, "formula", spec.formula
    yield from ((table["grad"], name, formula) for name, formula in spec.grad.items())
    for entry, requirement in zip(table.get("requires", ()), spec.requires, strict=True):
        yield entry, "condition", requirement.condition


def _unambiguous(formula: Formula, spec: Spec, own: Mapping[str, Spec]) -> str:
    text, given = formula.text, [each.name for each in spec.parameters]
    while True:
        lines, statements = parse_statements(text, formula.origin, given)
        calls = (node for each in statements for node in ast.walk(each) if _is_ambiguous(node, own))
        if not isinstance(call := next(calls, None), ast.Call):
            return text
        _check_can_be_rewritten(call, statements, formula)
        text = _rewritten("\n".join(lines), call, own)


def _is_ambiguous(node: ast.AST, own: Mapping[str, Spec]) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=method), args=args, keywords=keywords):
            name, root = method.removesuffix("_"), ast.unparse(owner).partition(".")[0]
            is_method = root not in NAMESPACES or not ast.unparse(owner).replace(".", "").isidentifier()
            return is_method and name in own and could_be_both(name, own[name], 1 + len(args) + len(keywords))
    return False


def _check_can_be_rewritten(call: ast.Call, statements: Sequence[ast.stmt], formula: Formula) -> None:
    assert isinstance(method := call.func, ast.Attribute)
    name = method.attr.removesuffix("_")
    nodes = [node for each in statements for node in ast.walk(each)]
    bound = {each.asname or each.name for each in nodes if isinstance(each, ast.alias)}
    bound |= {each.name for each in nodes if isinstance(each, ast.FunctionDef)}
    bound |= {each.arg for each in nodes if isinstance(each, ast.arg)}
    bound |= {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    if name not in _first_functions() and name in bound:
        raise formula.origin.error(f"{name} is also a name in this formula; rename that, and migrate again")
    if name not in _first_functions() and name != method.attr and not isinstance(method.value, ast.Name):
        raise formula.origin.error(f"assign {ast.unparse(method.value)} to a name, and migrate again")


def _first_functions() -> list[str]:
    return Path(__file__).with_name("first_functions.txt").read_text(encoding="utf-8").split()


def _rewritten(text: str, call: ast.Call, own: Mapping[str, Spec]) -> str:
    """Moves the tensor before the dot into the parentheses."""
    assert isinstance(method := call.func, ast.Attribute)
    name, tensor = method.attr.removesuffix("_"), ast.get_source_segment(text, method.value)
    required = sum(each.default is REQUIRED for each in own[name].parameters)
    if name in _first_functions() or 1 + len(call.args) < required:
        head, tail = f"torch.Tensor.{method.attr}({tensor}", ""
    elif name == method.attr:
        head, tail = f"{name}({tensor}", ""
    else:  # the op, in place
        head, tail = f"{tensor}.copy_({name}({tensor}", ")"
    data = text.encode()

    def offset(line: int | None, column: int | None) -> int:
        return sum(map(len, data.splitlines(keepends=True)[: (line or 1) - 1])) + (column or 0)

    start, end = offset(call.lineno, call.col_offset), offset(call.end_lineno, call.end_col_offset)
    arguments = data[data.index(b"(", offset(method.end_lineno, method.end_col_offset)) + 1 : end].decode()
    comma = ", " if call.args or call.keywords else ""
    return data[:start].decode() + head + comma + arguments + tail + data[end:].decode()
