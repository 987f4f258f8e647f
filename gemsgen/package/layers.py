"""Renders `layers.py`, which has an `nn.Module` for each spec with the key `layer`."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from ..emit import templates, text
from ..emit.text import INDENT, Text
from ..spec import signature
from ..spec.layer import Layer
from .manifest import Entry


@dataclass(frozen=True)
class _Class:
    """The text for the slots of one class in the template."""

    name: str
    doc: str
    header: list[str]
    body: list[str]


def render_layers(ops: Sequence[Entry]) -> str | None:
    """The text of the module, or None if no op has a layer."""
    layers = [(op, op.layer) for op in ops if op.layer]
    if not layers:
        return None
    arguments = [parameter for op, layer in layers for parameter in _arguments(op, layer)]
    # An argument named `ops` would hide the module, and no parameter's name can start with an underscore.
    module = "_ops" if any(parameter.name == "ops" for parameter in arguments) else "ops"
    return templates.render(
        "layers.py.jinja",
        classes=[_class(op, layer, module) for op, layer in layers],
        ops="ops" if module == "ops" else f"ops as {module}",
        math=any(text.needs_math(parameter.default) for parameter in arguments),
        torch=any(parameter.has_default_dtype for parameter in arguments),
    )


def _arguments(op: Entry, layer: Layer) -> tuple[signature.Parameter, ...]:
    """The op's parameters that `forward` takes."""
    return tuple(parameter for parameter in op.parameters if parameter.name not in layer.attributes)


def _class(op: Entry, layer: Layer, module: str) -> _Class:
    def value(name: str) -> Text:
        return Text(_attribute(layer.attributes[name]) if name in layer.attributes else name)

    declared = ["self", *signature.spelled(_arguments(op, layer), annotated=False)]
    positional = [value(each.name) for each in op.parameters if not each.keyword_only]
    keywords = [value(each.name).affixed(f"{each.name}=") for each in op.parameters if each.keyword_only]
    call = text.bracketed(f"{module}.{op.name}(", [*positional, *keywords], ")")
    result = text.tuple_of([call]) if layer.returns_single_tuple else call
    return _Class(
        name=layer.name,
        doc=text.docstring(textwrap.indent(op.doc, INDENT).strip() or f"Computes the op `{op.name}`."),
        header=text.bracketed("def forward(", map(Text, declared), "):").lines(INDENT),
        body=result.affixed("return ").lines(2 * INDENT),
    )


def _attribute(path: str) -> str:
    """Spells a path such as `blocks.0.weight` in Python, as `self.blocks[0].weight`."""
    return "self" + "".join(f"[{step}]" if step.isdigit() else f".{step}" for step in path.split("."))
