"""Keep a transformers model describable by its config.

The model is built once more, on the meta device, from a config of traced numbers. That shows each
parameter's shape and each attribute as an expression over config fields, and these join the size equations.
"""

import copy
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.couple.holds import Cause, Hold
from growkit.couple.values import Coupling, Equation
from growkit.errors import TraceError, refusing
from growkit.integrations.transformers import has_labels
from growkit.trace import attributes
from growkit.trace.operations import operation_name
from growkit.trace.sizes import (
    Attribute,
    GuardLog,
    Traced,
    logging_guards,
    origin_of,
    plain,
    traced,
    traced_numbers,
)
from growkit.trace.tensors import first_names, named_tensors

_FACTORIES = frozenset({"empty", "zeros", "ones", "full", "rand", "randn"})
_BY_CONFIG = Hold(Cause.FIXED_SIZE, "the model's config has no way to state another width")
_BY_CONSTANT = Hold(Cause.CONSTANT, "a constant that the model derives from its config depends on this width")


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
            self.shapes[result.untyped_storage()] = list(first if isinstance(first, tuple | list) else args)
            return
        self.constants += traced_numbers((args, kwargs))
        if isinstance(first, torch.Tensor) and first.shape == result.shape and self.shape_of(first):
            self.shapes[result.untyped_storage()] = self.shape_of(first)

    def shape_of(self, tensor: torch.Tensor) -> list[Any]:
        sizes = self.shapes.get(tensor.untyped_storage(), [])
        return sizes if [plain(size) for size in sizes] == list(tensor.shape) else list(tensor.shape)


def tie_to_config(model: nn.Module, coupling: Coupling, grows_outputs: bool) -> dict[str, str]:
    """Add the config's equations, and return for each eps attribute the config field that it comes from."""
    config: Any = copy.deepcopy(model.config)
    attributes.numbers_of(attributes.configs("config", config), label=True)
    if grows_outputs and has_labels(config):
        count = traced(config.num_labels, Attribute("config.num_labels"))
        config.__class__ = type(
            type(config).__name__, (type(config),), {"num_labels": property(lambda _: count)}
        )
    log = GuardLog(modules=["the model's constructor"])
    watcher = _ShapeWatcher(log)
    failure = refusing(TraceError, "the model could not be rebuilt from its config")
    with failure, torch.random.fork_rng(devices=[]), logging_guards(log), torch.device("meta"), watcher:
        for part in attributes.configs("config", config):
            getattr(part.thing, "validate", lambda: None)()
        twin = type(model)(config)
    coupling.guards += log.guards
    equations = coupling.equations
    equations += [Equation(number.origin, plain(number), _BY_CONSTANT) for number in watcher.constants]
    names = first_names(model)
    for name, tensor in named_tensors(twin).items():
        leaf = coupling.leaves.get(names.get(name, ""))
        for axis, size in enumerate(watcher.shape_of(tensor)):
            fits = leaf is not None and [a.size for a in leaf.axes] == list(tensor.shape)
            equations.append(
                Equation(leaf.axes[axis] if leaf and fits else plain(size), origin_of(size), _BY_CONFIG)
            )
    eps_fields = {}
    for path, number in attributes.numbers(twin).items():
        origin = origin_of(number)
        if isinstance(number, float) and not isinstance(origin, Attribute):
            coupling.fixed_eps.add(path)
        if (
            origin == Attribute(path)
            or path.endswith("config.num_labels")
            or coupling.numbers.get(path) != plain(number)
        ):
            continue
        if isinstance(number, int):
            equations.append(Equation(Attribute(path), origin, _BY_CONFIG))
        elif isinstance(origin, Attribute):
            eps_fields[path] = origin.path
        elif isinstance(number, Traced):
            equations.append(Equation(origin, plain(number), _BY_CONSTANT))
    return eps_fields
