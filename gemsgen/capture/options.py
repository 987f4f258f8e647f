"""The backend's options, and what a mode of `torch.compile` means to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import GemsgenError, unknown


@dataclass(frozen=True)
class Options:
    mode: str | None = None  # an option too, because torch.compile takes either a mode or options
    package: Any = None  # a generated package, whose ops are the only ones to use; for a scan, its folder
    strict: bool = False  # a region that the package lacks is an error
    exclude: tuple[str, ...] = ()  # the names of regions that stay in eager
    check: bool = False
    # The rest are no options of the user's.
    is_scan: bool = False  # the graph is compiled only in order to find its regions, as if it were on a GPU
    # `gemsgen.fuse` sets these for the parts of a model.
    share_of_step: float = 1.0  # about how much of a step's time the graph takes
    is_head: bool = False  # its matmul joins its loss even while that is small, as a batch may be larger

    @staticmethod
    def of(mode: str | None, given: Mapping[str, Any]) -> Options:
        known = ["mode", "package", "strict", "exclude", "check"]
        for key in given.keys() - known:
            raise GemsgenError(unknown("option", key, known))
        names = given.get("exclude") or ()
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list | tuple | set) or not all(isinstance(each, str) for each in names):
            raise GemsgenError(f"the option 'exclude' takes a list of the names of regions, not {names!r}")
        for key in ("check", "strict"):
            if not isinstance(given.get(key, False), bool):
                raise GemsgenError(f"the option '{key}' takes True or False, not {given[key]!r}")
        if given.get("strict") and given.get("package") is None:
            raise GemsgenError("the option 'strict' needs the option 'package'")
        options = Options(**{"mode": mode, **given, "exclude": tuple(names)})
        if options.mode is not None and options.mode not in (modes := torch._inductor.list_mode_options()):
            raise GemsgenError(unknown("mode", str(options.mode), modes))
        return options

    @property
    def inductor_settings(self) -> dict[str, Any]:
        return torch._inductor.list_mode_options(self.mode or "default")

    @property
    def uses_cuda_graphs(self) -> bool:
        return bool(self.inductor_settings.get("triton.cudagraphs"))
