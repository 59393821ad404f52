"""Find a model's configs, and build a module again from one, on the meta device.

The config's numbers are traced meanwhile, so each shape and attribute comes out as an expression over them.
"""

import copy
import io
import operator
from collections import Counter
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.errors import TraceError, refusing
from growkit.integrations import configs
from growkit.integrations.configs import Config
from growkit.integrations.transformers import has_labels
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
_WIDTHS = ("features", "channels", "dim", "intermediate_size")


class Rebuild(NamedTuple):
    """What a constructor made of a config. Names and paths are those of the whole model."""

    config: Config
    module: nn.Module
    # The copy of the config that it was given, and the numbers in that.
    settings: Any
    fields: dict[str, Any]
    shapes: dict[str, list[Any]]
    numbers: dict[str, Any]
    # Numbers that went into the values of tensors, and comparisons that the constructor made.
    constants: list[Traced]
    guards: list[Guard]


def configs_in(modules: list[tuple[str, nn.Module]]) -> list[Config]:
    """The configs of the outermost modules that have one, and those within them that bind."""
    found: list[Config] = []
    kinds = Counter(type(module) for _, module in modules)
    for path, module in modules:
        around = [outer for outer in found if outer.covers(path)]
        if not any(outer.binds for outer in around):
            # A block that occurs several times only shares the settings of the whole.
            is_whole = not around and kinds[type(module)] == 1
            config = configs.library_config(path, module) or (_own_config(path, module) if is_whole else None)
            if config and (config.binds or not around):
                found.append(config)
    return found


def _own_config(path: str, module: nn.Module) -> Config | None:
    for name, value in vars(module).items():
        is_record = isinstance(value, dict) and attributes.is_record(name, value)
        is_own = (is_record or attributes.is_config(value)) and not name.endswith("info")
        if is_own and (config := configs.own_config(path, module, name)):
            return config
    return None


def rebuild(
    model: nn.Module, config: Config, changes: Mapping[str, Any] = {}, *, grows_labels: bool = False
) -> Rebuild:
    """Call the constructor on a copy of the config with these changes. Raises TraceError if it fails."""
    failure = refusing(TraceError, f"the model could not be rebuilt from {config.title}")
    with failure, restoring(model):
        for path, value in changes.items():
            attributes.write(model, path, value)
        owners, home = attributes.owners(model), join(config.path, config.attribute)
        known = attributes.numbers_of(owners, label=True)
        original = attributes.read(model, home)
        # A config that several modules share goes by the first path that reaches it.
        home = next((owner.path for owner in owners if owner.thing is original), home)
        settings = copy.deepcopy(original)
        if grows_labels and attributes.is_config(settings) and has_labels(settings):
            count = traced(len(settings.id2label), Attribute(join(home, "num_labels")))
            configs.set_label_count(settings, count)
        log = GuardLog(modules=["the model's constructor"])
        watcher = _ShapeWatcher(log)
        with logging_guards(log), torch.device("meta"), watcher, redirect_stdout(io.StringIO()):
            for part in attributes.configs("", settings) if attributes.is_config(settings) else ():
                configs.validate(part.thing)
            module = config.build(settings)
    fields = {path: number for path, number in known.items() if path.startswith(f"{home}.")}
    names = {configs.name_as_built(name): first for name, first in first_names(model).items()}
    shapes = {join(config.path, name): watcher.shape_of(t) for name, t in named_tensors(module).items()}
    shapes = {names.get(name, name): shape for name, shape in shapes.items()}
    numbers = {
        join(config.path, path): _before_truncation(number, log.truncated if path.endswith(_WIDTHS) else [])
        for path, number in attributes.numbers(module).items()
    }
    numbers |= {path: numbers[built] for path in known if (built := configs.name_as_built(path)) in numbers}
    return Rebuild(config, module, settings, fields, shapes, numbers, watcher.constants, log.guards)


class _ShapeWatcher(TorchFunctionMode):
    """Records the traced sizes that each tensor is made with, which torch itself turns into plain ones."""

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
