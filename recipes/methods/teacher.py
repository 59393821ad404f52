"""What the methods with an added loss share: its weight, and a frozen copy of the previous model."""

from collections.abc import Callable
from typing import Any

from growkit.recipes.config.shared import Config, setting
from growkit.recipes.training.method import Batches, Method
from torch import nn

from growkit.apply.copying import copy_with
from growkit.pipeline.history import History, history_of
from growkit.sources.replay import replay
from growkit.sparse.state import State, section


class StrengthSettings(Config):
    strength: float = setting(1.0, "EWC, LwF and PRE-DFKD: the weight of the added loss.")


def _growths(model: nn.Module) -> tuple[Any, ...]:
    return (history_of(model) or History()).plans


class Distilling(Method):
    teacher: nn.Module | None = None
    # The teacher keeps its size when the student grows.
    _teacher_growths = 0

    def end_task(self, sample: Callable[[], Batches]) -> None:
        self.teacher = copy_with(self.model, {}).eval().requires_grad_(False)
        self._teacher_growths = len(_growths(self.model))

    def state(self) -> tuple[State, dict[str, Any]]:
        if self.teacher is None:
            return {}, {}
        weights = {f"teacher/{name}": tensor for name, tensor in self.teacher.state_dict().items()}
        return weights, {"teacher_steps": self._teacher_growths}

    def load_state(self, extras: State, notes: dict[str, Any]) -> None:
        if weights := section(extras, "teacher", self.setup.machine.device):
            self.teacher, self._teacher_growths = self.setup.fresh_model(), notes["teacher_steps"]
            size = sum(tensor.numel() for tensor in weights.values())
            replay(self.teacher, _growths(self.model)[: self._teacher_growths], size)
            self.teacher.eval().requires_grad_(False).load_state_dict(weights)
