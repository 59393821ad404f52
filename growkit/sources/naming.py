"""Find out which model a set of weights belongs to."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from growkit.errors import CheckpointError, RequestError, refusing, some
from growkit.integrations import index, timm
from growkit.integrations.configs import from_arguments
from growkit.integrations.keys import standard_keys
from growkit.integrations.libraries import optional
from growkit.integrations.training_checkpoints import is_lightning_class
from growkit.pipeline.history import Architecture
from growkit.sources.weights import spellings
from growkit.store.metadata import Tensors

_LIBRARIES = ("torchvision", "timm")


def _spellings(tensors: Tensors) -> Iterator[Tensors]:
    yield from spellings(tensors)
    for standard in standard_keys(tensors):
        yield from spellings(standard) if standard.keys() != tensors.keys() else ()


def is_factory(name: str) -> bool:
    return ":" in name and name.partition(":")[0].strip().lower() not in _LIBRARIES


@contextmanager
def imported(spec: str, wanted: str) -> Iterator[Any]:
    """Yield what `module:name` or `path/to/file.py:name` stands for. Only a user names one, never a file.

    Meanwhile its folder is on the path, and a failure is a refusal to make the `wanted` thing.
    """
    home, _, attribute = spec.rpartition(":")
    is_file = home.endswith(".py")
    sys.path.insert(0, entry := os.path.abspath(Path(home).parent if is_file else Path()))
    try:
        with refusing(RequestError, f"can't make {wanted} from {spec}"):
            yield attrgetter(attribute)(
                _import_file(Path(home)) if is_file else importlib.import_module(home)
            )
    finally:
        with suppress(ValueError):
            sys.path.remove(entry)


def from_factory(spec: str, hyperparameters: dict[str, Any] | None = None) -> nn.Module:
    """Call `module:factory` or `path/to/file.py:factory`, and return its model.

    A LightningModule's class is called with the checkpoint's `hyperparameters`, as Lightning calls it.
    """
    with imported(spec, "a model") as factory:
        if hyperparameters and is_lightning_class(factory):
            factory = from_arguments(factory, hyperparameters)
        model = factory if isinstance(factory, nn.Module) else factory()
    if not isinstance(model, nn.Module):
        raise RequestError(f"{spec} returned {type(model).__name__}, not a torch.nn.Module")
    return model


def _import_file(file: Path) -> ModuleType:
    """Import this very file: under its own name, unless another module has that."""
    file, name = file.resolve(strict=True), file.stem
    taken = getattr(sys.modules[name], "__file__", None) or "" if name in sys.modules else file
    if Path(taken).resolve() != file:
        name += "_" + hashlib.sha256(os.fsencode(file)).hexdigest()[:12]
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def named(name: str, tensors: Tensors) -> Architecture:
    """`resnet18`, `torchvision:resnet18` or `timm:resnet18`, with the classes and channels of the weights."""
    library, _, name = name.strip().lower().removeprefix("timm/").rpartition(":")
    fitting = [match for spelling in _spellings(tensors) for match in index.matches(spelling)]
    for match in fitting:
        if match.name == name.partition(".")[0] and library in ("", match.library):
            return Architecture(match.library if "." not in name else "timm", name, match.options)
    library = library or next((found for found in _LIBRARIES if index.knows(f"{found}:{name}")), "")
    if not library and name in optional("torchvision.models").list_models():
        library = "torchvision"
    if not library and not optional("timm").is_model(name):
        raise RequestError(
            f"neither torchvision nor timm has a model {name!r}; for your own, give module:factory"
        )
    library = library or "timm"
    found = (index.options_for(f"{library}:{name}", spelling) for spelling in _spellings(tensors))
    return Architecture(library, name, next(filter(None, found), {}))


def from_timm_config(settings: dict[str, Any], tensors: Tensors) -> Architecture:
    name, defaults, options = timm.read_config(settings)
    architecture = named(f"timm:{name}", tensors)
    return replace(architecture, options=defaults | architecture.options | options)


def inferred(tensors: Tensors, path: Path) -> Architecture:
    """The best match by keys and shapes, if the grown weights would be right for every other match too."""
    found = next(filter(None, map(index.matches, _spellings(tensors))), None)
    if not found:
        raise CheckpointError(
            f"can't tell which model {path} is: its keys ({some(list(tensors), 2)}) and shapes match no "
            "torchvision or timm model exactly; name it with --model NAME or --model module:factory"
        )
    # As torchvision and timm call their downloads: resnet18-f37072fd.pth, resnet18.a1_in1k.safetensors.
    stem = re.sub(r"-[0-9a-f]{8,}$", "", path.name.lower().partition(".")[0])
    found = [match for match in found if match.name == stem] or found
    labels = [f"{match.library}:{match.name}" for match in found]
    if len({match.plan for match in found}) > 1:
        raise CheckpointError(
            f"{path} fits several models that would grow differently; choose one with --model: "
            + ", ".join(labels)
        )
    if found[0].options.get("transform_input"):
        # The pretrained weights were trained with it, and the constructor's default is without.
        is_download = re.fullmatch(r"\w+-[0-9a-f]{8}\.pth", path.name)
        labels = labels[:1] if is_download else [*labels, f"{labels[0]}(transform_input=False)"]
    return Architecture(*found[0][:3], inferred=True, alternatives=labels[1:])


def doubt_about(architecture: Architecture | None) -> str:
    """Say what the weights leave open about their network. Empty if they leave nothing open."""
    doubts = []
    if architecture and architecture.alternatives:
        names = some([str(architecture), *architecture.alternatives], 8)
        doubts += [f"the weights fit {names}, which do not all compute the same"]
    if architecture and architecture.unknown:
        doubts += [f"{some(architecture.unknown)} is a Sequential, whose layers without weights left no keys"]
    return ", and ".join(doubts)


def model_argument(architecture: Architecture) -> str:
    """Return the `model=` argument with which `load` opens weights that leave their network open."""
    return (
        "model=<your model at its original size>" if architecture.unknown else f"model={str(architecture)!r}"
    )
