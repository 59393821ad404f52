"""Elastic weight consolidation (Kirkpatrick et al. 2017), with a diagonal Fisher from per-sample gradients.

The penalty λ/2 · Σₖ Fₖ(θ − θₖ)² has the gradient λ(ΣFₖ · θ − ΣFₖθₖ), so two sums serve all tasks.
"""

from collections.abc import Callable
from typing import Any

import torch
from growkit.recipes.methods.teacher import StrengthSettings
from growkit.recipes.training.method import Batches, Method, logits
from torch import nn
from torch.func import functional_call, grad, vmap

from growkit.api.carry import carry
from growkit.reporting.report import Report
from growkit.sparse.batches import rows_of
from growkit.sparse.state import State
from growkit.trace.example import Example

# Per-sample gradients are taken for about this many numbers at a time.
_CHUNK_NUMBERS = 2**22


def fisher_diagonal(model: nn.Module, batches: Batches) -> State:
    """The mean over samples of the squared gradient of the true label's log-probability."""
    weights = {name: parameter.detach() for name, parameter in model.eval().named_parameters()}

    def sample_loss(weights: State, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        output = functional_call(model, weights, (x[None],))
        return nn.functional.cross_entropy(getattr(output, "logits", output), y[None])

    gradients = vmap(grad(sample_loss), in_dims=(None, 0, 0))
    sums = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    images, labels = (torch.cat(parts) for parts in zip(*batches, strict=True))
    chunk = max(4, _CHUNK_NUMBERS // sum(weight.numel() for weight in weights.values()))
    for x, y in zip(images.contiguous().split(chunk), labels.split(chunk), strict=True):
        for name, gradient in gradients(weights, x, y).items():
            sums[name] += gradient.square().sum(0)
    return {name: total / len(labels) for name, total in sums.items()}


def fisher_one_by_one(model: nn.Module, batches: Batches) -> State:
    """The same for any model and inputs. `vmap` fails on recurrent layers, and on code that reads a mask."""
    weights = {name: p for name, p in model.eval().named_parameters() if p.requires_grad}
    sums = {name: torch.zeros_like(parameter) for name, parameter in model.named_parameters()}
    # cuDNN's recurrent layers have no gradient in eval mode.
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        for x, y in batches:
            for row in range(len(y)):
                output = logits(model, rows_of(Example.of(x), [row], len(y)))
                loss = nn.functional.cross_entropy(output, y[[row]])
                gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
                for name, gradient in zip(weights, gradients, strict=True):
                    sums[name] += gradient.to_dense().square()
    return {name: total / sum(len(y) for _, y in batches) for name, total in sums.items()}


class EWC(Method):
    name = "ewc"
    Settings = StrengthSettings
    stored = ("fisher", "pull")
    fisher: State
    pull: State

    @classmethod
    def defaults(cls, config: Any) -> dict[str, Any]:
        return {"strength": 7.0, "samples": 500}

    @torch.no_grad()
    def before_step(self) -> None:
        strength = self.config.strength
        for name, parameter in self.model.named_parameters() if self.fisher else ():
            if parameter.grad is not None:
                parameter.grad.addcmul_(self.fisher[name], parameter, value=strength)
                parameter.grad.sub_(self.pull[name], alpha=strength)

    def end_task(self, sample: Callable[[], Batches]) -> None:
        given = self.config.given
        estimate = fisher_one_by_one if given.tasks or given.model is not None else fisher_diagonal
        for name, fisher in estimate(self.model, sample()).items():
            self.fisher[name] = fisher + self.fisher.get(name, 0)
            self.pull[name] = fisher * self.model.get_parameter(name).detach() + self.pull.get(name, 0)

    def grow(self, example: torch.Tensor, **options: Any) -> Report:
        grown = super().grow(example, **options)
        self.fisher, self.pull = carry(self.model, self.fisher), carry(self.model, self.pull)
        return grown
