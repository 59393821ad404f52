"""The record of a model's last growth, in a form that outlives growkit's own files.

It has the new entries, and the shape of every parameter, which tells later weights from old ones. A model of
transformers or diffusers keeps it in its config, so `save_pretrained`, a Trainer and the hub pass it on.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from growkit.errors import CheckpointError, refusing
from growkit.integrations.notes import read_note, takes_note, write_note
from growkit.pipeline.new_entries import Slabs

Shapes = dict[str, list[int]]
_VERSION = 1


def shapes_of(model: nn.Module) -> Shapes:
    return {name: list(parameter.shape) for name, parameter in model.named_parameters()}


class Record(NamedTuple):
    new: Slabs
    shapes: Shapes
    # Where the module whose config holds the record lay in the model that grew.
    path: str = ""

    def below(self, path: str) -> Record:
        """The part of the record that is about one submodule."""
        prefix = f"{path}." if path else ""
        tables: list[dict[str, Any]] = [self.new, self.shapes]
        new, shapes = (
            {n.removeprefix(prefix): v for n, v in t.items() if n.startswith(prefix)} for t in tables
        )
        return Record(new, shapes)

    def encode(self) -> str:
        """One row for all parameters that differ only in their first number, as those of blocks do."""
        rows: dict[str, list[str]] = defaultdict(list)
        for name, shape in self.shapes.items():
            number = re.search(r"(?<![^.])\d+(?=\.)", name)
            pattern = name[: number.start()] + "*" + name[number.end() :] if number else name
            rows[json.dumps([pattern, shape, self.new.get(name)])] += [number[0]] if number else []
        parameters = [[*json.loads(row), " ".join(numbers)] for row, numbers in rows.items()]
        return json.dumps(
            {"version": _VERSION, "path": self.path, "parameters": parameters}, separators=(",", ":")
        )

    @staticmethod
    def decode(text: str) -> Record:
        with refusing(CheckpointError, "the record of new entries in the model's config is damaged"):
            if (data := json.loads(text))["version"] != _VERSION:
                raise CheckpointError(
                    f"the record of new entries has version {data['version']!r:.20}; upgrade growkit"
                )
            record = Record({}, {}, str(data["path"]))
            for pattern, shape, slabs, numbers in data["parameters"]:
                for name in [pattern.replace("*", number, 1) for number in numbers.split()] or [pattern]:
                    record.shapes[name] = [int(size) for size in shape]
                    record.new.update({} if slabs is None else {name: slabs})
        return record


def write_record(model: nn.Module, record: Record) -> None:
    """Put the record in the model's config, or else in those of its outermost parts that have one."""
    if takes_note(model):
        write_note(model, record.encode())
        return
    for name, child in model.named_children():
        write_record(child, record._replace(path=f"{record.path}.{name}".lstrip(".")))


def read_record(model: nn.Module) -> Record | None:
    """The record in this very module's config."""
    return None if (text := read_note(model)) is None else Record.decode(text)
