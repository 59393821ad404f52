"""One name for each torch operation, however it was spelled: `a + b`, `torch.add`, `a.add_(b)`."""

from functools import lru_cache
from types import BuiltinFunctionType
from typing import Any

from growkit.torch_private import is_operator

_DUNDERS = {
    "truediv": "div",
    "itruediv": "div",
    "idiv": "div",
    "rtruediv": "rdiv",
    "iadd": "add",
    "radd": "add",
    "isub": "sub",
    "imul": "mul",
    "rmul": "mul",
    "ipow": "pow",
}
# Their arguments come in another order than those of their torch.nn.functional namesakes.
_REORDERED = frozenset({"batch_norm", "instance_norm", "embedding"})


@lru_cache(maxsize=4096)
def operation_name(function: Any) -> str:
    """Return the name under which the rules know a torch function, such as "add" for `__iadd__`."""
    name: str = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        return getattr(function.__self__, "__name__", "property")
    if is_operator(function):
        return str(function).removesuffix(".default")
    module = getattr(function, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch":
        return f"{module}.{name}"
    if name in _REORDERED and isinstance(function, BuiltinFunctionType):
        return f"torch.{name}"
    name = name.strip("_")
    return _DUNDERS.get(name, name)
