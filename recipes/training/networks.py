"""The model that a run starts from."""

from typing import Any

import torch
from growkit.recipes.config.shared import DATASETS, Config
from growkit.recipes.errors import ConfigError
from growkit.recipes.opening import open_for_run
from growkit.recipes.scenarios.tasks import Scenario
from growkit.recipes.training.method import logits
from torch import nn

from growkit.api.grow import expand
from growkit.errors import refusing
from growkit.pipeline.examples import describe_call, describe_tensor
from growkit.pipeline.history import Architecture, History, history_of
from growkit.pipeline.recognition import suggest_architecture
from growkit.sources.architectures import build, with_classes
from growkit.trace.example import Example


def head_of(model: nn.Module) -> str:
    """The last dense layer, which writes the logits."""
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]


def takes_channels_last(model: nn.Module, device: torch.device) -> bool:
    """Whether that format is safe. Without AVX-512, it crashes a thin, strided 1×1 convolution's backward."""
    return device.type != "cpu" or not any(
        layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.weight.shape[1] < 8
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    )


def build_network(config: Config, example: Any, scenario: Scenario) -> nn.Module:
    """Build the model on the CPU, in float32, with a history from which `growkit.load` can build it again."""
    if config.is_pretrained:
        return _users_model(config, example, scenario)
    if not torch.is_tensor(example) or not example.is_floating_point():
        raise ConfigError(f"growkit's {config.model} takes one tensor of floats; give a model of your own")
    size = {"inputs": example[0].numel()} if config.model == "mlp" else {"in_channels": example.shape[1]}
    options = {**size, "num_classes": len(scenario.classes), "width": config.width}
    model = build(architecture := Architecture("growkit", config.model, options), seed=config.seed)
    History(architecture, confirmed=True, examples=[describe_call([describe_tensor(example.shape)])]).attach(
        model
    )
    return model


def _output_count(config: Config, model: nn.Module, example: Any) -> int:
    shapes = ", ".join(str(list(tensor.shape[1:])) for tensor in Example.of(example).tensors())
    what = f"images of shape {shapes}; image_size sets their size, and pixels their channels"
    what = f"inputs of shape {shapes}" if config.scenario == DATASETS else what
    with refusing(ConfigError, f"{config.model} does not classify {what}"), torch.no_grad():
        _, count = logits(model.float().eval(), example).shape
    return count


def _users_model(config: Config, example: Any, scenario: Scenario) -> nn.Module:
    """The user's model, with an output for each class."""
    (model, _, kind, _), classes = open_for_run(config), len(scenario.classes)
    if kind:
        raise ConfigError(f"{config.model} is a {kind} model, which only predicts in a run")
    (history := history_of(model) or History(suggest_architecture(model))).attach(model)
    is_module = config.given.model is not None
    has_its_head = is_module and _output_count(config, model, example) == classes
    # A model that can't be built anew with another head keeps its own, if that is large enough.
    if history.architecture and not (scenario.start.classes or history.plans or has_its_head):
        model = with_classes(model, classes, config.seed)
        # From a random head, pruning by magnitude would keep the noise and not what was learned. Equal
        # biases guess as evenly as zeros do, and let gradient through a ReLU after the head.
        for name, parameter in model.get_submodule(head_of(model)).named_parameters():
            if config.preset == "pretrained":
                nn.init.constant_(parameter, float(name == "bias"))
    width = _output_count(config, model, example)
    if width < classes and (scenario.start.classes or is_module):
        expand(model, example, outputs=classes - width, init="zero", inplace=True)
        head = model.get_submodule(head_of(model))
        if isinstance(head.bias, torch.Tensor):
            head.bias.detach()[width:] = head.bias.detach()[:width].mean()
    elif width < classes:
        raise ConfigError(
            f"{config.model} has {width} outputs and the scenario {classes} classes; add outputs to it"
        )
    return model
