"""A run is a fixed list of stages, and a checkpoint is a place in that list."""

from typing import NamedTuple

from growkit.recipes.config.shared import Config
from growkit.recipes.errors import ConfigError


class Stage(NamedTuple):
    kind: str
    task: int = 0
    epoch: int = 0


def stages(config: Config, tasks: int, epochs: int, grows_first: bool) -> list[Stage]:
    """List a run's stages. Growth with a warm-up is part of the task that ends; without, it follows it."""
    grows = 0 if config.growth in ("none", "auto") else config.grow_after or max(1, min(2, tasks - 1))
    if grows > tasks or (grows == tasks and not config.warmup_epochs):
        raise ConfigError(f"nothing would be trained after growth after task {grows} of {tasks}")
    plan = [Stage("start"), *([Stage("make_room")] if grows_first and config.growth == "auto" else [])]
    for task in range(tasks):
        plan += [Stage("train", task, epoch) for epoch in range(epochs)]
        growth = (
            [Stage("grow", task)]
            if task + 1 == grows or (config.growth == "auto" and task + 1 < tasks)
            else []
        )
        warmup = [Stage("warm_up", task, epoch) for epoch in range(config.warmup_epochs if growth else 0)]
        plan += [*growth, *warmup, Stage("finish", task)] if warmup else [Stage("finish", task), *growth]
    return plan
