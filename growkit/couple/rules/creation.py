"""Tensors made from nothing but sizes."""

from typing import Any

from growkit.couple.call import Call
from growkit.couple.holds import Cause
from growkit.couple.rules.table import rule
from growkit.couple.values import Flow, Value


def _content(call: Call) -> Flow:
    terms: list[list[Any]] = [] if "zero" in call.name or "empty" in call.name else [[1]]
    return Flow(terms)


@rule("zeros ones empty full rand randn new_zeros new_ones new_empty new_full")
def filled(call: Call) -> Value:
    sizes = call.sizes(1 if call.name.startswith("new") else 0, "size")
    return call.value([call.sized(size) for size in sizes], _content(call))


@rule("zeros_like ones_like empty_like full_like rand_like randn_like zero fill")
def filled_like(call: Call) -> Value:
    return call.value(call.input.axes, _content(call))


@rule("arange linspace tensor as_tensor eye meshgrid one_hot")
def constant(call: Call) -> list[Value]:
    return call.hold_everything(
        call.because(Cause.NO_FILL, "makes a constant with an entry for each channel")
    )
