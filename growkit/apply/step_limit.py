"""Keep the first Adam steps of new entries within the learning rate.

Adam corrects its bias per tensor, not per entry. Late in training a new entry's second moment lags far behind
its first, and it would move by up to 6.6 times the learning rate. Nothing here reads a value from the device.
"""

import re
from functools import cache, partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from growkit.apply.tensors import carry_tensor
from growkit.plan.resizing import TensorGrowth
from growkit.trace.lazy import mapped

# For each entry, how many more steps it counts as new, and the largest of those numbers.
NEW_FOR, _STEPS_LEFT = "growkit_new_for", "growkit_steps_left"
_LIMITED_STEPS = 100
# Others, such as ADOPT and LaProp, use Adam's names for a momentum that is normalised already.
_LIKE_ADAM = re.compile("adam|adan|lamb|mars|muon", re.IGNORECASE)


def marks(
    optimizer: Any, group: dict[str, Any], state: dict[str, Any], growth: TensorGrowth
) -> dict[str, Any]:
    """What to add to a grown parameter's state, given the one from before."""
    first, second = state.get("exp_avg"), state.get("exp_avg_sq")
    is_adam = any(_LIKE_ADAM.search(kind.__name__) for kind in type(optimizer).__mro__) and group.get("betas")
    if not is_adam or first is None or second is None or first.shape != second.shape or first.is_complex():
        return {}
    before = state[NEW_FOR] if NEW_FOR in state else mapped(second, second.shape, torch.zeros_like)
    watch_optimizers()
    carry = partial(carry_tensor, growth=growth, fill=_LIMITED_STEPS)
    return {
        NEW_FOR: mapped(before, growth.new_shape(tuple(before.shape)), carry),
        _STEPS_LEFT: _LIMITED_STEPS,
    }


@cache
def watch_optimizers() -> None:
    """The marks travel in a state_dict, and hooks don't. So any optimizer that has marks gets the hook."""
    register_optimizer_step_pre_hook(_guard)


def _guard(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if "_growkit_guarded" not in vars(optimizer) and any(
        isinstance(state, dict) and NEW_FOR in state for state in optimizer.state.values()
    ):
        # After the optimizer's other hooks, which may change the gradients.
        optimizer.register_step_pre_hook(_before_step)
        vars(optimizer)["_growkit_guarded"] = True


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return _limit(optimizer)

    def limited() -> Any:
        loss = closure()
        _limit(optimizer)
        return loss

    return ((args[0], limited, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": limited})


@torch.no_grad()
def _limit(optimizer: Optimizer) -> None:
    """Raise the second moment of new entries just enough that the coming step is at most the rate."""
    # A fused optimizer under a gradient scaler still sees the scaled gradient.
    scale = getattr(optimizer, "grad_scale", None)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if NEW_FOR not in state or parameter.grad is None:
                continue
            first, second = group["betas"][0], group["betas"][-1]
            count = state.get("step", group.get("step", torch.inf)) + 1
            gradient = parameter.grad.to_dense().to(state["exp_avg"].dtype)
            gradient = gradient if scale is None else gradient / scale
            gradient = -gradient if group.get("maximize") else gradient
            momentum = state["exp_avg"].lerp(gradient, 1 - first) / (1 - first**count)
            needed = momentum.square() * (1 - second**count) - (1 - second) * gradient.square()
            needed = (needed / (second + 1e-30) * (state[NEW_FOR] > 0)).nan_to_num(0, 0, 0)
            torch.maximum(state["exp_avg_sq"], needed.to(state["exp_avg_sq"].dtype), out=state["exp_avg_sq"])
            state[NEW_FOR].sub_(1).clamp_(min=0)
            state[_STEPS_LEFT] = state.get(_STEPS_LEFT, _LIMITED_STEPS) - 1
            if state[_STEPS_LEFT] <= 0:
                del state[NEW_FOR], state[_STEPS_LEFT]
