"""Open a checkpoint file, a model folder or a hub id as a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import nn

from growkit.apply.copying import copy_with
from growkit.errors import Attempt, CheckpointError
from growkit.integrations import diffusers, hub, timm
from growkit.integrations.json_files import read_json
from growkit.pipeline.analysis import core_of
from growkit.pipeline.history import Architecture, History, history_of
from growkit.sources import keys, naming, sharded
from growkit.sources.architectures import build
from growkit.sources.differences import computes_the_same
from growkit.sources.examples import example_for
from growkit.sources.loading import check_layers, restore
from growkit.sources.locating import locate, settings_beside
from growkit.sources.pretrained import Pretrained, read_pretrained
from growkit.sources.replay import best_spelling
from growkit.sources.stored_settings import before_growth
from growkit.sources.unused import PREFIX
from growkit.sources.weights import (
    Weights,
    check_growable,
    check_numbers,
    read_weights,
    without_wrappers,
)
from growkit.store import metadata, run_note
from growkit.store.files import PathLike, find, is_safetensors
from growkit.store.metadata import Tensors
from growkit.trace.example import Example

# By its key in the notes, the reader of each stored thing that is more than a network. It gets the network,
# the extra tensors and the notes. Readers stand above this package, so they are named and not imported.
READERS = {
    "classifier": "growkit.recipes.learning.storage:restore",
    "routed": "growkit.sparse.routed_model:RoutedModel.restore",
}
_SIZES = ("num_classes", "in_chans")


@dataclass
class Source:
    model: nn.Module
    # The file that the weights came from, or their index.
    path: Path
    shapes: Sequence[Sequence[int]] = ()
    notes: list[str] = field(default_factory=list)
    # What was stored beside the model: tensors, and JSON.
    extras: Tensors = field(default_factory=dict)
    stored_notes: dict[str, Any] = field(default_factory=dict)
    # The file's folder is the model's own, so that the other files there belong to it.
    has_folder: bool = False
    # Says what else a training checkpoint has.
    left_out: str = ""
    # The checkpoint's weights that the model has no place for.
    unused: Tensors = field(default_factory=dict)
    # Names of classes that the user's own code has stored with the weights.
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def folder(self) -> Path | None:
        """The folder of the weights, if it is the model's own."""
        return self.path.parent if self.has_folder else None

    @property
    def kind(self) -> str | None:
        """What the file holds, if that is more than a network: a key of `READERS`."""
        return next((kind for kind in READERS if kind in self.stored_notes), None)

    def whole_model(self) -> nn.Module:
        """Return what the file holds: its network, or the classifier or routed model around that."""
        if self.kind is None:
            return self.model
        return resolve_name(READERS[self.kind])(self.model, self.extras, self.stored_notes)

    @cached_property
    def example(self) -> Example:
        return example_for(core_of(self.model), self.shapes)

    @property
    def architecture(self) -> Architecture | None:
        return (history_of(core_of(self.model)) or History()).architecture


def open_source(
    source: PathLike,
    model: nn.Module | str | None = None,
    input_shapes: Sequence[Sequence[int]] = (),
    fallback: str | None = None,
    *,
    lazy: bool = False,
    may_guess: bool = False,
    trust_remote_code: bool | None = None,
) -> Source:
    """Open a model. Its architecture comes from `model`, growkit's metadata, config.json, or the shapes.

    Args:
        fallback: The architecture of bare weights, in place of what their shapes say.
        lazy: The large weights of a transformers folder stay on disk.
        may_guess: Any of the networks that fit will do, since they grow alike.
        trust_remote_code: Whether to run a folder's own code. With None, such a folder is refused.
    """
    opened = _open(locate(source), model, fallback, lazy, trust_remote_code)
    opened.shapes = input_shapes
    if (architecture := opened.architecture) and (doubt := naming.doubt_about(architecture)):
        if not may_guess:
            flag = "module:factory" if architecture.unknown else architecture
            is_bare = not architecture.unknown and not (history_of(opened.model) or History()).plans
            ways = f"the file name {architecture.name}{opened.path.suffix}, " * is_bare + f"--model {flag}"
            raise CheckpointError(
                f"can't tell which network {source} is: {doubt}. Say which, as with {ways} or "
                f"growkit.load({os.fspath(source)!r}, {naming.model_argument(architecture)})"
            )
        opened.notes.append(f"{doubt}. They grow alike; say which it is when you load it")
    elif architecture and architecture.inferred:
        opened.notes.append(f"the weights are those of {architecture}")
    return opened


def _open(
    path: Path,
    model: nn.Module | str | None,
    fallback: str | None,
    lazy: bool,
    trust_remote_code: bool | None,
) -> Source:
    notes = []
    if lazy and model is None and sharded.is_worth_streaming(path) and "model_type" in settings_beside(path):
        try:
            return _of_transformers(sharded.open_lazily(path, trust_remote_code), path)
        except sharded.NeedsMemory as reason:
            notes = [] if is_safetensors(path) else [f"the shards were read into memory, since {reason}"]
    weights = read_weights(path)
    record = metadata.decode(weights.metadata, path, History.from_dict)
    if record is None:
        check_growable(weights.tensors, path)
        check_numbers(weights.tensors, path)
    settings = settings_beside(path) if model is None and record is None else {}
    if "model_type" in settings:
        tensors = without_wrappers(weights.tensors)
        opened = _of_transformers(read_pretrained(settings, tensors, path.parent, trust_remote_code), path)
    else:
        if model is None and record is None and not _is_library_config(settings):
            model = fallback
        opened = _built(path, weights, record or metadata.Record(History()), settings, model)
        if record is None:
            _rule_out_alternatives(opened, weights)
    return replace(opened, notes=notes + opened.notes, left_out=weights.left_out, labels=weights.labels)


def _of_transformers(pretrained: Pretrained, path: Path) -> Source:
    model, unused, notes = pretrained
    run_note.attach(model, read_json(file) if (file := find(path.parent, run_note.FILE)) else {})
    return Source(
        model, path, notes=notes, stored_notes=run_note.attached(model), has_folder=True, unused=unused
    )


def _built(
    path: Path,
    weights: Weights,
    record: metadata.Record[History],
    settings: dict[str, Any],
    given: nn.Module | str | None,
) -> Source:
    """Build the model by its name, or copy the user's, and bring it to the file's size and weights."""
    tensors, extras = metadata.split_extras(weights.tensors)
    if timm.is_config(settings):
        tensors = timm.without_background_class(settings, tensors)
    if isinstance(given, str) and naming.is_factory(given):
        given = naming.from_factory(given, before_growth(weights.hyperparameters, record.history.plans))
    if (architecture := _architecture(given, record, settings, tensors, path)) is None:
        assert isinstance(given, nn.Module)
        model = copy_with(given, {})
    else:
        model = build(architecture, tensors, blank=True)
    core = core_of(model)
    if diffusers.is_config(settings):
        tensors = diffusers.current_keys(core, tensors)
    if not record.class_name:
        tensors = best_spelling(core, tensors)
        if architecture and (heads := keys.wrap_heads(core, tensors)):
            architecture = replace(architecture, inferred=True, unknown=heads)
        tensors = keys.reparametrise(core, tensors)
    restore(core, record, tensors, architecture)
    if given is not None:
        check_layers(core, record, path)
    run_note.attach(core, record.notes)
    if timm.is_config(settings):
        timm.adopt_config(core, settings)
    is_stock = record.class_name and path.name in hub.WEIGHTS and _is_library_config(settings_beside(path))
    return Source(
        model.eval(),
        path,
        extras={key: tensor for key, tensor in extras.items() if not key.startswith(PREFIX)},
        stored_notes=record.notes,
        has_folder=bool(is_stock) or _is_library_config(settings) or path.name == hub.OWN_WEIGHTS,
        unused={key.removeprefix(PREFIX): t for key, t in extras.items() if key.startswith(PREFIX)},
    )


def _rule_out_alternatives(opened: Source, weights: Weights) -> None:
    """Forget the other networks that fit bare weights, if with these weights all compute the same."""
    if not (architecture := opened.architecture) or not architecture.alternatives:
        return
    with Attempt("running the other networks that fit"):
        # The least like the chosen one come last, and are the likeliest to differ.
        for name in reversed(architecture.alternatives):
            other = _built(opened.path, weights, metadata.Record(History()), {}, name)
            if not computes_the_same(opened.model, other.model):
                return
        history = history_of(opened.model) or History()
        replace(history, architecture=replace(architecture, alternatives=[])).attach(opened.model)


def _is_library_config(settings: dict[str, Any]) -> bool:
    return timm.is_config(settings) or diffusers.is_config(settings)


def _architecture(
    model: nn.Module | str | None,
    record: metadata.Record[History],
    settings: dict[str, Any],
    tensors: Tensors,
    path: Path,
) -> Architecture | None:
    """None if the user has built the model."""
    stored = record.history.architecture
    if isinstance(model, str):
        architecture = naming.named(model, tensors)
        # The file's shapes are those after growth, and the model is built as it was before.
        sizes = {key: value for key, value in stored.options.items() if key in _SIZES} if stored else {}
        options = {
            key: value for key, value in architecture.options.items() if not (stored and key in _SIZES)
        }
        architecture = replace(architecture, options=options | sizes)
        # A name says nothing of a head that was replaced.
        return (
            replace(architecture, inferred=True, unknown=stored.unknown)
            if stored and stored.unknown
            else architecture
        )
    if model is not None:
        core_of(model)
        return None
    if stored:
        return stored
    if record.class_name:
        raise CheckpointError(
            f"{path} contains a {record.class_name[:100]}, which growkit can't build by name; build it at "
            "its original size and pass it as model=, or as --model module:factory"
        )
    if timm.is_config(settings):
        return naming.from_timm_config(settings, tensors)
    if diffusers.is_config(settings):
        return Architecture("diffusers", str(settings["_class_name"]), {"config": diffusers.public(settings)})
    return naming.inferred(tensors, path)
