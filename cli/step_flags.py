"""The flags of `growkit expand`, made from the options of the kinds of growth."""

from collections import defaultdict
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from growkit.errors import RequestError
from growkit.options import Flag
from growkit.steps import STEPS
from growkit.steps._flags import kinds_in_order, strategies


def step_flags() -> dict[str, list[click.Parameter]]:
    """Return the flags by their heading in the help. Options of one name in several kinds share a flag."""
    fields: dict[str, dict[str, FieldInfo]] = defaultdict(dict)
    for kind in kinds_in_order():
        for name, field in kind.model_fields.items():
            if field.description:
                fields[name][kind.kind] = field
    sections: dict[str, list[click.Parameter]] = defaultdict(list)
    shared: list[click.Parameter] = []
    for name, by_kind in fields.items():
        kind = STEPS[next(iter(by_kind))]
        section = sections[kind.heading or f"To {kind.kind}"] if len(by_kind) == 1 else shared
        section.append(_flag(name, list(by_kind.values())))
    strategy = click.Option(
        ["--strategy"],
        type=click.Choice(strategies(), case_sensitive=False),
        help="Instead of widening, lateral puts a layer beside each layer, and depth one after each.",
    )
    return {**sections, "How": [strategy, *shared]}


def _plain_type(annotation: Any) -> Any:
    """Strip `Annotated` and `| None` from a type."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = next(part for part in get_args(annotation) if part is not NoneType)
    return annotation


def _flag(name: str, fields: Sequence[FieldInfo]) -> click.Option:
    flag = next((each for each in fields[0].metadata if isinstance(each, Flag)), Flag())
    kind, word = _plain_type(fields[0].annotation), flag.name or name.replace("_", "-")
    settings: dict[str, Any] = {
        "multiple": get_origin(kind) is tuple and flag.is_repeated,
        "metavar": flag.metavar,
    }
    if kind is bool:
        word, settings["is_flag"] = f"{word}/--no-{word}" if fields[0].default else word, True
    elif get_origin(kind) is Literal:
        choices = dict.fromkeys(choice for field in fields for choice in get_args(field.annotation))
        settings["type"] = click.Choice(list(choices), case_sensitive=False)
    elif kind in (int, float) and not flag.parse:
        settings["type"] = kind

    def parsed(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            return flag.parse(value) if flag.parse and value else value
        except RequestError as error:
            raise click.BadParameter(str(error)) from error

    text = " ".join(dict.fromkeys(str(field.description) for field in fields))
    return click.Option(
        [name, *filter(None, [flag.short]), f"--{word}"], callback=parsed, help=text, **settings
    )
