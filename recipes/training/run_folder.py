"""A run's folder: its configuration, its last checkpoint, and at the end its model and result."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from growkit.recipes.config.files import VERSION, read_json, write_text
from growkit.recipes.config.shared import INCIDENTAL, Config
from growkit.recipes.errors import ConfigError, RunError
from growkit.recipes.opening import Start
from growkit.recipes.scenarios.build import build_scenario, start_of
from growkit.recipes.scenarios.tasks import Scenario
from growkit.recipes.training.configuration import changed, keys_to_store, used_keys

from growkit.errors import refusing, some
from growkit.store.files import claimed

_PATHS = ("data_dir", "model", "architecture")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings, self.result = path / "config.json", path / "result.json"
        self.checkpoint, self.model = path / "checkpoint.safetensors", path / "model.safetensors"

    def stored(self) -> tuple[Config, Any]:
        """The configuration, and the checksum of the data."""
        if not self.settings.is_file():
            raise RunError(f"{self.path} is not a run folder: it has no config.json")
        data = read_json(self.settings)
        for key in _PATHS if data["version"] > 2 else ():
            if isinstance(path := data["config"].get(key), str) and path.startswith(("./", "~/")):
                data["config"][key] = os.path.normpath(self.path.resolve() / os.path.expanduser(path))
        try:
            return changed(data["config"], {}), data.get("data")
        except ConfigError as error:
            raise RunError(f"{self.settings} has other settings than a run's ({error})") from error

    def _relative(self, path: str) -> str:
        """A path from this folder, or from the home folder where that would spell out the user's name."""
        folder, home = self.path.resolve(), Path.home()
        if Path(path).is_relative_to(home) and not folder.is_relative_to(home):
            return f"~/{Path(path).relative_to(home).as_posix()}"
        # Windows has no path from one drive to another.
        is_reachable = Path(path).drive == folder.drive
        return f"./{Path(os.path.relpath(path, folder)).as_posix()}" if is_reachable else path

    def check(self, config: Config, resume: bool) -> None:
        """Refuse whatever would overwrite or mix up earlier work."""
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"{self.path} is a file; choose another --out")
        if not self.settings.exists():
            if taken := [file.name for file in (self.result, self.checkpoint, self.model) if file.exists()]:
                raise RunError(f"{self.path} has a {taken[0]} that is not a run's; choose another --out")
            return
        old, new = self.stored()[0].stored(), config.stored()
        if old["model"] != new["model"] and self._has_moved_model(old["model"], config):
            old["model"] = new["model"]
        if keys := [
            key for key in used_keys(config.method) if key not in INCIDENTAL and old[key] != new[key]
        ]:
            differences = ", ".join(f"{key} is {old[key]!r} there and {new[key]!r} here" for key in keys)
            raise RunError(f"{self.path} holds another configuration ({differences}); choose another --out")
        if not resume and (self.checkpoint.exists() or self.result.exists()):
            raise RunError(f"{self.path} holds this run already; pass --resume, or choose another --out")

    def _has_moved_model(self, stored: str, config: Config) -> bool:
        """Whether `config` names the run's pretrained model by another path."""
        start = self._start()
        is_same_file = os.path.normpath(stored) == config.model
        return is_same_file or (start.checksum is not None and start.checksum == start_of(config).checksum)

    def _start(self) -> Start:
        with refusing(RunError, f"{self.settings} is damaged under start"):
            return Start.model_validate(read_json(self.settings).get("start", {}))

    def _data_version(self) -> int:
        """The format version that the run began with, whose rules for reading data it keeps."""
        if not (self.checkpoint.exists() or self.result.exists()):
            return VERSION
        stored = read_json(self.settings)
        return stored["data_version"] if type(stored.get("data_version")) is int else stored["version"]

    def scenario(self, config: Config) -> Scenario:
        """Read the data. Once the run has begun, it has to be the same as then."""
        if not (self.checkpoint.exists() or self.result.exists()):
            return build_scenario(config)
        scenario = build_scenario(config, self._start(), self._data_version())
        if self.stored()[1] != scenario.checksum:
            raise RunError(
                f"the data is not what the run in {self.path} began with (its tasks are now "
                f"{some([task.name for task in scenario.tasks], 8)}). Its tasks are fixed: to learn more, "
                f"start another with --model {self.model} once this one has finished"
            )
        return scenario

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. A folder that stays empty is removed again."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        with refusing(RunError, f"can't write in {self.path}; choose another --out"):
            self.path.mkdir(parents=True, exist_ok=True)
        try:
            with claimed(self.path, self.path / ".lock"):
                yield
        finally:
            with suppress(OSError):
                for folder in made:
                    folder.rmdir()

    def begin(self, config: Config, scenario: Scenario) -> None:
        about = {
            "data": scenario.checksum,
            "data_version": self._data_version(),
            "start": scenario.start.model_dump(),
        }
        self._write(self.settings, {"config": _with_paths(config, self._relative), **about})

    def finish(self, config: Config, scenario: Scenario, measured: dict[str, Any]) -> dict[str, Any]:
        """Write the result, which marks the run as finished. It says of no file where it lies."""
        about = {"data": scenario.checksum, "start": scenario.start.checksum, **scenario.remarks}
        return self._write(
            self.result, {**measured, **about, "config": _with_paths(config, os.path.basename)}
        )

    def _write(self, path: Path, data: dict[str, Any]) -> dict[str, Any]:
        versioned = {"version": VERSION, **data}
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in versioned.items())
        write_text(path, f"{{\n{lines}\n}}\n")
        return versioned


def _with_paths(config: Config, shorten: Callable[[str], str]) -> dict[str, Any]:
    """The settings, with each absolute path shortened."""
    kept = keys_to_store(config.method)
    stored = {key: value for key, value in config.stored().items() if key in kept}
    return stored | {key: shorten(stored[key]) for key in _PATHS if os.path.isabs(stored[key] or "")}
