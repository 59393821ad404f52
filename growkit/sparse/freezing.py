"""Which entries of a model are preserved: a gate for each parameter, and BatchNorm's running statistics."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from growkit.plan.change import Change
from growkit.plan.patterns import matching
from growkit.sparse.gate import Gate
from growkit.sparse.pruner import Pruner, cutoff
from growkit.sparse.statistics import keep_statistics, tracking_norms


class Freezer:
    def __init__(self, model: nn.Module, make_gate: Callable[[str, nn.Parameter], Gate]) -> None:
        self.model, self.make_gate = model, make_gate
        self.gates: dict[str, Gate] = {}
        self.has_frozen_statistics = False
        self.attach()

    def attach(self, change: Change | None = None) -> None:
        """Give each parameter a gate, carrying the old ones through a growth's `change`."""
        old, self.gates = self.gates, {}
        for name, parameter in self.model.named_parameters():
            if change is not None and name in old and old[name].parameter is parameter:
                self.gates[name] = old.pop(name)
                continue
            gate = self.gates[name] = self.make_gate(name, parameter)
            if change is not None and name in change.tensors:
                gate.inherit(old[name], change.tensors[name])
            elif change is not None:
                gate.untrained = ~gate.no_entries()
        for gate in old.values():
            gate.release()
        self.pruners = {name: gate for name, gate in self.gates.items() if isinstance(gate, Pruner)}

    def protected(self) -> list[str]:
        return [name for name, gate in self.gates.items() if gate.preserved_count]

    def prune_pretrained(self, density: float, skip: Sequence[str]) -> dict[str, torch.Tensor]:
        """Cut each layer to its largest weights. Returns the entries that are left."""
        layers = {name: name.rpartition(".")[0] for name in self.gates}
        skipped, left = matching(skip, layers.values()), {}
        for name, gate in self.gates.items():
            if layers[name] in skipped:
                continue
            kept = left[name] = ~(gate.no_entries() if gate.untrained is None else gate.untrained)
            if isinstance(gate, Pruner) and density < 1:
                magnitudes = gate.parameter.detach().abs() * kept
                left[name] = magnitudes > cutoff(magnitudes, round(density * int(kept.sum())))
                gate.parameter.detach().masked_fill_(kept & ~left[name] & ~gate.preserved, 0)
        return left

    def freeze_statistics(self, frozen: bool) -> None:
        norms = tracking_norms(self.model) if frozen else []
        keep_statistics(self.model, norms)
        self.has_frozen_statistics = bool(norms)

    def release(self) -> None:
        for gate in self.gates.values():
            gate.release()
        self.freeze_statistics(False)
