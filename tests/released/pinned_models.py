"""The models and growths of the pinned files. tools/pin_release.py writes them with a released growkit."""

import lightning
import torch
from torch import nn

import growkit

GROWTHS = {
    "widen": [{"channels": 2}],
    "split": [{"ratio": 2, "init": "split"}],
    "random": [{"channels": 1, "init": "random"}],
    "interface": [{"outputs": 2, "inputs": 1}],
    "lateral": [{"strategy": "lateral"}],
    "depth": [{"strategy": "depth"}],
    "chain": [{"channels": 1}, {"strategy": "lateral"}, {"strategy": "depth"}, {"channels": 2}],
}

# Of `Residual`. An entry with `blocks` is a call of `deepen`.
DEEPENINGS = {
    "blocks": [{"blocks": 1}],
    "stacked": [{"blocks": 2, "init": "copy", "where": "end"}],
    "deeper-wider": [{"blocks": 1}, {"channels": 2}],
    "long-chain": [
        {"channels": 1},
        {"blocks": 1},
        {"strategy": "lateral"},
        {"blocks": 1},
        {"outputs": 1, "only": "head"},
    ],
}
ROWS = torch.linspace(-1, 1, 40).view(8, 5).sin()
PIXELS = torch.linspace(-9, 9, 384).view(2, 3, 8, 8).sin()


def network():
    features = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(12, 4), nn.LayerNorm(4), nn.Linear(4, 2)).eval()


def train(model, optimizer, x):
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(width), nn.Linear(width, 4), nn.Linear(4, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Residual(nn.Module):
    def __init__(self, width=3, depth=2):
        super().__init__()
        self.stem, self.blocks = nn.Linear(5, width), nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head, self.other_head = nn.Linear(width, 2), nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))

    def score(self, x):
        return self.other_head(self.blocks(self.stem(x)))


class Lit(lightning.LightningModule):
    def __init__(self, width=3, depth=2):
        super().__init__()
        self.save_hyperparameters()
        self.net = Residual(width, depth)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(module, epochs, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet)
    trainer.fit(module.train(), torch.utils.data.DataLoader(ROWS, 4), **options)
    return trainer


def new_entries(model):
    """The whole record of new entries, as one tensor."""
    return torch.cat([mask.flatten() for _, mask in sorted(growkit.new_entries(model).items())])
