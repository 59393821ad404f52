"""Read results, and sort them into comparisons: a section for each protocol, a row for each set of seeds."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from growkit.recipes.config.files import parse_versioned, read_json, read_text
from growkit.recipes.config.shared import INCIDENTAL
from growkit.recipes.errors import RunError
from growkit.recipes.training.configuration import completed, used_keys

Result = dict[str, Any]
_NUMBERS = ("aac", "bwt", "fwt", "just_learned", "params", "total_params")
# Runs that differ in these did not face the same test, and never share a table.
_PROTOCOL = ("scenario", "model", "groups", "folders", "classes", "train_size", "test_size", "validate")


@dataclass(frozen=True)
class Row:
    label: str
    runs: list[Result]

    @property
    def config(self) -> dict[str, Any]:
        return self.runs[0]["config"]

    def values(self, measure: str | Callable[[Result], float]) -> list[float]:
        return [run[measure] if isinstance(measure, str) else measure(run) for run in self.runs]

    def mean(self, measure: str | Callable[[Result], float]) -> float:
        return fmean(self.values(measure))

    def spread(self, measure: str | Callable[[Result], float]) -> float | None:
        """The sample standard deviation over seeds."""
        return stdev(self.values(measure)) if len(self.runs) > 1 else None


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[Row]


def _checked(result: Result, where: object) -> Result:
    try:
        matrix = result["accuracy"]
        numbers = [*(result[key] for key in _NUMBERS), *(value for row in matrix for value in row)]
        is_whole = all(type(value) in (int, float) for value in numbers)
        is_whole &= all(type(result["config"][key]) is str for key in ("scenario", "method"))
        is_whole &= all(type(result[key]) is list for key in ("epochs", "growth", "task_names"))
        is_whole &= bool(matrix) and all(len(row) == len(matrix) for row in matrix)
    except (KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise RunError(f"{where} is not a whole result of growkit run")
    return {**result, "config": completed(result["config"])}


def read_file(path: Path) -> list[Result]:
    if path.suffix != ".jsonl":
        return [_checked(read_json(path), path)]
    lines = {f"line {n} of {path}": line for n, line in enumerate(read_text(path, RunError).split("\n"), 1)}
    return [_checked(parse_versioned(line, where), where) for where, line in lines.items() if line.strip()]


def read_results(paths: Iterable[Path]) -> list[Result]:
    """From run folders, folders of them, result.json files, and the .jsonl files of `growkit reproduce`."""
    files: dict[str, Path] = {}
    for path in paths:
        found = sorted(path.rglob("result.json")) if path.is_dir() else [path]
        if not found:
            hint = "; the run has not finished, so resume it" if (path / "config.json").exists() else ""
            raise RunError(f"{path} has no result.json{hint}")
        files |= {os.path.realpath(file): file for file in found}
    return [result for file in files.values() for result in read_file(file)]


def _usual_label(config: dict[str, Any]) -> str:
    if config["growth"] == "none":
        return str(config["method"])
    return f"{config['method']} + {config['growth']}" + " + warm-up" * bool(config["warmup_epochs"])


def _told_apart(labels: list[str], configs: list[dict[str, Any]]) -> list[str]:
    """Equal labels get the settings in which they differ."""
    distinct = []
    for label, config in zip(labels, configs, strict=True):
        twins = [other for name, other in zip(labels, configs, strict=True) if name == label]
        differing = [
            f"{key} {value}"
            for key, value in config.items()
            if any(t.get(key, value) != value for t in twins)
        ]
        distinct.append(f"{label} ({', '.join(differing)})" if differing else label)
    return distinct


def _own_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in used_keys(config["method"]) if key not in (*INCIDENTAL, "seed")}


def rows_of(results: Iterable[Result]) -> list[Row]:
    alike: dict[str, dict[str, Result]] = defaultdict(dict)
    for result in results:
        config = result["config"]
        runs = alike[repr((_own_settings(config), config["name"]))]
        # A copy of a run is not another seed.
        runs[repr((config["seed"], result["accuracy"]))] = result
    groups = [list(runs.values()) for runs in alike.values()]
    configs = [runs[0]["config"] for runs in groups]
    labels = _told_apart(
        [str(config["name"] or _usual_label(config)) for config in configs], list(map(_own_settings, configs))
    )
    return [Row(label, runs) for label, runs in zip(labels, groups, strict=True)]


def group_runs(results: Iterable[Result]) -> list[Section]:
    alike: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        protocol = [result["config"][key] for key in _PROTOCOL]
        alike[repr([protocol, result["task_names"], result.get("classes")])].append(result)
    firsts = [runs[0] for runs in alike.values()]
    titles = [
        f"{r['config']['scenario']}, {len(r['accuracy'])} tasks, {r['config']['model']}" for r in firsts
    ]
    titles = [
        title + ", validation split" * bool(r["config"]["validate"])
        for title, r in zip(titles, firsts, strict=True)
    ]
    titles = _told_apart(titles, [{key: first["config"][key] for key in _PROTOCOL} for first in firsts])
    return [Section(title, rows_of(runs)) for title, runs in zip(titles, alike.values(), strict=True)]
