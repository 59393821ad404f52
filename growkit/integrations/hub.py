"""Fetch a model folder from the Hugging Face hub."""

import re
from pathlib import Path

from growkit.errors import CheckpointError, first_line
from growkit.integrations.libraries import optional
from growkit.integrations.transformers import COMPANIONS
from growkit.store.files import PICKLE_SUFFIXES


def is_hub_id(name: str) -> bool:
    """Whether a name that is no file or folder could be a model on the hub, and not a mistyped path."""
    owner, slash, _ = name.partition("/")
    is_file_name = name.endswith((".safetensors", ".json", *PICKLE_SUFFIXES))
    has_form = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None
    return has_form and not is_file_name and not (slash and Path(owner).exists())


def download(name: str) -> Path:
    hub = optional("huggingface_hub")
    try:
        for weights in ("model*.safetensors", "growkit.safetensors", "pytorch_model*.bin"):
            patterns = [*COMPANIONS, weights]
            folder = Path(hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
            if any(folder.glob(weights)):
                break
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
        raise CheckpointError(
            f"{name} is not a file or folder, and the hub has no such model that you may read"
        ) from error
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        raise CheckpointError(
            f"{name} is not a file or folder, and fetching it from the hub failed ({first_line(error)})"
        ) from error
    return folder
