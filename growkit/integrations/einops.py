"""einops, which caches the sizes that it works out."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_CACHED = "_reconstruct_from_shape"


@contextmanager
def without_shape_cache() -> Iterator[None]:
    """A cached size would not say where it came from, and a traced one must not stay in the cache."""
    names: Any = vars(sys.modules["einops.einops"]) if "einops.einops" in sys.modules else {}
    if not hasattr(cached := names.get(_CACHED), "__wrapped__"):
        yield
        return
    names[_CACHED] = cached.__wrapped__
    try:
        yield
    finally:
        names[_CACHED] = cached
