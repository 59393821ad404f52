"""A model that holds one sparse network for each task, and picks one for each input."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from growkit.errors import CheckpointError, first_line
from growkit.sparse.gate import State, section
from growkit.sparse.router import Router
from growkit.sparse.storage import MALFORMED, VERSION, check_version
from growkit.store.readers import READERS
from growkit.trace.tensors import named_tensors

# In a table of owners: nobody, every task (a pretrained weight), and the first task.
FREE, SHARED, FIRST_TASK = 0, 1, 2
# The router sees larger images averaged down to this size.
_ROUTER_SIDE = 32


@dataclass
class Routes:
    """All that is needed, beside the weights, to get each task's network back."""

    # Whether a task's network includes the weights of the tasks before it.
    inherits: bool
    # For each pruned weight, who froze each entry.
    owners: State = field(default_factory=dict)
    # For each other parameter and buffer, its value in each task, stacked.
    variants: State = field(default_factory=dict)
    router: Router | None = None
    # The layer whose inputs in the first task's network the router reads; None for the model's own input.
    feature_layer: str | None = None
    # Which of those inputs it reads: growth adds others.
    feature_mask: torch.Tensor | None = None

    def state(self) -> tuple[State, dict[str, Any]]:
        extras = {f"routed/variant/{name}": tensor for name, tensor in self.variants.items()}
        for name, owners in self.owners.items():
            extras[f"routed/owner/{name}"] = owners.to(torch.uint8) if owners.max() < 256 else owners
        if self.router is not None:
            extras.update({f"routed/router/{name}": tensor for name, tensor in self.router.named_buffers()})
        if self.feature_mask is not None:
            extras["routed/feature_mask"] = self.feature_mask
        notes = {"version": VERSION, "inherits": self.inherits, "feature_layer": self.feature_layer}
        return extras, {"routed": notes}

    @staticmethod
    def from_state(extras: State, notes: dict[str, Any], device: torch.device) -> Routes:
        check_version(notes["routed"]["version"], "routed model")
        router, mask = section(extras, "routed/router", device), extras.get("routed/feature_mask")
        return Routes(
            bool(notes["routed"]["inherits"]),
            {
                name: owners.to(torch.int16)
                for name, owners in section(extras, "routed/owner", device).items()
            },
            section(extras, "routed/variant", device),
            Router(router) if router else None,
            notes["routed"]["feature_layer"],
            None if mask is None else mask.to(device),
        )


class RoutedModel(nn.Module):
    """From inputs to logits, with no task label. Each prediction depends on its own input alone."""

    feature_mask: torch.Tensor | None

    def __init__(self, network: nn.Module, routes: Routes) -> None:
        super().__init__()
        self.network, self.router = network.eval().requires_grad_(False), routes.router
        self.inherits, self.feature_layer = routes.inherits, routes.feature_layer
        # A buffer's name can't hold dots.
        self._owned, self._varied = sorted(routes.owners), sorted(routes.variants)
        for kind, tensors in (("owner", routes.owners), ("variant", routes.variants)):
            for index, name in enumerate(sorted(tensors)):
                self.register_buffer(f"{kind}{index}", tensors[name])
        self.register_buffer("feature_mask", routes.feature_mask)
        self.eval()

    def train(self, mode: bool = True) -> RoutedModel:
        """It only predicts."""
        return super().train(False)

    def routes(self) -> Routes:
        owners = {name: self.get_buffer(f"owner{index}") for index, name in enumerate(self._owned)}
        variants = {name: self.get_buffer(f"variant{index}") for index, name in enumerate(self._varied)}
        return Routes(self.inherits, owners, variants, self.router, self.feature_layer, self.feature_mask)

    def task_logits(self, task: int, x: torch.Tensor) -> torch.Tensor:
        """The network of one task, as it was when that task ended."""
        routes, own = self.routes(), FIRST_TASK + task
        tensors = {name: stacked[task] for name, stacked in routes.variants.items()}
        for name, owners in routes.owners.items():
            used = (
                (owners != FREE) & (owners <= own) if self.inherits else (owners == own) | (owners == SHARED)
            )
            tensors[name] = self.network.get_parameter(name) * used
        output = functional_call(self.network, tensors, (x,))
        return getattr(output, "logits", output)

    def features(self, x: torch.Tensor) -> torch.Tensor:
        if self.feature_layer is None:
            if x.ndim == 4 and max(x.shape[2:]) > _ROUTER_SIDE:
                x = nn.functional.adaptive_avg_pool2d(x, _ROUTER_SIDE)
            return x.flatten(1)
        seen: list[torch.Tensor] = []
        layer = self.network.get_submodule(self.feature_layer)
        with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            self.task_logits(0, x)
        return seen[-1][..., self.feature_mask].flatten(1)

    def route(self, x: torch.Tensor) -> torch.Tensor:
        """The task that the router picks for each input."""
        assert self.router is not None
        return self.router.tasks[self.router.nearest(self.features(x))]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        chosen = self.route(x)
        parts = [self.task_logits(task, x[chosen == task]) for task in chosen.unique().tolist()]
        return torch.cat(parts)[chosen.argsort(stable=True).argsort()] if parts else self.task_logits(0, x)

    def checkpoint_parts(self) -> tuple[nn.Module, State, dict[str, Any]]:
        return self.network, *self.routes().state()

    @staticmethod
    def restore(network: nn.Module, extras: State, notes: dict[str, Any]) -> RoutedModel:
        """The inverse of `checkpoint_parts`. It takes the state of a RoutedSparseGrow too."""
        tensors = named_tensors(network)
        device = next(iter(tensors.values())).device
        try:
            routes = Routes.from_state(extras, notes, device)
            if routes.router is None:
                raise CheckpointError("this routed model has not finished a task, so it can't predict")
            count = int(routes.router.tasks.max()) + 1
            shapes = {name: tuple(owners.shape) for name, owners in routes.owners.items()}
            shapes.update(
                {name: tuple(v.shape[1:]) for name, v in routes.variants.items() if len(v) == count}
            )
            if shapes != {name: tuple(tensor.shape) for name, tensor in tensors.items()}:
                raise ValueError("they do not fit the network")
            for name, weights in section(extras, "routed/weights", device).items():
                tensors[name].detach().copy_(weights)
        except MALFORMED as error:
            raise CheckpointError(f"the routes of this model are damaged ({first_line(error)})") from error
        return RoutedModel(network, routes)


READERS["routed"] = RoutedModel.restore
