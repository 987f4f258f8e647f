"""How big a spec can be. Each limit is far above real use, and keeps a mistake from taking minutes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_FILE_BYTES = 1 << 20
MAX_TOML_DEPTH = 16  # of tables and lists
MAX_ENTRIES = 256  # of one table or list in a spec
MAX_CHARACTERS = 50_000  # of one formula or signature
MAX_DEPTH = 1_000  # of an expression; a flat sum is as deep as it has terms
MAX_PARAMETERS = 48
MAX_SLOTS = 64  # PyTorch's own limit on the arguments of a library op
MAX_BITS = 1_024  # of an integer that is written out, or worked out at build time
MAX_PIECES = 256  # of a chunk

# For one op, after inlining
MAX_CALL_DEPTH = 64  # ops that call ops
MAX_CONDITIONS = 48  # inside one another; Python allows 100 levels of indentation
MAX_PATHS = 64  # the sets of conditions under which one step is needed
MAX_EXPRESSIONS = 20_000  # in its formula and, for each call, in those of the build's other ops
MAX_NODES = 20_000  # distinct steps, with those of the backward pass
MAX_WORK = 50_000  # steps, counted each time that the translation comes to them

_FRAMES = 12_000
_deep = threading.RLock()


@contextmanager
def deep_stack() -> Iterator[None]:
    """Room to recurse through `MAX_DEPTH`. Python's limit is shared by all threads, hence the lock."""
    with _deep:
        usual = sys.getrecursionlimit()
        sys.setrecursionlimit(max(usual, _FRAMES))
        try:
            yield
        finally:
            sys.setrecursionlimit(usual)
