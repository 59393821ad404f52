"""The plan that turns feed-forward branches into mixtures of growkit's layers."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from growkit.apply.derived import derive, set_parameter
from growkit.apply.upcycling import Upcycling
from growkit.mixture.layers import ExpertLinear, Router
from growkit.plan.change import Change
from growkit.plan.feed_forward import Branch
from growkit.plan.mixtures import Mixture
from growkit.steps._plan import Plan


class UpcyclingPlan(Plan):
    """What it shares with the plan for a stock class."""

    branches: tuple[Branch, ...]
    upcycling: Upcycling

    def mixtures(self, grown: nn.Module) -> list[Mixture]:
        """Describe the mixtures that the plan has made in `grown`."""
        raise NotImplementedError

    def _summary(self) -> str:
        each = self.upcycling
        size = f"1/{each.slices} of it" if each.slices > 1 else "a copy of it"
        size += ", partly redrawn" * each.is_redrawn
        return f"Gave {len(self.branches)} MLP(s) {each.experts} experts with top-{each.top_k}, each {size}"


class OwnLayersPlan(UpcyclingPlan):
    kind = "experts"

    def record(self) -> Change:
        derived, each = {}, self.upcycling
        for branch in self.branches:
            for layer in branch.layers:
                is_last = layer is branch.last
                weights = each.last_weight(branch) if is_last else each.first_weights(branch, layer)
                derived[f"{layer.path}.weight"] = weights
                if layer.has_bias:
                    biases = each.last_bias(branch) if is_last else each.first_bias(branch, layer)
                    derived[f"{layer.path}.bias"] = biases
        return Change(derived=derived, added={f"{b.first[0].path}.router": None for b in self.branches})

    def install(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        for branch in self.branches:
            for layer in branch.layers:
                dense, router = model.get_submodule(layer.path), None
                old = dict(dense.named_parameters(layer.path))
                if layer is branch.first[0]:
                    router = Router(
                        self.upcycling.router(branch, old[f"{layer.path}.weight"]), self.upcycling.top_k
                    )
                experts = ExpertLinear(1 - len(layer.shape), router, layer is branch.last)
                model.set_submodule(layer.path, experts.train(dense.training))
                for name in old:
                    set_parameter(model, name, derive(self.change.derived[name], old))
            parent = model.get_submodule(branch.last.path.rpartition(".")[0])
            if isinstance(parent, nn.TransformerEncoderLayer):
                # Its fused kernel reads the weights without calling the layers.
                parent.activation_relu_or_gelu = 0

    def mixtures(self, grown: nn.Module) -> list[Mixture]:
        return [Mixture.of_layers(grown, branch.paths) for branch in self.branches]

    def describe(self, layers: Sequence[str]) -> str:
        return f"{self._summary()}, in growkit's layers"
