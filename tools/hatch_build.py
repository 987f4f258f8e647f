"""Puts generated/ into a wheel, for `from gemsgen import ops`. An editable install has the checkout's."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WithBuiltInOps(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            build_data["force_include"]["generated"] = "gemsgen/generated"
