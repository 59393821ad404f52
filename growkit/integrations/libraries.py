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


def is_built_by_name(model: Any) -> bool:
    """Whether the model's class is one of torchvision's or timm's own."""
    return type(model).__module__.partition(".")[0] in ("torchvision", "timm")


_LIBRARIES = frozenset(
    """
    torch torchvision timm transformers diffusers sentence_transformers peft accelerate huggingface_hub
    lightning pytorch_lightning einops growkit
    """.split()  # noqa: SIM905
)


def is_users(code: Any) -> bool:
    """Whether a class or function is the user's own. A library's other methods are never called unasked."""
    return (getattr(code, "__module__", None) or "torch").partition(".")[0] not in _LIBRARIES
