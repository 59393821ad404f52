"""Build a model from its name. A name can only pick a model that one of the libraries ships."""

import copy
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import nn

from growkit.errors import CheckpointError, GrowkitError, RequestError, first_line
from growkit.history import Architecture, History, history_of
from growkit.store import index
from growkit.trace.borrow import named_tensors, swap_tensors

_TORCHVISION_OPTIONS = frozenset({"num_classes", "in_chans", "aux_logits", "aux_loss", "transform_input"})
# Config entries that would fetch or run something.
_UNSAFE_CONFIG = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "use_pretrained",
    "name_or_path",
)


def optional(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise RequestError(
            f"this model needs {package}; install growkit with its extra: growkit[hub]"
        ) from error


def build(
    architecture: Architecture, stored: dict[str, torch.Tensor] | None = None, seed: int = 0
) -> nn.Module:
    """A model with random weights. If `stored` is given, one far larger than those tensors is refused."""
    builders = {"torchvision": _torchvision, "timm": _timm, "transformers": _transformers, "growkit": _own}
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), _within(stored):
            torch.default_generator.manual_seed(seed)
            return builders[architecture.library](architecture.name, dict(architecture.options)).eval()
    except GrowkitError:
        raise
    except Exception as error:
        raise CheckpointError(f"can't build {str(architecture)[:100]} ({first_line(error)})") from error


@contextmanager
def _within(stored: dict[str, torch.Tensor] | None) -> Iterator[None]:
    """Parameters are registered before they are filled, so an absurd one is caught while it costs nothing."""
    if stored is None:
        yield
        return
    # Tied and replaced parameters are made more than once.
    numbers, tensors = 4 * sum(t.numel() for t in stored.values()) + 10**8, 4 * len(stored) + 2000

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal numbers, tensors
        numbers, tensors = numbers - parameter.numel(), tensors - 1
        if min(numbers, tensors) < 0:
            raise CheckpointError("the named architecture is far larger than the file's weights")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def _torchvision(name: str, options: dict[str, Any]) -> nn.Module:
    models = optional("torchvision.models")
    if unknown := options.keys() - _TORCHVISION_OPTIONS:
        raise ValueError(f"unknown options {sorted(unknown)}")
    channels = options.pop("in_chans", 3)
    if "weights_backbone" in models.get_model_builder(name).__wrapped__.__annotations__:
        options["weights_backbone"] = None
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = False
    model: nn.Module = models.get_model(name, weights=None, **options)
    if channels != 3:
        stem: Any = next(m for m in model.modules() if isinstance(m, nn.modules.conv._ConvNd))
        stem.weight = nn.Parameter(torch.empty(stem.out_channels, channels, *stem.kernel_size))
        stem.in_channels = channels
        nn.init.kaiming_normal_(stem.weight)
    return model


def _timm(name: str, options: dict[str, Any]) -> nn.Module:
    timm = optional("timm")
    if ":" in name or "/" in name or not timm.is_model(name):
        raise ValueError("timm has no such model")
    if unsafe := [
        key for key in options if any(word in key for word in ("pretrained", "path", "dir", "file"))
    ]:
        raise ValueError(f"{unsafe[0]} is not an option that a file may set")
    return timm.create_model(name, pretrained=False, **options)


def transformers_class(name: str) -> Any:
    transformers = optional("transformers")
    found = getattr(transformers, name, None) if name.isidentifier() else None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise CheckpointError(
            f"transformers has no model class {name[:100]!r}, and growkit runs no code from a model's "
            "folder; load it yourself and use growkit.expand, or pass --model module:factory"
        )
    return found


def without_code(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    safe = {
        key: value for key, value in config.items() if not any(word in str(key) for word in _UNSAFE_CONFIG)
    }
    return {key: without_code(value) for key, value in safe.items()}


def _transformers(name: str, options: dict[str, Any]) -> nn.Module:
    kind = transformers_class(name)
    model = kind(kind.config_class.from_dict(without_code(options["config"])))
    if options.get("generation_config"):
        model.generation_config = type(model.generation_config).from_dict(options["generation_config"])
    return model


def _own(name: str, options: dict[str, Any]) -> nn.Module:
    from growkit.models import MODELS

    return MODELS[name](**options)


def suggest_architecture(model: nn.Module) -> Architecture | None:
    """What a model's class and shapes say it is. Saving checks that this really rebuilds it."""
    library = type(model).__module__.partition(".")[0]
    settings = vars(model).get("pretrained_cfg")
    if library == "timm" and settings:
        name = ".".join(part for part in (settings["architecture"], settings.get("tag")) if part)
        options = {"num_classes": model.num_classes, **index.options_for(f"timm:{name}", model.state_dict())}
        return Architecture("timm", name, options)
    if library == "torchvision":
        for match in index.matches(model.state_dict()):
            if match.library == library:
                flags = {key: vars(model)[key] for key in ("transform_input",) if key in vars(model)}
                return Architecture(library, match.name, match.options | flags)
    return None


def with_classes(model: nn.Module, num_classes: int, seed: int = 0) -> nn.Module:
    """A copy of a classifier that has not been grown yet, with a new head for this many classes."""
    history = history_of(model)
    architecture = history.architecture if history else None
    if history is None or architecture is None or history.steps:
        raise RequestError("only an ungrown torchvision, timm or transformers classifier can take a new head")
    options = {**architecture.options, "num_classes": num_classes}
    if architecture.library == "transformers":
        config: Any = copy.deepcopy(model.config)
        config.num_labels = num_classes
        options = {"config": config.to_dict()}
    architecture = replace(architecture, options=options)
    fresh = build(architecture, seed=seed)
    old, new = named_tensors(model), named_tensors(fresh)
    swap_tensors(
        fresh, {n: t.detach().clone() for n, t in old.items() if n in new and new[n].shape == t.shape}
    )
    History(architecture, confirmed=True, inputs=history.inputs).attach(fresh)
    return fresh
