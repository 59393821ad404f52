"""Train the channels that the backbone has just gained. Every old weight stays as it is.

This happens in the first lesson only: once statistics are stored, the features must not change.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from growkit.recipes.images.preprocessing import Pixels
from growkit.recipes.learning.classifier import Classifier
from growkit.recipes.learning.extraction import Examples, batch_size, extract
from growkit.recipes.learning.features import Features
from growkit.recipes.learning.held_out import ranks
from growkit.recipes.training.loop import Batch, Learner, train
from growkit.recipes.training.machine import Machine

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


class _Probe(Learner):
    """A linear classifier on fixed embeddings."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight.requires_grad_()
        self.optimizer = torch.optim.Adam([weight], weight_decay=1e-3)

    def losses(self, images: torch.Tensor, labels: torch.Tensor) -> Iterator[torch.Tensor]:
        yield F.cross_entropy(F.linear(images, self.weight), labels)


class Adaptation(Learner):
    """Trains the new entries under a fixed linear probe: an untrained head would distort the features.

    `state` is all that a resumed lesson needs, besides the backbone.
    """

    def __init__(self, classifier: Classifier, machine: Machine, seed: int, state: Tensors) -> None:
        self.preprocessing, self.machine, self.seed, self.state = (
            classifier.preprocessing,
            machine,
            seed,
            state,
        )
        features = classifier.features
        self.embedding = Features.drawn(features.backbone, features.taps[-1:], features.interpolate, seed)
        masks = new_entries(features.backbone.requires_grad_(False)).items()
        self.places = {
            features.backbone.get_parameter(name).requires_grad_(): new.flatten().nonzero()[:, 0]
            for name, new in masks
            if new.any()
        }
        # Adam sees the new entries alone, as one vector, so its state is small beside a large model.
        self.values = torch.cat([p.detach().take(places) for p, places in self.places.items()])
        self.optimizer = torch.optim.Adam([self.values])
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = state.get(name, torch.zeros_like(self.values)).to(machine.device)
        state.setdefault("step", torch.zeros(()))
        self.optimizer.state[self.values] = state

    def run(self, examples: Examples, rows: torch.Tensor) -> Iterator[tuple[int, int]]:
        """Train on an equal share of each of the largest classes. Yields the steps done, and all steps."""
        rows = rows[
            torch.isin(
                examples.labels[rows], examples.labels[rows].bincount().argsort(stable=True)[-_CLASSES:]
            )
        ]
        rows = rows[ranks(examples.labels[rows], examples.keys[rows]).argsort(stable=True)[:_IMAGES]]
        examples = examples._replace(
            labels=torch.searchsorted(examples.labels[rows].unique(), examples.labels)
        )
        steps = _EPOCHS * math.ceil(len(rows) / _BATCH)
        yield int(self.state["step"]), steps
        if examples.labels[rows].any() and ("probe" in self.state or self._fit_probe(examples, rows)):
            for _ in train(self, self._batches(examples, rows, steps), self.machine):
                yield int(self.state["step"]), steps
        self.embedding.requires_grad_(False)

    def _fit_probe(self, examples: Examples, rows: torch.Tensor) -> bool:
        """Fit the probe on the backbone as it is, and say whether any image could be read."""
        embeddings, read = extract(self.embedding, examples, rows, self.preprocessing, self.machine)
        if len(read):
            centre = embeddings.mean(0)
            scale = (embeddings - centre).norm(dim=1).mean().clamp(min=1e-12) / 8
            probe = _Probe(torch.zeros(int(examples.labels[rows].max()) + 1, len(centre)))
            batch = 0.01, (embeddings - centre) / scale, examples.labels[read]
            list(train(probe, [batch] * 100, Machine(centre.device)))
            self.state.update(centre=centre, probe=probe.weight.detach() / scale)
        return bool(len(read))

    def _batches(self, examples: Examples, rows: torch.Tensor, steps: int) -> Iterator[Batch]:
        for step in range(int(self.state["step"]), steps):
            epoch, batch = divmod(step, steps // _EPOCHS)
            generator, share = torch.Generator().manual_seed(self.seed + epoch), (step + 0.5) / steps
            images, read = examples.read(
                rows[torch.randperm(len(rows), generator=generator)].split(_BATCH)[batch]
            )
            shift = (torch.rand(steps // _EPOCHS, 2, generator=generator)[batch] * 2 - 1) * _SHIFT
            images = images.roll((shift * images.shape[-1]).round().int().tolist(), (2, 3))
            rate = _RATE * min(share / 0.15, 1) * (1 + math.cos(math.pi * share)) / 2
            yield rate, images, examples.labels[read]

    def losses(self, images: torch.Tensor, labels: torch.Tensor) -> Iterator[torch.Tensor]:
        centre, probe = (self.state[name].to(images.device) for name in ("centre", "probe"))
        inputs = Pixels(self.preprocessing, images.device, self.machine.layout)(images)
        pieces = round(len(labels) / batch_size(images.shape[-1])) or 1
        for part, targets in (
            zip(inputs.chunk(pieces), labels.chunk(pieces), strict=True) if len(labels) else ()
        ):
            with self.machine.autocast():
                embeddings = self.embedding(part)
            logits = F.linear(embeddings.float() - centre, probe)
            if logits.requires_grad:
                yield F.cross_entropy(logits, targets, reduction="sum", label_smoothing=_SMOOTHING) / len(
                    labels
                )

    def before_step(self) -> None:
        parts = [(p * 0 if p.grad is None else p.grad).detach().take(at) for p, at in self.places.items()]
        self.values.grad = torch.cat(parts).nan_to_num(0, 0, 0)
        self.embedding.zero_grad()

    def after_step(self) -> None:
        parts = self.values.split([len(places) for places in self.places.values()])
        for (parameter, places), part in zip(self.places.items(), parts, strict=True):
            parameter.detach().put_(places, part)
