"""Start, continue and score a run."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from growkit.recipes.config import Config
from growkit.recipes.machine import machine_for
from growkit.recipes.run_folder import RunFolder, read_json
from growkit.recipes.scenarios.build import build_scenario, fingerprint
from growkit.recipes.scenarios.tasks import Pixels
from growkit.recipes.settings import resolve
from growkit.recipes.trainer import Progress, Trainer

from growkit.api.storage import save


def run(
    scenario: str, out: str | os.PathLike[str], *, resume: bool = False, **settings: Any
) -> dict[str, Any]:
    """What `growkit run` does, with its flags as keywords. Returns what it writes to result.json."""
    return execute(resolve({"scenario": scenario, **settings}), Path(out), resume)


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
    scenario = build_scenario(config if data_dir is None else replace(config, data_dir=os.fspath(data_dir)))
    folder.check_data(fingerprint(scenario))
    return [(Pixels(config.pixels)(task.test.images), task.test.labels) for task in scenario.tasks]
