"""Why a dimension keeps its size."""

from enum import IntEnum
from typing import NamedTuple


class Cause(IntEnum):
    """When a dimension is held for several causes, the lowest is the one reported."""

    STRUCTURE = 0  # positions, kernel taps, the three parts of a fused qkv: not channels at all
    INTERFACE = 1  # the model's inputs and outputs
    BLOCK_SIZE = 2  # the size of one head or group, where their number grows instead
    NO_FILL = 3  # no choice of new weights keeps the result
    CHOICE = 4  # the user's selection
    UNUSED = 5
    CONSTANT = 6  # the model computes a scale or takes a branch from the size
    FIXED_SIZE = 7  # the model's code or config fixes the size
    NO_RULE = 8
    VERIFICATION = 9


WHOLE_MULTIPLES = "exact only for whole multiples"
# What a user can do about each.
_ADVICE = {
    Cause.STRUCTURE: "there is nothing to do, since these are not channels",
    Cause.INTERFACE: "add to those with inputs= or outputs=",
    Cause.BLOCK_SIZE: "heads and groups grow in number, so free whatever holds their number",
    Cause.NO_FILL: "no choice of new weights keeps that result",
    Cause.CHOICE: "change only= or skip=",
    Cause.UNUSED: "give a growkit.Example that runs the layers which use them",
    Cause.CONSTANT: "compute the constant once in __init__, and keep it as an attribute",
    Cause.FIXED_SIZE: "take sizes from x.shape or an attribute, not from a literal; "
    "if a config fixes them, pass native=False or --no-native",
    Cause.NO_RULE: "describe the operation with growkit.register_rule",
    Cause.VERIFICATION: "please report this model; the other groups grow exactly",
}


def advice_for(cause: str, reason: str = "") -> str:
    """What a user can do about a hold. `cause` is the name that reports give it."""
    if WHOLE_MULTIPLES in reason:
        return 'try ratio=2, or init="random", which is not exact'
    return _ADVICE[Cause[cause.upper()]]


class Hold(NamedTuple):
    cause: Cause
    reason: str

    @property
    def is_incidental(self) -> bool:
        """True for factors that stay fixed beside one that may well grow."""
        return self.cause in (Cause.STRUCTURE, Cause.BLOCK_SIZE)


POSITION = Hold(Cause.STRUCTURE, "it is used as a position, not as a channel")
BROADCAST = Hold(Cause.STRUCTURE, "it is one channel wide and broadcast")
MODEL_INPUT = Hold(Cause.INTERFACE, "it is tied to an input of the model")
MODEL_OUTPUT = Hold(Cause.INTERFACE, "it is an output of the model")
HEAD_SIZE = Hold(Cause.BLOCK_SIZE, "it is the size of an attention head")
GROUP_SIZE = Hold(Cause.BLOCK_SIZE, "it is the size of one group")


def place(operation: str, module: str) -> str:
    return f"{operation} in {module or 'the top module'}"
