"""Train the channels that the backbone has just gained. Every old weight stays as it is.

This happens in the first lesson only: once statistics are stored, the features must not change.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from growkit.recipes.learning.engine import Engine, batch_size
from growkit.recipes.learning.examples import Examples
from growkit.recipes.learning.features import Features
from growkit.recipes.learning.held_out import ranks

from growkit.api.freezing import new_entries
from growkit.store.metadata import Tensors

_IMAGES = 1000
_CLASSES = 100
_EPOCHS = 3
_BATCH = 25
_RATE = 1e-3
_SMOOTHING = 0.1
# The largest random shift, as a share of the side. There are no flips: left and right may be the classes.
_SHIFT = 0.08


class Adaptation:
    """`state` is all that a resumed lesson needs, besides the backbone."""

    def __init__(
        self,
        features: Features,
        examples: Examples,
        rows: torch.Tensor,
        engine: Engine,
        seed: int,
        state: Tensors,
    ) -> None:
        self.examples, self.engine, self.seed, self.state = examples, engine, seed, state
        self.embedding = Features.drawn(features.backbone, features.taps[-1:], features.interpolate, seed)
        self.embedding.to(engine.device)
        # An equal share of each of the largest classes.
        rows = rows[
            torch.isin(
                examples.labels[rows], examples.labels[rows].bincount().argsort(stable=True)[-_CLASSES:]
            )
        ]
        self.rows = rows[ranks(examples.labels[rows], examples.keys[rows]).argsort(stable=True)[:_IMAGES]]
        self.classes = examples.labels[self.rows].unique()
        self.batches = math.ceil(len(self.rows) / _BATCH)
        self.steps = _EPOCHS * self.batches if len(self.classes) > 1 else 0

    def run(self) -> Iterator[int]:
        """Yields the steps done, whenever the lesson could be stored."""
        if not self.steps:
            return
        if not self.state:
            self._fit_probe()
        backbone, device = self.embedding.backbone, self.engine.device
        places = {
            name: new.flatten().nonzero()[:, 0].to(device) for name, new in new_entries(backbone).items()
        }
        weights = {name: p for name, p in backbone.named_parameters() if len(places.get(name, ()))}
        backbone.requires_grad_(False)
        # Adam sees the new entries alone, as one vector.
        values = torch.cat([p.take(places[name]) for name, p in weights.items()])
        optimizer = torch.optim.Adam([values])
        for name in ("exp_avg", "exp_avg_sq"):
            self.state[name] = self.state.get(name, torch.zeros_like(values)).to(device)
        optimizer.state[values] = {name: self.state[name] for name in ("step", "exp_avg", "exp_avg_sq")}
        for parameter in weights.values():
            parameter.requires_grad_()
        for step in range(int(self.state["step"]), self.steps):
            self._backward(step)
            parts = [
                (p * 0 if p.grad is None else p.grad).detach().take(places[name])
                for name, p in weights.items()
            ]
            values.grad = torch.cat(parts).nan_to_num(0, 0, 0)
            backbone.zero_grad()
            share = (step + 0.5) / self.steps
            optimizer.param_groups[0]["lr"] = (
                _RATE * min(share / 0.15, 1) * (1 + math.cos(math.pi * share)) / 2
            )
            optimizer.step()
            for (name, parameter), part in zip(
                weights.items(), values.split([len(p) for p in parts]), strict=True
            ):
                parameter.detach().put_(places[name], part)
            yield step + 1
        backbone.requires_grad_(False)

    def _targets(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.searchsorted(self.classes, self.examples.labels[rows])

    @torch.enable_grad()
    def _fit_probe(self) -> None:
        """A linear probe that then stays fixed: an untrained head's gradients would distort the features."""
        read = (self.examples.read(rows) for rows in self.rows.split(_BATCH))
        parts = [(self.engine.run(self.embedding, inputs), rows) for inputs, rows in read if len(rows)]
        if not parts:
            self.steps = 0
            self.state["step"] = torch.zeros(())
            return
        embeddings, rows = map(torch.cat, zip(*parts, strict=True))
        centre = embeddings.mean(0)
        scale = (embeddings - centre).norm(dim=1).mean().clamp(min=1e-12) / 8
        weight = torch.zeros(len(self.classes), len(centre), requires_grad=True)
        optimizer = torch.optim.Adam([weight], 0.01, weight_decay=1e-3)
        for _ in range(100):
            optimizer.zero_grad()
            F.cross_entropy(F.linear((embeddings - centre) / scale, weight), self._targets(rows)).backward()
            optimizer.step()
        self.state.update(centre=centre, probe=weight.detach() / scale, step=torch.zeros(()))

    @torch.enable_grad()
    def _backward(self, step: int) -> None:
        epoch, batch = divmod(step, self.batches)
        generator = torch.Generator().manual_seed(self.seed + epoch)
        order = torch.randperm(len(self.rows), generator=generator)
        shifts = (torch.rand(self.batches, 2, generator=generator) * 2 - 1) * _SHIFT
        inputs, rows = self.examples.read(self.rows[order.split(_BATCH)[batch]])
        if not len(rows):
            return
        inputs = inputs.roll((shifts[batch] * inputs.shape[-1]).round().int().tolist(), (2, 3))
        centre, probe = (self.state[name].to(self.engine.device) for name in ("centre", "probe"))
        pieces = round(len(rows) / batch_size(inputs.shape[-1])) or 1
        for part, targets in zip(inputs.chunk(pieces), self._targets(rows).chunk(pieces), strict=True):
            with self.engine.autocast():
                embeddings = self.embedding(self.engine.place(part))
            logits = F.linear(embeddings.float() - centre, probe)
            loss = F.cross_entropy(
                logits, targets.to(logits.device), reduction="sum", label_smoothing=_SMOOTHING
            )
            if loss.requires_grad:
                (loss / len(rows)).backward()
