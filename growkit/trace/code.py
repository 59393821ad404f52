"""What the code of a module mentions, read from its bytecode: source files are not always there."""

import builtins
import dis
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from growkit.integrations.libraries import is_users
from growkit.trace.attributes import is_config

Result = TypeVar("Result")
# A method is only tried if all that it uses comes from these, and it has none of those words in it.
_COMPUTING = (
    "torch",
    "math",
    "numpy",
    "einops",
    "itertools",
    "functools",
    "operator",
    "collections",
    "random",
)
_ACTING = frozenset(
    """
    open print input exec eval exit quit breakpoint save savez savetxt load dump write tofile hub onnx jit
    distributed backward step zero_grad
    """.split()  # noqa: SIM905
)
_PLAIN = (torch.Tensor, nn.Module, int, float, str, tuple, list, dict, type(None), torch.dtype, torch.device)


def per_class(function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Cache a function of a module's class. This is `functools.cache`, with a type that mypy accepts."""
    return cache(function)


@per_class
def methods_of(kind: Any) -> dict[str, FunctionType]:
    """Return the methods that a class has beyond, or in place of, nn.Module's own."""
    bases = [base for base in reversed(kind.__mro__) if base not in nn.Module.__mro__]
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if isinstance(member, FunctionType)}


@per_class
def public_methods(kind: Any) -> tuple[str, ...]:
    return tuple(name for name in methods_of(kind) if name[0] != "_" and not hasattr(nn.Module, name))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, CodeType) else ()


def _words(function: Any) -> set[str]:
    """Return the names and strings in a function's code."""
    codes = list(_codes(code)) if (code := getattr(inspect.unwrap(function), "__code__", None)) else []
    return {word for code in codes for word in (*code.co_names, *code.co_consts) if isinstance(word, str)}


@per_class
def _class_words(kind: Any) -> frozenset[str]:
    return frozenset().union(*(_words(m) for name, m in methods_of(kind).items() if name != "__init__"))


def _own_functions(module: nn.Module) -> list[FunctionType]:
    return [value for value in vars(module).values() if type(value) is FunctionType]


def words_of(module: nn.Module) -> frozenset[str]:
    """Return the names and strings in a module's code, its constructor aside."""
    return _class_words(type(module)).union(*map(_words, _own_functions(module)))


def _instructions(module: nn.Module) -> Iterator[dis.Instruction]:
    methods = [method for name, method in methods_of(type(module)).items() if name != "__init__"]
    for function in (*methods, *_own_functions(module)):
        for code in _codes(inspect.unwrap(function).__code__):
            yield from dis.get_instructions(code)


def compared_constants(module: nn.Module) -> list[Any]:
    """List the strings and numbers that the module's code compares something with."""
    found: list[Any] = []
    for first, second in pairwise(_instructions(module)):
        if first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and second.opname in (
            "COMPARE_OP",
            "CONTAINS_OP",
        ):
            found += (
                sorted(first.argval, key=repr) if type(first.argval) in (tuple, frozenset) else [first.argval]
            )
    return [constant for constant in found if type(constant) in (int, float, str)]


@per_class
def _has_users_code(kind: Any) -> bool:
    return any(is_users(method) for name, method in methods_of(kind).items() if name != "__init__")


@per_class
def _reads_training(kind: Any) -> bool:
    return not kind.__module__.startswith("torch.") and "training" in _class_words(kind)


def has_users_code(module: nn.Module) -> bool:
    """Whether the module has a method, besides its constructor, that is not a library's."""
    return _has_users_code(type(module))


def may_read_training(module: nn.Module) -> bool:
    """Whether the module's own code may behave differently in train mode."""
    return has_users_code(module) or _reads_training(type(module))


class Uses(NamedTuple):
    """What one method does, the module's other methods that it calls included."""

    modules: list[nn.Module]
    has_weights: bool
    # It returns something, and seems to do nothing but compute that.
    returns: bool
    is_pure: bool


def uses_of(module: nn.Module, name: str) -> Uses:
    """Find out, without running it, which layers a method uses and whether it only computes."""
    used: list[Any] = []
    function = inspect.unwrap(methods_of(type(module))[name])
    is_pure = _gather(function, module, used, {function})
    returns = any(
        now.opname == "RETURN_VALUE" and (before.opname, before.argval) != ("LOAD_CONST", None)
        for before, now in pairwise(dis.get_instructions(function))
    )
    modules = [item for item in used if isinstance(item, nn.Module) and item is not module]
    return Uses(
        modules, bool(modules) or any(isinstance(item, nn.Parameter) for item in used), returns, is_pure
    )


def _gather(function: Any, owner: Any, used: list[Any], seen: set[Any]) -> bool:
    """Add what the function reads from `owner` to `used`, and say whether it only computes."""
    is_pure = True
    for code in _codes(function.__code__):
        is_pure &= not _ACTING.intersection(set(code.co_names) - {"eval"})
        for value in _loaded(code, function, owner):
            inner = inspect.unwrap(getattr(value, "__func__", value)) if callable(value) else None
            if type(inner) is FunctionType and is_users(inner):
                is_forward = inner.__name__ == "forward" and getattr(value, "__self__", None) is owner
                if inner not in seen and not is_forward:
                    seen.add(inner)
                    is_pure &= _gather(inner, getattr(value, "__self__", None), used, seen)
            else:
                used.append(value)
                is_pure &= _only_computes(value)
    return is_pure


def _loaded(code: CodeType, function: Any, owner: Any) -> Iterator[Any]:
    """Yield the globals that the code reads, and the values of its attributes such as `self.a.b`."""
    own_name = function.__code__.co_varnames[:1] if owner is not None else ()
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    current: list[Any] = []
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        if current and kind in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(current[0], nn.Module):
            current = [getattr(current[0], name, None)] if _is_stored(current[0], name) else []
            continue
        yield from current
        current = []
        if kind == "LOAD_GLOBAL":
            yield function.__globals__.get(name, getattr(builtins, name, None))
        elif kind.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD")):
            name = name[-1] if isinstance(name, tuple) else name
            if name in own_name:
                current = [owner]
            elif kind == "LOAD_DEREF" and name in cells and name != "__class__":
                yield cells[name].cell_contents


def _is_stored(module: nn.Module, name: str) -> bool:
    """Whether an attribute can be read without running code, as a property would."""
    return not hasattr(type(module), name) or name in methods_of(type(module))


def _only_computes(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _COMPUTING
    home = (getattr(value, "__module__", None) or "").partition(".")[0] if callable(value) else ""
    return (
        isinstance(value, _PLAIN)
        or is_config(value)
        or hasattr(value, "_fields")
        or home in (*_COMPUTING, "builtins")
    )
