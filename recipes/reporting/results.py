"""Read results, and sort them into comparisons: a section for each protocol, a row for each set of seeds."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from growkit.recipes.config.files import parse_versioned, read_json, read_text
from growkit.recipes.config.shared import INCIDENTAL
from growkit.recipes.errors import RunError
from growkit.recipes.training.configuration import completed, methods, used_keys

from growkit.errors import refusing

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
    with refusing(RunError, f"{where} is not a whole result of growkit run"):
        matrix, config = result["accuracy"], result["config"]
        numbers = [*(result[key] for key in _NUMBERS), *(value for row in matrix for value in row)]
        is_whole = all(type(value) in (int, float) for value in numbers)
        is_whole &= all(type(config[key]) is str for key in ("scenario", "method"))
        is_whole &= all(type(result[key]) is list for key in ("epochs", "growth", "task_names"))
        if not (is_whole and matrix and all(len(row) == len(matrix) for row in matrix)):
            raise TypeError("a value is of the wrong kind")
    return {**result, "config": completed(result["config"])}


def read_file(path: Path) -> list[Result]:
    if path.suffix != ".jsonl":
        result, settings = _checked(read_json(path), path), path.with_name("config.json")
        # Up to version 2, the checksum of the data is in config.json alone.
        if "data" not in result and settings.is_file():
            result["data"] = read_json(settings).get("data")
        return [result]
    lines = {f"line {n} of {path}": line for n, line in enumerate(read_text(path, RunError).split("\n"), 1)}
    return [_checked(parse_versioned(line, where), where) for where, line in lines.items() if line.strip()]


def read_results(paths: Iterable[Path]) -> list[Result]:
    """Read run folders, folders of them, result.json files, and the .jsonl files of `growkit reproduce`."""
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
    """Add to equal labels the settings in which they differ."""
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
    # A method from the user's own file is not at hand, and any of the settings may be its own.
    keys = used_keys(config["method"]) if config["method"] in methods() else config
    return {key: config[key] for key in keys if key not in (*INCIDENTAL, "seed")}


def _sources(result: Result) -> dict[str, Any]:
    """What tells a run's images and its pretrained weights from others of the same name."""
    data = result.get("data") or result["config"]["data_dir"]
    return {"data": f"{data:08x}" if type(data) is int else data, "weights": result.get("start")}


def rows_of(results: Iterable[Result]) -> list[Row]:
    """A row for the runs that differ only in their seed."""
    alike: dict[str, dict[int, Result]] = defaultdict(dict)
    for result in results:
        config = result["config"]
        # A copy of a run is not another seed. Nor is a repeat that ended otherwise, which gets its own row.
        for repeat in count():
            runs = alike[repr((_own_settings(config), config["name"], _sources(result), repeat))]
            if (
                runs.setdefault(config["seed"], {**result, "repeat": repeat})["accuracy"]
                == result["accuracy"]
            ):
                break
    groups = [list(runs.values()) for runs in alike.values()]
    labels = [str(run["config"]["name"] or _usual_label(run["config"])) for run, *_ in groups]
    settings = [
        _own_settings(run["config"]) | _sources(run) | {"repeat": run["repeat"]} for run, *_ in groups
    ]
    return [Row(label, runs) for label, runs in zip(_told_apart(labels, settings), groups, strict=True)]


def _title(result: Result) -> str:
    config = result["config"]
    title = f"{config['scenario']}, {len(result['accuracy'])} tasks, {config['model']}"
    title += ", validation split" * bool(config["validate"])
    return title + ", scored on training images" * bool(result.get("tested_on_training_images"))


def group_runs(results: Iterable[Result]) -> list[Section]:
    """A section for the runs that faced the same test."""

    def protocol(result: Result) -> dict[str, Any]:
        return {key: result["config"][key] for key in _PROTOCOL} | _sources(result)

    alike: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        alike[repr([protocol(result), result["task_names"], result.get("classes")])].append(result)
    firsts = [runs[0] for runs in alike.values()]
    named = [{"data_dir": first["config"]["data_dir"], **protocol(first)} for first in firsts]
    titles = _told_apart(list(map(_title, firsts)), named)
    return [Section(title, rows_of(runs)) for title, runs in zip(titles, alike.values(), strict=True)]
