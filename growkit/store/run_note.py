"""The class names and preprocessing that `growkit run` stores with its model.

They stay on the model once it is loaded, so that they follow it through growth into the next file.
"""

import json
from pathlib import Path
from typing import Any

from torch import nn

# The entry in a checkpoint's notes.
NOTE = "run"
# The same entry in a folder of transformers, whose weights have no notes.
FILE = "growkit-run.json"
_ATTRIBUTE = "_growkit_run"


def output_count(model: nn.Module) -> int:
    """The outputs of the last dense layer, which writes the logits."""
    dense = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    return len(dense[-1].weight) if dense else 0


def attach(model: nn.Module, notes: dict[str, Any]) -> None:
    """Keep the entry of these notes on the model, if they have one."""
    if isinstance(note := notes.get(NOTE), dict) and isinstance(note.get("classes"), list):
        vars(model)[_ATTRIBUTE] = json.dumps([note, output_count(model)])


def attached(model: nn.Module, outputs: int | None = None) -> dict[str, Any]:
    """Notes with the model's entry. Empty if the user has put a head of another size on the model since."""
    note, count = json.loads(vars(model).get(_ATTRIBUTE, "[null, null]"))
    return {NOTE: note} if note and count == (outputs or output_count(model)) else {}


def write_beside(model: nn.Module, folder: Path) -> None:
    if notes := attached(model):
        (folder / FILE).write_text(json.dumps(notes))
