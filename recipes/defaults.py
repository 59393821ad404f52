"""Defaults that differ by scenario, method and model. All were chosen on held-out training images."""

from typing import Any

from growkit.recipes.config import OWN_MODELS

# The share of a pretrained model's weights that the pruning methods keep.
_PRESERVED = 0.7
_DIGITS = {"batch_size": 128, "pixels": "mnist"}
# Permutations lie so far apart that the router needs little more than their means.
_PERMUTED = {**_DIGITS, "tasks": 12, "router_rank": 2}
_PHOTOS = {"model": "resnet18", "epochs": 10, "image_size": 64, "samples": 1000}
_BY_SCENARIO: dict[str, dict[str, Any]] = {
    "permuted-mnist": _PERMUTED,
    "permuted-fashion-mnist": {**_PERMUTED, "pixels": "signed"},
    "class-mnist": {**_DIGITS, "epochs": 3},
    "class-fashion-mnist": {**_DIGITS, "epochs": 3, "pixels": "signed"},
    "class-cifar10": {**_PHOTOS, "image_size": 32},
    "freshstale": _PHOTOS,
    "domainnet": _PHOTOS,
    "folders": {**_PHOTOS, "batch_size": 32},
}
_BY_METHOD: dict[str, dict[str, Any]] = {
    "ewc": {"strength": 7.0, "samples": 500},
    "sparsegrow": {"growth": "widen", "warmup_epochs": 1},
    "sparsegrow-routed": {"density": 0.04, "reading": "learned", "lr": 0.1, "growth": "auto"},
    "sparsegrow-projected": {"lr": 0.1, "softness": 0.5, "growth": "auto"},
    "joint": {"lr": 0.05},
}


def defaults(scenario: str, method: str, model: str | None, tasks: int | None) -> dict[str, Any]:
    chosen = {**_BY_SCENARIO[scenario], **_BY_METHOD.get(method, {})}
    if method in ("adaptcl", "sparsegrow"):
        # All tasks together take four fifths of the weights.
        chosen["density"] = round(0.8 / max(tasks or chosen.get("tasks", 5), 4), 4)
    if method == "sparsegrow-projected" and "mnist" in scenario:
        # Projecting a step costs the same whatever the batch.
        chosen["batch_size"] = 256
    if method == "sgd" and scenario.startswith("permuted"):
        chosen["lr"] = 0.003
    model = model or chosen.get("model", "mlp")
    if model in OWN_MODELS:
        return {**chosen, "width": 512 if model == "mlp" else 64}
    return {**chosen, **_for_pretrained(method, chosen.get("density"))}


def _for_pretrained(method: str, density: float | None) -> dict[str, Any]:
    chosen = {"pixels": "imagenet", "optimizer": "adam", "lr": 1e-3, "epochs": 3, "head": "seen"}
    if density is not None or method == "packnet":
        chosen["preserve"] = _PRESERVED
    if method == "sparsegrow-routed":
        return {**chosen, "lr": 3e-3, "head": "own"}
    return chosen if density is None else {**chosen, "density": round(density * (1 - _PRESERVED), 4)}
