"""Carry an optimizer through growth. It stays the same object, so an attached scheduler goes on working."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from growkit.apply.tensors import carry_tensor
from growkit.errors import RequestError
from growkit.plan.resizing import Resizing, TensorGrowth

# Running averages of squared gradients, and other state that divides or sets a step.
_SCALES = frozenset({"exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum", "exp_inf", "step_size"})
# For each entry, how many more steps it counts as new.
_NEW_FOR = "growkit_new_for"
_GUARDED_STEPS = 100


def check_optimizer(optimizer: Optimizer, parameters: Mapping[str, nn.Parameter], step: Resizing) -> None:
    """Refuse, before anything has changed, an optimizer that can't be carried."""
    owned = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not any(id(parameter) in owned for parameter in parameters.values()):
        raise RequestError("the optimizer has none of this model's parameters")
    for name in parameters.keys() & step.tensors.keys():
        shape = parameters[name].shape
        for key, value in optimizer.state.get(parameters[name], {}).items():
            fits = not isinstance(value, list | tuple | dict) and (
                not isinstance(value, torch.Tensor) or value.ndim == 0 or _is_aligned(value, shape)
            )
            if not fits or isinstance(optimizer, torch.optim.LBFGS):
                raise RequestError(
                    f"can't carry {type(optimizer).__name__}'s state {key!r}: it is not shaped like {name}"
                )


def _is_aligned(state: torch.Tensor, shape: torch.Size) -> bool:
    """Adafactor keeps rows and columns apart, with the other axis of size one."""
    return state.ndim == len(shape) and all(
        own in (1, size) for own, size in zip(state.shape, shape, strict=True)
    )


def carry_optimizer(
    optimizer: Optimizer, old: Mapping[str, nn.Parameter], new: Mapping[str, nn.Parameter], step: Resizing
) -> None:
    names = {id(parameter): name for name, parameter in old.items()}
    for group in optimizer.param_groups:
        for index, parameter in enumerate(list(group["params"])):
            if (name := names.get(id(parameter))) is None:
                continue
            group["params"][index] = new[name]
            state = optimizer.state.pop(parameter, None)
            growth = step.tensors.get(name)
            if state:
                optimizer.state[new[name]] = _carry_state(state, parameter, growth) if growth else state
    for name in [name for name in new if name not in old]:
        _adopt(optimizer, name, new)
    guard_new_entries(optimizer)


def _carry_state(state: dict[str, Any], parameter: torch.Tensor, growth: TensorGrowth) -> dict[str, Any]:
    if "exp_avg_sq" in state and "exp_avg" in state:
        state = {_NEW_FOR: torch.zeros_like(parameter), **state}
    carried = dict(state)
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.ndim:
            axes = tuple(axis for axis in growth.axes if value.shape[axis.axis] == axis.old_size)
            is_scale = key in _SCALES or key.endswith("_var")
            fill = _GUARDED_STEPS if key == _NEW_FOR else value.mean().item() if is_scale else 0
            carried[key] = carry_tensor(value, TensorGrowth(axes), fill)
    return carried


def _adopt(optimizer: Optimizer, name: str, parameters: Mapping[str, nn.Parameter]) -> None:
    """A new layer trains with the settings of the layer that it extends."""
    parts = name.split(".")
    for end in range(len(parts) - 2, -1, -1):
        for kind in (parts[-1], "weight"):
            model = parameters.get(".".join([*parts[:end], kind]))
            for group in optimizer.param_groups:
                if any(parameter is model for parameter in group["params"]):
                    group["params"].append(parameters[name])
                    group.get("param_names", []).append(name)
                    return
    optimizer.param_groups[0]["params"].append(parameters[name])
    optimizer.param_groups[0].get("param_names", []).append(name)


def guard_new_entries(optimizer: Optimizer) -> None:
    """Idempotent. Call it again on a fresh optimizer that has loaded the state of a carried one."""
    is_needed = any(_NEW_FOR in state for state in optimizer.state.values())
    if is_needed and not getattr(optimizer, "_growkit_guarded", False):
        optimizer.register_step_pre_hook(_limit_new_steps)
        vars(optimizer)["_growkit_guarded"] = True


@torch.no_grad()
def _limit_new_steps(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Raise the second moment of new entries just enough that the coming step is at most the learning rate.

    Adam corrects its bias per tensor, not per entry. Late in training a new entry's second moment lags
    far behind its first, and it would move by up to 6.6 times the learning rate.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if _NEW_FOR not in state or parameter.grad is None:
                continue
            (first, second), count = group["betas"][:2], state["step"] + 1
            # A fused optimizer under a gradient scaler still sees the scaled gradient.
            gradient = parameter.grad / (getattr(optimizer, "grad_scale", None) or 1.0)
            momentum = state["exp_avg"].lerp(gradient, 1 - first) / (1 - first**count)
            needed = (momentum.square() * (1 - second**count) - (1 - second) * gradient.square()) / max(
                second, 1e-8
            )
            is_new = state[_NEW_FOR] > 0
            torch.maximum(state["exp_avg_sq"], (needed * is_new).nan_to_num(0, 0, 0), out=state["exp_avg_sq"])
            state[_NEW_FOR].sub_(1).clamp_(min=0)
            if count % _GUARDED_STEPS == 0 and not is_new.any():
                del state[_NEW_FOR]
