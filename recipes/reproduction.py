"""Run experiments: tune on the validation split, then score on the test set. Nothing is done twice."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from growkit.recipes.errors import DivergedError
from growkit.recipes.experiments import Experiment, Settings
from growkit.recipes.run_folder import RunFolder, write_text
from growkit.recipes.runs import execute
from growkit.recipes.settings import resolve
from growkit.recipes.trainer import Progress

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


@dataclass
class Reproduction:
    out: Path
    # What every run shares, such as data_dir and device.
    shared: Settings
    progress: Progress
    announce: Callable[[str], None]

    def _run(self, settings: Settings, path: Path) -> dict[str, Any] | None:
        """None if the run diverges, which a tuning trial or a row with random growth may."""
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
        if config.validate:
            folder.model.unlink(missing_ok=True)
        if is_new:
            outcome = f"AAC {result['aac']:.3f} in {result['seconds']:.0f} s" if result else "diverged"
            self.announce(f"{path.relative_to(self.out)}: {outcome}")
        return result

    def _tune(self, experiment: Experiment, row: Settings) -> tuple[Settings, list[dict[str, Any]]]:
        """A baseline is tuned without growth, and SparseGrow with that of its first row."""
        method = row["method"]
        tried: list[dict[str, Any]] = []
        first = next(other for other in experiment.rows.values() if other["method"] == method)
        base = {**experiment.protocol, **(first if method == "sparsegrow" else {"method": method})}
        for trial in experiment.trials.get(method, ()):
            name = _slug("-".join([method, *(f"{key}{value}" for key, value in trial.items())]))
            settings = {**base, **trial, "validate": True, "seed": _TUNING_SEED}
            result = self._run(settings, self.out / experiment.key / "tuning" / name)
            tried.append({"settings": trial, "aac": result and result["aac"]})
        return max(tried, key=lambda trial: trial["aac"] or 0)["settings"] if tried else {}, tried

    def run(self, experiment: Experiment) -> None:
        """The result file is written again after each row, so a stopped reproduction has what it finished."""
        lines = []
        for label, row in experiment.rows.items():
            best, tried = self._tune(experiment, row)
            for seed in experiment.seeds:
                settings = {**experiment.protocol, **best, **row, "name": label, "seed": seed}
                if result := self._run(settings, self.out / experiment.key / f"{_slug(label)}-seed{seed}"):
                    # Where the data lay says nothing about the result.
                    result = {**result, "config": {**result["config"], "data_dir": None}, "tuning": tried}
                    lines.append(json.dumps(_rounded(result), separators=(",", ":")))
            target = self.out / "results" / f"{experiment.key}.jsonl"
            if not target.exists() or len(lines) >= len(target.read_bytes().splitlines()):
                write_text(target, "".join(f"{line}\n" for line in lines))
