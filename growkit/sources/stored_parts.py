"""Walk what a training checkpoint holds."""

import argparse
from collections.abc import Mapping
from typing import Any, NamedTuple


class Part(NamedTuple):
    """A container in the checkpoint. The entries of a Namespace count as a dictionary."""

    value: Any
    # Such as `callbacks/ema`, for messages.
    place: str = ""
    parent: Any = None
    key: Any = None

    def items(self) -> list[tuple[Any, Any]]:
        return list(self.value.items() if isinstance(self.value, dict) else enumerate(self.value))

    def place_of(self, key: Any) -> str:
        return f"{self.place}/{key}".lstrip("/")


def is_optimizer_state(value: Any) -> bool:
    groups = value.get("param_groups") if isinstance(value, Mapping) else None
    return (
        isinstance(groups, list)
        and isinstance(value.get("state"), Mapping)
        and all(isinstance(group, Mapping) and isinstance(group.get("params"), list) for group in groups)
    )


def parts_of(content: Any) -> list[Part]:
    """Every dictionary, list and tuple, once, outermost first.

    An optimizer's state and groups are not entered.
    """
    parts, seen = [Part(content)] if isinstance(content, dict | list | tuple) else [], {id(content)}
    for part in parts:
        skipped = ("state", "param_groups") if is_optimizer_state(part.value) else ()
        for key, item in part.items():
            value = vars(item) if isinstance(item, argparse.Namespace) else item
            if isinstance(value, dict | list | tuple) and key not in skipped and id(value) not in seen:
                seen.add(id(value))
                parts.append(Part(value, part.place_of(key), part.value, key))
    return parts
