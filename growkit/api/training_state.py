"""Grow what a training checkpoint has beside the model: optimizers, averaged weights and settings."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from growkit.api.carry import carry
from growkit.api.freezing import new_entries
from growkit.apply.optimizer import keep_only
from growkit.errors import Attempt, CheckpointError, RequestError, refusing
from growkit.integrations import training_checkpoints as libraries
from growkit.integrations.configs import library_config
from growkit.integrations.json_files import read_json
from growkit.integrations.transformers import has_config
from growkit.pipeline.growth import Growth
from growkit.plan.change import Change, origin_by, renamed_by
from growkit.sources import distributed, saving, stored_settings
from growkit.sources.differences import same_weights
from growkit.sources.optimizer_matching import match
from growkit.sources.pickles import save_pickle, unpickle
from growkit.sources.stored_optimizer import StoredOptimizer
from growkit.sources.stored_parts import Part, is_optimizer_state, parts_of
from growkit.sources.stored_weights import SetFinder, WeightSet, is_near
from growkit.sources.weights import RECORD_KEY, read_weights
from growkit.store.files import atomic
from growkit.trace.example import Examples
from growkit.trace.restore import restoring
from growkit.verify.precision import TOLERANCES, promote
from growkit.verify.reference import Reference, widen_example


class TrainingState:
    """Make one before the model changes. Let it `prepare` for a growth, and `follow` that once it is made."""

    def __init__(self, file: Path, model: nn.Module) -> None:
        self.file, self.model, self.notes = file, model, list[str]()
        self.content = _read(file)
        self.parts = parts_of(self.content)
        finder, weights = SetFinder(model), model.state_dict()
        self.sets = [found for part in self.parts for found in finder.sets_in(part)]
        self.own = [found for found in self.sets if _is_own(found, weights)]
        self.optimizers: list[StoredOptimizer] = []

    def check_writable(self, target: Path) -> None:
        is_bare = not distributed.is_index(self.file) and any(s.part.value is self.content for s in self.own)
        if not self.own or is_bare:
            raise CheckpointError(
                f"{self.file} is not a dictionary with the model's state_dict under a key, and growkit "
                f"writes a model alone as safetensors only; end {target.name} in .safetensors"
            )

    def prepare(self, changes: Sequence[Change]) -> None:
        """Match everything with the model's tensors, and refuse what could not follow the changes."""
        weights = SetFinder(self.model).weights
        self._fills = [(found, found.fill(weights)) for found in self.sets if found not in self.own]
        self._arguments = stored_settings.constructor_settings(self.parts, self.model)
        others, new = self._other_models(), _with_new_entries(self.model)
        self._stored = []
        groups = [
            Part({"state": {}, "param_groups": each}) for each in libraries.finetuning_groups(self.content)
        ]
        for part in (part for part in (*self.parts, *groups) if is_optimizer_state(part.value)):
            with refusing(CheckpointError, f"the optimizer's state in {self.file} is damaged"):
                named = libraries.with_known_names(self.content, part.value)
                candidates = match(named, part.place, self.model, list(others.values()), new)
                self.optimizers += [StoredOptimizer(part.value, self.model, candidates)] if candidates else []
            if candidates:
                self._stored.append(part.value)
            elif not others:
                raise CheckpointError(
                    f"the state of {part.place or 'the optimizer'} does not fit the model's parameters; name "
                    "the whole model with --model, or write the weights alone to a .safetensors file"
                )
            else:
                self.notes.append(f"{part.place} is another model's optimizer, and stays as it is")
        for optimizer in self.optimizers:
            for change in changes:
                optimizer.check(change)
        self._check_leftovers(changes, weights, set(others))
        trained = {name for optimizer in self.optimizers for name in optimizer.names()}
        is_frozen = new and set(new) <= trained < {name for name, _ in self.model.named_parameters()}
        # In a run under `freeze_old`, what trained besides the new parameters.
        self._also = trained - set(new) if is_frozen else None
        count = len(self.optimizers) - len(groups)
        self.notes.insert(
            0, f"{count} optimizer(s) and {len(self._fills)} other set(s) of the weights grew too"
        )

    def _leftovers(self) -> Iterator[tuple[Part, Any, torch.Tensor]]:
        """The tensors that are in no set of the weights, and in no optimizer."""
        taken = {(id(found.part.value), key) for found in self.sets for key in found.keys.values()}
        for part in self.parts:
            for key, value in part.items():
                if torch.is_tensor(value) and (id(part.value), key) not in taken:
                    yield part, key, value

    def _other_models(self) -> dict[str, dict[str, torch.Size]]:
        """The parameters' shapes of each other model in the file, such as a discriminator, by its place."""
        found: dict[str, dict[str, torch.Size]] = {}
        for part, key, tensor in self._leftovers():
            if isinstance(key, str) and tensor.is_floating_point() and "running_" not in key:
                found.setdefault(part.place, {})[key] = tensor.shape
        return {
            place: shapes for place, shapes in found.items() if any(key.endswith("weight") for key in shapes)
        }

    def _check_leftovers(
        self, changes: Sequence[Change], weights: dict[str, torch.Tensor], others: set[str]
    ) -> None:
        """Refuse a tensor that may stand for weights that change, since it would stay as they were."""
        changed: dict[torch.Size, list[torch.Tensor]] = {}
        for name in _changed(changes, list(weights)):
            changed.setdefault(weights[name].shape, []).append(weights[name])
        total = sum(parameter.numel() for parameter in self.model.parameters())
        for part, key, tensor in self._leftovers():
            alike = changed.get(tensor.shape, []) if tensor.ndim > 1 else []
            is_suspect = any(part.place not in others or is_near([(tensor, own)]) for own in alike)
            if is_suspect or tensor.shape == (total,):
                raise CheckpointError(
                    f"{part.place_of(key)} has the size of weights that change, and growkit can't tell which "
                    "it stands for; take it out of the checkpoint, or write the weights alone to a "
                    ".safetensors file"
                )

    def follow(self, growth: Growth) -> list[str]:
        """Bring the contents up to the grown model, and return notes for the report."""
        changes, weights = growth.changes, self.model.state_dict()
        grown = [(found, carry(self.model, found.tensors, fill)) for found, fill in self._fills]
        for found, tensors in (*grown, *((found, weights) for found in self.own)):
            found.put_back(tensors, self.model, changes)
        if self._also is not None:
            self._freeze_again({renamed_by(changes, name) for name in self._also})
        for stored, optimizer in zip(self._stored, self.optimizers, strict=True):
            state = optimizer.state_dict(self.model, changes)
            stored["state"], stored["param_groups"][:] = state["state"], state["param_groups"]
        stored_settings.restate_configs(self.parts, self.model, changes)
        for part in self._arguments:
            if not stored_settings.restate_arguments(part, self.model):
                self.notes.append(
                    f"no values of {part.place} build the grown model, so get it from growkit.load"
                )
        libraries.forget_best_models(self.content)
        self._check_rebuilt(growth)
        return self.notes

    def _freeze_again(self, also: set[str]) -> None:
        """Leave the optimizers with what `freeze_old` trains now, as the resumed run expects."""
        parameters, names = dict(self.model.named_parameters()), {*_with_new_entries(self.model), *also}
        self.model.requires_grad_(False)
        keep_only(
            self.optimizers, parameters, {n: p for n, p in parameters.items() if n in names}, self.model
        )
        self.model.requires_grad_()
        self.notes.append("the run trained only new entries; call freeze_old again before it resumes")

    def _check_rebuilt(self, growth: Growth) -> None:
        """Refuse a checkpoint that Lightning would open without an error, as another function."""
        stored, config = libraries.hyperparameters(self.content), library_config("", self.model)
        if stored is None or not libraries.is_lightning_class(type(self.model)):
            return
        with Attempt("opening the checkpoint as Lightning does") as attempt, restoring(self.model):
            rebuilt: Any = config.build(self.model.hparams | stored) if config else type(self.model)()  # type: ignore[operator]
            rebuilt.load_state_dict(self.model.state_dict(), strict=rebuilt.strict_loading)
        if not attempt.error and not _compute_the_same(self.model, rebuilt, growth):
            raise CheckpointError(
                "load_from_checkpoint would build another function from this checkpoint, since no "
                "hyperparameter states a setting that changes, such as a norm's eps; make that one, or "
                "leave the layer out with --skip"
            )

    def write(self, target: Path, overwrite: bool) -> None:
        """Write the same kind of checkpoint, grown, with the record by which `load` builds the model."""
        with atomic(target, overwrite=overwrite) as staged:
            saving.write_checkpoint(self.model, weights := staged.with_name("model.safetensors"))
            record = read_weights(weights).metadata
            weights.unlink()
            self.content.pop(RECORD_KEY, None)
            if distributed.is_index(self.file):
                distributed.write(self.content, record, staged, self.file.parent)
                self._copy_resume_files(staged)
                if has_config(self.model):
                    libraries.write_config(self.model, staged)
            else:
                save_pickle(self.content | {RECORD_KEY: record}, staged)
            written = _read(staged / distributed.METADATA if staged.is_dir() else staged)
            finder, own = SetFinder(self.model), self.model.state_dict()
            if not any(_is_own(found, own) for part in parts_of(written) for found in finder.sets_in(part)):
                raise CheckpointError(
                    "the checkpoint does not read back as it was written; the disk may be failing"
                )

    def write_for_trainer(self, folder: Path) -> None:
        """Add to a model's folder what transformers' Trainer resumes from."""
        save_pickle(self.content, folder / self.file.name)
        if (self.file.parent / libraries.FSDP_WEIGHTS).is_file():
            save_pickle(self.model.state_dict(), folder / libraries.FSDP_WEIGHTS)
        self._copy_resume_files(folder)

    def _copy_resume_files(self, folder: Path) -> None:
        state = self.file.parent / libraries.TRAINER_STATE
        libraries.copy_resume_files(self.file.parent, folder, read_json(state) if state.is_file() else None)


def _read(file: Path) -> Any:
    with refusing(CheckpointError, f"can't read {file} without running code"):
        return distributed.read(file.parent, RECORD_KEY) if distributed.is_index(file) else unpickle(file)


def _compute_the_same(model: nn.Module, other: nn.Module, growth: Growth) -> bool:
    examples = growth.examples
    for change in growth.changes:
        examples = Examples(widen_example(example, change) for example in examples)
    with restoring(model):
        promote(other, examples := promote(model, examples))
        return Reference(model, examples).difference(other, []) <= TOLERANCES[torch.float32]


def _with_new_entries(model: nn.Module) -> list[str]:
    """The parameters that the model's last growth added to, if it has a record of one."""
    with suppress(RequestError):
        return [name for name, is_new in new_entries(model).items() if is_new.any()]
    return []


def _is_own(found: WeightSet, weights: dict[str, Any]) -> bool:
    """Whether this is the model's state_dict itself."""
    tensors = {name: value for name, value in weights.items() if torch.is_tensor(value)}
    return isinstance(found.part.value, dict) and same_weights(tensors, found.tensors)


def _changed(changes: Sequence[Change], names: list[str]) -> set[str]:
    """Those of the names, from before the changes, whose tensors are resized, moved, copied or replaced."""
    paths = set()
    for number, change in enumerate(changes):
        touched = (
            *map(change.origin, change.tensors),
            *change.moved,
            *(name for each in change.derived.values() for name in each.sources),
            *filter(None, change.added.values()),
        )
        paths |= {f"{origin_by(changes[:number], path)}." for path in touched}
    starts = tuple(paths)
    return {name for name in names if f"{name}.".startswith(starts)}
