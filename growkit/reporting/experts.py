"""What the report says of mixtures: the tokens for each expert, and the parameters that a token uses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from growkit.plan.change import Change
from growkit.plan.mixtures import Mixture
from growkit.trace.operations import operation_name


class _LastChoice(TorchFunctionMode):
    indices: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if operation_name(func) == "topk":
            self.indices = result.indices
        return result


@contextmanager
def counting_choices(
    model: nn.Module, mixtures_in: Callable[[nn.Module], Sequence[Mixture]], shares: dict[str, list[float]]
) -> Iterator[None]:
    """Fill `shares` with the share of tokens that go to each expert, while the model runs inside."""
    mode = _LastChoice()

    def enter(*_: Any) -> None:
        mode.__enter__().indices = None

    def leave(mixture: Mixture, *_: Any) -> None:
        mode.__exit__(None, None, None)
        if mode.indices is not None and mode.indices.numel():
            counts = mode.indices.flatten().bincount(minlength=mixture.count)
            shares[mixture.path] = (counts * mixture.top_k / counts.sum()).tolist()

    with ExitStack() as hooks:
        for mixture in mixtures_in(model):
            module = model.get_submodule(mixture.path)
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(partial(leave, mixture), always_call=True))
        yield


def count_active(model: nn.Module, used: Mapping[str, float], later: Sequence[Change]) -> int:
    """Count the parameters that one token uses.

    `used` has the share that it uses of some tensors and modules, by their names before the `later` changes.
    """
    total = 0.0
    for name, parameter in model.named_parameters():
        origin = reduce(lambda name, change: change.origin(name), later[::-1], name)
        while origin and origin not in used:
            origin = origin.rpartition(".")[0]
        total += parameter.numel() * used.get(origin, 1)
    return round(total)
