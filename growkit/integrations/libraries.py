"""Optional libraries, which are imported only for a model that needs them."""

import importlib
from types import ModuleType
from typing import Any

from growkit.errors import RequestError


def optional(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise RequestError(
            f"this model needs {package}; install growkit with its extra: growkit[hub]"
        ) from error


def is_from(value: Any, package: str) -> bool:
    """Whether a class of `package` is among the value's classes, without importing the package."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)
