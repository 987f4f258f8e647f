"""Fills in the templates, which hold the fixed text of a generated package."""

from __future__ import annotations

from functools import cache
from typing import Any

import jinja2

from ..resources import TEMPLATES


def render(template: str, **fields: Any) -> str:
    return _environment().get_template(template).render(template=template, **fields)


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
