"""The tasks on which growth is compared with training from scratch: their models, data and optimizers."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from growkit.recipes.training.networks import takes_channels_last
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

from growkit.models import BasicBlock


@dataclass
class Task:
    """A budget of 1 is the FLOPs of `steps` steps of the full model. `depth` counts the blocks of a list."""

    width: int
    depth: int
    batch: int
    steps: int
    data: Path = Path()
    device: str = "cpu"

    def flops(self, model):
        """Of the matrix products and convolutions of one training step."""
        with (
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            self.loss(model.train(), *(part[:2] for part in self.splits["validation"])).backward()
        return counter.get_total_flops() * self.batch / 2

    def clock(self):
        """A GPU's work is not in the process's time, and a shared CPU's wall time is partly others'."""
        return time.process_time() if self.device == "cpu" else time.perf_counter()

    def example(self):
        return self.splits["validation"][0][:8]

    def loss(self, model, inputs, targets):
        output = model(inputs)
        return F.cross_entropy(getattr(output, "logits", output).flatten(0, -2), targets.flatten())

    def step(self, model, optimizer, rate, order, loss=None):
        """Train on one batch, which the generator `order` draws."""
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        (loss or self.loss)(model.train(), *self.draw(order)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), self.largest_gradient)
        optimizer.step()

    @torch.no_grad()
    def score(self, model, split, count=None):
        inputs, targets = (part[:count] for part in self.splits[split])
        batches = zip(inputs.split(128), targets.split(128), strict=True)
        return sum(self.loss(model.eval(), x, y).item() * len(x) for x, y in batches) / len(inputs)


@dataclass
class Text(Task):
    """A byte-level Llama. A twentieth of the books' passages is for validation, and another for the test."""

    length: int = 64
    least_depth, rates, largest_gradient = 1, (0.003, 0.006, 0.0015, 0.00075), 1.0

    def build(self, width, depth):
        sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": depth}
        config = transformers.LlamaConfig(
            vocab_size=256, num_attention_heads=width // 16, use_cache=False, **sizes
        )
        return transformers.LlamaForCausalLM(config).to(self.device)

    def optimizer(self, model):
        matrices = [p for p in model.parameters() if p.ndim > 1]
        others = [p for p in model.parameters() if p.ndim < 2]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    @cached_property
    def splits(self):
        text = b"".join(file.read_bytes() for file in sorted((self.data / "gutenberg").glob("*.txt")))
        rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, self.length + 1, self.length)
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].long()
        held = len(rows) // 20
        parts = {
            "validation": rows[:held][:1024],
            "test": rows[held:][:held][:1024],
            "train": rows[2 * held :],
        }
        return {name: (p[:, :-1].to(self.device), p[:, 1:].to(self.device)) for name, p in parts.items()}

    def draw(self, generator):
        rows = torch.randint(len(self.splits["train"][0]), (self.batch,), generator=generator)
        return [part[rows] for part in self.splits["train"]]


@dataclass
class Images(Task):
    """A ResNet of three stages on CIFAR-10, with flips and shifts. A tenth of the training set validates."""

    least_depth, rates, largest_gradient = 2, (0.1, 0.2, 0.4), 5.0

    def build(self, width, depth):
        layers = [nn.Conv2d(3, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        for inputs, outputs in ((width, width), (width, 2 * width), (2 * width, 4 * width)):
            rest = [BasicBlock(outputs, outputs, 1) for _ in range(depth - 1)]
            layers.append(nn.Sequential(BasicBlock(inputs, outputs, outputs // inputs), *rest))
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10)]
        model = nn.Sequential(*layers).to(self.device)
        may_reorder = takes_channels_last(model, torch.device(self.device))
        return model.to(memory_format=torch.channels_last) if may_reorder else model

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4, nesterov=True)

    def _read(self, name):
        images, labels = zip(*ImageFolder(self.data / "cifar10" / name, PILToTensor()), strict=True)
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        return (torch.stack(images)[order] / 64 - 2).to(self.device), torch.tensor(labels)[order].to(
            self.device
        )

    @cached_property
    def splits(self):
        train = self._read("train")
        held = len(train[0]) // 10
        return {
            "validation": [part[:held] for part in train],
            "train": [part[held:] for part in train],
            "test": self._read("test"),
        }

    def draw(self, generator):
        images, labels = self.splits["train"]
        rows = torch.randint(len(labels), (self.batch,), generator=generator)
        shifted = images[rows].roll(torch.randint(-4, 5, (2,), generator=generator).tolist(), (2, 3))
        shifted[::2] = shifted[::2].flip(3)
        return shifted, labels[rows]


SIZES = {
    "toy": {"text": Text(32, 4, 2, 8, length=8), "images": Images(4, 4, 2, 8)},
    "cpu": {"text": Text(64, 4, 32, 1500), "images": Images(8, 5, 64, 1000)},
    "gpu": {"text": Text(192, 12, 32, 1000, length=256), "images": Images(32, 9, 128, 2000)},
}
