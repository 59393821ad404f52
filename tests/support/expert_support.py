"""Tiny models for the tests of experts."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

IDS = torch.randint(3, 48, (3, 11), generator=torch.Generator().manual_seed(0))
_SIZES = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@torch.no_grad()
def shaken(model):
    """With weights far enough from their start that every layer shows in the output."""
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.15)
    return model.eval()


def tiny(family, head="ForCausalLM", **settings):
    config = getattr(transformers, f"{family}Config")(**_SIZES | settings)
    return shaken(getattr(transformers, family + head)(config))


class Block(nn.Module):
    """Its feed-forward branch is no module of its own."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.MultiheadAttention(width, 2, batch_first=True)
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def forward(self, x):
        x = x + self.mix(x, x, x, need_weights=False)[0]
        return x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), 0.1, self.training))


class Small(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(48, 8), nn.Sequential(block(8), block(8))
        self.head = nn.Sequential(nn.Linear(8, 10), nn.Tanh(), nn.Linear(10, 48))

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


def output(model, x=IDS):
    result = model(**x) if isinstance(x, dict) else model(x)
    return result if torch.is_tensor(result) else result[0]


def train(model, x=IDS, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    for _ in range(steps):
        optimizer.zero_grad()
        output(model, x).sin().mean().backward()
        optimizer.step()
    return optimizer


def assert_same(grown, model, x=IDS):
    torch.testing.assert_close(output(grown, x), output(model, x), atol=1e-4, rtol=1e-4)


def assert_learns(grown, x=IDS):
    """After a few steps every router has moved, and the experts of every stack differ."""
    routers = {n: p for n, p in grown.named_parameters() if n.endswith(("router.weight", ".gate.weight"))}
    before = {name: router.detach().clone() for name, router in routers.items()}
    train(grown, x)
    assert routers and all((router - before[name]).abs().max() > 1e-3 for name, router in routers.items())
    stacks = [p for name, p in grown.named_parameters() if p.ndim == 3 and len(p) > 1]
    assert stacks and all(len(stack.unique(dim=0)) == len(stack) for stack in stacks)
