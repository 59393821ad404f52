"""The layers that sentence-transformers runs after a folder's model: pooling, dense layers and the like."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from growkit.errors import CheckpointError, refusing


class Layer(NamedTuple):
    # Its subfolder.
    name: str
    settings: dict[str, Any]
    tensors: dict[str, torch.Tensor]


def is_sentence_model(folder: Path) -> bool:
    return (folder / "modules.json").is_file()


def layer_names(folder: Path) -> list[str]:
    """Return the subfolders of the layers, in the order in which they run."""
    if not is_sentence_model(folder):
        return []
    with refusing(CheckpointError, f"{folder / 'modules.json'} is not a list of modules with paths"):
        names = [
            entry["path"] for entry in json.loads((folder / "modules.json").read_bytes()) if entry["path"]
        ]
        if outside := [name for name in names if Path(name).name != name or name == ".."]:
            raise CheckpointError(
                f"{folder / 'modules.json'} names {outside[0]!r}, which is not in its folder"
            )
    return names


def read_layers(folder: Path) -> list[Layer]:
    layers = []
    for name in layer_names(folder):
        config, safe, pickled = (
            folder / name / file for file in ("config.json", "model.safetensors", "pytorch_model.bin")
        )
        with refusing(CheckpointError, f"can't read the layer in {folder / name}"):
            tensors = load_file(safe) if safe.is_file() else {}
            if pickled.is_file() and not tensors:
                tensors = torch.load(pickled, map_location="cpu", weights_only=True)
            layers.append(Layer(name, json.loads(config.read_bytes()) if config.is_file() else {}, tensors))
    return layers


def widened(layers: list[Layer], old: int, new: int) -> list[Layer]:
    """Return the layers for a model whose output has grown from `old` to `new` channels.

    Pooling passes the new channels on, up to the first dense layer, which gives them weights of zero.
    """
    result = list(layers)
    for place, (name, settings, tensors) in enumerate(layers if old != new else ()):
        if "in_features" in settings and tensors:
            result[place] = _wider_dense(layers[place], old, new)
            break
        if tensors or "structure" in settings:
            raise CheckpointError(f"the layer in {name} reads the model's outputs, and can't take more")
        sizes = {key: new for key, value in settings.items() if "dimension" in key and value == old}
        result[place] = Layer(name, settings | sizes, tensors)
    return result


def _wider_dense(layer: Layer, old: int, new: int) -> Layer:
    name, settings, tensors = layer
    if "linear.weight" not in tensors or tensors["linear.weight"].shape[-1] % old:
        raise CheckpointError(f"the layer in {name} does not read the model's {old} outputs")
    matrices = {"linear.weight": (weight := tensors["linear.weight"])}
    if settings.get("use_residual"):
        # A square layer adds its input as it is, and any other through a matrix.
        matrices["residual.weight"] = tensors.get(
            "residual.weight", torch.eye(len(weight), dtype=weight.dtype)
        )
        if weight.shape[1] // old * new == len(weight):
            raise CheckpointError(f"the layer in {name} would become square, and lose its residual's weights")
    # Each kind of pooling adds a block of columns.
    wider = {
        key: nn.functional.pad(matrix.unflatten(1, (-1, old)), (0, new - old)).flatten(1)
        for key, matrix in matrices.items()
    }
    return Layer(name, settings | {"in_features": wider["linear.weight"].shape[1]}, tensors | wider)


def widen_layers(folder: Path, old: int, new: int) -> None:
    """Rewrite the folder's layers for a model whose output has grown."""
    layers = read_layers(folder) if old != new else []
    for before, (name, settings, tensors) in zip(layers, widened(layers, old, new), strict=True):
        if settings != before.settings:
            (folder / name / "config.json").write_text(json.dumps(settings, indent=2))
        if tensors is not before.tensors:
            tensors = {key: tensor.clone() for key, tensor in tensors.items()}
            (folder / name / "pytorch_model.bin").unlink(missing_ok=True)
            save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})


def are_alike(ours: list[Layer], theirs: list[Layer]) -> bool:
    return len(ours) == len(theirs) and all(
        a.settings == b.settings
        and a.tensors.keys() == b.tensors.keys()
        and all(torch.equal(tensor, b.tensors[key]) for key, tensor in a.tensors.items())
        for a, b in zip(ours, theirs, strict=True)
    )
