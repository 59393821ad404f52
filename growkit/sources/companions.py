"""What a model folder holds besides its weights: keep all that is still true, and name the rest."""

import json
import os
import shutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from growkit.errors import CheckpointError, some
from growkit.integrations.hub import STALE_FOLDERS, TOKENIZER_FILES, WEIGHT_FILES
from growkit.pipeline.new_entries import SIDECAR
from growkit.sources.weights import read_json, read_weights

# These describe other weights or their training; code is not passed on.
_STALE = ("adapter_*", "quant*_config.json", "trainer_state.json", "*_results.json", "*.tfevents.*", "*.py")
_LARGEST = 200_000_000


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def copy_companions(weights: list[Path], target: Path, widths: tuple[Any, Any] = (None, None)) -> list[str]:
    """Copy what lies beside the `weights` files, and return notes. `widths`: the output's, then and now."""
    source, left = weights[0].parent, []
    modules = _sentence_modules(source)
    for path, is_kept in _sorted_out(source, source, modules):
        name = path.relative_to(source)
        if path in weights or (target / name).exists() or str(name).lower() in ("config.json", SIDECAR):
            continue
        if is_kept:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / name)
        else:
            left.append(f"{name}/" if path.is_dir() else str(name))
    if None not in widths and widths[0] != widths[1]:
        _widen_modules([target / module.relative_to(source) for module in modules], *widths)
    notes = [f"left out, as not true of the grown model or no part of it: {some(left, 20)}"] * bool(left)
    return (
        notes
        + ["README.md is copied as it is, and describes the model before its growth"]
        * (target / "README.md").is_file()
    )


def _sorted_out(folder: Path, root: Path, modules: list[Path]) -> Iterator[tuple[Path, bool]]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") and (path.is_dir() or path.name != ".gitattributes"):
            continue
        if path.is_dir():
            is_other_model = path not in modules and any(
                _matches(f.name, WEIGHT_FILES) for f in path.iterdir()
            )
            if path.is_symlink() or _matches(path.name, STALE_FOLDERS) or is_other_model:
                yield path, False
            else:
                yield from _sorted_out(path, root, modules)
        elif folder in modules and path.name in ("model.safetensors", "pytorch_model.bin"):
            yield path, _is_own(path, root)
        else:
            is_stale = _matches(path.name, (*WEIGHT_FILES, *_STALE))
            yield path, not is_stale and _is_own(path, root) and path.stat().st_size <= _LARGEST


def _is_own(file: Path, root: Path) -> bool:
    """A link may lead into the hub's cache, or to a tokenizer that is shared, and to nothing else outside."""
    real = Path(os.path.realpath(file))
    is_inside = real.is_relative_to(os.path.realpath(root)) or "blobs" in real.parts
    return real.is_file() and (is_inside or (real.name == file.name and _matches(file.name, TOKENIZER_FILES)))


def _sentence_modules(source: Path) -> list[Path]:
    """The folders of the layers that sentence-transformers runs after the model, in order."""
    try:
        entries = json.loads((source / "modules.json").read_bytes())
        names = [entry["path"] for entry in entries if entry["path"]]
        if outside := [name for name in names if Path(name).name != name or name == ".."]:
            raise CheckpointError(
                f"{source / 'modules.json'} names {outside[0]!r}, which is not in its folder"
            )
        return [source / name for name in names]
    except FileNotFoundError:
        return []
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{source / 'modules.json'} is not a list of modules with paths") from error


def _widen_modules(folders: list[Path], old: int, new: int) -> None:
    """Pooling passes the new channels on, up to the first dense layer, which gives them weights of zero."""
    for folder in (folder for folder in folders if (folder / "config.json").is_file()):
        settings = read_json(folder / "config.json")
        files = [file for file in sorted(folder.iterdir()) if _matches(file.name, WEIGHT_FILES)]
        if is_dense := "in_features" in settings and bool(files):
            tensors = read_weights(files[0]).tensors
            if "linear.weight" not in tensors or tensors["linear.weight"].shape[-1] % old:
                raise CheckpointError(f"the layer in {folder.name} does not read the model's {old} outputs")
            # Each kind of pooling adds a block of columns.
            weight = nn.functional.pad(
                tensors["linear.weight"].unflatten(1, (-1, old)), (0, new - old)
            ).flatten(1)
            tensors = {key: tensor.clone() for key, tensor in tensors.items()} | {"linear.weight": weight}
            for file in files:
                file.unlink()
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
            settings["in_features"] = weight.shape[1]
        elif files:
            raise CheckpointError(
                f"the layer in {folder.name} reads the model's outputs, and can't take more"
            )
        else:
            settings |= {key: new for key, value in settings.items() if "dimension" in key and value == old}
        (folder / "config.json").write_text(json.dumps(settings, indent=2))
        if is_dense:
            return
