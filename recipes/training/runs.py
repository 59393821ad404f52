"""Start, continue and score a run."""

import os
from pathlib import Path
from typing import Any

import torch
from growkit.recipes.config.files import read_json
from growkit.recipes.config.shared import Config
from growkit.recipes.scenarios.build import build_scenario, fingerprint
from growkit.recipes.scenarios.tasks import Pixels
from growkit.recipes.training.configuration import changed, resolve
from growkit.recipes.training.machine import machine_for
from growkit.recipes.training.run_folder import RunFolder
from growkit.recipes.training.trainer import Progress, Trainer

from growkit.api.storage import save


def run(
    scenario: str, out: str | os.PathLike[str], *, resume: bool = False, **settings: Any
) -> dict[str, Any]:
    """What `growkit run` does, with its flags as keywords. Returns what it writes to result.json."""
    return execute(configure({"scenario": scenario, **settings}, Path(out), resume), Path(out), resume)


def configure(settings: dict[str, Any], out: Path, resume: bool) -> Config:
    """A run that goes on keeps the defaults that it began with, whatever they are today."""
    folder = RunFolder(out)
    if resume and (folder.settings.exists() or not settings.get("scenario")):
        return changed(folder.stored()[0].stored(), settings)
    return resolve(settings)


def execute(config: Config, out: Path, resume: bool, progress: Progress = lambda *_: None) -> dict[str, Any]:
    folder = RunFolder(out)
    with machine_for(config) as machine:
        folder.check(config, resume)
        if folder.result.exists():
            return read_json(folder.result)
        scenario = build_scenario(config)
        checksum = fingerprint(scenario)
        folder.check_data(checksum)
        trainer = Trainer(config, scenario, machine, folder.checkpoint)
        # No process may look at the folder once the first has begun to write.
        machine.barrier()
        if machine.rank == 0:
            folder.begin(config, checksum)
        result = trainer.run(progress)
        if machine.rank == 0:
            save(trainer.method.predictor(), folder.model)
            # The result comes last, since it marks the run as finished.
            result = folder.write(folder.result, result)
        machine.barrier()
        return result


def load_test_sets(
    run_dir: str | os.PathLike[str], data_dir: str | os.PathLike[str] | None = None
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each task's test images and labels, scaled as the run's model takes them.

    Pass `data_dir` if the data has moved since the run.
    """
    folder = RunFolder(Path(run_dir))
    config, _ = folder.stored()
    scenario = build_scenario(changed(config.stored(), {"data_dir": data_dir and os.fspath(data_dir)}))
    folder.check_data(fingerprint(scenario))
    return [(Pixels(config.pixels)(task.test.images), task.test.labels) for task in scenario.tasks]
