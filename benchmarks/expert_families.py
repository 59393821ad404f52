"""Give tiny models of many families experts: the class that each becomes, its error, and if it learns."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import transformers
from checks import output_difference, randomise
from sweep_transformers import DECODERS, OTHERS, tiny
from torch import nn

import growkit
from growkit.sources.examples import example_for


class Block(nn.Module):
    """Written as small GPTs for teaching are."""

    def __init__(self, width=32):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def small_gpt():
    model = nn.Sequential(nn.Embedding(96, 32), Block(), Block(), nn.LayerNorm(32), nn.Linear(32, 96, False))
    model[-1].weight = model[0].weight
    return model


MODELS = {
    **{name: partial(tiny, name) for name in DECODERS + OTHERS},
    "vit": partial(timm.create_model, "vit_tiny_patch16_224", img_size=64, depth=2),
    "convnext": partial(timm.create_model, "convnext_tiny", depths=[1] * 4, dims=[8, 16, 16, 32]),
    "small-gpt": small_gpt,
}


def check(model, folder):
    example = example_for(model.eval())
    randomise(model, example)
    growkit.save(
        growkit.grow(model, example, growkit.Experts(16 if "Mixtral" in str(type(model)) else 4)), folder
    )
    if (folder / "config.json").exists():
        grown = getattr(
            transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0]
        ).from_pretrained(folder)
    else:
        grown = growkit.load(folder, model if isinstance(model, nn.Sequential) else None)
    error, parameters = output_difference(model, grown, example.fresh(1)), dict(grown.named_parameters())
    routers = {
        n: p.detach().clone() for n, p in parameters.items() if n.endswith(("router.weight", ".gate.weight"))
    }
    optimizer = torch.optim.AdamW(grown.parameters(), 1e-3, weight_decay=0)
    for _ in range(3):
        optimizer.zero_grad()
        output = grown(*example.args, **example.kwargs)
        (output if torch.is_tensor(output) else output[0]).sin().sum().backward()
        optimizer.step()
    moved = sum(bool((parameters[name] - old).abs().max() > 1e-4) for name, old in routers.items())
    stacks = [p for name, p in parameters.items() if p.ndim == 3 and growkit.new_entries(grown)[name].any()]
    differ = sum(len(stack.unique(dim=0)) > 1 for stack in stacks)
    learning = f"{moved}/{len(routers)} routers moved, {differ}/{len(stacks)} stacks differ"
    return f"{type(grown).__name__}, off by {error:.0e}; {learning}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    for model_name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                print(f"{model_name}: {check(MODELS[model_name](), Path(scratch, 'grown'))}", flush=True)
            except growkit.GrowkitError as error:
                print(f"{model_name}: refused: {error}")
