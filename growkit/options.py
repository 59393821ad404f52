"""Types for the options that users give, and the message for a wrong one. Nothing here imports torch."""

import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ValidationError

from growkit.errors import RequestError

_WANTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "greater_than": "above {gt:,.12g}",
    "greater_than_equal": "at least {ge:,.12g}",
    "less_than_equal": "within the limit of {le:,.12g}",
}


@dataclass(frozen=True)
class Flag:
    """How the command line spells an option. Put it in the option's `Annotated`."""

    metavar: str | None = None
    short: str | None = None
    # The flag without its dashes, if that is not the option's name.
    name: str | None = None
    # For an option that is a tuple: the flag is given once for each entry.
    is_repeated: bool = True
    # Makes the option's value of what was typed.
    parse: Callable[[Any], Any] | None = None


def whole(name: str, value: Any, least: int) -> int:
    """Return the value as an int, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise RequestError(f"{name} must be a whole number of at least {least}; got {value!r}")
    return int(value)


def _as_int(value: Any) -> Any:
    """Accept numpy's integers, and totals written as 2e8."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole and not isinstance(value, bool) else value


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


Whole = Annotated[int, BeforeValidator(_as_int)]
# One text, or several.
Texts = Annotated[tuple[str, ...], BeforeValidator(lambda value: _as_tuple(value or ()))]


def unknown(what: str, word: Any, choices: Iterable[str]) -> str:
    """The message for a word that is none of the choices."""
    close = get_close_matches(str(word).lower(), choices := list(choices), n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    return f"unknown {what} {word!r}; {hint}"


def explain(error: ValidationError, kind: type[BaseModel]) -> str:
    """Put pydantic's first finding in a user's words."""
    found, fields = (
        error.errors()[0],
        {field.alias or name: field for name, field in kind.model_fields.items()},
    )
    if found["type"] == "value_error":
        return str(found["ctx"]["error"])
    key, value = str(found["loc"][0]), found["input"]
    if found["type"] == "extra_forbidden":
        return unknown("option", key, fields)
    if found["type"] == "missing":
        return f"{kind.__name__} needs {key}"
    if found["type"] == "literal_error":
        return unknown(key, value, get_args(fields[key].annotation))
    wanted = _WANTED.get(found["type"], "").format(**found.get("ctx", {}))
    problem = f" must be {wanted}" if wanted else f": {found['msg']}"
    return f"{key}{problem}; got {reprlib.repr(value)}"
