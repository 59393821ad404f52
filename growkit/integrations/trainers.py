"""Callbacks for the trainers of transformers and Lightning."""

from collections.abc import Callable
from typing import Any

from torch import nn

from growkit.errors import RequestError
from growkit.integrations.libraries import is_from, optional

# Takes the steps done, the steps in all, the wrapped model, the optimizers, and averaged models.
Begin = Callable[[int, int, nn.Module, Any, list[nn.Module]], None]


def call_before_steps(trainer: Any, model: nn.Module, begin: Begin) -> None:
    if is_from(trainer, "transformers") and hasattr(trainer, "add_callback"):
        trainer.add_callback(_for_transformers(trainer, begin))
    elif is_from(trainer, "lightning") and hasattr(trainer, "callbacks"):
        trainer.callbacks.insert(0, _for_lightning("lightning.pytorch", model, begin))
    elif is_from(trainer, "pytorch_lightning") and hasattr(trainer, "callbacks"):
        trainer.callbacks.insert(0, _for_lightning("pytorch_lightning", model, begin))
    else:
        raise RequestError(
            f"{type(trainer).__name__} is not a Trainer of transformers or Lightning; in any other loop, "
            "call begin_step before each forward pass"
        )


def _for_transformers(trainer: Any, begin: Begin) -> Any:
    def on_step_begin(self: Any, args: Any, state: Any, control: Any, **_: Any) -> None:
        begin(state.global_step, state.max_steps, trainer.model_wrapped, trainer.optimizer, [])

    base = optional("transformers").TrainerCallback
    return type("GrowthCallback", (base,), {"on_step_begin": on_step_begin})()


def _for_lightning(package: str, model: nn.Module, begin: Begin) -> Any:
    def on_train_batch_start(self: Any, trainer: Any, module: Any, *_: Any) -> None:
        kept = (value for callback in trainer.callbacks for value in vars(callback).values())
        copies = [v.module for v in kept if type(getattr(v, "module", None)) is type(module)]
        averages = [c.get_submodule(path) for c in copies for path, m in module.named_modules() if m is model]
        # The step counts those of every optimizer.
        steps = trainer.estimated_stepping_batches
        steps *= 1 if steps == trainer.max_steps else len(trainer.optimizers)
        begin(trainer.global_step, steps, trainer.strategy.model, trainer.optimizers, averages)

    base = optional(package).Callback
    return type("GrowthCallback", (base,), {"on_train_batch_start": on_train_batch_start})()
