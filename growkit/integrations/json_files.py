"""Read the JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from growkit.errors import CheckpointError, first_line
from growkit.integrations.transformers import special_float
from growkit.limits import MAX_METADATA_BYTES


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_METADATA_BYTES or not path.is_file():
            raise CheckpointError(
                f"{path} is not a file of settings, which have up to {MAX_METADATA_BYTES:,} bytes"
            )
        data = json.loads(path.read_bytes(), object_hook=special_float)
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"can't read {path} as JSON ({first_line(error)})") from error
    if not isinstance(data, dict):
        raise CheckpointError(f"{path} does not contain a JSON object")
    return data
