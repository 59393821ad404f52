"""A run's folder: its configuration, its last checkpoint, and at the end its model and result."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from growkit.recipes.config.files import VERSION, read_json, write_text
from growkit.recipes.config.shared import INCIDENTAL, Config
from growkit.recipes.errors import ConfigError, RunError
from growkit.recipes.opening import Start
from growkit.recipes.scenarios.tasks import Scenario
from growkit.recipes.training.configuration import changed, used_keys

from growkit.errors import refusing, some
from growkit.store.files import claimed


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
        try:
            return changed(data["config"], {}), data.get("data")
        except ConfigError as error:
            raise RunError(f"{self.settings} has other settings than a run's ({error})") from error

    def check(self, config: Config, resume: bool) -> None:
        """Refuse whatever would overwrite or mix up earlier work."""
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"{self.path} is a file; choose another --out")
        if not self.settings.exists():
            if taken := [file.name for file in (self.result, self.checkpoint, self.model) if file.exists()]:
                raise RunError(f"{self.path} has a {taken[0]} that is not a run's; choose another --out")
            return
        old, new = self.stored()[0].stored(), config.stored()
        if keys := [
            key for key in used_keys(config.method) if key not in INCIDENTAL and old[key] != new[key]
        ]:
            differences = ", ".join(f"{key} is {old[key]!r} there and {new[key]!r} here" for key in keys)
            raise RunError(f"{self.path} holds another configuration ({differences}); choose another --out")
        if not resume and (self.checkpoint.exists() or self.result.exists()):
            raise RunError(f"{self.path} holds this run already; pass --resume, or choose another --out")

    def start(self) -> Start | None:
        """What the run's pretrained model brought, if the run has begun."""
        if not (self.checkpoint.exists() or self.result.exists()):
            return None
        with refusing(RunError, f"{self.settings} is damaged under start"):
            return Start.model_validate(read_json(self.settings).get("start", {}))

    def check_data(self, scenario: Scenario) -> None:
        if (self.checkpoint.exists() or self.result.exists()) and self.stored()[1] != scenario.checksum:
            raise RunError(
                f"the data is not what the run in {self.path} began with (its tasks are now "
                f"{some([task.name for task in scenario.tasks], 8)}). Its tasks are fixed: to learn more, "
                f"start another with --model {self.model} once this one has finished"
            )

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
        about = {"data": scenario.checksum, "start": scenario.start.model_dump()}
        self.write(self.settings, {"config": config.stored(), **about})
        # What a killed write left behind.
        for leftover in self.path.glob(".growkit-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)

    def write(self, path: Path, data: dict[str, Any]) -> dict[str, Any]:
        versioned = {"version": VERSION, **data}
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in versioned.items())
        write_text(path, f"{{\n{lines}\n}}\n")
        return versioned
