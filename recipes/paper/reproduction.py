"""Run experiments: tune on the validation split, then score on the test set. Nothing is done twice."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from growkit.recipes.config.files import write_text
from growkit.recipes.config.shared import INCIDENTAL
from growkit.recipes.errors import DivergedError, RunError
from growkit.recipes.paper.experiments import Experiment, Settings
from growkit.recipes.reporting.results import Result, read_file
from growkit.recipes.training.configuration import resolve, used_keys
from growkit.recipes.training.run_folder import RunFolder
from growkit.recipes.training.runs import execute

from growkit.progress import Listener

# A method's trials: the settings of each, and its AAC on the validation split unless it diverged.
Tuning = list[dict[str, Any]]
# No reported run has this seed, so tuning sees other permutations too.
_TUNING_SEED = 100


def _slug(label: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", label.lower()).strip("-")


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key == "config" else _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value


def _settings(experiment: Experiment, label: str, seed: int, tuning: Tuning) -> Settings:
    best = max(tuning, key=lambda trial: trial["aac"] or 0)["settings"] if tuning else {}
    return {**experiment.protocol, **best, **experiment.rows[label], "name": label, "seed": seed}


def is_current(experiment: Experiment, result: Result) -> bool:
    """Whether a stored result comes from the settings and trials that the experiment has now."""
    config, tuning = result["config"], result.get("tuning", [])
    if config["name"] not in experiment.rows or config["seed"] not in experiment.seeds:
        return False
    if [trial["settings"] for trial in tuning] != experiment.trials.get(config["method"], []):
        return False
    wanted = resolve(_settings(experiment, config["name"], config["seed"], tuning)).stored()
    return all(config[key] == wanted[key] for key in used_keys(config["method"]) if key not in INCIDENTAL)


@dataclass
class Reproduction:
    out: Path
    # What every run shares, such as data_dir and device.
    shared: Settings
    progress: Listener
    announce: Callable[[str], None]

    def _run(self, settings: Settings, path: Path) -> dict[str, Any] | None:
        """Run or resume one run. None if it diverges, as a trial or a row with random growth may."""
        marker, folder = path / "diverged.txt", RunFolder(path)
        config = resolve({**settings, **self.shared})
        folder.check(config, resume=True)
        if marker.exists():
            return None
        is_new = not folder.result.exists()
        try:
            result = execute(config, path, True, self.progress)
        except DivergedError as error:
            write_text(marker, f"{error}\n")
            result = None
        folder.checkpoint.unlink(missing_ok=True)
        if config.validation:
            folder.model.unlink(missing_ok=True)
        if is_new:
            outcome = f"AAC {result['aac']:.3f} in {result['seconds']:.0f} s" if result else "diverged"
            self.announce(f"{path.relative_to(self.out)}: {outcome}")
        return result

    def _tune(self, experiment: Experiment, method: str) -> Tuning:
        """Run the method's trials: a baseline's without growth, SparseGrow's with that of its first row."""
        tried: Tuning = []
        first = next(row for row in experiment.rows.values() if row["method"] == method)
        base = {**experiment.protocol, **(first if method == "sparsegrow" else {"method": method})}
        for trial in experiment.trials.get(method, ()):
            name = _slug("-".join([method, *(f"{key}{value}" for key, value in trial.items())]))
            settings = {**base, **trial, "validate": True, "seed": _TUNING_SEED}
            result = self._run(settings, self.out / experiment.key / "tuning" / name)
            tried.append({"settings": trial, "aac": result and _rounded(result["aac"])})
        return tried

    def run(self, experiment: Experiment) -> None:
        """Run what the experiment's result file lacks. That file is written after each run."""
        file = self.out / "results" / f"{experiment.key}.jsonl"
        stored = [run for run in read_file(file) if is_current(experiment, run)] if file.exists() else []
        done = {(run["config"]["name"], run["config"]["seed"]): run for run in stored}
        tunings = {run["config"]["method"]: run["tuning"] for run in stored}
        wanted = list(product(experiment.rows, experiment.seeds))
        for label, seed in wanted:
            if (label, seed) in done:
                continue
            if (method := experiment.rows[label]["method"]) not in tunings:
                tunings[method] = self._tune(experiment, method)
            settings = _settings(experiment, label, seed, tunings[method])
            if result := self._run(settings, self.out / experiment.key / f"{_slug(label)}-seed{seed}"):
                if any(run.get("data") not in (None, result.get("data")) for run in done.values()):
                    raise RunError(f"{file} has results on other data; choose another --out")
                # Where the data lay says nothing about the result.
                config = {**result["config"], "data_dir": None}
                if any("data" not in run for run in done.values()):
                    # The earlier seeds have no checksum, and must still share a row with this one.
                    result.pop("data", None)
                done[label, seed] = {**_rounded(result), "config": config, "tuning": tunings[method]}
                lines = (json.dumps(done[key], separators=(",", ":")) for key in wanted if key in done)
                write_text(file, "".join(f"{line}\n" for line in lines))
