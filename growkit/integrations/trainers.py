"""Callbacks for the trainers of transformers and Lightning."""

import math
from functools import cache
from typing import Any, Protocol

from torch import nn

from growkit.errors import RequestError
from growkit.integrations.libraries import is_from, optional


class Listener(Protocol):
    def before_step(
        self, step: int, steps: float, model: nn.Module, optimizer: Any, averages: list[nn.Module]
    ) -> None:
        """Gets the steps done, the steps in all, the wrapped model, the optimizers, and averaged models."""

    def after_training(self) -> None: ...


def add_listener(trainer: Any, model: nn.Module, listener: Listener) -> None:
    """Have the trainer tell `listener` of each step.

    `model` is the part of the trained module that it watches.
    """
    if is_from(trainer, "transformers") and hasattr(trainer, "add_callback"):
        trainer.add_callback(_callback(_ForTransformers, "transformers", trainer, listener))
    elif is_from(trainer, "lightning") and hasattr(trainer, "callbacks"):
        trainer.callbacks.insert(0, _callback(_ForLightning, "lightning.pytorch", model, listener))
    elif is_from(trainer, "pytorch_lightning") and hasattr(trainer, "callbacks"):
        trainer.callbacks.insert(0, _callback(_ForLightning, "pytorch_lightning", model, listener))
    else:
        raise RequestError(
            f"{type(trainer).__name__} is not a Trainer of transformers or Lightning; in any other loop, "
            "call begin_step before each forward pass"
        )


@cache
def _with_base(kind: type, package: str) -> type:
    """The library's base class can be imported only once a trainer of it is there."""
    return type("GrowthCallback", (kind, getattr(optional(package), kind.base)), {})  # type: ignore[attr-defined]


def _callback(kind: type, package: str, *arguments: Any) -> Any:
    callback = _with_base(kind, package)(*arguments)
    callback.made_from = kind, package, *arguments
    return callback


class _Callback:
    made_from: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        """Strategies that spawn their processes pickle the trainer."""
        return _callback, self.made_from


class _ForTransformers(_Callback):
    base = "TrainerCallback"

    def __init__(self, trainer: Any, listener: Listener) -> None:
        self.trainer, self.listener = trainer, listener

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        model, optimizer = self.trainer.model_wrapped, self.trainer.optimizer
        self.listener.before_step(state.global_step, state.max_steps, model, optimizer, [])

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.listener.after_training()


class _ForLightning(_Callback):
    base = "Callback"

    def __init__(self, model: nn.Module, listener: Listener) -> None:
        self.model, self.listener = model, listener

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.steps = _lightning_steps(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        kept = (value for callback in trainer.callbacks for value in vars(callback).values())
        copies = [v.module for v in kept if type(getattr(v, "module", None)) is type(module)]
        averages = [
            c.get_submodule(path) for c in copies for path, m in module.named_modules() if m is self.model
        ]
        self.listener.before_step(
            trainer.global_step, self.steps, trainer.strategy.model, trainer.optimizers, averages
        )

    def on_train_end(self, *_: Any) -> None:
        self.listener.after_training()


def _lightning_steps(trainer: Any) -> float:
    """The `global_step` at which the run will end.

    Lightning's own estimate takes the accumulation as fixed.
    """
    limit = math.inf if trainer.max_steps == -1 else trainer.max_steps
    if trainer.max_epochs in (None, -1) or trainer.num_training_batches == math.inf:
        return limit
    planned = [
        c.get_accumulate_grad_batches for c in trainer.callbacks if hasattr(c, "get_accumulate_grad_batches")
    ]
    accumulation = planned[-1] if planned else lambda _: trainer.accumulate_grad_batches
    steps = sum(
        math.ceil(trainer.num_training_batches / accumulation(epoch)) for epoch in range(trainer.max_epochs)
    )
    # `global_step` counts the steps of every optimizer.
    return min(steps * len(trainer.optimizers), limit)
