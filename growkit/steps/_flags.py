"""Turn one flat set of options, as the command and `expand` take them, into steps."""

import glob
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from torch import nn

from growkit.errors import RequestError
from growkit.options import unknown
from growkit.plan.block_lists import block_lists
from growkit.plan.change import Change
from growkit.plan.patterns import matches
from growkit.steps._step import STEPS, Step
from growkit.torch_private import children_of
from growkit.trace.attributes import join, walk
from growkit.trace.example import Examples


def kinds_in_order() -> list[type[Step]]:
    return sorted(STEPS.values(), key=lambda kind: kind.order)


def strategies() -> list[str]:
    """The values of `strategy`: widening, and the kinds that no amount asks for."""
    return ["widen", *(name for name, kind in STEPS.items() if not kind.amounts)]


def steps_from(strategy: str = "widen", **options: Any) -> list[Step]:
    """Make a step of each kind that the options ask for. Each gets the options that it takes."""
    if strategy not in strategies():
        raise RequestError(unknown("strategy", strategy, strategies()))
    given = {name: value for name, value in options.items() if not _is_default(name, value)}
    asked = [kind for kind in kinds_in_order() if given.keys() & kind.amounts]
    if strategy != "widen":
        asked = [*(kind for kind in asked if kind is not STEPS["widen"]), STEPS[strategy]]
    kinds = asked or [STEPS["widen"]]
    shares: list[dict[str, Any]] = [{} for _ in kinds]
    for name, value in given.items():
        owners = [index for index, kind in enumerate(kinds) if name in kind.model_fields]
        if not owners:
            raise RequestError(f"{' and '.join(kind.kind for kind in kinds)} growth takes no {name}")
        # If none takes this value, the last one says why.
        for index in [i for i in owners if _takes(kinds[i], name, value)] or owners[-1:]:
            shares[index][name] = value
    steps = [kind(**share) for kind, share in zip(kinds, shares, strict=True)]
    return steps if len(steps) == 1 else [_SharingPatterns(step=step) for step in steps]


def _is_default(name: str, value: Any) -> bool:
    defaults = [kind.model_fields[name].default for kind in STEPS.values() if name in kind.model_fields]
    return value is None or any(type(value) is type(default) and value == default for default in defaults)


def _takes(kind: type[Step], name: str, value: Any) -> bool:
    annotation = kind.model_fields[name].annotation
    return get_origin(annotation) is not Literal or value in get_args(annotation)


class _SharingPatterns(Step):
    """A step whose `only` and `skip` were written for several steps, and name the layers of the source."""

    step: Step

    @property
    def needs_gradients(self) -> bool:
        return self.step.needs_gradients

    def for_source(self, folder: Path | None) -> Step:
        return _SharingPatterns(step=self.step.for_source(folder))

    @property
    def has_check(self) -> bool:
        return self.step.has_check

    def check(self, model: nn.Module, examples: Examples) -> None:
        self.step.check(model, examples)

    def parts(self, model: nn.Module, earlier: Sequence[Change]) -> Iterator[Step]:
        fields = {name: value for name, value in self.step if name in ("only", "skip")}
        yield self.step.model_copy(update={n: self._adapted(v, model, earlier) for n, v in fields.items()})

    def _adapted(
        self, patterns: Sequence[str], model: nn.Module, earlier: Sequence[Change]
    ) -> tuple[str, ...]:
        modules = walk(model)
        if self.step.kind == "deepen":
            # A pattern for the layers inside blocks is meant for the other steps.
            lists = block_lists(modules)
            blocks = [join(p, name) for p, module in modules if p in lists for name in children_of(module)]
            return tuple(pattern for pattern in patterns if any(matches(pattern, block) for block in blocks))
        origins = {path: reduce(lambda name, c: c.origin(name), earlier[::-1], path) for path, _ in modules}
        owners = {
            path for path, module in modules if next(module.parameters(recurse=False), None) is not None
        }
        adapted: list[str] = []
        for pattern in patterns:
            meant = [path for path, origin in origins.items() if matches(pattern, origin)]
            is_true = meant == [path for path in origins if matches(pattern, path)]
            adapted += [pattern] if is_true else [glob.escape(path) for path in meant if path in owners]
        return tuple(adapted)
