"""What Lightning and transformers' Trainer keep in their checkpoints, beside weights and optimizers."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

TRAINER_STATE = "trainer_state.json"
# Under FSDP, Trainer resumes from this copy of the weights, and gives the optimizer's file another suffix.
FSDP_WEIGHTS = "pytorch_model_fsdp.bin"
_TRAINER_OPTIMIZERS = ("optimizer.pt", "optimizer.bin")
# How the paths of a LightningModule's hyperparameters begin.
HPARAMS = "_hparams."
# What a distributed checkpoint of Lightning holds besides tensors.
LIGHTNING_REST = "meta.pt"
# Trainer's and accelerate's files that say nothing of the model's size.
_RESUME_FILES = (
    "scheduler.pt",
    "scheduler*.bin",
    "scaler.pt",
    "training_args.bin",
    "rng_state*.pth",
    "random_states_*.pkl",
    "sampler*.bin",
    "dl_state_dict*.bin",
)


def trainer_optimizer(folder: Path) -> Path | None:
    """The file with the optimizer's state, if this is a checkpoint of transformers' Trainer."""
    files = (folder / name for name in _TRAINER_OPTIMIZERS if (folder / TRAINER_STATE).is_file())
    return next(filter(Path.is_file, files), None)


def copy_resume_files(source: Path, target: Path, trainer_state: dict[str, Any] | None) -> None:
    """Copy the scheduler and the like, and the Trainer's state without its best checkpoint.

    That has the old size, and the Trainer would load it in the end.
    """
    for file in (file for pattern in _RESUME_FILES for file in source.glob(pattern)):
        shutil.copyfile(file, target / file.name)
    if trainer_state is not None:
        best = {key: None for key in trainer_state if key.startswith("best_")}
        (target / TRAINER_STATE).write_text(json.dumps(trainer_state | best, indent=2))


def write_config(model: Any, folder: Path) -> None:
    """Write a transformers model's config.json, from which the resumed run builds it."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)


def is_lightning(content: Any) -> bool:
    return isinstance(content, dict) and "pytorch-lightning_version" in content


def is_lightning_class(kind: Any) -> bool:
    return isinstance(kind, type) and any(base.__name__ == "LightningModule" for base in kind.__mro__)


def _callback_states(content: Any) -> dict[str, dict[str, Any]]:
    states = content.get("callbacks") if is_lightning(content) else None
    return (
        {key: state for key, state in states.items() if isinstance(state, dict)}
        if isinstance(states, dict)
        else {}
    )


def forget_best_models(content: Any) -> None:
    """Drop what Lightning's ModelCheckpoint knows.

    It would hand back a small model as the best, or delete one.
    """
    for key, state in _callback_states(content).items():
        if "best_model_path" in state:
            del content["callbacks"][key]


def finetuning_groups(content: Any) -> list[list[dict[str, Any]]]:
    """The groups of names from which Lightning's fine-tuning callbacks set up a resumed optimizer."""
    kept = (state.get("internal_optimizer_metadata") for state in _callback_states(content).values())
    return [
        groups for by_optimizer in kept if isinstance(by_optimizer, dict) for groups in by_optimizer.values()
    ]


def with_known_names(content: Any, optimizer: dict[str, Any]) -> dict[str, Any]:
    """The optimizer's state with its parameters' names, if a fine-tuning callback has noted those."""
    for state in _callback_states(content).values():
        for index, groups in state.get("internal_optimizer_metadata", {}).items():
            if any(stored is optimizer for stored in content.get("optimizer_states", [])[index : index + 1]):
                pairs = zip(optimizer["param_groups"], groups, strict=True)
                return optimizer | {
                    "param_groups": [own | {"param_names": noted["params"]} for own, noted in pairs]
                }
    return optimizer


def hyperparameters(content: Any) -> dict[str, Any] | None:
    """Those of the arguments that `load_from_checkpoint` would use that are plain data."""
    stored = content.get("hyper_parameters") if is_lightning(content) else None
    return (
        {key: value for key, value in stored.items() if _is_plain(value)}
        if isinstance(stored, dict)
        else None
    )


def _is_plain(value: Any, depth: int = 8) -> bool:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    return isinstance(value, int | float | str | None)
