"""`save` and `load`."""

import warnings
from pathlib import Path

from torch import nn

from growkit.errors import some
from growkit.integrations.transformers import has_config, warn_of_stock_saving
from growkit.pipeline.history import history_of
from growkit.sources.opening import open_source
from growkit.sources.pretrained import unify_dtypes
from growkit.sources.saving import write
from growkit.store.files import PathLike, claimed


def save(model: nn.Module, path: PathLike) -> None:
    """Write the model so that `load` brings it back, grown or not. A failed write leaves `path` as it was.

    A path that ends in .safetensors becomes one file. Any other becomes a new folder; for a transformers
    model whose config can state its widths, that is an ordinary folder for `from_pretrained`.
    """
    with claimed(path):
        write(model, Path(path))


def load(
    path: PathLike, model: nn.Module | str | None = None, *, trust_remote_code: bool | None = None
) -> nn.Module:
    """Return the model in a file, a folder or on the hub: in eval mode, with the stored dtypes.

    Args:
        path: What `save` or `growkit expand` wrote, or any checkpoint that `growkit expand` takes.
        model: Needed for your own class: an instance built at its original size, which is left as it is.
            A name, as for `--model`, works too. Also needed for weights that fit several networks.
        trust_remote_code: For a transformers folder with code of its own: True runs that code, and False
            takes transformers' class of the same name. By default such a folder is refused.

    Raises:
        GrowkitError: The file can't be read, or does not fit the model in every key and shape.
    """
    source = open_source(path, model, trust_remote_code=trust_remote_code)
    if source.unused:
        name = type(source.model).__name__
        warnings.warn(f"{name} has no place for these weights: {some(list(source.unused))}", stacklevel=2)
    if has_config(source.model):
        unify_dtypes(source.model)
    if (history := history_of(source.model)) and history.plans and not source.kind:
        warn_of_stock_saving(source.model)
    return source.whole_model()
