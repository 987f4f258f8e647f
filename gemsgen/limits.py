"""How big a spec can be. Each limit is far above real use, and keeps a mistake from taking minutes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_FILE_BYTES = 1 << 20
MAX_TOML_DEPTH = 16  # how deeply tables and lists can nest
MAX_ENTRIES = 256  # of one table or list in a spec
MAX_CHARACTERS = 50_000  # of one formula or signature
MAX_DEPTH = 1_000  # of an expression; a flat sum is as deep as it has terms
MAX_PARAMETERS = 48
MAX_SLOTS = 64  # PyTorch's own limit on the arguments of a library op
MAX_BITS = 1_024  # of an integer that is written out, or worked out at build time
MAX_PIECES = 256  # the views that one chunk, split or unbind can give

# These limit one op, after the ops that it calls have been inlined.
MAX_CALL_DEPTH = 64  # how deeply ops can call one another
MAX_CONDITIONS = 48  # nested conditionals; Python allows 100 levels of indentation
MAX_PATHS = 64  # the different combinations of conditions under which one step is needed
MAX_EXPRESSIONS = 20_000  # syntax nodes in its formula, plus those of the build's other ops at each call
MAX_NODES = 20_000  # distinct IR nodes, including those of the backward pass
MAX_WORK = 50_000  # steps translated, where a step that is reached again counts again

_FRAMES = 12_000
_deep = threading.RLock()


@contextmanager
def deep_stack() -> Iterator[None]:
    """Raises Python's recursion limit, to make room for an expression that is `MAX_DEPTH` deep.

    The limit is shared by all threads, hence the lock.
    """
    with _deep:
        usual = sys.getrecursionlimit()
        sys.setrecursionlimit(max(usual, _FRAMES))
        try:
            yield
        finally:
            sys.setrecursionlimit(usual)


MAX_DIFFERENCES = 8  # the `n` of `diff`, each of which doubles the loads
