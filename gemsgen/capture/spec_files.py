"""Adds the specs of regions to a file that the user may have edited."""

from __future__ import annotations

import re
from pathlib import Path

from ..errors import Origin
from ..package import scaffold
from ..spec import library
from ..spec.op_spec import parse_spec
from . import matching, naming, terms
from .drafts import Draft, Keys


class SpecFile:
    def __init__(self, path: Path, text: str) -> None:
        self._path, self.text, self.added = path, text, list[str]()
        self._read()

    def add_if_lacking(self, draft: Draft, name: str, base_name: str) -> None:
        """Adds the draft unless a spec serves its region. If `name` is taken, `base_name` gets a number."""
        name, text, added = base_name if name in self._specs else name, self.text, self.added.copy()
        if not self._serves(draft):
            formula = draft.keys["formula"]
            for callee, keys in draft.callees.items():
                own = self._name_of(keys) or self._add(callee, keys)
                formula = re.sub(rf"(?<![\w.]){callee}\(", f"{own}(", formula)
            self._add(name, draft.keys | {"formula": formula})
        if not self._serves(draft):
            self.text, self.added = text, added
            self._read()
            self._add(name, draft.literal)

    def _serves(self, draft: Draft) -> bool:
        return any(matching.is_whole_match(each, draft.results) for each in self._patterns)

    def _read(self) -> None:
        self._specs = library.load({self._path: self.text})
        self._patterns = matching.patterns_of([(each, each.formula) for each in self._specs.values()])

    def _name_of(self, keys: Keys) -> str | None:
        """The name of a spec in the file that has the same formula, and its parameters in the same order."""
        spec = parse_spec(keys, Origin("", "", "draft"))
        (wanted,) = matching.patterns_of([(spec, spec.formula)])
        key = terms.key_of(wanted.results, wanted.parameters)
        return next((p.name for p in self._patterns if terms.key_of(p.results, p.parameters) == key), None)

    def _add(self, wish: str, keys: Keys) -> str:
        name = naming.unused(wish, library.by_any_name(self._specs))
        if any(each.layer and each.layer.name == keys.get("layer") for each in self._specs.values()):
            keys = {key: value for key, value in keys.items() if key not in ("layer", "attributes")}
        self.text = scaffold.edited(self.text, name, keys)
        self.added.append(name)
        self._read()
        return name
