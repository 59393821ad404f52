"""Find the weights that a SOURCE stands for, as the model's own library would."""

from pathlib import Path
from typing import Any

from growkit.errors import CheckpointError, some
from growkit.integrations import diffusers, hub
from growkit.integrations.json_files import read_json
from growkit.integrations.transformers_folders import without_local_paths
from growkit.sources import distributed
from growkit.sources.weights import shards_of
from growkit.store.files import PICKLE_SUFFIXES, PathLike, find


def settings_beside(weights: Path) -> dict[str, Any]:
    """Read the config.json in the folder of a weights file. Empty if there is none."""
    config = find(weights.parent, "config.json")
    return read_json(config) if config and config.is_file() else {}


def preprocessing_beside(weights: Path) -> dict[str, Any]:
    """Read the settings of transformers' processor for images or sound. Empty if there are none."""
    file = find(weights.parent, "preprocessor_config.json")
    return without_local_paths(read_json(file)) if file else {}


def files_of(weights: Path) -> list[Path]:
    """Return the shards that an index lists. Any other file stands for itself."""
    if distributed.is_index(weights):
        return distributed.files_in(weights.parent)
    return shards_of(weights) if weights.suffix.lower() == ".json" else [weights]


def locate(source: PathLike) -> Path:
    """Return the weights file, or the index of shards, of a file, a folder or a hub id."""
    path = Path(source)
    try:
        if not path.exists() and isinstance(source, str) and hub.is_hub_id(source):
            path = hub.download(source)
        if not path.is_dir():
            return path
        if distributed.is_checkpoint(path):
            return path / distributed.METADATA
        diffusers.check_not_pipeline(path)
        found = _weights_in(path)
    except OSError as error:
        raise CheckpointError(f"can't read {source}: {error.strerror}") from error
    if not found:
        raise CheckpointError(f"{source} contains no weights")
    if len(found) > 1:
        names = some([file.name for file in found])
        raise CheckpointError(f"{source} contains several weights files ({names}); name one")
    return found[0]


def _weights_in(folder: Path) -> list[Path]:
    usual = [
        file for name in hub.weights_names(settings_beside(folder / "any")) if (file := find(folder, name))
    ]
    if usual:
        # No library reads growkit's file, so one beside it was written later, or earlier: who knows.
        return usual[: 2 if usual[0].name == hub.OWN_WEIGHTS else 1]
    files = sorted(folder.iterdir())
    indexes = [file for file in files if ".index." in file.name and file.suffix == ".json"]
    return indexes or [file for file in files if file.suffix.lower() in (".safetensors", *PICKLE_SUFFIXES)]
