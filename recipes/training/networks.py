"""The model that a run starts from."""

import warnings

import torch
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import ConfigError
from growkit.recipes.scenarios.tasks import Scenario
from torch import nn

from growkit.api.grow import expand
from growkit.errors import first_line
from growkit.pipeline.history import Architecture, History, InputSpec, history_of
from growkit.sources.architectures import build, with_classes
from growkit.sources.opening import open_source
from growkit.store.readers import kind_in


def head_of(model: nn.Module) -> str:
    """The last dense layer, which writes the logits."""
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]


def takes_channels_last(model: nn.Module, device: torch.device) -> bool:
    """Without AVX-512, torch corrupts memory in the backward pass of a thin, strided 1×1 convolution."""
    return device.type != "cpu" or not any(
        layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.weight.shape[1] < 8
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    )


def build_network(config: Config, example: torch.Tensor, scenario: Scenario) -> nn.Module:
    """On the CPU, in float32, and with a history from which `growkit.load` can build it again."""
    if config.is_pretrained:
        model = _pretrained(config, example, scenario)
    else:
        size = {"inputs": example[0].numel()} if config.model == "mlp" else {"in_channels": example.shape[1]}
        architecture = Architecture(
            "growkit", config.model, {**size, "num_classes": len(scenario.classes), "width": config.width}
        )
        model = build(architecture, seed=config.seed)
        History(architecture, confirmed=True, inputs=[InputSpec(None, list(example.shape), True)]).attach(
            model
        )
    return model


def _pretrained(config: Config, example: torch.Tensor, scenario: Scenario) -> nn.Module:
    source = open_source(config.model)
    if kind := kind_in(source.stored_notes):
        raise ConfigError(f"{config.model} is a {kind} model, which only predicts in a run")
    history, model, classes = history_of(source.model), source.model, len(scenario.classes)
    # A model that has grown can't be built with another head; it keeps its own, if that is large enough.
    if not scenario.start.classes and not (history and history.plans):
        if (source.path.parent / "result.json").exists():
            warnings.warn(f"{config.model} does not name its classes, so it gets a new head", stacklevel=2)
        model = with_classes(model, classes, config.seed)
        # From a random head, pruning by magnitude would keep the noise and not what was learned. Equal
        # biases guess as evenly as zeros do, and let gradient through a ReLU after the head.
        for name, parameter in model.get_submodule(head_of(model)).named_parameters():
            nn.init.constant_(parameter, float(name == "bias"))
    try:
        with torch.no_grad():
            output = model.float().eval()(example)
            width = getattr(output, "logits", output).shape[1]
    except (RuntimeError, ValueError, TypeError, AssertionError, AttributeError, IndexError) as error:
        raise ConfigError(
            f"{config.model} does not classify images of shape {list(example.shape[1:])} "
            f"({first_line(error)}); image_size sets their size, and pixels their channels"
        ) from error
    if width < classes and scenario.start.classes:
        expand(model, example, outputs=classes - width, init="zero", inplace=True)
        head = model.get_submodule(head_of(model))
        if isinstance(head.bias, torch.Tensor):
            head.bias.detach()[width:] = head.bias.detach()[:width].mean()
    elif width < classes:
        raise ConfigError(
            f"{config.model} has {width} outputs and the scenario {classes} classes; add outputs to it"
        )
    return model
