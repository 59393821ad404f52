"""A model that holds one sparse network for each task, and picks one for each input."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from growkit.errors import CheckpointError, first_line
from growkit.sparse.batches import rows_of
from growkit.sparse.discriminant import Reading, choose_tasks, pooled_inputs, scores
from growkit.sparse.input_features import MainInput, input_features, main_input, mean_over_positions, reduced
from growkit.sparse.patches import feature_count, patch_features
from growkit.sparse.router import Router
from growkit.sparse.state import State, section
from growkit.sparse.storage import MALFORMED, VERSION, check_version
from growkit.trace.example import Example
from growkit.trace.tensors import named_tensors

# In a table of owners: nobody, every task (a pretrained weight), and the first task.
FREE, SHARED, FIRST_TASK = 0, 1, 2
# The logit of a class that a task never had: finite, in float16 too, so that a loss stays a number.
_ABSENT = -1e4
# The fields of Routes that are tensors by name, and what each is called in a file.
_TABLES = {
    "owners": "owner",
    "variants": "variant",
    "network_features": "features",
    "discriminants": "discriminant",
    "patches": "patch",
}
_SHARED = ("router", "feature_layer", "feature_mask", "masks_logits", "blend", "input_shape", "votes")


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
    # Whether a task's network answers with its own classes only.
    masks_logits: bool = False
    # Under "TASK/LAYER", the layer's input channels that are features of that task's network.
    network_features: State = field(default_factory=dict)
    # For each task but the last, what scores its own and later classes from those features.
    discriminants: State = field(default_factory=dict)
    # The weight of the subspace router beside the discriminants.
    blend: float = math.inf
    # The shape of one input of the first task, to which the router averages those of other sizes.
    input_shape: list[int] | None = None
    # For images: the filters of `patches.py`, and as "discriminant" what scores all classes from them.
    patches: State = field(default_factory=dict)
    # For each task, the weight that each of `Reading.opinions` would have beside its network's logits.
    votes: dict[int, list[float]] = field(default_factory=dict)

    def state(self) -> tuple[State, dict[str, Any]]:
        extras = {
            f"routed/{kind}/{name}": t
            for key, kind in _TABLES.items()
            for name, t in getattr(self, key).items()
        }
        for name, owners in self.owners.items():
            extras[f"routed/owner/{name}"] = owners.to(torch.uint8) if owners.max() < 256 else owners
        if self.router is not None:
            extras.update({f"routed/router/{name}": tensor for name, tensor in self.router.named_buffers()})
        if self.feature_mask is not None:
            extras["routed/feature_mask"] = self.feature_mask
        notes = {"version": VERSION, "inherits": self.inherits, "feature_layer": self.feature_layer}
        votes = {str(task): weights for task, weights in self.votes.items()}
        routing = {"masks_logits": self.masks_logits, "blend": None if math.isinf(self.blend) else self.blend}
        return extras, {"routed": {**notes, **routing, "input_shape": self.input_shape, "votes": votes}}

    @staticmethod
    def from_state(extras: State, notes: dict[str, Any], device: torch.device) -> Routes:
        check_version(notes["routed"]["version"], "routed model")
        router, mask = section(extras, "routed/router", device), extras.get("routed/feature_mask")
        tables: dict[str, Any] = {
            key: section(extras, f"routed/{kind}", device) for key, kind in _TABLES.items()
        }
        tables["owners"] = {name: owners.to(torch.int16) for name, owners in tables["owners"].items()}
        blend, shape = notes["routed"].get("blend"), notes["routed"].get("input_shape")
        return Routes(
            bool(notes["routed"]["inherits"]),
            router=Router(router) if router else None,
            feature_layer=notes["routed"]["feature_layer"],
            feature_mask=None if mask is None else mask.to(device),
            masks_logits=bool(notes["routed"].get("masks_logits")),
            blend=math.inf if blend is None else float(blend),
            input_shape=None if shape is None else [int(size) for size in shape],
            votes={int(task): list(map(float, v)) for task, v in notes["routed"].get("votes", {}).items()},
            **tables,
        )

    def features_of(self, task: int) -> State:
        pairs = (key.split("/", 1) for key in sorted(self.network_features))
        return {
            layer: self.network_features[f"{task}/{layer}"] for owner, layer in pairs if owner == str(task)
        }

    def check(self, network: nn.Module) -> None:
        assert self.router is not None
        count = int(self.router.tasks.max()) + 1
        shapes = {name: tuple(owners.shape) for name, owners in self.owners.items()}
        shapes.update({name: tuple(v.shape[1:]) for name, v in self.variants.items() if len(v) == count})
        fits = shapes == {name: tuple(tensor.shape) for name, tensor in named_tensors(network).items()}
        for task in range(0 if math.isinf(self.blend) else count - 1):
            masks, rows = self.features_of(task), int((self.router.tasks >= task).sum())
            fits &= self.discriminants[str(task)].shape == (
                rows,
                sum(int(m.sum()) for m in masks.values()) + 1,
            )
            for layer, mask in masks.items():
                inputs = network.get_submodule(layer).get_parameter("weight").shape[1]
                fits &= mask.dtype == torch.bool and mask.shape == (inputs,)
        if self.patches:
            size = len(self.router.tasks), feature_count(self.patches) + 1
            fits &= self.patches["discriminant"].shape == size and {"biases", "floor"} < self.patches.keys()
        fits &= all(len(weights) > bool(self.patches) for weights in self.votes.values())
        if not fits:
            raise ValueError("they do not fit the network")


class RoutedModel(nn.Module):
    """From the network's arguments to logits, with no task label. A prediction depends on one input alone."""

    feature_mask: torch.Tensor | None

    def __init__(self, network: nn.Module, routes: Routes) -> None:
        super().__init__()
        self.network, self.router = network.eval().requires_grad_(False), routes.router
        self.inherits, self.feature_layer = routes.inherits, routes.feature_layer
        self.masks_logits, self.blend = routes.masks_logits, routes.blend
        self.input_shape, self.votes = routes.input_shape, routes.votes
        # A buffer's name can't hold dots.
        self._names = {key: sorted(getattr(routes, key)) for key in _TABLES}
        for key, names in self._names.items():
            for index, name in enumerate(names):
                self.register_buffer(f"{_TABLES[key]}{index}", getattr(routes, key)[name])
        self.register_buffer("feature_mask", routes.feature_mask)
        self.eval()

    def train(self, mode: bool = True) -> RoutedModel:
        """It only predicts."""
        return super().train(False)

    def routes(self) -> Routes:
        tables: dict[str, Any] = {
            key: {name: self.get_buffer(f"{_TABLES[key]}{index}") for index, name in enumerate(names)}
            for key, names in self._names.items()
        }
        return Routes(self.inherits, **tables, **{key: getattr(self, key) for key in _SHARED})

    def task_logits(self, task: int, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The network of one task, as it was when that task ended."""
        routes, own = self.routes(), FIRST_TASK + task
        tensors = {name: stacked[task] for name, stacked in routes.variants.items()}
        for name, owners in routes.owners.items():
            used = (
                (owners != FREE) & (owners <= own) if self.inherits else (owners == own) | (owners == SHARED)
            )
            tensors[name] = self.network.get_parameter(name) * used
        output = functional_call(self.network, tensors, args, kwargs)
        return getattr(output, "logits", output)

    def masked(self, task: int, logits: torch.Tensor) -> torch.Tensor:
        """A task's logits, without the classes that it never had."""
        if not self.masks_logits or self.router is None or logits.ndim != 2:
            return logits
        outputs = torch.arange(logits.shape[1], device=logits.device)
        is_known = torch.isin(outputs, self.router.classes[self.router.tasks == task])
        # One output stands for two classes.
        return logits.masked_fill(~is_known, _ABSENT) if len(outputs) > 1 else logits

    def run_task(self, task: int, x: Example) -> torch.Tensor:
        return x.call(partial(self.task_logits, task))

    def main_input(self, x: Example) -> MainInput:
        return main_input(x, self.network.forward)

    def task_features(self, task: int, x: Example, routes: Routes) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits of one task's network, and what its discriminants read."""
        masks = routes.features_of(task)
        with pooled_inputs(self.network, masks, self.main_input(x)) as pooled:
            logits = self.run_task(task, x)
        return logits, torch.cat([pooled[layer][:, mask] for layer, mask in masks.items()], 1)

    def features(self, x: Example) -> torch.Tensor:
        """What the subspace router reads."""
        if self.feature_layer is None:
            return input_features(self.main_input(x), self.input_shape)
        seen: list[torch.Tensor] = []
        layer = self.network.get_submodule(self.feature_layer)
        with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            self.run_task(0, x)
        features = seen[-1][..., self.feature_mask]
        if self.input_shape is None or features.ndim == 2:
            return features.flatten(1)
        return mean_over_positions(features, self.main_input(x).mask)

    def images(self, features: torch.Tensor) -> torch.Tensor:
        """Give `features` of the input their shape again."""
        return features.unflatten(1, reduced(self.input_shape or ()))

    def read(self, x: Example) -> Reading:
        assert self.router is not None
        features, patches = self.features(x), self.routes().patches
        if not patches:
            return Reading(self.router.distances(features))
        described = patch_features(patches, self.images(features))
        return Reading(self.router.distances(features), scores(patches["discriminant"], described))

    def with_vote(
        self, task: int, logits: torch.Tensor, opinion: torch.Tensor, weight: float
    ) -> torch.Tensor:
        """Add a router's log-probabilities of a task's classes to the logits of that task's network."""
        assert self.router is not None
        is_own = self.router.tasks == task
        vote = (weight * opinion[:, is_own]).log_softmax(1).clamp(min=_ABSENT / 10)
        return logits.index_add(1, self.router.classes[is_own].long(), vote.to(logits.dtype))

    def answer(self, task: int, logits: torch.Tensor, reading: Reading) -> torch.Tensor:
        """Make the prediction from the logits of the task's network, with a router's vote if that helps."""
        opinions = reading.opinions()
        if task in self.votes and (weight := self.votes[task][len(opinions) - 1]):
            logits = self.with_vote(task, logits, opinions[-1], weight)
        return self.masked(task, logits)

    def route(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The task that the router picks for each input."""
        return self._route(x := Example(args, kwargs), self.read(x))[0]

    def _route(self, x: Example, reading: Reading) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """With the logits of the networks that were asked on the way."""
        assert self.router is not None
        routes = self.routes()
        asked = range(0 if math.isinf(self.blend) else len(routes.discriminants))
        passes = [self.task_features(task, x, routes) for task in asked]
        by_network = [
            scores(routes.discriminants[str(k)], features) for k, (_, features) in enumerate(passes)
        ]
        chosen = choose_tasks(by_network, reading, self.router.tasks, self.blend)
        return chosen, [logits for logits, _ in passes]

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        reading = self.read(x := Example(args, kwargs))
        (chosen, known), parts = self._route(x, reading), []
        for task in chosen.unique().tolist():
            rows = chosen == task
            own = known[task][rows] if task < len(known) else self.run_task(task, rows_of(x, rows, len(rows)))
            parts.append(self.answer(task, own, reading.of(rows)))
        return torch.cat(parts)[chosen.argsort(stable=True).argsort()] if parts else self.run_task(0, x)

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
                raise CheckpointError(
                    "this routed model has not finished a task, so it can't predict; "
                    "call end_task before you save it"
                )
            routes.check(network)
            for name, weights in section(extras, "routed/weights", device).items():
                tensors[name].detach().copy_(weights)
        except MALFORMED as error:
            raise CheckpointError(f"the routes of this model are damaged ({first_line(error)})") from error
        return RoutedModel(network, routes)
