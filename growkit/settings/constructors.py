"""Which of a module's layers its constructor sizes by which of the numbers that it stores.

This is read from the bytecode of `__init__`, statement by statement: source files are not always there.
"""

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from growkit.trace.code import per_class


class _Statement(NamedTuple):
    # Variables; an attribute of the module is spelled `.name`.
    reads: set[str]
    writes: list[str]
    computes: bool


def _statements(function: Any) -> Iterator[_Statement]:
    code = inspect.unwrap(function).__code__
    reads: set[str] = set()
    writes: list[str] = []
    computes = is_on_self = False
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        is_load = kind.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE"))
        loaded = [*name] if is_load and isinstance(name, tuple) else [name] * is_load
        is_store = kind.startswith(("STORE_", "POP_TOP", "RETURN_"))
        # After a store, a load of `self` may still belong to the statement's next target.
        if writes and not is_store and (is_on_self or loaded != [code.co_varnames[0]]):
            yield _Statement(reads, writes, computes)
            reads, writes, computes = set(), [], False
        reads |= {f".{name}"} if is_on_self and kind == "LOAD_ATTR" else set(loaded)
        writes += [f".{name}" if is_on_self else str(name)] * is_store
        computes |= kind.startswith(("CALL", "BINARY_"))
        is_on_self = loaded[-1:] == [code.co_varnames[0]]
    yield _Statement(reads, writes, computes)


@per_class
def parts_sized_by(kind: Any) -> dict[str, set[str]]:
    """For each attribute that the constructor sets, the others that it makes from the same value."""
    found: dict[str, set[str]] = defaultdict(set)
    for base in (base for base in kind.__mro__ if base not in nn.Module.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            statements, own = list(_statements(constructor)), constructor.__code__.co_varnames[:1]
            for reads, writes, computes in statements:
                for stored in (name for name in writes if name.startswith(".")):
                    # In `self.a, self.b = a, b` each goes by its name.
                    copied = {stored[1:]} & reads or (
                        reads - set(own) if not computes and len(writes) == 1 else set()
                    )
                    users = (each for each in statements if each.computes and each.reads & {stored, *copied})
                    found[stored[1:]] |= {
                        name[1:] for each in users for name in each.writes if name.startswith(".")
                    }
    return found
