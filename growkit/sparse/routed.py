"""SparseGrow that can get each earlier network back exactly, and picks one for each input."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from growkit.apply.tensors import carry_tensor, seeded
from growkit.errors import RequestError
from growkit.pipeline.growth import Growth
from growkit.plan.resizing import Fill
from growkit.sparse.batches import Batch
from growkit.sparse.input_features import main_input
from growkit.sparse.routed_model import FIRST_TASK, FREE, SHARED, RoutedModel, Routes
from growkit.sparse.router_fit import ROUTERS, RouterFit
from growkit.sparse.sparsegrow import SparseGrow, check_number
from growkit.sparse.state import State, along, section
from growkit.trace.example import Examples
from growkit.trace.tensors import named_tensors

_FROM_OLD_WEIGHTS = (Fill.MEAN, Fill.COPY, Fill.SPLIT, Fill.BALANCED)


class RoutedSparseGrow(SparseGrow):
    """Records which task froze each weight, and each task's biases and norms. `export()` is the predictor.

    Args:
        inherit: Build each task's network on top of the earlier ones, which suits related tasks. Otherwise
            a task sees only its own weights and those of `preserve`, and the model that you train holds
            zeros where the other tasks' weights are.
        router: "subspace" finds the nearest class in `features`; "networks" asks each task's own network;
            "both" joins them; "auto" takes what does best on held-out training data.
        router_rank: The directions that the subspace router stores for each class of a task.
        features: What it reads: the "input", or the last features of the first task's "network".

    The other arguments are SparseGrow's.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        alpha: float | None = None,
        *,
        inherit: bool = False,
        router: str = "auto",
        router_rank: int = 16,
        features: str = "input",
        **options: Any,
    ) -> None:
        check_number("router_rank", router_rank, 0)
        if not isinstance(router, str) or router not in ROUTERS:
            raise RequestError(f"unknown router {router!r}; choose from {', '.join(ROUTERS)}")
        if features not in ("input", "network"):
            raise RequestError(f"unknown features {features!r}; choose from input, network")
        heads = [
            name for name, module in getattr(model, "named_modules", list)() if type(module) is nn.Linear
        ]
        if features == "network" and not heads:
            raise RequestError('features="network" reads what the last Linear layer does, and there is none')
        super().__init__(model, optimizer, alpha, **{**options, "freeze_statistics": False})
        self.router, self.router_rank, self._fit = router, int(router_rank), RouterFit()
        owners = {name: torch.zeros_like(p.parameter, dtype=torch.int16) for name, p in self.pruners.items()}
        self.routes = Routes(inherit, owners)
        if features == "network":
            head = model.get_submodule(heads[-1])
            self.routes.feature_layer = next(name for name, m in self.core.named_modules() if m is head)
        # Without inheritance, the weights of finished tasks, which the model being trained does not see.
        self.hidden: State = {}

    def preserve(self, density: float = 1.0, *, skip: str | Sequence[str] = ()) -> None:
        if self.tasks:
            raise RequestError("preserve is for pretrained weights; call it before the first task ends")
        super().preserve(density, skip=skip)
        self._claim(SHARED)

    def _preserve(self, name: str, entries: torch.Tensor) -> None:
        """Biases and norms stay free: each task has its own."""
        if name in self.pruners:
            super()._preserve(name, entries)

    def _claim(self, owner: int) -> None:
        for name, owners in self.routes.owners.items():
            self.routes.owners[name] = owners.masked_fill(
                self.pruners[name].preserved & (owners == FREE), owner
            )

    def _end_task(self, batches: Iterable[Batch]) -> None:
        """Give the task its network, and the routers its classes. That network answers with no others."""
        device = next(self.core.parameters()).device
        batches = [batch.to(device) for batch in batches]
        pairs = [(inputs, classes) for inputs, classes in batches if classes is not None]
        if not pairs or len(pairs) < len(batches):
            raise RequestError(
                "the router needs statistics: pass end_task batches of (inputs, class numbers), or dicts "
                "with the class numbers under labels"
            )
        if not self.tasks:
            self.routes.input_shape = list(main_input(pairs[0][0], self.core.forward).values.shape[1:])
        routes, task = self.routes, self.tasks
        trained = self._groups()
        for name, pruner in self.pruners.items():
            if name not in trained or not pruner.parameter.requires_grad:
                # A layer that the user keeps fixed belongs to every task.
                self._preserve(name, pruner.parameter != 0)
        self._claim(SHARED)
        super()._end_task(batches)
        self._claim(FIRST_TASK + task)
        for name, tensor in named_tensors(self.core).items():
            if name not in routes.owners:
                earlier = [routes.variants[name]] if task else []
                routes.variants[name] = torch.cat([*earlier, tensor.detach()[None]])
        if routes.feature_layer is not None and routes.feature_mask is None:
            weight = self.core.get_parameter(f"{routes.feature_layer}.weight")
            routes.feature_mask = torch.ones(weight.shape[1], dtype=torch.bool, device=device)
        if not routes.inherits:
            self._hide()
            self._draw_free()
        routes.masks_logits = not self.literal
        blends = ROUTERS["subspace" if self.literal and self.router == "auto" else self.router]
        self._fit.add_task(routes, self._predictor(), pairs, self.router_rank, blends)

    def _hide(self) -> None:
        for name, pruner in self.pruners.items():
            weight, owners = pruner.parameter.detach(), self.routes.owners[name]
            is_last = owners == FIRST_TASK + self.tasks - 1
            earlier = self.hidden.get(name, torch.zeros_like(weight))
            self.hidden[name] = torch.where(is_last | (owners == SHARED), weight, earlier)
            weight.masked_fill_(is_last, 0)

    def _draw_free(self) -> None:
        """The next task starts from a fresh network in the free entries, or from the pretrained one."""
        is_shared = {name: bool((owners == SHARED).any()) for name, owners in self.routes.owners.items()}
        for name, pruner in self.pruners.items():
            # Over pretrained features a head learns best from zero.
            is_head = any(is_shared.values()) and name == next(reversed(self.pruners))
            if not is_shared[name] and not is_head:
                pruner.draw(~pruner.preserved, seeded(self.seed, name, self.tasks))

    def _predictor(self) -> RoutedModel:
        network = super().export()
        for name, owners in self.routes.owners.items():
            weight = network.get_parameter(name).detach()
            weight.copy_(self.hidden.get(name, weight).masked_fill(owners == FREE, 0))
        return RoutedModel(network, copy.deepcopy(self.routes))

    def export(self) -> RoutedModel:
        """The predictor for all finished tasks. `growkit.save` and `growkit.load` take it like any model."""
        if not self.tasks:
            raise RequestError("no task has ended yet, so there is nothing to route to; call end_task first")
        return self._predictor()

    def protected(self) -> list[str]:
        return list(named_tensors(self.core)) if self.tasks else super().protected()

    def plan(self, example: Examples, channels: int | None, **options: Any) -> Growth:
        growth = super().plan(example, channels, **options)
        step = growth.changes[0]
        if step.layers or step.inputs:
            raise RequestError("a routed model grows by widening its hidden layers and its head only")
        if step.outputs and self.literal:
            raise RequestError(
                "under literal=True, the earlier tasks' networks would answer with new classes"
            )
        for name in self.pruners.keys() & step.tensors.keys():
            # Earlier networks never answer with the head's new rows.
            is_head = step.outputs and name == next(reversed(self.pruners))
            axes = [a for a in step.tensors[name].axes if not (is_head and a.axis == self.pruners[name].axis)]
            if any(axis.new_positions(*_FROM_OLD_WEIGHTS) for axis in axes):
                raise RequestError(
                    f"the new entries of {name} depend on its old ones, so a task's network would change "
                    f"without them; pass skip={name.rpartition('.')[0]!r}"
                )
        return growth

    def grow(self, growth: Growth) -> None:
        super().grow(growth)
        routes = self.routes
        for name, change in growth.changes[0].tensors.items():
            for tensors in (routes.owners, self.hidden):
                if name in tensors:
                    tensors[name] = carry_tensor(tensors[name], change)
            if name in routes.variants:
                fill = name.endswith("running_var")
                routes.variants[name] = torch.stack(
                    [carry_tensor(t, change, fill) for t in routes.variants[name]]
                )
            for key, mask in routes.network_features.items():
                if name == f"{key.split('/', 1)[1]}.weight":
                    routes.network_features[key] = carry_tensor(mask[None], along(change, 1))[0]
            if name == f"{routes.feature_layer}.weight" and routes.feature_mask is not None:
                routes.feature_mask = carry_tensor(routes.feature_mask[None], along(change, 1))[0]
        if self.hidden and not self.steps:
            self._draw_free()

    def state(self) -> tuple[State, dict[str, Any]]:
        (extras, notes), (route_extras, route_notes) = super().state(), self.routes.state()
        hidden = {f"routed/weights/{name}": tensor for name, tensor in self.hidden.items()}
        return {**extras, **route_extras, **hidden, **self._fit.state()}, {**notes, **route_notes}

    def check_state(self, extras: State, notes: dict[str, Any]) -> None:
        RouterFit.from_state(extras, torch.device("cpu"))
        if Routes.from_state(extras, notes, torch.device("cpu")).owners.keys() != self.pruners.keys():
            raise ValueError("its routes are for other weights")

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        super().load_state(extras, notes)
        device = next(self.core.parameters()).device
        self._fit = RouterFit.from_state(extras, device)
        self.routes, self.hidden = (
            Routes.from_state(extras, notes, device),
            section(extras, "routed/weights", device),
        )
