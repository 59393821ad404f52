"""Build a module once more, on the meta device, from settings made of traced numbers.

That shows each tensor's shape and each attribute as an expression over the settings.
"""

import copy
import io
import operator
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.errors import TraceError, refusing
from growkit.integrations import builders
from growkit.integrations.builders import Builder
from growkit.integrations.transformers import has_labels, is_transformers
from growkit.trace import attributes
from growkit.trace.attributes import join
from growkit.trace.operations import operation_name
from growkit.trace.restore import restoring
from growkit.trace.sizes import (
    Arithmetic,
    Attribute,
    Guard,
    GuardLog,
    Traced,
    logging_guards,
    plain,
    traced,
    traced_numbers,
)
from growkit.trace.tensors import first_names, named_tensors

_FACTORIES = frozenset({"empty", "zeros", "ones", "full", "rand", "randn"})
# A layer is made within so many calls of `int` after the one that gave its size.
_RECENT = 4
_WITHOUT_SETTINGS = ("torch.", "torchvision.", "timm.", "einops.")


@dataclass
class Twin:
    """Names and paths are those of the whole model."""

    builder: Builder
    shapes: dict[str, list[Any]]
    numbers: dict[str, Any]
    # Numbers that went into the values of tensors, and comparisons that the constructor made.
    constants: list[Traced]
    guards: list[Guard]


def builders_in(modules: list[tuple[str, nn.Module]]) -> list[Builder]:
    """The outermost modules that have settings, and those within them whose settings bind."""
    found: list[Builder] = []
    kinds = Counter(type(module) for _, module in modules)
    for path, module in modules:
        around = [outer for outer in found if f"{path}.".startswith(join(outer.path, ""))]
        if any(outer.binds for outer in around) or type(module).__module__.startswith(_WITHOUT_SETTINGS):
            continue
        # A block that occurs several times only shares the settings of the whole.
        is_whole = not around and kinds[type(module)] == 1
        builder = builders.library_builder(path, module) or (_own_builder(path, module) if is_whole else None)
        if builder and (builder.binds or not around):
            found.append(builder)
    return found


def _own_builder(path: str, module: nn.Module) -> Builder | None:
    for name, value in vars(module).items():
        is_record = isinstance(value, dict) and attributes.is_record(name, value)
        is_own = (is_record or attributes.is_config(value)) and not name.endswith("info")
        if is_own and (builder := builders.own_builder(path, module, name)):
            return builder
    return None


class _ShapeWatcher(TorchFunctionMode):
    def __init__(self, log: GuardLog) -> None:
        super().__init__()
        self.log = log
        self.shapes: dict[torch.UntypedStorage, list[Any]] = {}
        self.constants: list[Traced] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.log.paused = True
        try:
            result = func(*args, **kwargs)
            # In-place calls only set starting values, which the checkpoint overwrites.
            if isinstance(result, torch.Tensor) and not getattr(func, "__name__", "").endswith("_"):
                self._note(operation_name(func), args, kwargs, result)
            return result
        finally:
            self.log.paused = False

    def _note(self, name: str, args: Any, kwargs: Any, result: torch.Tensor) -> None:
        first = args[0] if args else kwargs.get("size")
        if name in _FACTORIES:
            sizes = first if isinstance(first, tuple | list) else args
            recent = self.log.truncated[-_RECENT:]
            self.shapes[result.untyped_storage()] = [_before_truncation(size, recent) for size in sizes]
            return
        self.constants += traced_numbers((args, kwargs))
        if isinstance(first, torch.Tensor) and first.shape == result.shape and self.shape_of(first):
            self.shapes[result.untyped_storage()] = self.shape_of(first)

    def shape_of(self, tensor: torch.Tensor) -> list[Any]:
        sizes = self.shapes.get(tensor.untyped_storage(), [])
        return sizes if [plain(size) for size in sizes] == list(tensor.shape) else list(tensor.shape)


def _before_truncation(size: Any, truncated: list[Any]) -> Any:
    """`int(width * ratio)` is a plain number, so it is recognised by its value."""
    for number in reversed(truncated) if type(size) is int else ():
        if int(plain(number)) == size and isinstance(number.origin, Arithmetic | Attribute):
            return traced(size, Arithmetic(operator.floordiv, number.origin, 1))
    return size


def build_twin(model: nn.Module, builder: Builder, grows_labels: bool) -> Twin:
    module = model.get_submodule(builder.path)
    failure = refusing(TraceError, f"the model could not be rebuilt from {builder.title}")
    with failure, restoring(model) as owners:
        attributes.numbers_of(owners, label=True)
        original = vars(module)[builder.attribute]
        settings = copy.deepcopy(original)
        if grows_labels and is_transformers(settings) and has_labels(settings):
            path = next(owner.path for owner in owners if owner.thing is original)
            count = traced(settings.num_labels, Attribute(join(path, "num_labels")))
            kind = type(settings)
            settings.__class__ = type(kind.__name__, (kind,), {"num_labels": property(lambda _: count)})
        log = GuardLog(modules=["the model's constructor"])
        watcher = _ShapeWatcher(log)
        with logging_guards(log), torch.device("meta"), watcher, redirect_stdout(io.StringIO()):
            for part in attributes.configs("", settings) if is_transformers(settings) else ():
                getattr(part.thing, "validate", lambda: None)()
            twin = builders.build(type(module), builder, settings)
    # peft moves the layers that it adapts one level down.
    names = {name.replace(".base_layer.", "."): first for name, first in first_names(model).items()}
    shapes = {join(builder.path, name): watcher.shape_of(t) for name, t in named_tensors(twin).items()}
    numbers = {join(builder.path, path): number for path, number in attributes.numbers(twin).items()}
    return Twin(
        builder,
        {names.get(name, name): shape for name, shape in shapes.items()},
        {
            path: _before_truncation(number, log.truncated) if _is_width(path) else number
            for path, number in numbers.items()
        },
        watcher.constants,
        log.guards,
    )


def _is_width(path: str) -> bool:
    return path.endswith(("features", "channels", "dim", "intermediate_size"))
