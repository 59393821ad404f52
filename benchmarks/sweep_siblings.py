"""Grow each model of sibling_pairs.py into its larger sibling, and load it into that sibling's class."""

import tempfile
from typing import Any

import sibling_pairs
import sweep
import torch
from checks import STEPS, output_difference, randomise
from torch import nn

import growkit
from growkit.trace.containers import output_tensors
from growkit.trace.example import Example


def inputs_for(name: str, model: Any) -> Any:
    if ":" in name:
        is_fixed = getattr(model, "pretrained_cfg", {}).get("fixed_input_size")
        return torch.randn(1, 3, 224, 224) if is_fixed else torch.randn(2, 3, 64, 64)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    main = (
        torch.randn(2, 12, 32) if model.main_input_name == "input_features" else torch.randint(2, 99, (2, 9))
    )
    second = {"decoder_input_ids": torch.randint(2, 99, (2, 7))} if model.config.is_encoder_decoder else {}
    return {model.main_input_name: main, **second}


def falls(names: list[str], source: nn.Module, target: nn.Module) -> bool:
    """Whether any published size is smaller in the target."""
    if ":" not in names[0]:
        return any(a > b for a, b in zip(*(sibling_pairs.DECODERS[name][1] for name in names), strict=True))
    theirs = target.state_dict()
    return any(
        name not in theirs or any(a > b for a, b in zip(tensor.shape, theirs[name].shape, strict=False))
        for name, tensor in source.state_dict().items()
    )


def idle_weights(model: nn.Module, is_new: dict[str, torch.Tensor], inputs: Any) -> list[str]:
    """Train for three steps. List the weights in which far more new entries than old ones got no gradient."""
    weights = {name: p for name, p in model.named_parameters() if p.ndim > 1 and is_new[name].any()}
    reached = {name: torch.zeros_like(is_new[name]) for name in weights}
    for _ in range(STEPS):
        model.zero_grad()
        outputs = [t for t in output_tensors(Example.of(inputs).cloned().call(model)) if t.requires_grad]
        torch.stack([(tensor * torch.randn_like(tensor)).sum() for tensor in outputs]).sum().backward()
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                parameter.detach().sub_(parameter.grad.sign(), alpha=1e-4)
                if name in weights:
                    reached[name] |= parameter.grad != 0

    def is_idle(name: str) -> bool:
        new, old = (
            reached[name][mask].float().mean().nan_to_num(0.02) for mask in (is_new[name], ~is_new[name])
        )
        return bool(new < 0.6 * old)

    return list(filter(is_idle, weights))


def one(pair: str) -> sweep.Row:
    names = pair.split(" -> ")
    source, target = map(sibling_pairs.build, names)
    is_named = ":" in pair
    for weight in () if is_named else (p for p in source.parameters() if p.ndim == 2):
        # With transformers' small starting weights, attention would hardly notice a wrong scale.
        nn.init.normal_(weight, std=min(weight.shape) ** -0.5)
    randomise(source, inputs := inputs_for(names[0], source))
    row = {"falls": falls(names, source, target)}
    try:
        grown = growkit.grow(source, inputs, growkit.Like(names[1] if is_named else target.config))
    except growkit.GrowkitError as error:
        return row | {"status": "refused", "why": str(error)}
    shapes = {name: tensor.shape for name, tensor in target.state_dict().items()}
    if is_named:
        target.load_state_dict(grown.state_dict())
    else:
        with tempfile.TemporaryDirectory() as folder:
            growkit.save(grown, folder)
            target = type(source).from_pretrained(folder)
    has_shape = shapes == {name: tensor.shape for name, tensor in target.state_dict().items()}
    row["difference"] = output_difference(source, target, Example.of(inputs).fresh(seed=99))
    row["dead"] = idle_weights(target, growkit.new_entries(grown), inputs)
    is_right = has_shape and row["difference"] <= sweep.TOLERANCE
    return row | {"status": "wrong" if not is_right else "dead" if row["dead"] else "ok"}


if __name__ == "__main__":
    sweep.main("siblings", [" -> ".join(pair) for pair in sibling_pairs.PAIRS], one)
