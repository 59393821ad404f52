"""Start, continue and score a run."""

import os
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from growkit.recipes.config.files import read_json
from growkit.recipes.config.shared import Config
from growkit.recipes.errors import DataError, RunError, naming_lack_of_memory
from growkit.recipes.opening import names_factory, open_for_run
from growkit.recipes.training.configuration import changed, resolve
from growkit.recipes.training.given import method_named, split_given
from growkit.recipes.training.machine import machine_for
from growkit.recipes.training.run_folder import RunFolder
from growkit.recipes.training.trainer import Trainer

from growkit.progress import Listener


def run(
    scenario: Any, out: str | os.PathLike[str], *, resume: bool = False, **settings: Any
) -> dict[str, Any]:
    """Do what `growkit run` does, with its flags as keywords, and return what it writes to result.json.

    `scenario` may be a list with a pair (train_set, test_set) of Datasets for each task, which a `collate_fn`
    may go with. `model` may be a module, which is left as it is, or a function that makes one, and
    `method` a subclass of `Method`.
    """
    return execute(configure({"scenario": scenario, **settings}, Path(out), resume), Path(out), resume)


def configure(settings: dict[str, Any], out: Path | None, resume: bool) -> Config:
    """Complete the settings. A resumed run keeps the defaults that it began with, whatever today's are."""
    settings = settings | {"method": method_named(settings.get("method"))}
    if out and resume and (RunFolder(out).settings.exists() or not settings.get("scenario")):
        stored = RunFolder(out).stored()[0]
        for key in ("model", "architecture"):
            if names_factory(name := getattr(stored, key) or "") and settings.get(key) is None:
                raise RunError(f"this run takes code from {name}; to run that, give it as --{key} again")
        plain, given = split_given(settings, stored.seed)
        return changed(stored.stored(), plain | {"tasks": settings.get("tasks")}).with_given(given)
    plain, given = split_given(settings, seed if type(seed := settings.get("seed")) is int else 0)
    config = resolve(plain, given.is_trained).with_given(given)
    if config.is_pretrained and not given.tasks and settings.get("image_size") is None:
        # The model of an earlier run goes on with images of that run's size.
        start = open_for_run(config).start
        if start.classes and start.preprocessing:
            return resolve(plain | {"image_size": start.preprocessing.size}).with_given(given)
    return config


@naming_lack_of_memory()
def execute(config: Config, out: Path, resume: bool, progress: Listener = lambda *_: None) -> dict[str, Any]:
    folder = RunFolder(out)
    with machine_for(config) as machine, ExitStack() as stack:
        if machine.rank == 0 and not folder.result.exists():
            stack.enter_context(folder.locked())
        folder.check(config, resume)
        if folder.result.exists():
            # A finished run needs no data, but must not pass for a run on other data.
            with suppress(DataError):
                folder.scenario(config)
            # A kill may have come between the result and the checkpoint's removal.
            with suppress(OSError):
                folder.checkpoint.unlink()
            return read_json(folder.result)
        scenario = folder.scenario(config)
        if scenario.remarks.get("tested_on_training_images"):
            warnings.warn(
                "a task has one picture for each class, so it is scored on what it learned", stacklevel=2
            )
        trainer = Trainer(config, scenario, machine, folder.checkpoint)
        # No process may look at the folder once the first has begun to write.
        machine.barrier()
        if machine.rank == 0:
            folder.begin(config, scenario)
        result = trainer.run(progress)
        if machine.rank == 0:
            trainer.save_model(folder.model)
            result = folder.finish(config, scenario, result)
            # It may hold training images, and is of no more use.
            folder.checkpoint.unlink(missing_ok=True)
        machine.barrier()
        return result


def load_test_sets(
    run_dir: str | os.PathLike[str], data_dir: str | os.PathLike[str] | None = None
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each task's test images and labels, scaled as the run's model takes them.

    Pass `data_dir` if the data has moved since the run.
    """
    folder = RunFolder(Path(run_dir))
    config = changed(folder.stored()[0].stored(), {"data_dir": data_dir and os.fspath(data_dir)})
    scenario = folder.scenario(config)
    pixels = scenario.loader()
    return [(pixels(task.test.images), task.test.labels) for task in scenario.tasks]
