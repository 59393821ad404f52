"""Open a checkpoint file, a model folder or a hub id as a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from growkit.apply.copying import copy_with
from growkit.apply.step_limit import watch_optimizers
from growkit.errors import CheckpointError, some
from growkit.integrations import diffusers, hub, timm
from growkit.pipeline.analysis import core_of
from growkit.pipeline.history import Architecture, History, history_of
from growkit.pipeline.recognition import suggest_architecture
from growkit.sources import distributed, keys, naming, sharded
from growkit.sources.architectures import build
from growkit.sources.correction import replanned
from growkit.sources.edits import Edits, apply_early, apply_late, module_at
from growkit.sources.examples import example_for
from growkit.sources.pretrained import read_pretrained
from growkit.sources.replay import assign, best_spelling, fitted, refusing_misfits, replay
from growkit.sources.stored_settings import before_growth
from growkit.sources.weights import check_growable, check_numbers, read_json, read_weights, without_wrappers
from growkit.store import metadata, run_note
from growkit.store.files import PICKLE_SUFFIXES, PathLike, find
from growkit.store.metadata import Tensors
from growkit.store.writing import INDEX
from growkit.trace.example import Example

_SIZES = ("num_classes", "in_chans")
_USUAL_NAMES = (
    "growkit.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    diffusers.WEIGHTS,
    f"{diffusers.WEIGHTS}.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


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
    # What `load` should warn of.
    warnings: list[str] = field(default_factory=list)
    # Says what else a training checkpoint has.
    left_out: str = ""

    @cached_property
    def example(self) -> Example:
        return example_for(core_of(self.model), self.shapes)


def locate(source: PathLike) -> Path:
    """The weights file, or index of shards, that a source stands for."""
    path = Path(source)
    try:
        if not path.exists() and isinstance(source, str) and hub.is_hub_id(source):
            path = hub.download(source)
        if not path.is_dir():
            return path
        if distributed.is_checkpoint(path):
            return path / distributed.METADATA
        diffusers.check_not_pipeline(path)
        usual = [file for name in _USUAL_NAMES if (file := find(path, name))]
        found = usual[:1] or [
            f for f in sorted(path.iterdir()) if f.suffix.lower() in (".safetensors", *PICKLE_SUFFIXES)
        ]
    except OSError as error:
        raise CheckpointError(f"can't read {source}: {error.strerror}") from error
    if len(found) != 1:
        what = (
            f"several weights files ({some([file.name for file in found])}); name one"
            if found
            else "no weights"
        )
        raise CheckpointError(f"{source} contains {what}")
    return found[0]


def open_source(
    source: PathLike,
    model: nn.Module | str | None = None,
    input_shapes: Sequence[Sequence[int]] = (),
    fallback: str | None = None,
    *,
    lazy: bool = False,
) -> Source:
    """The architecture comes from `model`, growkit's metadata, config.json, `fallback`, the shapes.

    With `lazy`, the large weights of a sharded transformers folder stay on disk.
    """
    path, notes = locate(source), []
    if lazy and model is None and path.name == INDEX and "model_type" in _settings(path):
        try:
            return Source(sharded.open_lazily(path), path, input_shapes, has_folder=True)
        except sharded.NeedsMemory as reason:
            notes = [f"the shards were read into memory, since {reason}"]
    weights = read_weights(path)
    record = metadata.decode(weights.metadata, path, History.from_dict)
    tensors, extras = metadata.split_extras(weights.tensors)
    if record is None:
        check_growable(tensors, path)
        check_numbers(tensors, path)
    settings = _settings(path) if model is None and record is None else {}
    if "model_type" in settings:
        pretrained, left = read_pretrained(settings, without_wrappers(tensors), path.parent)
        stored = read_json(file) if (file := find(path.parent, run_note.FILE)) else {}
        run_note.attach(pretrained, stored)
        return Source(
            pretrained,
            path,
            input_shapes,
            notes + left,
            stored_notes=run_note.attached(pretrained),
            has_folder=True,
            warnings=left,
            left_out=weights.left_out,
        )
    if timm.is_config(settings):
        tensors = timm.without_background_class(settings, tensors)
    if model is None and record is None and not _is_library_config(settings):
        model = fallback
    record = record or metadata.Record(History())
    if isinstance(model, str) and naming.is_factory(model):
        model = naming.from_factory(model, before_growth(weights.hyperparameters, record.history.plans))
    architecture = _architecture(model, record, settings, tensors, path)
    if architecture is None:
        assert isinstance(model, nn.Module)
        model = copy_with(model, {})
    else:
        model = build(architecture, tensors, blank=True)
    core, guesses = core_of(model), list[str]()
    if diffusers.is_config(settings):
        tensors = diffusers.current_keys(core, tensors)
    if not record.class_name:
        tensors, guesses = keys.adapt(core, best_spelling(core, tensors))
    restore(core, record, tensors, architecture)
    run_note.attach(core, record.notes)
    if timm.is_config(settings):
        timm.adopt_config(core, settings)
    notes = [_assumption(architecture)] if architecture and architecture.inferred else []
    guesses += _other_classes(core, record)
    is_stock = record.class_name and path.name in _USUAL_NAMES and _is_library_config(_settings(path))
    has_folder = bool(is_stock) or _is_library_config(settings) or path.name == "growkit.safetensors"
    return Source(
        model.eval(),
        path,
        input_shapes,
        notes + guesses,
        extras,
        record.notes,
        has_folder,
        guesses,
        weights.left_out,
    )


def _is_library_config(settings: dict[str, Any]) -> bool:
    return timm.is_config(settings) or diffusers.is_config(settings)


def _other_classes(model: nn.Module, record: metadata.Record[History]) -> list[str]:
    found = {path: type(module_at(model, path)).__name__ for path in map(str, record.weightless)}
    other = [
        f"{path} ({name}, not {record.weightless[path]})"
        for path, name in found.items()
        if name != record.weightless[path]
    ]
    return [f"the model's layers are not those that were saved: {some(other)}"] * bool(other)


def _settings(path: Path) -> dict[str, Any]:
    config = find(path.parent, "config.json")
    return read_json(config) if config and config.is_file() else {}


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
        return replace(architecture, options=options | sizes)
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


def _assumption(architecture: Architecture) -> str:
    text = f"the weights were taken for {architecture}"
    if architecture.alternatives:
        text += f"; they also fit {some(architecture.alternatives)}, which grow alike (choose with --model)"
    return text


def restore(
    model: nn.Module, record: metadata.Record[History], tensors: Tensors, built_as: Architecture | None
) -> None:
    """Bring a model, in place, to the stored size and weights. It may have made the first steps already."""
    own, stored = history_of(model) or History(), record.history
    done = len(own.plans) if record.class_name else 0
    if own.plans[:done] != stored.plans[:done]:
        raise CheckpointError(
            "the model has grown in another way than the file; build it at its original size"
        )
    plans, size = stored.plans[done:], sum(tensor.numel() for tensor in tensors.values())
    is_corrected = stored.architecture and stored.architecture.inferred and built_as != stored.architecture
    architecture = built_as or own.architecture
    if architecture is None and not own.plans:
        architecture = suggest_architecture(model) or (None if is_corrected else stored.architecture)
    with refusing_misfits("edit"):
        edits = Edits.decode(record.edits)
        apply_early(model, Edits() if done else edits, size)
    if is_corrected and not done:
        edits.settings = {}  # They are named for another class.
        plans = replanned(model, stored, size)
    else:
        replay(model, plans, size, edits)
    with refusing_misfits("edit"):
        apply_late(model, edits, tensors, size)
    assign(model, fitted(model, tensors), record.buffer_dtypes)
    if plans:
        watch_optimizers()  # A state that was saved just after the growth may be loaded next.
    confirmed = built_as is not None or own.confirmed
    history = replace(
        stored if record.class_name else own, examples=stored.examples or own.examples, report=None
    )
    replace(history, architecture=architecture, confirmed=confirmed, plans=(*own.plans, *plans)).attach(model)
