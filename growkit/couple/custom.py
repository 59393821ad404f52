"""Rules for the user's own operations."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from growkit.couple.call import Call, give_role, values_in
from growkit.couple.holds import Cause
from growkit.couple.layout import Layout, fixed, hold
from growkit.couple.rules.table import RULES
from growkit.couple.values import Flow, Role, Value
from growkit.errors import RequestError
from growkit.torch_private import operator_of
from growkit.trace.operations import operation_name

Axis = tuple[int | str, int]


@dataclass
class Operation:
    """One call of an operation, as a registered rule sees it.

    Tensors are named by their position among the call's tensor arguments, by keyword or, for a module,
    by parameter name; the result is "out". Every axis that the rule does not mention is held.
    """

    shapes: dict[int | str, tuple[int, ...]]
    ties: list[tuple[Axis, ...]] = field(default_factory=list)

    def same_channels(self, *axes: Axis) -> None:
        """These (tensor, axis) pairs are the same channels, and each channel is treated by itself."""
        self.ties.append(axes)

    def elementwise(self) -> None:
        """Each entry of the result depends only on the same entry of the arguments, after broadcasting."""
        for axis in range(-len(self.shapes["out"]), 0):
            size = self.shapes["out"][axis]
            self.same_channels(
                *(
                    (key, axis)
                    for key, shape in self.shapes.items()
                    if shape[axis:][:1] == (size,) and len(shape) >= -axis
                )
            )


def register_rule(target: Any) -> Callable[[Callable[[Operation], None]], Callable[[Operation], None]]:
    """Decorator that teaches growkit an operation with one tensor as its result.

    `target` is an nn.Module class, a torch.autograd.Function class, or a torch function or custom operator.
    The decorated function receives an `Operation`. What it claims is still checked by verification.
    """
    if not callable(target):
        raise RequestError(f"a rule needs a module class, an autograd.Function or a function, not {target!r}")
    target = operator_of(target)

    def register(describe: Callable[[Operation], None]) -> Callable[[Operation], None]:
        RULES[target if isinstance(target, type) else operation_name(target)] = lambda call: _apply(
            describe, call
        )
        return describe

    return register


def _apply(describe: Callable[[Operation], None], call: Call) -> Value:
    operands: dict[int | str, Value] = dict(enumerate(values_in(call.args)))
    operands.update({name: value for name, value in call.kwargs.items() if isinstance(value, Value)})
    operation = Operation({**{key: tuple(value.shape) for key, value in operands.items()}, "out": call.shape})
    unmentioned = call.because(Cause.NO_RULE, "has a rule that does not mention this axis")
    axes: list[Layout] = [fixed(size, unmentioned) for size in call.shape]
    mentioned = set()
    try:
        describe(operation)
        for tie in operation.ties:
            pairs = [(key, range(len(operation.shapes[key]))[axis]) for key, axis in tie]
            mentioned.update(pairs)
            if layouts := [operands[key].axes[axis] for key, axis in pairs if key != "out"]:
                shared = call.unify(*layouts)
                axes = [shared if ("out", axis) in pairs else old for axis, old in enumerate(axes)]
    except Exception as error:
        raise RequestError(
            f"the rule for {call.where} failed: {error!r}; its tensors are {operation.shapes}"
        ) from error
    for key, value in operands.items():
        give_role(value, Role.OTHER)
        for axis, layout in enumerate(value.axes):
            if (key, axis) not in mentioned:
                hold(layout, unmentioned)
    return call.value(axes, Flow([[1]], list(operands.values())))
