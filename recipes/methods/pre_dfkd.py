"""PRE-DFKD (Binici et al. 2022): distil the previous model on images that two generators make up.

The novel generator looks for images that the teacher is sure of and the student gets wrong. The memory
generator, a VAE's decoder, learns to repeat them. Adding this to a task's loss is our reading of the paper.
"""

import math
from typing import Any

import torch
from growkit.recipes.config.shared import setting
from growkit.recipes.errors import ConfigError
from growkit.recipes.methods.generators import LATENT, encoder, generator
from growkit.recipes.methods.teacher import Distilling, StrengthSettings
from growkit.recipes.training.method import Setup, logits
from growkit.recipes.training.networks import head_of, takes_channels_last
from growkit.recipes.training.optimizers import load_optimizer_state, optimizer_state
from torch import nn
from torch.nn.functional import cross_entropy, kl_div, l1_loss

from growkit.sparse.state import State, section

_STUDENT_STEPS = 10


def _descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    """Step on the loss. Only this optimizer's parameters get a gradient, and the student's don't."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


class PreDFKD(Distilling):
    name = "pre-dfkd"

    class Settings(StrengthSettings):
        generator_width: int = setting(128, "PRE-DFKD: the generators' channels.", low=2)

        def conflicts(self) -> dict[str, Any]:
            message = "pre-dfkd's step can't be captured: its generators train in some steps only"
            return super().conflicts() | {message: self.capture and self.method == "pre-dfkd"}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if not (torch.is_tensor(setup.example) and setup.example.ndim == 4):
            raise ConfigError("pre-dfkd generates images, and needs a model that takes one tensor of them")
        shape, width = setup.example.shape[1:], self.config.generator_width
        parts = {
            "novel": generator(shape, width),
            "memory": generator(shape, width),
            "encoder": encoder(shape, width),
        }
        self.parts = nn.ModuleDict(parts).to(setup.example.device)
        # The generators' images carry their layout into the model.
        if takes_channels_last(self.model, setup.example.device):
            self.parts.to(memory_format=torch.channels_last)
        vae = [*parts["memory"].parameters(), *parts["encoder"].parameters()]
        self.optimizers = [torch.optim.Adam(parts["novel"].parameters(), 0.02), torch.optim.Adam(vae, 5e-4)]
        self.step = 0

    def begin_epoch(self, task: int, epoch: int | None, steps: int) -> None:
        self.step = 0

    def loss(self, network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if self.teacher is None:
            return super().loss(network, x, y)
        if self.step % _STUDENT_STEPS == 0:
            novel = self._train_novel(self.teacher)
            self._train_memory(self.teacher, novel)
            self.imagined = torch.cat([novel, self._remember(self.teacher, len(novel) // 8)])
            self.targets = logits(self.teacher, self.imagined)
        self.step += 1
        real, imagined = logits(network, torch.cat([x, self.imagined])).split([len(x), len(self.imagined)])
        return self.task_loss(real, y) + self.config.strength * l1_loss(imagined, self.targets)

    def _latents(self, count: int) -> torch.Tensor:
        return torch.randn(max(count, 2), LATENT, device=self.setup.example.device)

    def _judge(
        self, teacher: nn.Module, images: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The teacher's logits and last features, and a loss that is low if it is sure, of varied classes."""
        seen: list[torch.Tensor] = []
        with teacher.get_submodule(head_of(teacher)).register_forward_pre_hook(
            lambda _, a: seen.append(a[0])
        ):
            output = logits(teacher, images)
        usage = output.softmax(1).mean(0).clamp(min=1e-12)
        return output, seen[-1], cross_entropy(output, output.argmax(1)) + 5 * (usage * usage.log10()).sum()

    def _train_novel(self, teacher: nn.Module) -> torch.Tensor:
        images = self.parts["novel"](self._latents(self.config.batch_size))
        output, features, loss = self._judge(teacher, images)
        views = [(z / 3).log_softmax(1) for z in (output, logits(self.model.eval(), images))]
        self.model.train()
        middle = torch.logaddexp(*views) - math.log(2)
        divergence = sum(kl_div(middle, view, reduction="batchmean", log_target=True) for view in views) / 2
        _descend(self.optimizers[0], loss - 0.1 * features.abs().mean() + 1 - divergence)
        return images.detach()

    def _remember(self, teacher: nn.Module, count: int) -> torch.Tensor:
        latents = self._latents(count).requires_grad_()
        _descend(torch.optim.Adam([latents], 0.02), self._judge(teacher, self.parts["memory"](latents))[2])
        with torch.no_grad():
            return self.parts["memory"](latents)

    def _train_memory(self, teacher: nn.Module, novel: torch.Tensor) -> None:
        images = torch.cat([novel, self._remember(teacher, len(novel) // 4)])
        mean, log_variance = self.parts["encoder"](images).chunk(2, 1)
        rebuilt = self.parts["memory"](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        prior = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        likeness = l1_loss(rebuilt, images) + l1_loss(logits(teacher, rebuilt), logits(teacher, images))
        _descend(self.optimizers[1], likeness + 1e-5 * prior)

    def state(self) -> tuple[State, dict[str, Any]]:
        extras, notes = super().state()
        extras |= {f"generators/{name}": tensor for name, tensor in self.parts.state_dict().items()}
        for optimizer in self.optimizers:
            extras |= optimizer_state(optimizer, self.parts, "generator_optimizer")
        return extras, notes

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        super().load_state(extras, notes)
        self.parts.load_state_dict(section(extras, "generators", self.setup.example.device))
        for optimizer in self.optimizers:
            load_optimizer_state(optimizer, self.parts, extras, "generator_optimizer")
