"""A string stands for each op where Dynamo needs a constant, as Dynamo would let a number vary."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

OPS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def new_key(op: object, name: str) -> str:
    OPS[key := f"{name}_{next(_numbers)}"] = op
    return key
