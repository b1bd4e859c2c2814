"""Hashes users' data by its content, to the same digest in any process."""

import dataclasses
import datetime
import enum
import hashlib
import json
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np


def digest_of(value: Any) -> str:
    """A tuple counts as a list, and the order in a dict or a set does not count. Other objects count by their type."""
    return hashlib.sha256(_encoded(value).encode()).hexdigest()


def _encoded(value: Any) -> str:
    try:
        return json.dumps(value, sort_keys=True, default=_plain)
    except TypeError:  # somewhere in it, a dict has keys that JSON cannot hold or sort
        if isinstance(value, Mapping):
            return json.dumps(sorted(_encoded(item) for item in value.items()))
        return json.dumps([_encoded(item) for item in value])


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return [value.dtype.name, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, np.generic) and not isinstance(value, np.longdouble):
        return value.item()
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) > 0:  # an array of texts, a Series or a tensor
        return _encoded(value.tolist())
    if dataclasses.is_dataclass(value):
        return _encoded({each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_encoded, value))
    if isinstance(value, bytes | os.PathLike | numbers.Number | datetime.date | datetime.timedelta | enum.Enum):
        return str(value)
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    return type(value).__name__  # its repr may hold a memory address
