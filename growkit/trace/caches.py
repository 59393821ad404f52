"""Take out of caches what a trace put there: its numbers, and tensors that were never really computed."""

import gc
from functools import lru_cache
from typing import Any

import torch

from growkit.trace.sizes import Traced

_LRU_CACHE = type(lru_cache(len))


def _is_traced(key: Any) -> bool:
    return issubclass(type(key), Traced) or (type(key) in (tuple, torch.Size) and any(map(_is_traced, key)))


def purge_caches() -> None:
    """Remove the entries whose key is a traced size. It is slow: it looks at every object of the process."""
    for found in gc.get_objects():
        if type(found) is _LRU_CACHE:
            parts = [p for part in gc.get_referents(found) for p in (part if type(part) is dict else [part])]
            if any(map(_is_traced, parts)):
                found.cache_clear()
        elif issubclass(type(found), dict | set) and _has_traced_key(found):
            for key in [key for key in found if _is_traced(key)]:
                found.pop(key) if isinstance(found, dict) else found.discard(key)


def _has_traced_key(found: Any) -> bool:
    """Whether a set has a traced key, or a dictionary's newest key is one. No subclass's method runs."""
    if issubclass(type(found), dict):
        return _is_traced(next(dict.__reversed__(found), None))
    return any(map(_is_traced, set.__iter__(found)))
