"""What a training checkpoint has beside the model: optimizers, averaged weights and settings."""

import argparse
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.api.carry import carry
from growkit.errors import CheckpointError, refusing
from growkit.plan.change import Change
from growkit.sources import saving
from growkit.sources.differences import same_weights
from growkit.sources.pickles import unpickle
from growkit.sources.stored_optimizer import StoredOptimizer, candidates_for, is_optimizer_state
from growkit.sources.weights import RECORD_KEY, read_json, read_weights
from growkit.store.files import atomic
from growkit.store.metadata import Tensors
from growkit.trace import attributes

_TRAINER_OPTIMIZER, _TRAINER_STATE = "optimizer.pt", "trainer_state.json"
# These say nothing of the model's size.
_TRAINER_FILES = ("scheduler.pt", "scaler.pt", "training_args.bin", "rng_state*.pth")


@dataclass
class _Copy:
    """One more set of the model's weights: the keys of a dictionary that have a prefix, or a list."""

    holder: Any
    prefix: str
    keys: list[str]
    # None if they are the model's own.
    tensors: Tensors | None

    def put_back(self, model: nn.Module) -> None:
        tensors = model.state_dict() if self.tensors is None else self.tensors
        if isinstance(self.holder, list):
            self.holder[:] = [tensors[name] for name, _ in model.named_parameters() if name in tensors]
            return
        for key in self.keys:
            del self.holder[self.prefix + key]
        self.holder.update({self.prefix + key: tensor for key, tensor in tensors.items()})


def _parts(value: Any, place: str = "", depth: int = 6) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | argparse.Namespace) and depth:
        yield place, value
        if not isinstance(value, argparse.Namespace) and not is_optimizer_state(value):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _parts(item, f"{place}/{key}".lstrip("/"), depth - 1)


def _copies_in(part: Any, model: nn.Module) -> Iterator[_Copy]:
    own, parameters = model.state_dict(), dict(model.named_parameters())
    if isinstance(part, list):
        for named in (parameters, {name: p for name, p in parameters.items() if p.requires_grad}):
            if part and [getattr(item, "shape", None) for item in part] == [p.shape for p in named.values()]:
                yield _Copy(part, "", [], dict(zip(named, part, strict=True)))
                return
    first = next(iter(parameters))
    for key in part if isinstance(part, dict) else ():
        if f".{key}".endswith(f".{first}"):
            prefix = key.removesuffix(first)
            tensors = {name: t for name in own if isinstance(t := part.get(prefix + name), torch.Tensor)}
            if all(name in tensors and tensors[name].shape == p.shape for name, p in parameters.items()):
                yield _Copy(part, prefix, list(tensors), None if same_weights(own, tensors) else tensors)


class TrainingState:
    """Make one before the model grows. Let it `check` the changes, and `follow` once they are made."""

    def __init__(self, file: Path, model: nn.Module) -> None:
        with refusing(CheckpointError, f"can't read {file} without running code"):
            self.content = unpickle(file)
        self.file, self.model, parts = file, model, list(_parts(self.content))
        self.settings = [part for _, part in parts if not is_optimizer_state(part)]
        self.copies = [copy for _, part in parts for copy in _copies_in(part, model)]
        self.optimizers, self.stored, self.notes = list[StoredOptimizer](), [], []
        for place, part in parts:
            if not is_optimizer_state(part):
                continue
            with refusing(CheckpointError, f"the optimizer's state in {file} is damaged"):
                candidates = candidates_for(part, model)
            if candidates:
                self.optimizers.append(StoredOptimizer(part, model, candidates))
                self.stored.append(part)
            else:
                self.notes.append(f"{place} is not an optimizer of this model, and stays as it is")
        if self.notes and not self.optimizers:
            raise CheckpointError(
                f"the optimizer's state in {file} does not fit the model's parameters; name the whole model "
                "with --model, or write the weights alone to a .safetensors file"
            )

    def check(self, changes: Sequence[Change]) -> None:
        for optimizer in self.optimizers:
            for change in changes:
                optimizer.check(change)

    def follow(self, changes: Sequence[Change]) -> None:
        for copy in self.copies:
            copy.tensors = copy.tensors and carry(self.model, copy.tensors, "weights")
        for path, (old, new) in (item for change in changes for item in change.attributes.items()):
            home, _, rest = path.partition(".")
            if rest and not isinstance(getattr(self.model, home), nn.Module):
                for settings in self.settings:
                    _restate(
                        vars(settings) if isinstance(settings, argparse.Namespace) else settings,
                        rest,
                        old,
                        new,
                    )

    def _grown(self) -> Any:
        for copy in self.copies:
            copy.put_back(self.model)
        for stored, optimizer in zip(self.stored, self.optimizers, strict=True):
            stored.update(optimizer.state_dict(self.model))
        return self.content

    def check_writable(self, target: Path) -> None:
        own = [copy for copy in self.copies if copy.tensors is None]
        if not own or any(copy.holder is self.content for copy in own):
            raise CheckpointError(
                f"{self.file} is not a dictionary with the model's state_dict under a key, and growkit "
                f"writes a model alone as safetensors only; end {target.name} in .safetensors"
            )

    def write(self, target: Path, overwrite: bool) -> None:
        """The same checkpoint with grown contents, and the metadata by which `load` builds the model."""
        with atomic(target, overwrite=overwrite) as staged:
            saving.write_checkpoint(self.model, weights := staged.with_name("model.safetensors"))
            torch.save({**self._grown(), RECORD_KEY: read_weights(weights).metadata}, staged)
            if all(
                copy.tensors for _, part in _parts(unpickle(staged)) for copy in _copies_in(part, self.model)
            ):
                raise CheckpointError(
                    "the file does not read back as it was written; the disk may be failing"
                )

    def write_for_trainer(self, folder: Path) -> None:
        source = self.file.parent
        torch.save(self._grown(), folder / _TRAINER_OPTIMIZER)
        for file in (file for pattern in _TRAINER_FILES for file in source.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
        # The best checkpoint so far has the old size, and the Trainer would load it in the end.
        state = read_json(source / _TRAINER_STATE)
        state |= {key: None for key in state if key.startswith("best_")}
        (folder / _TRAINER_STATE).write_text(json.dumps(state, indent=2))


def trainer_optimizer(folder: Path) -> Path | None:
    """The file with the optimizer's state, if this is a checkpoint of transformers' Trainer."""
    is_checkpoint = all((folder / name).is_file() for name in (_TRAINER_OPTIMIZER, _TRAINER_STATE))
    return folder / _TRAINER_OPTIMIZER if is_checkpoint else None


def _restate(settings: Any, path: str, old: Any, new: Any) -> None:
    """The user's code may build the model from such an entry, as Lightning does from `hyper_parameters`."""
    key = path.partition(".")[0]
    if isinstance(settings, dict) and key in settings:
        holder = nn.Module()
        vars(holder)[key] = settings[key]
        with suppress(LookupError, ValueError):
            if type(found := attributes.read(holder, path)) is type(old) and found == old:
                attributes.write(holder, path, new)
                settings[key] = vars(holder)[key]
