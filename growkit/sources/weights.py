"""Read weights from the files that people have. Nothing in a file is ever run."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from growkit.errors import CheckpointError, first_line, refusing, some
from growkit.integrations.json_files import read_json
from growkit.integrations.training_checkpoints import hyperparameters
from growkit.sources import distributed
from growkit.sources.label_files import labels_in
from growkit.sources.pickles import unpickle
from growkit.store.files import is_safetensors
from growkit.store.metadata import Tensors
from growkit.trace.lazy import values_of

# Where a training checkpoint has what a safetensors file has as metadata.
RECORD_KEY = "growkit"
_USUAL_KEYS = ("", "state_dict", "model", "model_state_dict", "model_state", "net")
_QUANTISED = re.compile(r"qweight|_packed_params|\.absmax|weight_packed|\.SCB$")


@dataclass
class Weights:
    tensors: Tensors
    metadata: dict[str, str] = field(default_factory=dict)
    # Says what else a training checkpoint has.
    left_out: str = ""
    # What Lightning would build the model from.
    hyperparameters: dict[str, Any] | None = None
    # The entries of the metadata, or of a training checkpoint, that name classes.
    labels: dict[str, str] = field(default_factory=dict)


def read_weights(path: Path, as_safetensors: bool = False) -> Weights:
    """A safetensors file, a torch.save file, the index of shards of either, or a distributed checkpoint."""
    try:
        if path.exists() and not path.is_file():
            raise CheckpointError(f"can't read {path}: it is not an ordinary file")
        if distributed.is_index(path):
            with refusing(CheckpointError, f"{path.parent} is damaged or incomplete"):
                return _read_pickle(path)
        if path.suffix.lower() == ".json":
            return _read_shards(path)
        return _read_safetensors(path) if as_safetensors or is_safetensors(path) else _read_pickle(path)
    except OSError as error:
        if not path.is_file() or isinstance(error, PermissionError):
            raise CheckpointError(f"can't read {path}: {error.strerror or 'no such file'}") from error
        raise CheckpointError(f"{path} {_diagnose(path, error)}") from error
    except CheckpointError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise CheckpointError(f"{path} {_diagnose(path, error)}") from error


def _read_safetensors(path: Path) -> Weights:
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return Weights(tensors, metadata := file.metadata() or {}, labels=labels_in(metadata))


def shards_of(index: Path) -> list[Path]:
    try:
        names = sorted(set(read_json(index)["weight_map"].values()))
    except (KeyError, AttributeError, TypeError) as error:
        raise CheckpointError(f"{index} is not an index of shards: it has no weight_map") from error
    for name in names:
        if not isinstance(name, str) or Path(name).name != name or name.lower().endswith(".json"):
            raise CheckpointError(f"{index} names {name!r}, which is not a weights file in its folder")
        if not (index.parent / name).is_file():
            raise CheckpointError(f"the shard {name}, which {index} lists, is missing; download it again")
    return [index.parent / name for name in names]


def _read_shards(index: Path) -> Weights:
    return Weights({key: t for shard in shards_of(index) for key, t in read_weights(shard).tensors.items()})


def _read_pickle(path: Path) -> Weights:
    content = distributed.read(path.parent, RECORD_KEY) if distributed.is_index(path) else unpickle(path)
    found = dict(_state_dicts(content, ""))
    usual = [key for key in found if key.rpartition("/")[2] in _USUAL_KEYS]
    usual = [key for key in usual if "/" not in key] or usual
    if not found:
        raise CheckpointError(f"{path} contains no dictionary of weights; save model.state_dict()")
    if len(found) > 1 and len(usual) != 1:
        raise CheckpointError(
            f"{path} contains several sets of weights ({some(list(found))}); save the one to grow by itself"
        )
    key = (usual or list(found))[0]
    others = [str(name) for name in content if key and name not in (key.partition("/")[0], RECORD_KEY)]
    left_out = f"only {key!r} is read from {path.name}, not {some(others)}" if others else ""
    record = content.get(RECORD_KEY)
    stored = {str(name): str(text) for name, text in record.items()} if isinstance(record, dict) else {}
    tensors = {name: values_of(tensor) for name, tensor in found[key].items()}
    return Weights(tensors, stored, left_out, hyperparameters(content), labels_in(content))


def _state_dicts(content: Any, place: str, depth: int = 4) -> Iterator[tuple[str, Tensors]]:
    if not isinstance(content, Mapping) or not all(isinstance(key, str) for key in content) or not depth:
        return
    tensors = {key: value.detach() for key, value in content.items() if isinstance(value, torch.Tensor)}
    has_weights = any(t.ndim > 1 or key.endswith("weight") for key, t in tensors.items())
    # A checkpoint may have a tensor of its own beside the model, such as a GAN's fixed noise.
    is_outer = any(isinstance(content.get(key), Mapping) for key in _USUAL_KEYS)
    if (has_weights and not is_outer) or any(_QUANTISED.search(key) for key in content):
        yield place, tensors
        return
    for key, value in content.items():
        yield from _state_dicts(value, f"{place}/{key}".lstrip("/"), depth - 1)


def _diagnose(path: Path, error: Exception) -> str:
    """Say what an unreadable file really is."""
    with path.open("rb") as file:
        start = file.read(200)
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights; run `git lfs pull`"
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head|body)", start, re.IGNORECASE):
        return "is a web page, not weights; the download probably failed"
    if isinstance(error, SafetensorError) and start.startswith(b"PK"):
        return "was written by torch.save; rename it to end in .pt"
    if not isinstance(error, SafetensorError) and start[8:9] == b"{":
        return "is a safetensors file; rename it to end in .safetensors"
    if zipfile.is_zipfile(path) and "TorchScript" in str(error):
        return "is a TorchScript archive; save the state_dict of the original model instead"
    if isinstance(error, pickle.UnpicklingError) and (name := re.search(r"GLOBAL (\S+)", str(error))):
        return (
            f"contains pickled Python objects ({name[1]}), as a whole model does, and reading them would run "
            "code; save the weights alone with torch.save(model.state_dict(), ...)"
        )
    return f"is truncated, damaged or not a checkpoint ({first_line(error)})"


def check_growable(tensors: Tensors, path: Path) -> None:
    """Refuse what is not a whole model in floating point."""
    if not tensors:
        raise CheckpointError(f"{path} contains no floating-point weights; a quantised model can't be grown")
    if all("lora" in key.lower() for key, tensor in tensors.items() if tensor.ndim > 1) and any(
        "lora" in key.lower() for key in tensors
    ):
        raise CheckpointError(f"{path} is a LoRA adapter alone; merge it into its base model and grow that")
    for key, tensor in tensors.items():
        is_coded = not (tensor.is_floating_point() or tensor.is_complex()) or tensor.itemsize == 1
        if _QUANTISED.search(key) or key.endswith(".zero_point") or (key.endswith("weight") and is_coded):
            raise CheckpointError(f"{path} is quantised ({key}); grow the floating-point model")


def check_numbers(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    for key, tensor in tensors.items():
        # The maximum is NaN if any entry is, and needs no second tensor.
        if tensor.is_floating_point() and tensor.numel() and tensor.max().isnan():
            raise CheckpointError(f"{path} has NaN in {key}; its training probably diverged")


def spellings(tensors: Tensors) -> Iterator[Tensors]:
    """The weights as they are, then without each further part of a prefix that all keys share."""
    yield tensors
    if any("_orig_mod." in key for key in tensors):
        yield (tensors := {key.replace("_orig_mod.", ""): tensor for key, tensor in tensors.items()})
    while len({key.partition(".")[0] for key in tensors}) == 1 and all("." in key for key in tensors):
        yield (tensors := {key.partition(".")[2]: tensor for key, tensor in tensors.items()})


def without_wrappers(tensors: Tensors) -> Tensors:
    """Without the prefixes of DistributedDataParallel and torch.compile."""
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", key): tensor for key, tensor in tensors.items()}
