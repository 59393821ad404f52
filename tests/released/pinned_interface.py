"""The names, arguments and flags that the manual shows, as plain data."""

import inspect
import re

import click
import torch
from growkit.cli.main import growkit as command
from pinned_models import ROWS, Residual

import growkit
from growkit import recipes

_SPARSE = "penalty end_task expand auto_expand preserve preserved thresholds keep_ratio free save load"
_SPARSE += " export close model optimizer"
MEMBERS = {
    **dict.fromkeys(["SparseGrow", "RoutedSparseGrow", "ProjectedSparseGrow"], _SPARSE),
    "GrowthSchedule": "begin_step attach",
    "analysis": "groups graph fx unused",
    "group": "name width granularity held cause writers members",
    "growth report": "groups layers paths unchanged parameters_before parameters_after difference "
    "stored_difference strategy init notes description",
    "group's change": "name before after asked granularity held cause",
}


def instances():
    def sparse(kind):
        return getattr(growkit, kind)(model := Residual(), torch.optim.SGD(model.parameters(), 0.1))

    analysis = growkit.analyze(Residual(), ROWS)
    report = growkit.report(growkit.expand(Residual(), ROWS, 1))
    return {kind: sparse(kind) for kind in MEMBERS if kind.endswith("SparseGrow")} | {
        "GrowthSchedule": growkit.GrowthSchedule(Residual(), ROWS, 10),
        "analysis": analysis,
        "group": analysis.groups[0],
        "growth report": report,
        "group's change": report.groups[0],
    }


def arguments(function, is_shown):
    """Each as its name, whether it may be passed by position, and its default."""
    if not (inspect.isroutine(function) or inspect.isclass(function)) or function is growkit.GrowkitError:
        return []
    return [
        [
            item.name,
            item.kind is not item.KEYWORD_ONLY,
            "" if item.default is item.empty else repr(item.default),
        ]
        for item in inspect.signature(function).parameters.values()
        if item.kind is item.POSITIONAL_OR_KEYWORD or (item.kind is item.KEYWORD_ONLY and is_shown(item.name))
    ]


def interface(shown_in=None):
    """By name, a function's arguments or a flag's choices. With `shown_in`, only the keywords in that text.

    Every flag counts as shown, since the manual refers to `--help`.
    """

    def is_shown(name):
        return shown_in is None or re.search(rf"`{name}`|\b{name}=|[(,] ?{name}[,)]", shown_in)

    things = {f"growkit.{name}": getattr(growkit, name) for name in growkit.__all__}
    things |= {f"recipes.{name}": getattr(recipes, name) for name in recipes.__all__}
    for owner, thing in instances().items():
        things |= {f"{owner}.{name}": getattr(thing, name) for name in MEMBERS[owner].split()}
    context = click.Context(command)
    flags = {
        f"growkit {name} {flag}": {
            "takes": [getattr(option, "is_flag", False), option.nargs != 1 or option.multiple],
            "choices": list(getattr(option.type, "choices", ())),
        }
        for name in command.list_commands(context)
        for option in command.get_command(context, name).get_params(context)
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("-") and flag not in ("-h", "--help")
    }
    return {name: arguments(thing, is_shown) for name, thing in things.items()} | flags
