"""Fetch a model folder from the Hugging Face hub."""

import re
from pathlib import Path

from growkit.errors import CheckpointError, first_line
from growkit.integrations.libraries import optional
from growkit.store.files import PICKLE_SUFFIXES

TOKENIZER_FILES = (
    "*.json",
    "*.txt",
    "*.model",
    "*.spm",
    "*.jinja",
    "*.tiktoken",
    "*.codes",
    "*.bpe",
    "*.vocab",
)
_NOTICES = (
    "*.md",
    "*.yaml",
    "*.yml",
    "LICEN[CS]E*",
    "licen[cs]e*",
    "NOTICE*",
    "Notice*",
    "COPYING*",
    "USE_POLICY*",
)
_WEIGHT_SUFFIXES = (
    ".safetensors .h5 .msgpack .onnx .onnx_data .gguf .ot .tflite .mlmodel .pb .npz .pkl .nemo .keras"
)
WEIGHT_FILES = (
    *(f"*{suffix}" for suffix in (*PICKLE_SUFFIXES, *_WEIGHT_SUFFIXES.split())),
    "*.index.json",
    "*.ckpt.*",
)
_WEIGHTS = (
    "model*.safetensors",
    "growkit.safetensors",
    "diffusion_pytorch_model*.safetensors",
    "pytorch_model*.bin",
)
# Other forms of the same weights, and what training left.
STALE_FOLDERS = ("onnx", "openvino", "coreml", "original", "checkpoint-*", "runs", "wandb", "__pycache__")
# sentence-transformers keeps the layers after the model in numbered folders.
_MODULE_WEIGHTS = ("[0-9]*_*/model.safetensors", "[0-9]*_*/pytorch_model.bin")


def is_hub_id(name: str) -> bool:
    """Whether a name that is no file or folder could be a model on the hub, and not a mistyped path."""
    owner, slash, _ = name.partition("/")
    is_file_name = name.lower().endswith((".safetensors", ".json", *PICKLE_SUFFIXES))
    has_form = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII) is not None
    return has_form and not is_file_name and not (slash and Path(owner).exists())


def download(name: str) -> Path:
    hub = optional("huggingface_hub")
    try:
        for weights in _WEIGHTS:
            patterns = [*TOKENIZER_FILES, *_NOTICES, *_MODULE_WEIGHTS, weights]
            stale = [f"{name}/*" for name in STALE_FOLDERS]
            folder = Path(hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=stale))
            if any(folder.glob(weights)):
                break
    except Exception as error:  # The hub's client raises those of whichever HTTP library it uses.
        causes = (error, error.__cause__)
        if any(isinstance(cause, hub.errors.GatedRepoError) for cause in causes):
            raise CheckpointError(
                f"{name} is gated: accept its terms on its page on the hub, and log in with `hf auth login`"
            ) from error
        if isinstance(error, hub.errors.RepositoryNotFoundError | hub.errors.HFValidationError):
            reason = "the hub has no such model that you may read"
        else:
            reason = f"fetching it from the hub failed ({first_line(error)})"
        raise CheckpointError(f"{name} is not a file or folder, and {reason}") from error
    return folder
