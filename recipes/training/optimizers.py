"""Make a run's optimizer, set its rate, and store its state by parameter name."""

import torch
from growkit.recipes.config.shared import Config
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from growkit.sparse.state import State, section


def make_optimizer(config: Config, model: nn.Module) -> Optimizer:
    parameters = list(model.parameters())
    # A captured step reads its rate from the device, where it can still be changed.
    rate = torch.tensor(config.lr, device=parameters[0].device) if config.capture else config.lr
    if config.optimizer in ("sgd", "nesterov"):
        nesterov = config.optimizer == "nesterov"
        return SGD(
            parameters, rate, config.momentum, weight_decay=config.weight_decay, nesterov=nesterov, fused=True
        )
    kind = Adam if config.optimizer == "adam" else AdamW
    capturable = config.capture and parameters[0].is_cuda
    return kind(parameters, rate, weight_decay=config.weight_decay, fused=True, capturable=capturable)


def learning_rate(config: Config, task: int, progress: float) -> float:
    """The rate when this share of the task's steps is done."""
    rate = config.lr * (config.later_lr if task else 1)
    return rate * min(1, 2 * (1 - progress)) if config.schedule == "decay" else rate


def optimizer_state(optimizer: Optimizer, model: nn.Module, prefix: str) -> State:
    return {
        f"{prefix}/{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, torch.Tensor)
    }


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, extras: State, prefix: str) -> None:
    own = {id(parameter) for parameter in optimizer.param_groups[0]["params"]}
    is_fused = optimizer.defaults["fused"]
    for key, value in section(extras, prefix, torch.device("cpu")).items():
        name, _, part = key.rpartition("/")
        if id(parameter := model.get_parameter(name)) in own:
            # A fused optimizer wants its state on the parameter's device, and laid out like it.
            if part == "step":
                optimizer.state[parameter][part] = value.to(parameter.device) if is_fused else value
            else:
                optimizer.state[parameter][part] = torch.empty_like(parameter).copy_(value)
